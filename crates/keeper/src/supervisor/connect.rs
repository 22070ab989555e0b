//! `connect`: put a host socket in the place of the program's, if the guard lets it through.
//!
//! The address is read once, and the guard judges the kernel's copy of what was read. A program that
//! rewrites it meanwhile changes only where its own socket goes on the overlay, under the same policy.

use std::cell::Cell;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use hostlane_ebpf::guard::{self, records::Role};
use hostlane_kernel::seccomp::Verdict;
use hostlane_kernel::socket::{self, Borrowed, TcpInfo};
use hostlane_wire::address::Endpoint;
use hostlane_wire::connect::{self, Connect, LEVEL_SWAP, is_refusal};
use hostlane_wire::options::{Options, Socket};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::Errno;
use rustix::net::{self, ipproto, sockopt};

use super::accept::name_of;
use super::{Outcome, Trap};

/// `None` is the overlay, and leaves the program's socket as it was.
pub fn serve(trap: &Trap) -> Option<Outcome> {
    let (destination, own) = (destination(trap)?, trap.process.copy_of(trap.descriptor())?);
    let (own_netns, flags) = (Borrowed(own.as_fd()).netns_cookie()?, fcntl_getfl(&own).ok()?);
    let Some(hints) = trap.lane.hints().filter(|hints| hints.netns_cookie() == own_netns) else {
        return connect_again(trap, &own, destination, flags);
    };
    let trapped = Trapped { trap, own, destination, flags, must_wait: Cell::new(false) };
    match connect::begin(&trapped, hints, destination) {
        Some(spare) => swap(trap, &spare).map(|()| conclude(Err(Errno::INPROGRESS), flags)),
        None => trapped.must_wait.get().then_some(Outcome::MustWait),
    }
}

struct Trapped<'a> {
    trap: &'a Trap<'a>,
    own: OwnedFd,
    destination: Endpoint,
    flags: OFlags,
    /// The router has to be asked, and this thread may not wait for it.
    must_wait: Cell<bool>,
}

impl Connect for Trapped<'_> {
    type Spare = OwnedFd;

    fn second(&self) -> u64 {
        guard::now().as_secs()
    }

    fn socket(&self) -> Option<(impl Socket, Options)> {
        name_of(&self.own).filter(|name| name.is_unbound() && name.ipv6 == self.destination.ipv6)?;
        sockopt::socket_protocol(&self.own).ok().filter(|protocol| *protocol == Some(ipproto::TCP))?;
        Some((Borrowed(self.own.as_fd()), self.trap.lane.options_set_on(&self.own, self.destination.ipv6)?))
    }

    fn is_swappable(&self) -> bool {
        !self.flags.contains(OFlags::ASYNC) && !socket::has_owner(&self.own)
    }

    fn dial(&self) -> bool {
        let Trap { lane, may_wait, .. } = *self.trap;
        self.must_wait.set(!may_wait && !lane.router_is_away());
        may_wait && lane.dial(self.destination)
    }

    fn spare(&self, options: Options) -> Option<OwnedFd> {
        let spare = self.trap.lane.factory.spare(self.destination.ipv6)?;
        options.copy(Borrowed(self.own.as_fd()), Borrowed(spare.as_fd()))?;
        // The program has one descriptor of it, and the keeper another.
        let swap = [self.own.as_raw_fd(), spare.as_raw_fd(), 2, 0];
        socket::set_option(&spare, LEVEL_SWAP, 0, swap).ok().map(|()| spare)
    }

    fn connect(&self, spare: &OwnedFd) -> Result<(), i32> {
        begin(spare, self.destination, self.flags).map_err(Errno::raw_os_error)
    }
}

fn destination(trap: &Trap) -> Option<Endpoint> {
    let [_, address, length, _] = trap.call.arguments;
    let mut bytes = [0; size_of::<libc::sockaddr_storage>()];
    let bytes = bytes.get_mut(..length as u32 as usize)?;
    trap.process.read(address, bytes)?;
    Endpoint::parse(bytes)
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

fn swap(trap: &Trap, replacement: &OwnedFd) -> Option<()> {
    trap.filter.swap(&trap.call, replacement.as_fd(), trap.process.closes_on_exec(trap.descriptor())?).ok()
}

/// Linux lets a socket dial again after a failure. If it is a host socket by now, the guard may refuse.
fn connect_again(trap: &Trap, spent: &OwnedFd, destination: Endpoint, flags: OFlags) -> Option<Outcome> {
    TcpInfo::of(spent).ok().filter(TcpInfo::is_closed)?;
    trap.lane.factory.guard.tag_of(spent).filter(|tag| tag.role == Role::CLIENT)?;
    let result = begin(spent, destination, flags);
    if !result.is_err_and(|errno| is_refusal(errno.raw_os_error())) {
        return Some(conclude(result, flags));
    }
    let return_to_pod = || {
        let own = trap.lane.pod_socket(destination.ipv6)?;
        Options::align(Borrowed(spent.as_fd()), Borrowed(own.as_fd()));
        fcntl_setfl(&own, flags).ok()?;
        swap(trap, &own)
    };
    Some(Outcome::Answer(return_to_pod().map_or(Verdict::Fail(Errno::NOBUFS), |()| Verdict::Continue)))
}
