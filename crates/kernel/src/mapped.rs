//! A file that processes share as an array of words.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

pub struct Mapped<const WORDS: usize>(NonNull<[AtomicU64; WORDS]>);

// SAFETY: it is only a pointer to atomics.
unsafe impl<const WORDS: usize> Send for Mapped<WORDS> {}
// SAFETY: as above.
unsafe impl<const WORDS: usize> Sync for Mapped<WORDS> {}

impl<const WORDS: usize> Mapped<WORDS> {
    pub const SIZE: usize = WORDS * size_of::<u64>();

    /// The file must be open for writing. A shorter one is refused, since it would raise SIGBUS.
    pub fn of(file: &File) -> io::Result<Self> {
        if file.metadata()?.len() < Self::SIZE as u64 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel picks an unused address.
        let start =
            unsafe { libc::mmap(ptr::null_mut(), Self::SIZE, access, libc::MAP_SHARED, file.as_raw_fd(), 0) };
        let start = NonNull::new(start).filter(|start| start.as_ptr() != libc::MAP_FAILED);
        start.map(|start| Self(start.cast())).ok_or_else(io::Error::last_os_error)
    }
}

impl<const WORDS: usize> Deref for Mapped<WORDS> {
    type Target = [AtomicU64; WORDS];

    fn deref(&self) -> &Self::Target {
        // SAFETY: the mapping is that long, and lasts as long as `self`.
        unsafe { self.0.as_ref() }
    }
}

impl<const WORDS: usize> Drop for Mapped<WORDS> {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping any more.
        unsafe { libc::munmap(self.0.as_ptr().cast(), Self::SIZE) };
    }
}
