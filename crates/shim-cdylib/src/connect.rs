//! `connect`: put a host socket in the place of the program's, if the guard lets it through.

use core::cell::Cell;
use core::ffi::c_int;
use core::{ptr, slice};

use hostlane_wire::address::Endpoint;
use hostlane_wire::connect::{self, Connect, is_refusal};
use hostlane_wire::options::{self, Options, Socket as _};

use crate::next::{Call, Outcome};
use crate::socket::{self, History, Socket};
use crate::sys::{Errno, Fd, Owned};
use crate::{hints_file, node, spares, time};

pub fn connect(call: &Call) -> Outcome {
    let Some(socket) = socket::begin_connecting(call.fd(0)) else { return connect_again(call) };
    match move_to_lane(call, socket) {
        None => Outcome::Pass,
        Some(flags) if flags & libc::O_NONBLOCK != 0 => Outcome::Failed(Errno(libc::EINPROGRESS)),
        Some(_) => await_handshake(call, socket),
    }
}

fn address(call: &Call) -> Option<&[u8]> {
    let start = ptr::with_exposed_provenance::<u8>(call.arguments[1]);
    let length = call.int(2) as usize;
    let valid = !start.is_null() && length <= size_of::<libc::sockaddr_storage>();
    // SAFETY: the program passed that many bytes.
    valid.then(|| unsafe { slice::from_raw_parts(start, length) })
}

/// Puts a host socket whose handshake has begun under the descriptor, and returns its status flags.
fn move_to_lane(call: &Call, socket: &Socket) -> Option<c_int> {
    let (fd, address) = (call.fd(0), address(call)?);
    let destination = Endpoint::parse(address).filter(|destination| destination.ipv6 == socket.is_ipv6())?;
    let hooked = Hooked { fd, address, destination, socket, known: Cell::new(None) };
    let spare = connect::begin(&hooked, hints_file::open()?, destination)?;
    let (history, flags) = hooked.known.get()?;
    if flags & libc::O_NONBLOCK == 0 {
        spare.set_status_flags(flags).ok()?;
    }
    socket.follow(*spare);
    swap(fd, &spare, history).map(|()| flags)
}

struct Hooked<'a> {
    fd: Fd,
    address: &'a [u8],
    destination: Endpoint,
    socket: &'a Socket,
    /// With the status flags. A connect that the hints leave on the overlay is spared reading them.
    known: Cell<Option<(History, c_int)>>,
}

impl Connect for Hooked<'_> {
    type Spare = Owned;

    fn second(&self) -> u64 {
        time::now() / 1000
    }

    fn socket(&self) -> Option<(impl options::Socket, Options)> {
        // Grants lapse while the router is away, and each connect would waste a spare to learn that.
        let history = self.socket.history(self.fd).filter(|_| !node::router_is_away())?;
        self.known.set(Some((history, self.fd.status_flags().ok()?)));
        Some((self.fd, history.options))
    }

    fn is_swappable(&self) -> bool {
        let Some((History { watch, .. }, flags)) = self.known.get() else { return false };
        flags & libc::O_ASYNC == 0
            && self.fd.local_name().is_some_and(Endpoint::is_unbound)
            && self.fd.fcntl(libc::F_GETOWN, 0) == Ok(0)
            // Repeating the registration shows that the number still means that epoll instance.
            && watch.is_none_or(|it| !it.is_one_shot() && it.apply(libc::EPOLL_CTL_MOD, self.fd).is_ok())
    }

    fn dial(&self) -> bool {
        node::dial(self.destination)
    }

    fn spare(&self, options: Options) -> Option<Owned> {
        let spare = spares::take(self.destination.ipv6)?;
        options.copy(self.fd, *spare)?;
        let (history, flags) = self.known.get()?;
        spare.set_status_flags(flags | libc::O_NONBLOCK).ok()?;
        spare.can_replace(self.fd, history.watch.is_some().into()).then_some(spare)
    }

    fn connect(&self, spare: &Owned) -> Result<(), c_int> {
        spare.connect(self.address).map_err(|errno| errno.0)
    }
}

fn swap(fd: Fd, replacement: &Owned, history: History) -> Option<()> {
    fd.replace_with(**replacement, fd.closes_on_exec()).ok()?;
    if let Some(watch) = history.watch {
        // The old registration went with the old socket, which also made room for this one.
        let _ = watch.apply(libc::EPOLL_CTL_ADD, fd);
    }
    Some(())
}

/// A second `connect` waits in the kernel as the first would have, with its signals and timeout.
fn await_handshake(call: &Call, socket: &Socket) -> Outcome {
    let fd = call.fd(0);
    match call.run() {
        Err(Errno(libc::EALREADY)) => Outcome::Failed(Errno(libc::EINPROGRESS)),
        // The program has seen nothing yet, so the overlay can have the last word.
        Err(Errno(libc::ECONNREFUSED)) if socket.history(fd).is_some() && return_to_pod(fd).is_some() => {
            Outcome::Pass
        }
        result => result.into(),
    }
}

/// Linux lets a socket dial again after a failure. If it is a host socket by now, the guard may refuse.
fn connect_again(call: &Call) -> Outcome {
    let result = call.run();
    if !result.is_err_and(|errno| is_refusal(errno.0)) {
        return result.into();
    }
    return_to_pod(call.fd(0)).map_or(Outcome::Failed(Errno(libc::ENOBUFS)), |()| Outcome::Pass)
}

/// Replaces a spent host socket with a new one of the pod's.
fn return_to_pod(fd: Fd) -> Option<()> {
    let own = Owned::socket(fd.int_option(libc::SOL_SOCKET, libc::SO_DOMAIN)?, libc::SOCK_STREAM).ok()?;
    own.set_status_flags(fd.status_flags().ok()?).ok()?;
    let known = socket::get(fd).and_then(|socket| Some((socket, socket.history(fd)?)));
    let history = match known {
        Some((socket, history)) => {
            socket.follow(*own);
            history
        }
        None => History { options: Options::that_differ(fd, *own), watch: None },
    };
    let _ = history.options.copy(fd, *own);
    swap(fd, &own, history)
}
