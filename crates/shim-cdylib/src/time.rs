//! The monotonic clock, in milliseconds.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::sys::{self, Errno, Fd};

const PAUSE: u64 = 1000;

pub fn now() -> u64 {
    let mut time = [0u64; 2];
    let arguments = [libc::CLOCK_MONOTONIC as usize, sys::output(&mut time)];
    // SAFETY: the array is laid out as a timespec.
    let _ = unsafe { sys::call(libc::SYS_clock_gettime, arguments) };
    time[0] * 1000 + time[1] / 1_000_000
}

#[derive(Clone, Copy)]
pub struct Deadline(u64);

impl Deadline {
    pub fn after(milliseconds: u64) -> Self {
        Self(now() + milliseconds)
    }

    /// Waits, through any signals, for `fd` to be readable. `None` if it is too late.
    pub fn wait_for(self, fd: Fd) -> Option<()> {
        loop {
            match sys::poll([fd], self.0.checked_sub(now())?) {
                Err(Errno(libc::EINTR)) => {}
                Ok([0]) | Err(_) => return None,
                Ok(_) => return Some(()),
            }
        }
    }
}

/// Keeps something that failed from being tried again for a second.
pub struct Backoff {
    until: AtomicU64,
}

impl Backoff {
    pub const fn new() -> Self {
        Self { until: AtomicU64::new(0) }
    }

    pub fn start(&self) {
        self.until.store(now() + PAUSE, Relaxed);
    }

    pub fn clear(&self) {
        self.until.store(0, Relaxed);
    }

    /// Reads the clock only after a failure.
    pub fn is_active(&self) -> bool {
        let until = self.until.load(Relaxed);
        until != 0 && (now() < until || self.until.compare_exchange(until, 0, Relaxed, Relaxed).is_err())
    }

    /// Says yes to one caller a second. Unlike a lock, it frees itself in a child of `fork`.
    pub fn take_turn(&self) -> bool {
        let now = now();
        self.until.fetch_update(Relaxed, Relaxed, |until| (until <= now).then_some(now + PAUSE)).is_ok()
    }
}
