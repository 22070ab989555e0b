//! The steps of a trapped `accept`.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use hostlane_kernel::seccomp::Verdict;
use hostlane_wire::address::Endpoint;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, SocketFlags};

use crate::{Outcome, Trap, process};

/// A thread whose call is in hand may hear no signal, so one that blocks is checked for them this often.
const SIGNAL_CHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 25_000_000 };

pub struct Connection {
    pub socket: OwnedFd,
    pub peer: Endpoint,
}

/// The inodes of the listeners at which a thread is between seeing a connection and taking it.
#[derive(Default)]
pub struct Turns(Mutex<HashSet<u64>>);

impl Turns {
    /// A thread whose call was left to the kernel can take the connection first. If the listener `blocks`, this one
    /// then waits for the next, so it must hold no lock.
    pub fn accept(&self, listener: &OwnedFd, blocks: bool) -> Result<Connection, Errno> {
        if !blocks {
            return accept(listener);
        }
        let inode =
            process::inode(listener).filter(|inode| self.0.lock().insert(*inode)).ok_or(Errno::AGAIN)?;
        let is_ready = poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
        let connection = if is_ready { accept(listener) } else { Err(Errno::AGAIN) };
        self.0.lock().remove(&inode);
        connection
    }
}

impl Trap<'_> {
    /// `None` if the kernel would refuse them.
    pub fn accept_flags(&self) -> Option<i32> {
        let flags = if self.call.number == libc::SYS_accept4 { self.call.arguments[3] as i32 } else { 0 };
        (flags & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) == 0).then_some(flags)
    }

    /// The connection must be dropped before an [`Outcome::Answer`] is given.
    pub fn deliver(&self, connection: &Connection) -> Result<Outcome, Errno> {
        let (flags, socket) = (self.accept_flags().ok_or(Errno::INVAL)?, connection.socket.as_fd());
        self.write_peer(connection.peer)?;
        ioctl_fionbio(socket, flags & libc::SOCK_NONBLOCK != 0)?;
        let close_on_exec = flags & libc::SOCK_CLOEXEC != 0;
        // Answering in the same step is quicker, but the copy here then outlives the answer. That would
        // keep the socket in the epoll set of a program that, unlike Go, closes it without unregistering.
        match self.process.is_go {
            true => self.filter.answer_with(&self.call, socket, close_on_exec).map(|()| Outcome::Answered),
            false => self
                .filter
                .give(&self.call, socket, close_on_exec)
                .map(|it| Outcome::Answer(Verdict::Return(it))),
        }
    }

    /// If the `accept` asks for it.
    pub fn write_peer(&self, peer: Endpoint) -> Result<(), Errno> {
        if self.call.arguments[1] == 0 { Ok(()) } else { self.write_address(peer) }
    }

    /// Into the buffer of an `accept`, a `getsockname` or a `getpeername`.
    pub fn write_address(&self, name: Endpoint) -> Result<(), Errno> {
        let [_, address, length, _] = self.call.arguments;
        let (mut room, (bytes, size)) = ([0; size_of::<libc::socklen_t>()], name.encode());
        self.process.read(length, &mut room).ok_or(Errno::FAULT)?;
        let room = usize::try_from(i32::from_ne_bytes(room)).map_err(|_| Errno::INVAL)?;
        // Under a runtime's filter, a signal can end the call, and the buffer's life with it.
        if !self.filter.still_waits(&self.call) {
            return Err(Errno::INTR);
        }
        self.process.write(address, &bytes[..size.min(room)]).ok_or(Errno::FAULT)?;
        self.process.write(length, &(size as u32).to_ne_bytes()).ok_or(Errno::FAULT)
    }

    /// Waits a moment. `None` when the kernel should have the call, which it then interrupts or restarts as usual.
    pub fn await_connection(&self, listener: &OwnedFd, other: Option<&OwnedFd>) -> Option<()> {
        let sources = [
            self.process.handle(),
            self.retired.as_fd(),
            listener.as_fd(),
            other.unwrap_or(listener).as_fd(),
        ];
        let mut entries = sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
        poll(&mut entries, Some(&SIGNAL_CHECK)).ok()?;
        match entries.map(|entry| entry.revents()) {
            [ended, retired, ..] if !(ended | retired).is_empty() || !self.filter.still_waits(&self.call) => {
                None
            }
            [.., PollFlags::IN, _] | [.., PollFlags::IN] => Some(()),
            [.., own, other] => {
                ((own | other).is_empty() && !process::is_signalled(self.call.thread)).then_some(())
            }
        }
    }
}

/// Whether a call that began then should go on waiting.
pub fn is_in_time(listener: &OwnedFd, began: Instant) -> bool {
    sockopt::socket_timeout(listener, Timeout::Recv)
        .ok()
        .flatten()
        .is_none_or(|limit| began.elapsed() < limit)
}

pub fn accept(listener: &OwnedFd) -> Result<Connection, Errno> {
    let (socket, peer) = net::acceptfrom_with(listener, SocketFlags::CLOEXEC)?;
    Ok(Connection { socket, peer: SocketAddr::try_from(peer.ok_or(Errno::CONNABORTED)?)?.into() })
}
