//! The program's listeners: finding them, following what is done to them, and letting them go.

use core::ffi::c_uint;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

use hostlane_wire::hints::Hints;
use hostlane_wire::options::{Options, Socket};

use crate::companion::Companion;
use crate::next::{Call, Outcome};
use crate::node::{self, Listened};
use crate::sys::Fd;
use crate::table::{Slot, Table};
use crate::time::Backoff;
use crate::watch::Change;
use crate::{hints_file, process, socket};

static LISTENERS: Table<Listener> = Table::new();
/// For a companion's number, its listener's plus one.
static OWNERS: Table<AtomicI32> = Table::new();

/// A process with thousands of listeners that the router has no room for asks again about one a second.
static RETRIED: Backoff = Backoff::new();

pub struct Listener {
    cookie: AtomicU64,
    /// Those set by this process, which a doorbell passes on to its connection.
    options: AtomicU64,
    tcp: AtomicBool,
    /// The router is asked until this is positive. Each yes or no adds one.
    answers: AtomicI32,
    /// Of the router that gave them.
    epoch: AtomicU64,
    asked: Backoff,
    /// Whether the router last had no companion for it.
    put_off: AtomicBool,
    pub companion: Companion,
    /// Alternates while both have connections waiting, so that neither starves.
    pub companion_is_next: AtomicBool,
}

// SAFETY: every field is made of atomic integers and flags.
unsafe impl Slot for Listener {}

impl Listener {
    /// The listener that the shim knows at this number, if it is still there.
    fn known(fd: Fd) -> Option<&'static Self> {
        LISTENERS.get(fd).filter(|listener| {
            let cookie = listener.cookie.load(Relaxed);
            cookie != 0 && fd.cookie() == Some(cookie)
        })
    }

    /// The TCP listener at this number, be it made here, inherited over exec, or received.
    pub fn at(fd: Fd) -> Option<&'static Self> {
        Self::known(fd).or_else(|| Self::adopt(fd)).filter(|listener| listener.tcp.load(Relaxed))
    }

    fn adopt(fd: Fd) -> Option<&'static Self> {
        if fd.int_option(libc::SOL_SOCKET, libc::SO_ACCEPTCONN)? == 0 || !process::owns_memory() {
            return None;
        }
        let (listener, cookie) = (LISTENERS.get_or_create(fd)?, fd.cookie()?);
        if ![0, cookie].contains(&listener.cookie.load(Relaxed)) {
            listener.clear();
        }
        let protocol = fd.int_option(libc::SOL_SOCKET, libc::SO_PROTOCOL);
        listener.tcp.store(matches!(protocol, Some(libc::IPPROTO_TCP | libc::IPPROTO_MPTCP)), Relaxed);
        if let Some(history) = socket::get(fd).and_then(|socket| socket.history(fd)) {
            listener.options.store(history.options.0, Relaxed);
            if let Some(watch) = history.watch {
                listener.companion.record(watch);
            }
        }
        socket::forget(fd);
        listener.cookie.store(cookie, Relaxed);
        Some(listener)
    }

    fn clear(&self) {
        self.cookie.store(0, Relaxed);
        self.options.store(0, Relaxed);
        self.companion.close();
        self.companion.forget_watches();
        self.ask_again();
    }

    pub fn options(&self) -> Options {
        Options(self.options.load(Relaxed))
    }

    pub fn ask_again(&self) {
        self.answers.fetch_min(0, Relaxed);
        self.asked.clear();
        self.put_off.store(false, Relaxed);
    }

    /// An unclaimed doorbell takes the listener off the lane within a second, and only asking after that
    /// brings it back.
    pub fn keep_asking(&self) {
        self.answers.store(-2, Relaxed);
    }

    /// Asks the router for the companion, unless that is settled or was tried within the last second.
    pub fn attach(&self, fd: Fd) {
        if let Some(epoch) = hints_file::open().map(Hints::epoch)
            && self.epoch.swap(epoch, Relaxed) != epoch
        {
            self.answers.fetch_min(0, Relaxed);
        }
        if self.answers.load(Relaxed) > 0 || !self.asked.take_turn() {
            return;
        }
        if self.put_off.load(Relaxed) && !RETRIED.take_turn() {
            return;
        }
        match node::listen(fd, !self.options().suit_a_listener()) {
            Listened::Later => return self.put_off.store(true, Relaxed),
            Listened::Never => self.companion.close(),
            Listened::Companion(companion) => {
                Options::align(fd, *companion);
                if let Some(owner) =
                    self.companion.hold(*companion).and_then(|kept| OWNERS.get_or_create(kept))
                {
                    owner.store(fd.0 + 1, Relaxed);
                }
                self.companion.offer_direct(fd);
            }
        }
        self.answers.fetch_add(1, Relaxed);
    }
}

pub fn listen(call: &Call) -> Outcome {
    let (fd, result) = (call.fd(0), call.run());
    if let Some(listener) = result.ok().and_then(|_| Listener::at(fd)) {
        // Even for a known listener: its backlog may have changed.
        listener.ask_again();
        listener.attach(fd);
    }
    result.into()
}

/// The guard notices when a listener closes, but not when it is shut down: show it to the router again.
pub fn shutdown(call: &Call) -> Outcome {
    let fd = call.fd(0);
    let Some(listener) = Listener::known(fd).filter(|listener| listener.tcp.load(Relaxed)) else {
        return Outcome::Pass;
    };
    let result = call.run();
    listener.ask_again();
    listener.attach(fd);
    result.into()
}

pub fn copy_option(call: &Call) {
    let Some(listener) = Listener::at(call.fd(0)) else { return };
    let option = Options::of(call.int(1), call.int(2)).inherited();
    let before = Options(listener.options.fetch_or(option.0, Relaxed));
    if before.suit_a_listener() && !option.suit_a_listener() {
        listener.companion.close();
        listener.ask_again();
    }
    listener.attach(call.fd(0));
    if let (1.., Some(companion)) = (option.0, listener.companion.get()) {
        let _ = call.on(companion).run();
    }
}

pub fn note_watch(fd: Fd, change: Change) {
    let found = if change.operation == libc::EPOLL_CTL_ADD { Listener::at(fd) } else { Listener::known(fd) };
    if let Some(listener) = found {
        listener.companion.follow(fd, change);
        if change.operation == libc::EPOLL_CTL_ADD {
            listener.attach(fd);
        }
    }
}

/// The program is closing this number. The keeper holds every companion open, so one that is left in an
/// epoll set would go on reporting events for a listener that is gone.
pub fn release(fd: Fd) {
    if let Some(listener) = LISTENERS.get(fd)
        && listener.cookie.load(Relaxed) != 0
        && process::owns_memory()
    {
        listener.clear();
    }
    if let Some(listener) = OWNERS.get(fd).and_then(|owner| LISTENERS.get(Fd(owner.load(Relaxed) - 1)))
        && listener.companion.unchecked() == Some(fd)
        && process::owns_memory()
    {
        listener.companion.give_up();
        listener.ask_again();
    }
}

/// Takes every listener of the process off the lane for good, and forgets it.
pub fn leave_lane() {
    for fd in LISTENERS.numbers(0, c_uint::MAX) {
        if Listener::known(fd).is_some_and(|listener| listener.tcp.load(Relaxed)) {
            node::listen(fd, true);
        }
        release(fd);
    }
}

pub fn release_range(first: c_uint, last: c_uint) {
    LISTENERS.numbers(first, last).chain(OWNERS.numbers(first, last)).for_each(release);
}
