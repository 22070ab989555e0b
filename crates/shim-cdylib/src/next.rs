//! The call that the program made, as it would have run without the shim.

use core::ffi::{CStr, c_int, c_long, c_void};
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;
use core::{mem, ptr};

use hostlane_wire::UNTRAPPED;

use crate::imports::{self, LIBC};
use crate::launcher;
use crate::sys::{self, Errno, Fd};

const PTHREAD_CANCEL_ASYNCHRONOUS: c_int = 1;

/// The definition that one of the shim's exports hides: another preloaded library's, or libc's.
pub struct Next {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

macro_rules! hidden_definitions {
    ($($constant:ident $name:literal)*) => {
        $(pub static $constant: Next = Next { name: $name, address: AtomicPtr::new(ptr::null_mut()) };)*
        static ALL: &[&Next] = &[$(&$constant),*];
    };
}

hidden_definitions! {
    SOCKET c"socket" SETSOCKOPT c"setsockopt" CONNECT c"connect" LISTEN c"listen" SHUTDOWN c"shutdown"
    ACCEPT c"accept" ACCEPT4 c"accept4" EPOLL_CTL c"epoll_ctl" SYSCALL c"syscall" PRCTL c"prctl"
    CLOSE c"close" CLOSE_RANGE c"close_range" CLOSEFROM c"closefrom" EXECVE c"execve" CHROOT c"chroot"
    DUP c"dup" DUP2 c"dup2" DUP3 c"dup3" FCNTL c"fcntl" FCNTL64 c"fcntl64"
}

/// Runs in the constructor, because `dlsym` locks and allocates, which a hook may not.
pub fn resolve() {
    let Some(dlsym) = LIBC.dlsym else { return };
    for next in ALL {
        // SAFETY: the name is a C string.
        let address = unsafe { dlsym(libc::RTLD_NEXT, next.name.as_ptr()) };
        next.address.store(address, Relaxed);
        if let (true, Some(clear_error)) = (address.is_null(), LIBC.dlerror) {
            clear_error();
        }
    }
}

/// Integers and pointers travel in the same registers on both architectures, variadic or not, and a
/// function ignores those that it does not take. So one signature fits every hooked function.
type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, usize) -> c_long;

impl Next {
    /// `None` before the constructor, without libc, and under a glibc before 2.34 without libdl.
    pub fn function(&self) -> Option<Function> {
        // SAFETY: the address is null or a function's.
        unsafe { mem::transmute(self.address.load(Relaxed)) }
    }
}

/// How a hook ends.
pub enum Outcome {
    Handled(c_int),
    /// The program's call goes to libc as it is.
    Pass,
    Failed(Errno),
}

impl From<sys::Result<c_int>> for Outcome {
    fn from(result: sys::Result<c_int>) -> Self {
        result.map_or_else(Self::Failed, Self::Handled)
    }
}

#[derive(Clone, Copy)]
pub struct Call {
    /// `None` if the program asked for the bare system call.
    next: Option<&'static Next>,
    pub number: c_long,
    pub arguments: [usize; 6],
}

impl Call {
    /// # Safety
    /// The arguments are those of the system call, and of `next`, for as long as the value lives.
    pub unsafe fn new<const N: usize>(
        next: Option<&'static Next>,
        number: c_long,
        given: [usize; N],
    ) -> Self {
        Self { next, number, arguments: sys::padded(given) }
    }

    pub fn int(&self, index: usize) -> c_int {
        self.arguments[index] as c_int
    }

    pub fn fd(&self, index: usize) -> Fd {
        Fd(self.int(index))
    }

    /// The same call on another descriptor.
    pub fn on(mut self, fd: Fd) -> Self {
        self.arguments[0] = fd.word();
        self
    }

    /// Makes the call, and leaves `errno` as it was.
    ///
    /// A cancelled thread unwinds from here, so no caller may hold a value with a destructor.
    pub fn run(&self) -> sys::Result<c_int> {
        if launcher::traps(self.number) {
            let mut untrapped = *self;
            untrapped.arguments[5] = UNTRAPPED as usize;
            return untrapped.run_without_libc();
        }
        let Some(function) = self.next.and_then(Next::function) else { return self.run_without_libc() };
        let [a, b, c, d, e, f] = self.arguments;
        let before = imports::errno();
        // SAFETY: promised to `new`.
        match unsafe { function(a, b, c, d, e, f, 0) } as c_int {
            -1 => {
                let errno = imports::errno();
                imports::set_errno(before);
                Err(errno)
            }
            value => Ok(value),
        }
    }

    /// A call that can block is made a cancellation point in the way of the glibc versions that get here.
    fn run_without_libc(&self) -> sys::Result<c_int> {
        let blocks = matches!(
            (self.number, self.int(1)),
            (libc::SYS_connect | libc::SYS_accept | libc::SYS_accept4, _)
                | (libc::SYS_fcntl, libc::F_SETLKW | libc::F_OFD_SETLKW)
        );
        let set_cancel_type = LIBC.pthread_setcanceltype.filter(|_| blocks && self.next.is_some());
        let mut previous = 0;
        if let Some(set) = set_cancel_type {
            set(PTHREAD_CANCEL_ASYNCHRONOUS, &mut previous);
        }
        // SAFETY: promised to `new`.
        let result = unsafe { sys::call(self.number, self.arguments) };
        if let Some(set) = set_cancel_type {
            set(previous, &mut previous);
        }
        result.map(|value| value as c_int)
    }

    /// Turns an outcome into what C expects.
    pub fn finish(&self, outcome: Outcome) -> c_int {
        let result = match outcome {
            Outcome::Handled(value) => Ok(value),
            Outcome::Pass => self.run(),
            Outcome::Failed(errno) => Err(errno),
        };
        result.unwrap_or_else(fail)
    }
}

pub fn fail(errno: Errno) -> c_int {
    imports::set_errno(errno);
    -1
}
