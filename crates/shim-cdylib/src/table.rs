//! A slot for each descriptor number, in pages that are mapped on first use and never freed.

use core::ffi::c_uint;
use core::ptr;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use core::sync::atomic::{AtomicI32, AtomicPtr, AtomicU32};

use crate::sys::{self, Fd};

const CHUNK: usize = 2048;
/// Enough for Linux's default ceiling on descriptors. Higher numbers stay on the overlay.
const CHUNKS: usize = (1 << 20) / CHUNK;

/// # Safety
/// All zeroes is a valid value of the type.
pub unsafe trait Slot: Sync + 'static {}

// SAFETY: it is an integer.
unsafe impl Slot for AtomicI32 {}

pub struct Table<T> {
    /// One past the highest number that was ever given a slot.
    end: AtomicU32,
    chunks: [AtomicPtr<[T; CHUNK]>; CHUNKS],
}

impl<T: Slot> Table<T> {
    pub const fn new() -> Self {
        Self { end: AtomicU32::new(0), chunks: [const { AtomicPtr::new(ptr::null_mut()) }; CHUNKS] }
    }

    pub fn get(&self, fd: Fd) -> Option<&'static T> {
        if fd.0 as u32 >= self.end.load(Relaxed) {
            return None;
        }
        let chunk = self.chunks.get(fd.word() / CHUNK)?.load(Acquire);
        // SAFETY: a chunk is null, or zeroed memory that stays mapped.
        Some(&unsafe { chunk.as_ref() }?[fd.word() % CHUNK])
    }

    pub fn get_or_create(&self, fd: Fd) -> Option<&'static T> {
        self.get(fd).or_else(|| {
            let chunk = self.chunks.get(fd.word() / CHUNK)?;
            if chunk.load(Acquire).is_null() {
                let size = size_of::<[T; CHUNK]>();
                let pages = sys::map_zeroed(size).ok()?;
                if chunk.compare_exchange(ptr::null_mut(), pages.cast(), AcqRel, Acquire).is_err() {
                    // SAFETY: another thread's pages won, and nobody has seen these.
                    unsafe { sys::unmap(pages, size) }
                }
            }
            self.end.fetch_max(fd.0 as u32 + 1, Relaxed);
            self.get(fd)
        })
    }

    /// The numbers from `first` to `last` that may have a slot.
    pub fn numbers(&self, first: c_uint, last: c_uint) -> impl Iterator<Item = Fd> {
        (first..self.end.load(Relaxed).min(last.saturating_add(1))).map(|number| Fd(number as i32))
    }
}
