//! A listener's companion, and the epoll registrations that let the program accept from it directly.
//!
//! A missing registration only costs time, since the keeper rings for whatever is left waiting. A stale
//! one would hand the program a pointer that it has freed, so every doubt is settled by removing it.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU32};

use hostlane_wire::keeper::Request;

use crate::hidden::Hidden;
use crate::node::{self, Answer};
use crate::process;
use crate::sys::{Errno, Fd};
use crate::watch::{Change, Watch, WatchSlot};

/// Further epoll sets see only the pod's own listener.
const MAX_WATCHES: usize = 16;

pub struct Companion {
    socket: Hidden,
    /// The keeper has been told to stop ringing.
    direct: AtomicBool,
    epoll_copies: [EpollCopy; MAX_WATCHES],
}

/// One of the listener's registrations.
struct EpollCopy {
    watch: WatchSlot,
    /// The process that registered the companion beside it, or zero.
    added_by: AtomicU32,
}

impl EpollCopy {
    /// Returns whether the companion is now registered.
    fn add(&self, watch: Watch, companion: Fd) -> bool {
        // Two one-shot registrations would fire twice.
        if watch.is_one_shot() {
            return false;
        }
        match watch.apply(libc::EPOLL_CTL_ADD, companion) {
            Ok(()) => self.added_by.store(process::id(), Relaxed),
            Err(errno) => return errno == Errno(libc::EEXIST),
        }
        let overtaken = self.watch.get() != Some(watch);
        if overtaken {
            self.remove(watch, companion);
        }
        !overtaken
    }

    fn remove(&self, watch: Watch, companion: Fd) {
        self.added_by.store(0, Relaxed);
        let _ = watch.apply(libc::EPOLL_CTL_DEL, companion);
    }

    /// The watch, unless its epoll descriptor has been closed or now means another set.
    fn confirmed(&self, listener: Fd) -> Option<Watch> {
        let watch = self.watch.get()?;
        let probe = Watch { events: 0, ..watch };
        match probe.apply(libc::EPOLL_CTL_ADD, listener) {
            Err(Errno(libc::EEXIST)) => return Some(watch),
            Ok(()) => drop(probe.apply(libc::EPOLL_CTL_DEL, listener)),
            Err(_) => {}
        }
        self.watch.clear();
        None
    }
}

impl Companion {
    pub fn get(&self) -> Option<Fd> {
        self.socket.get()
    }

    pub fn unchecked(&self) -> Option<Fd> {
        self.socket.unchecked()
    }

    /// Keeps a copy of what the router sent, in place of any other companion.
    pub fn hold(&self, companion: Fd) -> Option<Fd> {
        self.get().filter(|held| held.cookie() == companion.cookie()).or_else(|| {
            self.close();
            self.socket.keep(companion)
        })
    }

    /// Unregisters the companion and forgets it. A child shares its parent's epoll sets, so it leaves
    /// the parent's registrations alone.
    pub fn give_up(&self) -> Option<Fd> {
        self.direct.store(false, Relaxed);
        let (companion, process) = (self.socket.take()?, process::id());
        for epoll_copy in
            self.epoll_copies.iter().filter(|epoll_copy| epoll_copy.added_by.load(Relaxed) == process)
        {
            if let Some(watch) = epoll_copy.watch.get() {
                epoll_copy.remove(watch, companion);
            }
        }
        Some(companion)
    }

    pub fn close(&self) {
        if let Some(companion) = self.give_up() {
            companion.close();
        }
    }

    pub fn forget_watches(&self) {
        self.epoll_copies.iter().for_each(|epoll_copy| epoll_copy.watch.clear());
    }

    pub fn record(&self, watch: Watch) {
        if let Some(epoll_copy) = self.epoll_copy_in(watch.epoll).or_else(|| self.vacant_epoll_copy()) {
            epoll_copy.watch.set(watch);
        }
    }

    fn epoll_copy_in(&self, epoll: Fd) -> Option<&EpollCopy> {
        self.epoll_copies.iter().find(|epoll_copy| epoll_copy.watch.is_for(epoll))
    }

    fn vacant_epoll_copy(&self) -> Option<&EpollCopy> {
        self.epoll_copies.iter().find(|epoll_copy| epoll_copy.watch.reserve())
    }

    /// Does to the companion what the program has just done to its listener.
    pub fn follow(&self, listener: Fd, Change { operation, watch }: Change) {
        if operation != libc::EPOLL_CTL_DEL {
            self.record(watch);
        }
        let epoll_copy = self.epoll_copy_in(watch.epoll);
        if let (libc::EPOLL_CTL_DEL, Some(epoll_copy)) = (operation, epoll_copy) {
            epoll_copy.watch.clear();
        }
        let Some(companion) = self.get() else { return };
        if operation != libc::EPOLL_CTL_ADD {
            let _ = watch.apply(libc::EPOLL_CTL_DEL, companion);
        }
        if operation != libc::EPOLL_CTL_DEL
            && is_non_blocking(listener)
            && epoll_copy.is_some_and(|epoll_copy| epoll_copy.add(watch, companion))
            && !self.direct.load(Relaxed)
        {
            self.announce(companion);
        }
    }

    /// Registers the companion wherever the listener is, and asks the keeper to stop ringing. Returns
    /// false if the companion is no longer the listener's.
    pub fn offer_direct(&self, listener: Fd) -> bool {
        let watched = self
            .epoll_copies
            .iter()
            .any(|epoll_copy| epoll_copy.watch.get().is_some_and(|w| !w.is_one_shot()));
        if !watched || self.unchecked().is_none() || !is_non_blocking(listener) {
            return true;
        }
        let Some(companion) = self.get() else { return false };
        let mut registered = false;
        for epoll_copy in &self.epoll_copies {
            registered |=
                epoll_copy.confirmed(listener).is_some_and(|watch| epoll_copy.add(watch, companion));
        }
        !registered || self.announce(companion)
    }

    fn announce(&self, companion: Fd) -> bool {
        self.direct.store(true, Relaxed);
        let answer = companion.cookie().and_then(|companion| node::ask_keeper(Request::Direct { companion }));
        !matches!(answer, Some(Answer::No))
    }
}

fn is_non_blocking(listener: Fd) -> bool {
    listener.status_flags().is_ok_and(|flags| flags & libc::O_NONBLOCK != 0)
}
