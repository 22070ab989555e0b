//! Who accepts from a companion: the program itself, or the keeper, which then rings a doorbell.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hostlane_ebpf::guard::Guard;
use hostlane_ebpf::guard::records::Seat;
use hostlane_kernel::socket::TcpInfo;
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with, sockopt};

use crate::brevity::Brevity;
use crate::doorbell::Doorbells;
use crate::poller::Poller;

/// How long connections may wait while a program that accepts directly takes none.
const PATIENCE: Duration = Duration::from_millis(20);
/// After this many rescues in a row, the program has evidently stopped accepting directly.
const MAX_RESCUES: u8 = 3;
/// Leaves the thread free to answer claims during a burst.
const MAX_RINGS_AT_ONCE: usize = 16;

pub struct Companion {
    seat: Seat,
    pub socket: Arc<OwnedFd>,
    pub cookie: u64,
    direct: bool,
    rescues: u8,
    brevity: Brevity,
    /// Until the router has been told.
    pub found_brief: bool,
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
    pub fn new(seat: Seat, socket: Arc<OwnedFd>) -> Self {
        let cookie = sockopt::socket_cookie(&socket).unwrap_or(0);
        Self {
            seat,
            socket,
            cookie,
            direct: false,
            rescues: 0,
            brevity: Brevity::default(),
            found_brief: false,
            watch: None,
        }
    }

    pub fn leave_to_program(&mut self) {
        (self.direct, self.rescues) = (true, 0);
    }

    pub fn is_watched(&self) -> bool {
        self.watch.is_some()
    }

    pub fn on_ready(&mut self, guard: &Guard, poller: &Poller, doorbells: &mut Doorbells) {
        if !self.direct && self.ring(guard, doorbells) {
            poller.rearm(&self.socket, self.seat);
        } else {
            self.watch = Some(Watch { due: Instant::now() + PATIENCE, progress: self.progress(guard) });
        }
    }

    pub fn on_tick(&mut self, now: Instant, guard: &Guard, poller: &Poller, doorbells: &mut Doorbells) {
        let Some(watch) = self.watch.take_if(|watch| watch.due <= now) else { return };
        let (before, mut progress) = (watch.progress, self.progress(guard));
        if self.direct && progress.accepted != before.accepted {
            self.rescues = 0;
        } else if self.direct && before.waiting > 0 {
            self.rescues += 1;
            self.direct = self.rescues < MAX_RESCUES;
            self.ring(guard, doorbells);
            progress = self.progress(guard);
        } else if !self.direct || progress.waiting == 0 {
            return poller.rearm(&self.socket, self.seat);
        }
        self.watch = Some(Watch { due: now + PATIENCE, progress });
    }

    /// `false` if connections may be waiting that cannot be taken just now.
    fn ring(&mut self, guard: &Guard, doorbells: &mut Doorbells) -> bool {
        for _ in 0..MAX_RINGS_AT_ONCE {
            if doorbells.is_full() {
                return false;
            }
            match accept_with(&self.socket, SocketFlags::CLOEXEC) {
                Ok(host) => {
                    doorbells.ring(guard, host);
                    self.found_brief |=
                        self.brevity.rang(|| guard.arrivals.get(&self.seat).unwrap_or_default());
                }
                Err(Errno::CONNABORTED | Errno::INTR) => {}
                Err(error) => return error == Errno::AGAIN,
            }
        }
        true
    }

    fn progress(&self, guard: &Guard) -> Progress {
        let arrived = guard.arrivals.get(&self.seat).unwrap_or_default().arrived;
        let waiting = TcpInfo::of(&self.socket).map_or(0, |info| info.queued);
        Progress { accepted: arrived.wrapping_sub(waiting.into()), waiting }
    }
}
