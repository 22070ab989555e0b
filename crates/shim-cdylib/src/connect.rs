//! `connect`: put a host socket in the place of the program's, if the guard lets it through.

use core::{ptr, slice};

use hostlane_wire::address::Endpoint;
use hostlane_wire::hints::Hint;
use hostlane_wire::options::{Options, Socket as _};
use hostlane_wire::refusal::{Refusal, steered};

use crate::next::{Call, Outcome};
use crate::socket::{self, History, Socket};
use crate::sys::{Errno, Fd, Owned};
use crate::time::{self, Backoff};
use crate::{board, node, spares};

/// Set when grants have lapsed and the router is away, so that each connect does not waste a spare.
static GRANTS_LAPSED: Backoff = Backoff::new();

enum Path {
    /// The descriptor is now a host socket, and its handshake has begun.
    Lane { blocking: bool },
    /// To the Service backend that this TTL selects, on the overlay.
    Steered { destination: Endpoint, ttl: u8 },
}

pub fn connect(call: &Call) -> Outcome {
    let Some(socket) = socket::begin_connecting(call.fd(0)) else { return connect_again(call) };
    match choose_path(call, socket) {
        None => Outcome::Pass,
        Some(Path::Lane { blocking: false }) => Outcome::Failed(Errno(libc::EINPROGRESS)),
        Some(Path::Lane { blocking: true }) => await_handshake(call, socket),
        Some(Path::Steered { destination, ttl }) => {
            steered(call.fd(0), destination, ttl, || call.run()).into()
        }
    }
}

fn address(call: &Call) -> Option<&[u8]> {
    let start = ptr::with_exposed_provenance::<u8>(call.arguments[1]);
    let length = call.int(2) as usize;
    let valid = !start.is_null() && length <= size_of::<libc::sockaddr_storage>();
    // SAFETY: the program passed that many bytes.
    valid.then(|| unsafe { slice::from_raw_parts(start, length) })
}

/// `None` is the overlay, and leaves the program's socket as it was.
fn choose_path(call: &Call, socket: &Socket) -> Option<Path> {
    let (fd, address) = (call.fd(0), address(call)?);
    let destination = Endpoint::parse(address).filter(|destination| destination.ipv6 == socket.is_ipv6())?;
    let board = board::open().filter(|board| board.covers(destination))?;
    let hint = board.hint(destination, || time::now() / 1000);
    if matches!(hint, Some(Hint::Overlay { .. })) || GRANTS_LAPSED.is_active() {
        return None;
    }

    let history = socket.history(fd)?;
    let flags = fd.status_flags().ok()?;
    let swappable = flags & libc::O_ASYNC == 0
        && fd.netns_cookie()? == board.netns_cookie()
        && can_be_repeated(fd, history, destination);
    if !swappable || hint.is_none() && !node::dial(destination)? {
        return None;
    }

    let spare = spares::take(destination.ipv6)?;
    history.options.copy(fd, *spare)?;
    spare.set_status_flags(flags | libc::O_NONBLOCK).ok()?;
    let mut result = spare.connect(address);
    if hint.is_some() && refusal(result) == Some(Refusal::NoGrant) {
        match node::dial(destination) {
            Some(true) => result = spare.connect(address),
            Some(false) => {}
            None => GRANTS_LAPSED.start(),
        }
    }
    if let Some(Refusal::Steer { ttl }) = refusal(result) {
        return Some(Path::Steered { destination, ttl });
    }
    if !matches!(result, Ok(()) | Err(Errno(libc::EINPROGRESS))) {
        return None;
    }

    let blocking = flags & libc::O_NONBLOCK == 0;
    if blocking {
        spare.set_status_flags(flags).ok()?;
    }
    socket.follow(*spare);
    swap(fd, &spare, history).map(|()| Path::Lane { blocking })
}

fn refusal<T>(result: Result<T, Errno>) -> Option<Refusal> {
    Refusal::from_errno(result.err()?.0)
}

/// Whether a host socket can be made to look as this one does.
fn can_be_repeated(fd: Fd, History { options, watch }: History, destination: Endpoint) -> bool {
    options.suit_a_client(fd, destination)
        && fd.local_name().is_some_and(Endpoint::is_unbound)
        && fd.fcntl(libc::F_GETOWN, 0) == Ok(0)
        // Repeating the registration shows that the number still means that epoll instance.
        && watch.is_none_or(|watch| !watch.is_one_shot() && watch.apply(libc::EPOLL_CTL_MOD, fd).is_ok())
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
    if refusal(result).is_none() && result != Err(Errno(libc::EDQUOT)) {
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
