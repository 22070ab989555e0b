//! One seccomp filter's thread, and the means to swap a program's sockets from outside it.
//!
//! It works on copies of the program's descriptors. On any doubt a call continues as the program made it.
//! The keeper and `hostlane-rootless` each decide what to swap, and confine their own host sockets.

pub mod accept;
pub mod connect;
mod journal;
pub mod process;
pub mod sockets;

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use hostlane_kernel::seccomp::{Call, Filter, Verdict};
use nix::sys::eventfd::EventFd;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::journal::Journal;
use self::process::Process;

const STACK: usize = 256 * 1024;
/// How long what is known of a thread or a listener is trusted.
const MEMORY: Duration = Duration::from_secs(1);
const MAX_KNOWN_THREADS: usize = 256;

/// What one filter's calls are to do.
pub trait Calls: Send + Sync + 'static {
    /// `None` lets the call continue.
    fn serve(&self, trap: &Trap) -> Option<Outcome>;

    /// While it does, [`Self::forget`] is called every second.
    fn remembers(&self) -> bool {
        false
    }

    fn forget(&self) {}
}

pub struct Supervisor<C> {
    filter: Arc<Filter>,
    journal: Journal,
    calls: C,
    /// Readable once another process is to take over.
    retired: Arc<EventFd>,
}

/// A call, and the means to answer it.
pub struct Trap<'a> {
    pub call: Call,
    pub process: &'a Arc<Process>,
    pub filter: &'a Filter,
    retired: &'a EventFd,
    /// Whether it has a thread to itself.
    pub may_wait: bool,
}

pub enum Outcome {
    Answer(Verdict),
    Answered,
    /// Nothing has been done yet, and doing it could hold up the filter's other calls.
    MustWait,
}

impl<C: Calls> Supervisor<C> {
    pub fn start(filter: Arc<Filter>, journal: &Path, calls: C, retired: Arc<EventFd>) -> io::Result<()> {
        let supervisor = Self { filter, journal: Journal::open(journal)?, calls, retired };
        let run = move || thread::scope(|scope| supervisor.run(scope));
        thread::Builder::new().stack_size(STACK).spawn(run).map(drop)
    }

    fn run<'a>(&'a self, scope: &'a Scope<'a, '_>) {
        self.journal.take_over(&self.filter);
        let (mut threads, mut forgotten) = (HashMap::new(), Instant::now());
        loop {
            let remembers = !threads.is_empty() || self.calls.remembers();
            let timeout = Timespec::try_from(MEMORY).ok().filter(|_| remembers);
            let mut entries =
                [PollFd::new(&self.filter, PollFlags::IN), PollFd::new(&self.retired, PollFlags::IN)];
            let _ = poll(&mut entries, timeout.as_ref());
            if forgotten.elapsed() >= MEMORY || threads.len() >= MAX_KNOWN_THREADS {
                (threads, forgotten) = (HashMap::new(), Instant::now());
                self.calls.forget();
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
        let trap = Trap { call, process, filter: &self.filter, retired: &self.retired, may_wait };
        // Without this thread, the container's every connect would hang.
        let outcome = catch_unwind(AssertUnwindSafe(|| self.calls.serve(&trap))).ok().flatten();
        match outcome.unwrap_or(Outcome::Answer(Verdict::Continue)) {
            Outcome::Answer(verdict) => self.filter.answer(call.id, verdict),
            Outcome::Answered => {}
            Outcome::MustWait => return false,
        }
        true
    }
}

impl Trap<'_> {
    pub fn descriptor(&self) -> i32 {
        self.call.arguments[0] as i32
    }

    /// A copy of what that descriptor holds.
    pub fn socket(&self) -> Option<OwnedFd> {
        self.process.copy_of(self.descriptor())
    }
}
