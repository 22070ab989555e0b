//! The socket options that can follow a program onto a host socket. Any other means the overlay.

use core::ffi::c_int;

use libc::{IPPROTO_IP as IP, IPPROTO_IPV6 as IPV6, IPPROTO_TCP as TCP, SOL_SOCKET as SOCKET};

use crate::address::Endpoint;

const SO_MEMINFO: c_int = 55;
const SO_ZEROCOPY: c_int = 60;
const SO_NETNS_COOKIE: c_int = 71;
const SO_BUF_LOCK: c_int = 72;

pub trait Socket: Copy {
    /// Returns the length of the value.
    fn option(self, level: c_int, name: c_int, value: &mut [u8]) -> Option<usize>;
    fn set_option(self, level: c_int, name: c_int, value: &[u8]) -> Option<()>;

    fn int_option(self, level: c_int, name: c_int) -> Option<c_int> {
        let mut value = [0; size_of::<c_int>()];
        self.option(level, name, &mut value).map(|_| c_int::from_ne_bytes(value))
    }

    /// Names the socket's network namespace, for as long as the machine runs.
    fn netns_cookie(self) -> Option<u64> {
        let mut value = [0; size_of::<u64>()];
        self.option(SOCKET, SO_NETNS_COOKIE, &mut value).map(|_| u64::from_ne_bytes(value))
    }

    /// The memory held by what no option reads back, such as a TCP-MD5 key or a filter.
    fn attached_bytes(self) -> u32 {
        let mut counters = [0; size_of::<u32>() * (libc::SK_MEMINFO_OPTMEM as usize + 1)];
        self.option(SOCKET, SO_MEMINFO, &mut counters);
        counters.last_chunk().map_or(0, |bytes| u32::from_ne_bytes(*bytes))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// Copied to a client's socket and to a companion, whose connections inherit it.
    Inherited,
    /// The same, but it reads back doubled, and setting it ends autotuning: this bit of `SO_BUF_LOCK`.
    Buffer(u8),
    /// Copied to a client's socket. A listener's connections do not inherit it.
    ClientOnly,
    /// Means nothing to a companion, and keeps a client on the overlay.
    ListenerOnly,
}

use Role::{Buffer, ClientOnly, Inherited, ListenerOnly};

/// `IP_TOS` comes before `SO_PRIORITY`, which it overwrites. Those that would affect the node, such as
/// `SO_REUSEPORT`, the guard only pretends to set.
const KNOWN: [(c_int, c_int, Role); 35] = [
    (TCP, libc::TCP_NODELAY, Inherited),
    (TCP, libc::TCP_CORK, Inherited),
    (TCP, libc::TCP_KEEPIDLE, Inherited),
    (TCP, libc::TCP_KEEPINTVL, Inherited),
    (TCP, libc::TCP_KEEPCNT, Inherited),
    (TCP, libc::TCP_SYNCNT, Inherited),
    (TCP, libc::TCP_LINGER2, Inherited),
    (TCP, libc::TCP_DEFER_ACCEPT, Inherited),
    (TCP, libc::TCP_WINDOW_CLAMP, Inherited),
    (TCP, libc::TCP_QUICKACK, Inherited),
    (TCP, libc::TCP_CONGESTION, Inherited),
    (TCP, libc::TCP_THIN_LINEAR_TIMEOUTS, Inherited),
    (TCP, libc::TCP_USER_TIMEOUT, Inherited),
    (TCP, libc::TCP_NOTSENT_LOWAT, Inherited),
    (TCP, libc::TCP_INQ, Inherited),
    (TCP, libc::TCP_FASTOPEN, ListenerOnly),
    (IP, libc::IP_TOS, Inherited),
    (IP, libc::IP_TTL, Inherited),
    (IP, libc::IP_FREEBIND, ListenerOnly),
    (IPV6, libc::IPV6_TCLASS, Inherited),
    (IPV6, libc::IPV6_UNICAST_HOPS, Inherited),
    (IPV6, libc::IPV6_V6ONLY, Inherited),
    (SOCKET, libc::SO_KEEPALIVE, Inherited),
    (SOCKET, libc::SO_BROADCAST, Inherited),
    (SOCKET, libc::SO_LINGER, Inherited),
    (SOCKET, libc::SO_OOBINLINE, Inherited),
    (SOCKET, libc::SO_RCVLOWAT, Inherited),
    (SOCKET, libc::SO_RCVTIMEO, Inherited),
    (SOCKET, libc::SO_SNDTIMEO, Inherited),
    (SOCKET, libc::SO_PRIORITY, ClientOnly),
    (SOCKET, libc::SO_SNDBUF, Buffer(1)),
    (SOCKET, libc::SO_RCVBUF, Buffer(2)),
    (SOCKET, libc::SO_REUSEADDR, Inherited),
    (SOCKET, libc::SO_REUSEPORT, Inherited),
    (SOCKET, libc::SO_INCOMING_CPU, ListenerOnly),
];

/// Of all the other options, those that programs are known to set and that can be read back.
const FOREIGN: [(c_int, c_int); 10] = [
    (TCP, libc::TCP_MAXSEG),
    (TCP, libc::TCP_FASTOPEN_CONNECT),
    (IP, libc::IP_TRANSPARENT),
    (IP, libc::IP_MINTTL),
    (IPV6, libc::IPV6_MINHOPCOUNT),
    (SOCKET, libc::SO_MARK),
    (SOCKET, libc::SO_BINDTODEVICE),
    (SOCKET, libc::SO_MAX_PACING_RATE),
    (SOCKET, libc::SO_TIMESTAMPING),
    (SOCKET, SO_ZEROCOPY),
];

/// A set of options: a bit for each known one, and one for all the rest.
#[derive(Clone, Copy)]
pub struct Options(pub u64);

impl Options {
    const UNKNOWN: u64 = 1 << KNOWN.len();

    pub fn of(level: c_int, name: c_int) -> Self {
        Self(1 << KNOWN.iter().position(|known| (known.0, known.1) == (level, name)).unwrap_or(KNOWN.len()))
    }

    fn contains(self, level: c_int, name: c_int) -> bool {
        self.0 & Self::of(level, name).0 != 0
    }

    pub fn suit_a_listener(self) -> bool {
        self.0 & Self::UNKNOWN == 0
    }

    /// Whether a host socket can dial as `socket` would, on which these options are set.
    pub fn suit_a_client(self, socket: impl Socket, destination: Endpoint) -> bool {
        // The guard only pretends to set this option, so it would not refuse a mapped address.
        let excludes_ipv4 = || {
            self.contains(IPV6, libc::IPV6_V6ONLY) && socket.int_option(IPV6, libc::IPV6_V6ONLY) != Some(0)
        };
        self.suit_a_listener()
            && self.known().all(|(_, _, role)| role != ListenerOnly)
            && !(destination.travels_as_ipv4() && excludes_ipv4())
    }

    /// Leaves out those that concern only the pod's own listener.
    pub fn inherited(self) -> Self {
        let kept =
            KNOWN.iter().enumerate().filter(|(_, known)| !matches!(known.2, ClientOnly | ListenerOnly));
        Self(self.0 & kept.fold(Self::UNKNOWN, |bits, (index, _)| bits | 1 << index))
    }

    /// Those in which a host socket is not yet like the pod's, whichever process set them.
    pub fn that_differ<S: Socket>(own: S, host: S) -> Self {
        let locks = own.int_option(SOCKET, SO_BUF_LOCK).unwrap_or(0);
        let differing = KNOWN.iter().enumerate().filter(|&(_, &(level, name, role))| match role {
            Inherited => Value::read(own, level, name) != Value::read(host, level, name),
            Buffer(lock) => locks & c_int::from(lock) != 0,
            ClientOnly | ListenerOnly => false,
        });
        Self(differing.fold(0, |bits, (index, _)| bits | 1 << index))
    }

    /// Makes `to` like `from`, as far as it can.
    pub fn align<S: Socket>(from: S, to: S) -> Self {
        let differing = Self::that_differ(from, to);
        differing.copy(from, to);
        differing
    }

    /// Leaves a connection as if it had inherited what the listener has now.
    pub fn pass_on<S: Socket>(listener: S, connection: S) {
        // Setting it also sets the priority, which inheriting it does not.
        if Self::align(listener, connection).contains(IP, libc::IP_TOS) {
            connection.set_option(SOCKET, libc::SO_PRIORITY, &[0; size_of::<c_int>()]);
        }
    }

    /// Copies as many as it can, and reports a failure among them.
    pub fn copy<S: Socket>(self, from: S, to: S) -> Option<()> {
        let mut result = Some(());
        for (level, name, role) in self.known() {
            result = result.and(Value::read(from, level, name).and_then(|mut value| {
                if let (Buffer(_), Some(size)) = (role, value.bytes.first_chunk_mut()) {
                    *size = (c_int::from_ne_bytes(*size) / 2).to_ne_bytes();
                }
                to.set_option(level, name, value.bytes.get(..value.length).unwrap_or_default())
            }));
        }
        result
    }

    fn known(self) -> impl Iterator<Item = (c_int, c_int, Role)> {
        let mut bits = self.0;
        core::iter::from_fn(move || {
            let known = KNOWN.get(bits.trailing_zeros() as usize)?;
            bits &= bits - 1;
            Some(*known)
        })
    }
}

/// The options of a new socket, by which to tell what was set on another without having watched.
pub struct Defaults {
    values: [Option<Value>; KNOWN.len() + FOREIGN.len()],
    attached_bytes: u32,
}

impl Defaults {
    pub fn of(new_socket: impl Socket) -> Self {
        let mut names = Self::names();
        let values = core::array::from_fn(|_| {
            names.next().and_then(|(level, name)| Value::read(new_socket, level, name))
        });
        Self { values, attached_bytes: new_socket.attached_bytes() }
    }

    pub fn changed_on(&self, socket: impl Socket) -> Options {
        let changed = Self::names().zip(&self.values).filter(|&((level, name), default)| {
            default.is_some() && Value::read(socket, level, name) != *default
        });
        let attached = if socket.attached_bytes() > self.attached_bytes { Options::UNKNOWN } else { 0 };
        Options(changed.fold(attached, |bits, ((level, name), _)| bits | Options::of(level, name).0))
    }

    fn names() -> impl Iterator<Item = (c_int, c_int)> {
        KNOWN.iter().map(|&(level, name, _)| (level, name)).chain(FOREIGN)
    }
}

/// Room for a timeval, or the name of a congestion control.
#[derive(PartialEq)]
struct Value {
    bytes: [u8; 16],
    length: usize,
}

impl Value {
    fn read(socket: impl Socket, level: c_int, name: c_int) -> Option<Self> {
        let mut bytes = [0; 16];
        socket.option(level, name, &mut bytes).map(|length| Self { bytes, length })
    }
}
