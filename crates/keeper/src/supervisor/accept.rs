//! `accept`: take a connection from the companion or the pod's own listener, and hand it to the program.
//!
//! The call is not left to the kernel even when nothing waits, since it could then take a doorbell unseen.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hostlane_kernel::seccomp::Verdict;
use hostlane_kernel::socket::{self, Borrowed, TcpInfo};
use hostlane_wire::DOORBELL_MARK;
use hostlane_wire::address::Endpoint;
use hostlane_wire::keeper::Request;
use hostlane_wire::options::{Options, Socket};
use parking_lot::Mutex;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, SocketFlags, ipproto};

use super::process::{self, Process};
use super::{Outcome, Trap};

const MAX_LISTENERS: usize = 512;
/// A connection that came by the overlay may mean that the companion is missing, so the router is asked again.
const ASK_INTERVAL: Duration = Duration::from_secs(2);
/// A thread whose call is in hand hears no signal, so one that blocks is checked for them this often.
const SIGNAL_CHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 25_000_000 };

#[derive(Default)]
pub struct Listeners {
    /// By process, descriptor and inode.
    known: Mutex<HashMap<(u32, i32, u64), Arc<Listener>>>,
    /// The inodes of the listeners at which a thread is between seeing a connection and taking it.
    busy: Mutex<HashSet<u64>>,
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

struct Connection {
    socket: OwnedFd,
    peer: Endpoint,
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
        let own = trap.process.copy_of(trap.descriptor())?;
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
        let flags = if trap.call.number == libc::SYS_accept4 { trap.call.arguments[3] as i32 } else { 0 };
        let own = trap.process.copy_of(trap.descriptor())?;
        let listener =
            self.find(trap, &own).filter(|_| flags & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) == 0)?;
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
            let accept_in_pod = || if blocks { self.accept_in_turn(&own) } else { accept(&own) };
            match listener.take(trap, &own, accept_in_pod) {
                Ok(connection) => {
                    inherit_options(trap, &own, &connection.socket);
                    // The program may close the listener and bind again as soon as it has its answer.
                    drop(own);
                    return Some(listener.deliver(trap, connection, flags));
                }
                Err(Errno::AGAIN) if blocks && is_in_time(&own, began) => {}
                Err(Errno::AGAIN) => return Some(Outcome::Answer(Verdict::Fail(Errno::AGAIN))),
                Err(_) => return None,
            }
            listener.wait(trap, &own)?;
        }
    }

    /// A thread whose call was left to the kernel can take the connection first. This one then blocks until
    /// the next, so it holds no lock.
    fn accept_in_turn(&self, own: &OwnedFd) -> Result<Connection, Errno> {
        let inode =
            process::inode(own).filter(|inode| self.busy.lock().insert(*inode)).ok_or(Errno::AGAIN)?;
        let is_ready = poll(&mut [PollFd::new(own, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
        let connection = if is_ready { accept(own) } else { Err(Errno::AGAIN) };
        self.busy.lock().remove(&inode);
        connection
    }

    fn find(&self, trap: &Trap, own: &OwnedFd) -> Option<Arc<Listener>> {
        let key = (trap.process.id, trap.descriptor(), process::inode(own)?);
        let mut known = self.known.lock();
        if !known.contains_key(&key) {
            let listens = sockopt::socket_protocol(own) == Ok(Some(ipproto::TCP))
                && TcpInfo::of(own).ok()?.is_listening();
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

    fn deliver(&self, trap: &Trap, connection: Connection, flags: i32) -> Outcome {
        let delivered = write_peer(trap, connection.peer).and_then(|()| {
            ioctl_fionbio(&connection.socket, flags & libc::SOCK_NONBLOCK != 0)?;
            let (socket, close_on_exec) = (connection.socket.as_fd(), flags & libc::SOCK_CLOEXEC != 0);
            // Answering in the same step is quicker, but the copy here then outlives the answer. That would
            // keep the socket in the epoll set of a program that, unlike Go, closes it without unregistering.
            match trap.process.is_go {
                true => {
                    trap.filter.answer_with(&trap.call, socket, close_on_exec).map(|()| Outcome::Answered)
                }
                false => trap
                    .filter
                    .give(&trap.call, socket, close_on_exec)
                    .map(|number| Outcome::Answer(Verdict::Return(number))),
            }
        });
        delivered.unwrap_or_else(|errno| {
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
        let sources = [
            trap.process.handle(),
            trap.retired.as_fd(),
            own.as_fd(),
            companion.as_deref().unwrap_or(own).as_fd(),
        ];
        let mut entries = sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
        poll(&mut entries, Some(&SIGNAL_CHECK)).ok()?;
        match entries.map(|entry| entry.revents()) {
            [ended, retired, ..] if !(ended | retired).is_empty() => None,
            [.., PollFlags::IN, _] | [.., PollFlags::IN] => Some(()),
            [.., own, companion] => {
                ((own | companion).is_empty() && !process::is_signalled(trap.call.thread)).then_some(())
            }
        }
    }
}

/// The companion has the options that the listener had at `listen`, which is when Go has set them all.
fn inherit_options(trap: &Trap, own: &OwnedFd, connection: &OwnedFd) {
    if !trap.process.is_go && trap.lane.factory.guard.tag_of(connection).is_some() {
        Options::pass_on(Borrowed(own.as_fd()), Borrowed(connection.as_fd()));
    }
}

/// Whether a call that began then should go on waiting.
fn is_in_time(own: &OwnedFd, began: Instant) -> bool {
    sockopt::socket_timeout(own, Timeout::Recv).ok().flatten().is_none_or(|limit| began.elapsed() < limit)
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

fn accept(listener: &OwnedFd) -> Result<Connection, Errno> {
    let (socket, peer) = net::acceptfrom_with(listener, SocketFlags::CLOEXEC)?;
    Ok(Connection { socket, peer: SocketAddr::try_from(peer.ok_or(Errno::CONNABORTED)?)?.into() })
}

pub fn name_of(socket: &OwnedFd) -> Option<Endpoint> {
    Some(SocketAddr::try_from(net::getsockname(socket).ok()?).ok()?.into())
}

fn write_peer(trap: &Trap, peer: Endpoint) -> Result<(), Errno> {
    let [_, address, length, _] = trap.call.arguments;
    if address == 0 {
        return Ok(());
    }
    let (mut room, (bytes, size)) = ([0; size_of::<libc::socklen_t>()], peer.encode());
    trap.process.read(length, &mut room).ok_or(Errno::FAULT)?;
    let room = usize::try_from(i32::from_ne_bytes(room)).map_err(|_| Errno::INVAL)?;
    trap.process.write(address, &bytes[..size.min(room)]).ok_or(Errno::FAULT)?;
    trap.process.write(length, &(size as u32).to_ne_bytes()).ok_or(Errno::FAULT)
}
