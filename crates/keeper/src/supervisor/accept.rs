//! `accept`: take a connection from the companion or the pod's own listener, and hand it to the program.
//!
//! The call is not left to the kernel even when nothing waits, since it could then take a doorbell unseen.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hostlane_kernel::seccomp::Verdict;
use hostlane_kernel::socket::{self, Borrowed, TcpInfo};
use hostlane_supervisor::Outcome;
use hostlane_supervisor::accept::{Connection, Turns, accept, is_in_time};
use hostlane_supervisor::process::{self, Process};
use hostlane_supervisor::sockets::{OwnNetwork, is_tcp, name_of};
use hostlane_wire::DOORBELL_MARK;
use hostlane_wire::keeper::Request;
use hostlane_wire::options::{Options, Socket};
use parking_lot::Mutex;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;
use rustix::net::{self, sockopt};

use super::Trap;

const MAX_LISTENERS: usize = 512;
/// A connection that came by the overlay may mean that the companion is missing, so the router is asked again.
const ASK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Listeners {
    /// By process, descriptor and inode.
    known: Mutex<HashMap<(u32, i32, u64), Arc<Listener>>>,
    turns: Turns,
}

struct Listener {
    process: Arc<Process>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    companion: Option<Arc<OwnedFd>>,
    /// Whether the companion is in the program's epoll set. `None` until that has been tried.
    is_in_epoll: Option<bool>,
    /// The keeper has been told to stop ringing, and has not rung since.
    is_direct: bool,
    /// The lane will never reach this listener.
    is_unreachable: bool,
    asked: Option<Instant>,
    in_doubt: bool,
    companion_is_next: bool,
    /// Those that the program had no room for.
    undelivered: Vec<Connection>,
}

impl Listeners {
    pub fn is_empty(&self) -> bool {
        self.known.lock().is_empty()
    }

    pub fn forget_closed(&self) {
        self.known
            .lock()
            .retain(|&(_, descriptor, inode), listener| listener.process.holds(descriptor, inode));
    }

    /// Opens the companion now, or clients that come before the first `accept` would stay on the overlay.
    /// The call then continues, and the kernel gives its own answer.
    pub(super) fn listen(&self, trap: &Trap) -> Option<Outcome> {
        let own = trap.socket()?;
        let is_pods = Borrowed(own.as_fd()).netns_cookie()? == trap.lane.hints()?.netns_cookie();
        if !is_pods || name_of(&own).is_none() {
            return None;
        }
        if !trap.may_wait {
            return Some(Outcome::MustWait);
        }
        if !trap.lane.router_is_away() {
            net::listen(&own, trap.call.arguments[1] as i32).ok()?;
            self.find(trap, &own)?.attach(trap, &own);
        }
        if trap.lane.router_is_away() {
            trap.lane.ask_keeper(Request::Unlisted);
        }
        None
    }

    pub(super) fn accept(&self, trap: &Trap) -> Option<Outcome> {
        let own = trap.socket()?;
        let listener = trap.accept_flags().and_then(|_| self.find(trap, &own))?;
        // `setsockopt` is not trapped, so this is where a key or a filter that came after `listen` shows.
        let is_foreign = Borrowed(own.as_fd()).attached_bytes() > 0;
        if listener.state.lock().should_ask(is_foreign) && !trap.lane.router_is_away() {
            if !trap.may_wait {
                return Some(Outcome::MustWait);
            }
            listener.attach(trap, &own);
        }
        if is_foreign || listener.state.lock().is_unreachable {
            return None;
        }
        let blocks = !fcntl_getfl(&own).ok()?.contains(OFlags::NONBLOCK);
        if blocks && !trap.may_wait {
            return Some(Outcome::MustWait);
        }
        let began = Instant::now();
        loop {
            let accept_in_pod = || self.turns.accept(&own, blocks);
            match listener.take(trap, &own, accept_in_pod) {
                Ok(connection) => {
                    inherit_options(trap, &own, &connection.socket);
                    // The program may close the listener and bind again as soon as it has its answer.
                    drop(own);
                    return Some(listener.deliver(trap, connection));
                }
                Err(Errno::AGAIN) if blocks && is_in_time(&own, began) => {}
                Err(Errno::AGAIN) => return Some(Outcome::Answer(Verdict::Fail(Errno::AGAIN))),
                Err(_) => return None,
            }
            listener.wait(trap, &own)?;
        }
    }

    fn find(&self, trap: &Trap, own: &OwnedFd) -> Option<Arc<Listener>> {
        let key = (trap.process.id, trap.descriptor(), process::inode(own)?);
        let mut known = self.known.lock();
        if !known.contains_key(&key) {
            let listens = is_tcp(own) && TcpInfo::of(own).ok()?.is_listening();
            if listens && known.len() < MAX_LISTENERS {
                known.insert(
                    key,
                    Arc::new(Listener { process: trap.process.clone(), state: Mutex::default() }),
                );
            }
        }
        known.get(&key).cloned()
    }
}

impl State {
    fn should_ask(&self, is_foreign: bool) -> bool {
        (is_foreign && !self.is_unreachable)
            || self.asked.is_none_or(|asked| self.in_doubt && asked.elapsed() >= ASK_INTERVAL)
    }
}

impl Listener {
    fn attach(&self, trap: &Trap, own: &OwnedFd) {
        let options = name_of(own).and_then(|name| trap.lane.options_set_on(own, name.ipv6));
        let answer = options.and_then(|options| trap.lane.listen(own, !options.suit_a_listener()));
        let state = &mut *self.state.lock();
        (state.asked, state.in_doubt) = (Some(Instant::now()), false);
        let Some((reply, companion)) = answer else { return };
        state.is_unreachable = !reply.opened && !reply.retry;

        let cookie = |socket: &OwnedFd| sockopt::socket_cookie(socket).ok();
        let held = state.companion.as_deref().and_then(cookie);
        let Some(companion) = companion.filter(|companion| cookie(companion) != held) else { return };
        Options::align(Borrowed(own.as_fd()), Borrowed(companion.as_fd()));
        (state.is_in_epoll, state.is_direct) = (None, false);
        state.companion = Some(Arc::new(companion));
    }

    fn take(
        &self,
        trap: &Trap,
        own: &OwnedFd,
        accept_in_pod: impl Fn() -> Result<Connection, Errno>,
    ) -> Result<Connection, Errno> {
        let mut locked = self.state.lock();
        let state = &mut *locked;
        if let Some(connection) = state.undelivered.pop() {
            return Ok(connection);
        }
        if let Some(companion) = &state.companion
            && *state.is_in_epoll.get_or_insert_with(|| epoll_copy(trap.process, own, companion).is_some())
        {
            offer_direct(trap, state);
        }
        let companion = state.companion.as_deref().unwrap_or(own);
        let mut entries = [own, companion].map(|socket| PollFd::new(socket, PollFlags::IN));
        poll(&mut entries, Some(&Timespec::default()))?;
        let [in_pod, on_lane] = entries.map(|entry| !entry.revents().is_empty());
        state.companion_is_next ^= true;
        if state.companion.is_some()
            && on_lane
            && (!in_pod || state.companion_is_next)
            && let Ok(connection) = accept(companion)
        {
            return Ok(connection);
        }
        drop(locked);
        let Connection { socket, peer } = if in_pod { accept_in_pod()? } else { return Err(Errno::AGAIN) };
        if socket::option(&socket, libc::SOL_SOCKET, libc::SO_MARK).ok() != Some(DOORBELL_MARK) {
            self.state.lock().in_doubt = true;
            return Ok(Connection { socket, peer });
        }
        self.state.lock().is_direct = false;
        // Unclaimed, the doorbell is itself a working connection, which the pod's thread relays.
        let claimed = name_of(&socket).and_then(|name| trap.lane.ask_keeper(Request::claim(peer, name))?);
        Ok(Connection { socket: claimed.unwrap_or(socket), peer })
    }

    fn deliver(&self, trap: &Trap, connection: Connection) -> Outcome {
        trap.deliver(&connection).unwrap_or_else(|errno| {
            self.state.lock().undelivered.push(connection);
            Outcome::Answer(Verdict::Fail(errno))
        })
    }

    /// `None` when the kernel should have the call, which it then interrupts or restarts as usual.
    fn wait(&self, trap: &Trap, own: &OwnedFd) -> Option<()> {
        let companion = {
            let state = &mut *self.state.lock();
            offer_direct(trap, state);
            state.companion.clone()
        };
        trap.await_connection(own, companion.as_deref())
    }
}

/// The companion has the options that the listener had at `listen`, which is when Go has set them all.
fn inherit_options(trap: &Trap, own: &OwnedFd, connection: &OwnedFd) {
    if !trap.process.is_go && trap.lane.factory.guard.tag_of(connection).is_some() {
        Options::pass_on(Borrowed(own.as_fd()), Borrowed(connection.as_fd()));
    }
}

fn offer_direct(trap: &Trap, state: &mut State) {
    let Some(companion) = state.companion.as_ref().filter(|_| !state.is_direct) else { return };
    let request = sockopt::socket_cookie(companion).ok().map(|companion| Request::Direct { companion });
    state.in_doubt |= request.and_then(|request| trap.lane.ask_keeper(request)).is_none();
    state.is_direct = true;
}

/// Registers the companion beside the listener. Nothing here sees the program unregister that, and only
/// Go's runtime is known to shrug off an event for a socket that it has closed.
fn epoll_copy(process: &Process, own: &OwnedFd, companion: &OwnedFd) -> Option<()> {
    let edge = EventFlags::IN | EventFlags::ET;
    let registrations = process.is_go.then(|| process.registrations_of(process::inode(own)?))??;
    let registration =
        registrations.iter().find(|it| EventFlags::from_bits_retain(it.events).contains(edge))?;
    let added = epoll::add(
        process.copy_of(registration.epoll)?,
        companion,
        EventData::new_u64(registration.data),
        edge,
    );
    matches!(added, Ok(()) | Err(Errno::EXIST)).then_some(())
}
