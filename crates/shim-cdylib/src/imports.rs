//! All that the shim takes from libc. Each import is weak and unversioned, so any libc will do, or none.

use core::arch::global_asm;
use core::ffi::{c_char, c_int, c_void};
use core::ptr::NonNull;

use crate::sys::Errno;

pub type ForkHandler = Option<extern "C" fn()>;

/// Stable Rust has no weak linkage, so the loader fills in a table written in assembly.
macro_rules! weak_imports {
    ($($name:ident: $signature:ty,)*) => {
        #[repr(C)]
        pub struct Imports {
            $(pub $name: Option<$signature>,)*
        }

        global_asm!(
            ".pushsection .data.rel.ro.hostlane_imports, \"aw\"",
            ".balign 8",
            ".globl hostlane_imports",
            ".hidden hostlane_imports",
            "hostlane_imports:",
            $(concat!(".weak ", stringify!($name)), concat!(".quad ", stringify!($name)),)*
            ".popsection",
        );
    };
}

weak_imports! {
    __errno_location: extern "C" fn() -> *mut c_int,
    __register_atfork: extern "C" fn(ForkHandler, ForkHandler, ForkHandler, usize) -> c_int,
    pthread_atfork: extern "C" fn(ForkHandler, ForkHandler, ForkHandler) -> c_int,
    pthread_setcanceltype: extern "C" fn(c_int, &mut c_int) -> c_int,
    dlsym: unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void,
    dlerror: extern "C" fn() -> *mut c_char,
    environ: NonNull<*mut *mut c_char>,
    program_invocation_short_name: NonNull<*const c_char>,
}

// SAFETY: only the loader writes the table.
unsafe impl Sync for Imports {}

unsafe extern "C" {
    #[link_name = "hostlane_imports"]
    pub safe static LIBC: Imports;
}

pub fn errno() -> Errno {
    // SAFETY: libc returns this thread's errno.
    Errno(LIBC.__errno_location.map_or(0, |location| unsafe { *location() }))
}

pub fn set_errno(errno: Errno) {
    if let Some(location) = LIBC.__errno_location {
        // SAFETY: libc returns this thread's errno.
        unsafe { *location() = errno.0 }
    }
}
