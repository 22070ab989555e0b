//! Who accepts from a companion: the program itself, or the keeper, which then rings a doorbell.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hostlane_ebpf::guard::Guard;
use hostlane_ebpf::guard::records::Slot;
use hostlane_kernel::socket::TcpInfo;
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with, sockopt};

use crate::doorbell::Doorbells;
use crate::poller::Poller;
use crate::short_connections::ShortConnections;

/// How long connections may wait while a program that accepts directly takes none.
const TIMEOUT: Duration = Duration::from_millis(20);
/// After this many takeovers in a row, the program has evidently stopped accepting directly.
const MAX_TAKEOVERS: u8 = 3;
/// Leaves the thread free to answer claims during a burst.
const MAX_RINGS_AT_ONCE: usize = 16;

pub struct Companion {
    slot: Slot,
    pub socket: Arc<OwnedFd>,
    pub cookie: u64,
    direct: bool,
    takeovers: u8,
    short_connections: ShortConnections,
    /// Until the router has been told.
    pub found_short_lived: bool,
    /// While set, the companion is looked at by the clock, so that a busy one does not wake this thread
    /// for every connection.
    watch: Option<Watch>,
}

struct Watch {
    due: Instant,
    progress: Progress,
}

#[derive(Clone, Copy, PartialEq)]
struct Progress {
    accepted: u64,
    waiting: u32,
}

impl Companion {
    pub fn new(slot: Slot, socket: Arc<OwnedFd>) -> Self {
        let cookie = sockopt::socket_cookie(&socket).unwrap_or(0);
        Self {
            slot,
            socket,
            cookie,
            direct: false,
            takeovers: 0,
            short_connections: ShortConnections::default(),
            found_short_lived: false,
            watch: None,
        }
    }

    pub fn leave_to_program(&mut self) {
        (self.direct, self.takeovers) = (true, 0);
    }

    pub fn is_watched(&self) -> bool {
        self.watch.is_some()
    }

    /// Whether connections may be waiting for a doorbell to be answered.
    pub fn is_held_back(&self) -> bool {
        self.is_watched() && !self.direct
    }

    pub fn on_ready(&mut self, guard: &Guard, poller: &Poller, doorbells: &mut Doorbells) {
        if !self.direct && self.ring(guard, doorbells) {
            poller.rearm(&self.socket, self.slot);
        } else {
            self.watch = Some(Watch { due: Instant::now() + TIMEOUT, progress: self.progress(guard) });
        }
    }

    pub fn on_tick(&mut self, now: Instant, guard: &Guard, poller: &Poller, doorbells: &mut Doorbells) {
        let Some(watch) = self.watch.take_if(|watch| watch.due <= now) else { return };
        let (before, mut progress) = (watch.progress, self.progress(guard));
        if self.direct && progress.accepted != before.accepted {
            self.takeovers = 0;
        } else if self.direct && before.waiting > 0 {
            self.takeovers += 1;
            self.direct = self.takeovers < MAX_TAKEOVERS;
            self.ring(guard, doorbells);
            progress = self.progress(guard);
        } else if !self.direct || progress.waiting == 0 {
            return poller.rearm(&self.socket, self.slot);
        }
        self.watch = Some(Watch { due: now + TIMEOUT, progress });
    }

    /// `false` if connections may be waiting that cannot be taken just now.
    fn ring(&mut self, guard: &Guard, doorbells: &mut Doorbells) -> bool {
        for _ in 0..MAX_RINGS_AT_ONCE {
            if doorbells
                .is_full(self.slot, || TcpInfo::of(&self.socket).map_or(0, |info| info.backlog as usize))
            {
                return false;
            }
            match accept_with(&self.socket, SocketFlags::CLOEXEC) {
                Ok(host) => {
                    doorbells.ring(guard, host);
                    self.found_short_lived |= self
                        .short_connections
                        .rang(|| guard.accept_counts.get(&self.slot).unwrap_or_default());
                }
                Err(Errno::CONNABORTED | Errno::INTR) => {}
                Err(error) => return error == Errno::AGAIN,
            }
        }
        true
    }

    fn progress(&self, guard: &Guard) -> Progress {
        let arrived = guard.accept_counts.get(&self.slot).unwrap_or_default().arrived;
        let waiting = TcpInfo::of(&self.socket).map_or(0, |info| info.queued);
        Progress { accepted: arrived.wrapping_sub(waiting.into()), waiting }
    }
}
