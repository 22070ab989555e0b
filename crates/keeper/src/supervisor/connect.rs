//! `connect`: put a host socket in the place of the program's, if the guard lets it through.
//!
//! The address is read once, and the guard judges the kernel's copy of what was read. A program that
//! rewrites it meanwhile changes only where its own socket goes on the overlay, under the same policy.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};

use hostlane_kernel::guard::{self, records::Role};
use hostlane_kernel::seccomp::Verdict;
use hostlane_kernel::socket::{self, Borrowed, TcpInfo};
use hostlane_wire::address::Endpoint;
use hostlane_wire::hints::Hint;
use hostlane_wire::options::Options;
use hostlane_wire::refusal::{Refusal, steered};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::Errno;
use rustix::net::{self, ipproto, sockopt};

use super::{Outcome, Trap, process};

/// `None` is the overlay, and leaves the program's socket as it was.
pub fn serve(trap: &Trap) -> Option<Outcome> {
    let (destination, own) = (destination(trap)?, trap.process.copy_of(trap.descriptor())?);
    let board = trap.lane.board();
    if Some(socket::netns_cookie(&own).ok()?) != board.map(|board| board.netns_cookie()) {
        return connect_again(trap, &own, destination);
    }
    let hint = board.filter(|board| board.covers(destination))?.hint(destination, || guard::now().as_secs());
    if matches!(hint, Some(Hint::Overlay { .. })) || !is_fresh_tcp(&own, destination) {
        return None;
    }
    if hint.is_none() && !trap.may_wait {
        return wait_for_router(trap);
    }
    let (options, flags) = (trap.lane.options_set_on(&own, destination.ipv6)?, fcntl_getfl(&own).ok()?);
    let swappable = options.suit_a_client(Borrowed(own.as_fd()), destination)
        && !flags.contains(OFlags::ASYNC)
        && !socket::has_owner(&own)
        && is_unentangled(trap, &own);
    if !swappable || trap.may_wait && !trap.lane.dial(destination) {
        return None;
    }

    let spare = trap.lane.mint.spare(destination.ipv6)?;
    options.copy(Borrowed(own.as_fd()), Borrowed(spare.as_fd()))?;
    let result = begin(&spare, destination, flags);
    match refusal(result) {
        Some(Refusal::NoGrant) if !trap.may_wait => wait_for_router(trap),
        Some(Refusal::Steer { ttl }) => Some(conclude(
            steered(Borrowed(own.as_fd()), destination, ttl, || begin(&own, destination, flags)),
            flags,
        )),
        _ if result == Err(Errno::INPROGRESS) => swap(trap, &spare).map(|()| conclude(result, flags)),
        _ => None,
    }
}

fn destination(trap: &Trap) -> Option<Endpoint> {
    let [_, address, length, _] = trap.call.arguments;
    let mut bytes = [0; size_of::<libc::sockaddr_storage>()];
    let bytes = bytes.get_mut(..length as u32 as usize)?;
    trap.process.read(address, bytes)?;
    Endpoint::parse(bytes)
}

fn wait_for_router(trap: &Trap) -> Option<Outcome> {
    (!trap.lane.router_is_away()).then_some(Outcome::MustWait)
}

fn is_fresh_tcp(own: &OwnedFd, destination: Endpoint) -> bool {
    let name =
        net::getsockname(own).ok().and_then(|name| SocketAddr::try_from(name).ok()).map(Endpoint::from);
    name.is_some_and(|name| name.is_unbound() && name.ipv6 == destination.ipv6)
        && sockopt::socket_protocol(own) == Ok(Some(ipproto::TCP))
}

/// A copy of the descriptor, or its place in an epoll set, would stay with the old socket.
fn is_unentangled(trap: &Trap, own: &OwnedFd) -> bool {
    let is_alone = || {
        let (inode, process) = (process::inode(own)?, trap.process);
        let uses = process.uses_of(inode).filter(|uses| !uses.is_partial && uses.registrations.is_empty())?;
        Some(uses.descriptors == 1 && !process.shares_with_kin(trap.call.thread, trap.descriptor(), inode))
    };
    trap.process.is_go || is_alone() == Some(true)
}

/// Sends the SYN without waiting, and leaves the socket with `flags`.
fn begin(socket: &OwnedFd, destination: Endpoint, flags: OFlags) -> Result<(), Errno> {
    fcntl_setfl(socket, flags | OFlags::NONBLOCK)?;
    let result = net::connect(socket, &SocketAddr::from(destination));
    if !flags.contains(OFlags::NONBLOCK) {
        fcntl_setfl(socket, flags)?;
    }
    result
}

/// A blocking call continues, and waits in the kernel for the handshake with its own signals and timeout.
fn conclude(begun: Result<(), Errno>, flags: OFlags) -> Outcome {
    Outcome::Answer(match begun {
        Err(errno) if errno != Errno::INPROGRESS || flags.contains(OFlags::NONBLOCK) => Verdict::Fail(errno),
        _ => Verdict::Continue,
    })
}

fn refusal(result: Result<(), Errno>) -> Option<Refusal> {
    Refusal::from_errno(result.err()?.raw_os_error())
}

fn swap(trap: &Trap, replacement: &OwnedFd) -> Option<()> {
    trap.filter.swap(&trap.call, replacement.as_fd(), trap.process.closes_on_exec(trap.descriptor())?).ok()
}

/// Linux lets a socket dial again after a failure. If it is a host socket by now, the guard may refuse.
fn connect_again(trap: &Trap, spent: &OwnedFd, destination: Endpoint) -> Option<Outcome> {
    TcpInfo::of(spent).ok().filter(TcpInfo::is_closed)?;
    trap.lane.mint.guard.tag_of(spent).filter(|tag| tag.role == Role::CLIENT)?;
    let flags = fcntl_getfl(spent).ok()?;
    let result = begin(spent, destination, flags);
    if refusal(result).is_none() && result != Err(Errno::DQUOT) {
        return Some(conclude(result, flags));
    }
    let return_to_pod = || {
        let own = trap.lane.pod_socket(destination.ipv6)?;
        let [from, to] = [spent, &own].map(|socket| Borrowed(socket.as_fd()));
        Options::that_differ(from, to).copy(from, to);
        fcntl_setfl(&own, flags).ok()?;
        swap(trap, &own)
    };
    Some(Outcome::Answer(return_to_pod().map_or(Verdict::Fail(Errno::NOBUFS), |()| Verdict::Continue)))
}
