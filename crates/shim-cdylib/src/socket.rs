//! What a program has done to a TCP socket that a swap would have to repeat.

use core::ffi::c_int;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};

use hostlane_wire::options::Options;

use crate::next::{Call, Outcome};
use crate::sys::{self, Fd};
use crate::table::{Slot, Table};
use crate::watch::{Change, Watch, WatchSlot};
use crate::{listener, process};

static SOCKETS: Table<Socket> = Table::new();

mod stage {
    pub const UNKNOWN: u8 = 0;
    /// Never connected, and the shim knows all that was done to it.
    pub const FRESH: u8 = 1;
    /// Never connected, but in some way that a swap would break.
    pub const UNSWAPPABLE: u8 = 2;
    /// Dialled or accepted, on either path.
    pub const CONNECTION: u8 = 3;
}

pub struct Socket {
    cookie: AtomicU64,
    options: AtomicU64,
    watch: WatchSlot,
    forks: AtomicU32,
    stage: AtomicU8,
    ipv6: AtomicBool,
}

// SAFETY: every field is an atomic integer or flag.
unsafe impl Slot for Socket {}

/// What is known of a socket.
#[derive(Clone, Copy)]
pub struct History {
    pub options: Options,
    pub watch: Option<Watch>,
}

impl Socket {
    fn reset(&self, stage: u8, cookie: u64) {
        self.cookie.store(cookie, Relaxed);
        self.options.store(0, Relaxed);
        self.watch.clear();
        self.stage.store(stage, Relaxed);
    }

    fn advance(&self, from: u8, to: u8) -> bool {
        self.stage.compare_exchange(from, to, Relaxed, Relaxed).is_ok()
    }

    /// `None` if the number has come to mean another socket.
    pub fn history(&self, fd: Fd) -> Option<History> {
        (fd.cookie()? == self.cookie.load(Relaxed))
            .then(|| History { options: Options(self.options.load(Relaxed)), watch: self.watch.get() })
    }

    pub fn is_ipv6(&self) -> bool {
        self.ipv6.load(Relaxed)
    }

    /// Carries the history over to the socket that is about to take this number.
    pub fn follow(&self, replacement: Fd) {
        self.cookie.store(replacement.cookie().unwrap_or(0), Relaxed);
    }
}

pub fn get(fd: Fd) -> Option<&'static Socket> {
    SOCKETS.get(fd)
}

pub fn create(call: &Call) -> Outcome {
    let (domain, kind, protocol) = (call.int(0), call.int(1), call.int(2));
    let result = call.run();
    let Ok(fd) = result.map(Fd) else { return result.into() };
    listener::release(fd);
    let tcp = matches!(domain, libc::AF_INET | libc::AF_INET6)
        && kind & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) == libc::SOCK_STREAM
        && matches!(protocol, 0 | libc::IPPROTO_TCP);
    if !tcp {
        forget(fd);
    } else if let Some(socket) = SOCKETS.get_or_create(fd) {
        socket.ipv6.store(domain == libc::AF_INET6, Relaxed);
        socket.forks.store(process::forks(), Relaxed);
        socket.reset(stage::FRESH, fd.cookie().unwrap_or(0));
    }
    result.into()
}

pub fn note_accepted(result: sys::Result<c_int>) {
    if let Some(socket) = result.ok().and_then(|fd| SOCKETS.get_or_create(Fd(fd))) {
        socket.reset(stage::CONNECTION, 0);
    }
}

/// Ends a socket's freshness, and returns it if it could be swapped.
pub fn begin_connecting(fd: Fd) -> Option<&'static Socket> {
    get(fd).filter(|socket| {
        socket.advance(stage::FRESH, stage::CONNECTION) && socket.forks.load(Relaxed) == process::forks()
    })
}

pub fn keep_on_overlay(fd: Fd) {
    if let Some(socket) = get(fd) {
        socket.advance(stage::FRESH, stage::UNSWAPPABLE);
    }
}

pub fn forget(fd: Fd) {
    if let Some(socket) = get(fd) {
        socket.stage.store(stage::UNKNOWN, Relaxed);
    }
}

pub fn note_option(fd: Fd, level: c_int, name: c_int) {
    if let Some(socket) = get(fd) {
        socket.options.fetch_or(Options::of(level, name).0, Relaxed);
    }
}

pub fn note_watch(fd: Fd, Change { operation, watch }: Change) {
    let Some(socket) = get(fd) else { return };
    let recorded = socket.watch.is_for(watch.epoll);
    match operation {
        libc::EPOLL_CTL_DEL if recorded => socket.watch.clear(),
        libc::EPOLL_CTL_MOD if recorded => socket.watch.set(watch),
        libc::EPOLL_CTL_ADD if socket.watch.reserve() => socket.watch.set(watch),
        _ => keep_on_overlay(fd),
    }
}

/// Spares the hooks on a busy server's connections a question to the kernel.
pub fn may_listen(fd: Fd) -> bool {
    get(fd).is_none_or(|socket| !matches!(socket.stage.load(Relaxed), stage::FRESH | stage::CONNECTION))
}
