//! `connect`: put a host socket in the place of the program's, if the guard lets it through.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use hostlane_ebpf::guard::{self, records::Role};
use hostlane_kernel::socket::{self, Borrowed, TcpInfo};
use hostlane_supervisor::Outcome;
use hostlane_supervisor::connect::Dial;
use hostlane_wire::connect::{self, Connect, LEVEL_SWAP, is_refusal};
use hostlane_wire::options::{Options, Socket};
use rustix::io::Errno;

use super::Trap;

/// `None` is the overlay, and leaves the program's socket as it was.
pub fn serve(trap: &Trap) -> Option<Outcome> {
    let dial = Dial::read(trap)?;
    let own_netns = Borrowed(dial.own.as_fd()).netns_cookie()?;
    let Some(hints) = trap.lane.hints().filter(|hints| hints.netns_cookie() == own_netns) else {
        return connect_again(trap, dial);
    };
    let trapped = Trapped { trap, dial: &dial, must_wait: Cell::new(false) };
    match connect::begin(&trapped, hints, dial.destination) {
        Some(spare) => dial.swap(&spare).map(|()| dial.conclude(Err(Errno::INPROGRESS))),
        None => trapped.must_wait.get().then_some(Outcome::MustWait),
    }
}

struct Trapped<'a> {
    trap: &'a Trap<'a>,
    dial: &'a Dial<'a>,
    /// The router has to be asked, and this thread may not wait for it.
    must_wait: Cell<bool>,
}

impl Connect for Trapped<'_> {
    type Spare = OwnedFd;

    fn second(&self) -> u64 {
        guard::now().as_secs()
    }

    fn socket(&self) -> Option<(impl Socket, Options)> {
        Some((Borrowed(self.dial.own.as_fd()), self.dial.options(self.trap.lane)?))
    }

    fn is_swappable(&self) -> bool {
        !self.dial.raises_signals()
    }

    fn dial(&self) -> bool {
        let (lane, may_wait) = (self.trap.lane, self.trap.may_wait);
        self.must_wait.set(!may_wait && !lane.router_is_away());
        may_wait && lane.dial(self.dial.destination)
    }

    fn spare(&self, options: Options) -> Option<OwnedFd> {
        let (own, spare) = (&self.dial.own, self.trap.lane.factory.spare(self.dial.destination.ipv6)?);
        options.copy(Borrowed(own.as_fd()), Borrowed(spare.as_fd()))?;
        // The program has one descriptor of it, and the keeper another.
        let swap = [own.as_raw_fd(), spare.as_raw_fd(), 2, 0];
        socket::set_option(&spare, LEVEL_SWAP, 0, swap).ok().map(|()| spare)
    }

    fn connect(&self, spare: &OwnedFd) -> Result<(), i32> {
        self.dial.begin(spare, self.dial.destination).map_err(Errno::raw_os_error)
    }
}

/// If the program dials again from a host socket, the guard may refuse.
fn connect_again(trap: &Trap, mut dial: Dial) -> Option<Outcome> {
    TcpInfo::of(&dial.own).ok().filter(TcpInfo::is_closed)?;
    trap.lane.factory.guard.tag_of(&dial.own).filter(|tag| tag.role == Role::CLIENT)?;
    match dial.begin(&dial.own, dial.destination) {
        Err(errno) if is_refusal(errno.raw_os_error()) => dial.return_to(trap.lane).err(),
        result => Some(dial.conclude(result)),
    }
}
