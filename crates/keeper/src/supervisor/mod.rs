//! One seccomp filter's thread: does for a program that bypasses libc what the shim would have done.
//!
//! It works on a copy of the program's descriptor, with the same hints, grants, spares and doorbells. On
//! any doubt the call continues as the program made it, and so on the overlay.

mod accept;
mod connect;
mod journal;
mod lane;
mod process;

use std::collections::HashMap;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use hostlane_kernel::seccomp::{Call, Filter, Verdict};
use nix::sys::eventfd::EventFd;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::accept::Listeners;
use self::journal::Journal;
pub use self::lane::Lane;
use self::process::Process;
use crate::pod::STACK;

/// How long what is known of a thread or a listener is trusted.
const MEMORY: Duration = Duration::from_secs(1);
const MAX_KNOWN_THREADS: usize = 256;

/// Empty until the router has told the keeper about the pod.
pub type PodLane = Arc<OnceLock<Lane>>;

pub struct Supervisor {
    filter: Arc<Filter>,
    journal: Journal,
    lane: PodLane,
    listeners: Listeners,
    /// Readable once another keeper is to take over.
    retired: Arc<EventFd>,
}

/// A call, and the means to answer it.
struct Trap<'a> {
    call: Call,
    process: &'a Arc<Process>,
    filter: &'a Filter,
    lane: &'a Lane,
    retired: &'a EventFd,
    /// Whether it has a thread to itself.
    may_wait: bool,
}

enum Outcome {
    Answer(Verdict),
    Answered,
    /// Nothing has been done yet, and doing it could hold up the filter's other calls.
    MustWait,
}

impl Supervisor {
    pub fn start(
        filter: Arc<Filter>,
        journal: &Path,
        lane: PodLane,
        retired: Arc<EventFd>,
    ) -> io::Result<()> {
        let (journal, listeners) = (Journal::open(journal)?, Listeners::default());
        let supervisor = Self { filter, journal, lane, listeners, retired };
        let run = move || thread::scope(|scope| supervisor.run(scope));
        thread::Builder::new().stack_size(STACK).spawn(run).map(drop)
    }

    fn run<'a>(&'a self, scope: &'a Scope<'a, '_>) {
        self.journal.take_over(&self.filter);
        let (mut threads, mut forgotten) = (HashMap::new(), Instant::now());
        loop {
            let remembers = !threads.is_empty() || !self.listeners.is_empty();
            let timeout = Timespec::try_from(MEMORY).ok().filter(|_| remembers);
            let mut entries =
                [PollFd::new(&self.filter, PollFlags::IN), PollFd::new(&self.retired, PollFlags::IN)];
            let _ = poll(&mut entries, timeout.as_ref());
            if forgotten.elapsed() >= MEMORY || threads.len() >= MAX_KNOWN_THREADS {
                (threads, forgotten) = (HashMap::new(), Instant::now());
                self.listeners.forget_closed();
            }
            match entries.map(|entry| entry.revents()) {
                [_, PollFlags::IN] => return,
                [PollFlags::IN, _] => self.serve_next(&mut threads, scope),
                [events, _] if events.contains(PollFlags::HUP) => return self.journal.remove(),
                _ => {}
            }
        }
    }

    fn serve_next<'a>(&'a self, threads: &mut HashMap<u32, Arc<Process>>, scope: &'a Scope<'a, '_>) {
        // A signal can take a call back until it is received.
        let Ok(call) = self.filter.receive(self.journal.current()) else { return };
        let process = threads.remove(&call.thread).filter(|known| known.is_current());
        let process = process.or_else(|| Process::behind(&call, &self.filter).map(Arc::new));
        let Some(process) = process else { return self.filter.answer(call.id, Verdict::Continue) };
        threads.insert(call.thread, process.clone());

        if self.serve(call, &process, false) {
            return;
        }
        let helper = self.journal.set_aside(call.id).and_then(|entry| {
            let serve = move || drop((self.serve(call, &process, true), entry));
            thread::Builder::new().stack_size(STACK).spawn_scoped(scope, serve).ok()
        });
        if helper.is_none() {
            self.filter.answer(call.id, Verdict::Continue);
        }
    }

    /// Whether the call has its answer.
    fn serve(&self, call: Call, process: &Arc<Process>, may_wait: bool) -> bool {
        let outcome = self.lane.get().filter(|_| !process.is_shimmed).and_then(|lane| {
            let trap = Trap { call, process, filter: &self.filter, lane, retired: &self.retired, may_wait };
            let serve = || match call.number {
                libc::SYS_connect => connect::serve(&trap),
                libc::SYS_listen => self.listeners.listen(&trap),
                _ => self.listeners.accept(&trap),
            };
            // Without this thread, the container's every connect would hang.
            catch_unwind(AssertUnwindSafe(serve)).ok()?
        });
        match outcome.unwrap_or(Outcome::Answer(Verdict::Continue)) {
            Outcome::Answer(verdict) => self.filter.answer(call.id, verdict),
            Outcome::Answered => {}
            Outcome::MustWait => return false,
        }
        true
    }
}

impl Trap<'_> {
    fn descriptor(&self) -> i32 {
        self.call.arguments[0] as i32
    }
}
