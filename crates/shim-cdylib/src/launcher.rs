//! Under the launcher's filter, the calls that the shim has seen need no trap. A signal could fail one there.

use core::ffi::c_long;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Relaxed;

use crate::confinement;
use crate::sys::{self, Errno};

const UNKNOWN: u8 = 0;
const ABSENT: u8 = 1;
const PRESENT: u8 = 2;

static FILTER: AtomicU8 = AtomicU8::new(UNKNOWN);

pub fn traps(number: c_long) -> bool {
    if !matches!(number, libc::SYS_connect | libc::SYS_listen | libc::SYS_accept | libc::SYS_accept4) {
        return false;
    }
    if FILTER.load(Relaxed) == UNKNOWN && !confinement::holds() {
        // The filter refuses the protocol before the kernel could refuse the family.
        // SAFETY: no argument is a pointer.
        let refusal = unsafe { sys::call(libc::SYS_socket, [usize::MAX, 0, libc::IPPROTO_MPTCP as usize]) };
        FILTER.store(if refusal == Err(Errno(libc::EPROTONOSUPPORT)) { PRESENT } else { ABSENT }, Relaxed);
    }
    FILTER.load(Relaxed) == PRESENT
}
