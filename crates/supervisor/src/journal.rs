//! The calls that a supervisor has in hand, in a file that outlives it.
//!
//! The kernel offers each call once. If a supervisor is killed before it answers, only the call's ID can wake
//! that thread again.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hostlane_kernel::mapped::Mapped;
use hostlane_kernel::seccomp::{CALL_WORDS, Filter, Verdict};
use rustix::fs::{MemfdFlags, memfd_create};

/// Calls that wait, each on a thread: for the router, or in a blocking `accept`.
const MAX_SET_ASIDE: usize = 64;
const VACANT: u64 = 0;

/// The current call, then the IDs of those set aside.
type Words = Mapped<{ CALL_WORDS + MAX_SET_ASIDE }>;

pub struct Journal {
    path: PathBuf,
    file: File,
    words: Words,
}

pub struct Entry<'a>(&'a AtomicU64);

impl Journal {
    /// A journal that cannot be stored is kept in memory: the calls must be answered regardless.
    pub fn open(path: &Path) -> io::Result<Self> {
        let stored = File::options().read(true).append(true).create(true).mode(0o600).open(path);
        let in_memory = |_| Self::in_file(path, memfd_create("journal", MemfdFlags::CLOEXEC)?.into());
        stored.and_then(|file| Self::in_file(path, file)).or_else(in_memory)
    }

    fn in_file(path: &Path, mut file: File) -> io::Result<Self> {
        // Written out, so that a full disk fails here and not in the mapping.
        file.write_all(&vec![0; Words::SIZE.saturating_sub(file.metadata()?.len() as usize)])?;
        Ok(Self { path: path.into(), words: Words::of(&file)?, file })
    }

    /// Waits until no other process serves the filter, and lets the calls that it left continue.
    pub fn take_over(&self, filter: &Filter) {
        let _ = self.file.lock();
        for word in self.words[..1].iter().chain(&self.words[CALL_WORDS..]) {
            filter.answer(word.load(Relaxed), Verdict::Continue);
            word.store(VACANT, Relaxed);
        }
    }

    pub fn current(&self) -> &[AtomicU64; CALL_WORDS] {
        self.words.first_chunk().expect("the journal begins with one call")
    }

    pub fn set_aside(&self, id: u64) -> Option<Entry<'_>> {
        let take = |word: &&AtomicU64| word.compare_exchange(VACANT, id, Relaxed, Relaxed).is_ok();
        self.words[CALL_WORDS..].iter().find(take).map(Entry)
    }

    pub fn remove(&self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        self.0.store(VACANT, Relaxed);
    }
}
