//! The socket options that can follow a program onto a host socket. Any other means the overlay.

use core::ffi::c_int;

use libc::{IPPROTO_IP as IP, IPPROTO_IPV6 as IPV6, IPPROTO_TCP as TCP, SOL_SOCKET as SOCKET};

use crate::sys::{Fd, Result};

const SO_BUF_LOCK: c_int = 72;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// Copied to a client's socket and to a companion, whose connections inherit it.
    Inherited,
    /// The same, but it reads back doubled, and setting it ends autotuning: this bit of `SO_BUF_LOCK`.
    Buffer(u8),
    /// Copied to a client's socket. A listener's connections do not inherit it.
    ClientOnly,
    /// Copied to a companion. It keeps a client on the overlay, since steering takes it over.
    HopLimit,
    /// Means nothing to a companion, and keeps a client on the overlay.
    ListenerOnly,
}

use Role::{Buffer, ClientOnly, HopLimit, Inherited, ListenerOnly};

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
    (IP, libc::IP_TTL, HopLimit),
    (IP, libc::IP_FREEBIND, ListenerOnly),
    (IPV6, libc::IPV6_TCLASS, Inherited),
    (IPV6, libc::IPV6_UNICAST_HOPS, HopLimit),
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

/// A set of options: a bit for each known one, and one for all the rest.
#[derive(Clone, Copy)]
pub struct Options(pub u64);

impl Options {
    const UNKNOWN: u64 = 1 << KNOWN.len();

    pub fn of(level: c_int, name: c_int) -> Self {
        Self(1 << KNOWN.iter().position(|known| (known.0, known.1) == (level, name)).unwrap_or(KNOWN.len()))
    }

    pub fn contains(self, level: c_int, name: c_int) -> bool {
        self.0 & Self::of(level, name).0 != 0
    }

    pub fn suit_a_listener(self) -> bool {
        self.0 & Self::UNKNOWN == 0
    }

    pub fn suit_a_client(self) -> bool {
        self.suit_a_listener() && self.known().all(|(_, _, role)| !matches!(role, HopLimit | ListenerOnly))
    }

    /// Leaves out those that concern only the pod's own listener.
    pub fn inherited(self) -> Self {
        let kept =
            KNOWN.iter().enumerate().filter(|(_, known)| !matches!(known.2, ClientOnly | ListenerOnly));
        Self(self.0 & kept.fold(Self::UNKNOWN, |bits, (index, _)| bits | 1 << index))
    }

    /// Those in which a listener's companion is not yet like it, whichever process set them.
    pub fn that_differ(listener: Fd, companion: Fd) -> Self {
        let locks = listener.int_option(SOCKET, SO_BUF_LOCK).unwrap_or(0);
        let differing = KNOWN.iter().enumerate().filter(|&(_, &(level, name, role))| match role {
            Inherited | HopLimit => Value::read(listener, level, name) != Value::read(companion, level, name),
            Buffer(lock) => locks & c_int::from(lock) != 0,
            ClientOnly | ListenerOnly => false,
        });
        Self(differing.fold(0, |bits, (index, _)| bits | 1 << index))
    }

    /// Copies as many as it can, and reports a failure among them.
    pub fn copy(self, from: Fd, to: Fd) -> Result<()> {
        let mut result = Ok(());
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

/// Room for a timeval, or the name of a congestion control.
#[derive(PartialEq)]
struct Value {
    bytes: [u8; 16],
    length: usize,
}

impl Value {
    fn read(socket: Fd, level: c_int, name: c_int) -> Result<Self> {
        let mut bytes = [0; 16];
        socket.option(level, name, &mut bytes).map(|length| Self { bytes, length })
    }
}
