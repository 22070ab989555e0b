//! A program that gives itself a seccomp filter may be killed for any call that it does not make itself. From
//! then on the shim makes none.

use core::ffi::c_uint;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use crate::next::{Call, Outcome};
use crate::{listener, process};

static CONFINED: AtomicBool = AtomicBool::new(false);

pub fn holds() -> bool {
    CONFINED.load(Relaxed)
}

pub fn on_prctl(call: &Call) -> Outcome {
    let is_strict = call.int(1) as c_uint == libc::SECCOMP_MODE_STRICT;
    before(call.int(0) == libc::PR_SET_SECCOMP && (is_strict || call.arguments[2] != 0))
}

/// Libraries find out what the kernel can do by calls that have no filter, or a wrong flag.
pub fn on_seccomp(call: &Call) -> Outcome {
    before(match call.int(0) as c_uint {
        libc::SECCOMP_SET_MODE_STRICT => call.int(1) == 0,
        libc::SECCOMP_SET_MODE_FILTER => call.arguments[2] != 0,
        _ => false,
    })
}

fn before(confines: bool) -> Outcome {
    if confines && process::owns_memory() {
        listener::leave_lane();
        CONFINED.store(true, Relaxed);
    }
    Outcome::Pass
}
