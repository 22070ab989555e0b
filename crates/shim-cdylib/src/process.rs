//! Which process the shim's memory belongs to.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use crate::imports::LIBC;
use crate::{confinement, sys};

static FORKS: AtomicU32 = AtomicU32::new(0);
/// Zero until a listener makes it matter.
static OWNER: AtomicU32 = AtomicU32::new(0);

pub fn follow_forks() {
    extern "C" fn count() {
        FORKS.fetch_add(1, Relaxed);
    }
    extern "C" fn in_child() {
        if OWNER.load(Relaxed) != 0 && !confinement::holds() {
            OWNER.store(id(), Relaxed);
        }
    }
    // glibc links `pthread_atfork` into each program, and exports only what that calls.
    if let Some(register) = LIBC.__register_atfork {
        register(Some(count), None, Some(in_child), 0);
    } else if let Some(register) = LIBC.pthread_atfork {
        register(Some(count), None, Some(in_child));
    }
}

/// Changes at each `fork`, in parent and child alike.
pub fn forks() -> u32 {
    FORKS.load(Relaxed)
}

pub fn id() -> u32 {
    // SAFETY: there are no arguments.
    unsafe { sys::call(libc::SYS_getpid, []) }.unwrap_or(0) as u32
}

/// False in a child of `vfork`, which has descriptors of its own but writes to its parent's memory.
pub fn owns_memory() -> bool {
    let id = id();
    OWNER.compare_exchange(0, id, Relaxed, Relaxed).map_or_else(|owner| owner == id, |_| true)
}
