//! Descriptors that the shim keeps open, out of the program's way.

use core::ffi::c_int;
use core::mem;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::sys::{self, Fd};

/// Past every number that `select` can name.
const PREFERRED: c_int = libc::FD_SETSIZE as c_int;
const HEADROOM: c_int = 64;
/// A process with a lower limit would miss what the shim kept.
const LOWEST_LIMIT: c_int = 256;
const NUMBER_BITS: u32 = 24;

/// A descriptor's number and the low bits of its socket's cookie, in one word so that they change together.
pub struct Hidden(AtomicU64);

impl Hidden {
    pub const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// The number, which the program may since have closed or reused.
    pub fn unchecked(&self) -> Option<Fd> {
        number(self.0.load(Relaxed))
    }

    pub fn get(&self) -> Option<Fd> {
        confirm(self.0.load(Relaxed))
    }

    /// Keeps a copy of `socket`, unless another thread has just kept one.
    pub fn keep(&self, socket: Fd) -> Option<Fd> {
        let before = self.0.load(Relaxed);
        let limit = sys::descriptor_limit();
        if limit < LOWEST_LIMIT || confirm(before).is_some() {
            return None;
        }
        let copy = socket.duplicate_from(PREFERRED.min(limit - HEADROOM)).ok()?;
        let fd = *copy;
        self.0.compare_exchange(before, pack(fd)?, Relaxed, Relaxed).ok()?;
        mem::forget(copy);
        Some(fd)
    }

    /// Gives up the descriptor, for the caller to close.
    pub fn take(&self) -> Option<Fd> {
        confirm(self.0.swap(0, Relaxed))
    }
}

fn pack(fd: Fd) -> Option<u64> {
    (fd.0 >> NUMBER_BITS == 0).then_some(fd.cookie()? << NUMBER_BITS | fd.0 as u64)
}

fn number(word: u64) -> Option<Fd> {
    (word != 0).then_some(Fd((word % (1 << NUMBER_BITS)) as c_int))
}

fn confirm(word: u64) -> Option<Fd> {
    number(word).filter(|&fd| pack(fd) == Some(word))
}
