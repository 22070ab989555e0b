//! The pod's view of the hints file.

use core::ptr;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicPtr, AtomicU64};

use hostlane_wire::hints::{self, Hints};

use crate::node;
use crate::sys::{self, Owned};
use crate::time::Backoff;

type Words = [AtomicU64; hints::WORDS];

static MAPPING: AtomicPtr<Words> = AtomicPtr::new(ptr::null_mut());
static MISSING: Backoff = Backoff::new();

/// The hints file, while the pod may take the lane.
pub fn open() -> Option<Hints<'static>> {
    if MAPPING.load(Relaxed).is_null() && !MISSING.is_active() && map().is_none() {
        MISSING.start();
    }
    // SAFETY: the mapping is that long, is never removed, and is only loaded from.
    Hints::open(unsafe { MAPPING.load(Relaxed).as_ref() }?)
}

fn map() -> Option<()> {
    let pages = sys::map_file(*Owned::open(node::HINTS.path()?).ok()?, hints::SIZE).ok()?;
    if MAPPING.compare_exchange(ptr::null_mut(), pages.cast(), Relaxed, Relaxed).is_err() {
        // SAFETY: another thread's mapping won, and nobody has seen this one.
        unsafe { sys::unmap(pages, hints::SIZE) }
    }
    Some(())
}
