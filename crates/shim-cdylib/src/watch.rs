//! Registrations with epoll, which belong to a socket and not to its number.

use core::ffi::c_int;
use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicI32, AtomicU32, AtomicU64};

use crate::next::Call;
use crate::sys::{self, Fd};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Watch {
    pub epoll: Fd,
    pub events: u32,
    pub data: u64,
}

impl Watch {
    pub fn is_one_shot(self) -> bool {
        self.events & libc::EPOLLONESHOT as u32 != 0
    }

    pub fn apply(self, operation: c_int, fd: Fd) -> sys::Result<()> {
        let event = libc::epoll_event { events: self.events, u64: self.data };
        let arguments = [self.epoll.word(), operation as usize, fd.word(), sys::input(&event)];
        // SAFETY: the event outlives the call.
        unsafe { sys::call(libc::SYS_epoll_ctl, arguments) }.map(drop)
    }
}

/// A successful `epoll_ctl`.
#[derive(Clone, Copy)]
pub struct Change {
    pub operation: c_int,
    pub watch: Watch,
}

impl Change {
    /// # Safety
    /// The call is an `epoll_ctl` that succeeded.
    pub unsafe fn of(call: &Call) -> Self {
        let operation = call.int(1);
        let event = match operation {
            libc::EPOLL_CTL_DEL => libc::epoll_event { events: 0, u64: 0 },
            // SAFETY: the kernel could read it.
            _ => unsafe {
                ptr::with_exposed_provenance::<libc::epoll_event>(call.arguments[3]).read_unaligned()
            },
        };
        Self { operation, watch: Watch { epoll: call.fd(0), events: event.events, data: event.u64 } }
    }
}

/// Room for one watch.
pub struct WatchSlot {
    /// The epoll descriptor plus one, so that zeroed memory is vacant.
    epoll: AtomicI32,
    events: AtomicU32,
    data: AtomicU64,
}

impl WatchSlot {
    const VACANT: i32 = 0;
    const FILLING: i32 = -1;

    pub fn get(&self) -> Option<Watch> {
        let epoll = Fd(self.epoll.load(Acquire) - 1);
        (epoll.0 >= 0).then(|| Watch {
            epoll,
            events: self.events.load(Relaxed),
            data: self.data.load(Relaxed),
        })
    }

    pub fn is_for(&self, epoll: Fd) -> bool {
        self.get().is_some_and(|watch| watch.epoll == epoll)
    }

    /// Takes the slot if it is vacant.
    pub fn reserve(&self) -> bool {
        self.epoll.compare_exchange(Self::VACANT, Self::FILLING, Acquire, Relaxed).is_ok()
    }

    pub fn set(&self, watch: Watch) {
        self.events.store(watch.events, Relaxed);
        self.data.store(watch.data, Relaxed);
        self.epoll.store(watch.epoll.0 + 1, Release);
    }

    pub fn clear(&self) {
        self.epoll.store(Self::VACANT, Release);
    }
}
