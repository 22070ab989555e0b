//! `serve`: holds what must outlive an agent, which is each container's filters and companions, and keeps its agent running.
//!
//! It never answers a call, and reads nothing of a container's.

pub mod protocol;

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hostlane_kernel::passing;
use hostlane_kernel::seccomp::Filter;
use hostlane_supervisor::sockets;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::protocol::{Container, Order};
use crate::files::{self, Run};
use crate::peers;
use crate::ports::{self, Publication};

const TICK: Duration = Duration::from_secs(1);
/// An agent that cannot run is started no more often than this.
const RESTART: Duration = Duration::from_millis(50);
/// An agent that takes no order for this long is replaced.
const STALL: Duration = Duration::from_secs(2);

struct Held {
    container: Container,
    /// By journal.
    filters: BTreeMap<u64, Filter>,
    /// Each is bound, and its agent has it listen while the container does.
    companions: BTreeMap<Publication, OwnedFd>,
    fault: Option<String>,
    agent: Option<Agent>,
    started: Option<Instant>,
}

struct Agent {
    process: Child,
    orders: OwnedFd,
}

pub fn run() -> Result<()> {
    let run = Run::find()?;
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(run.reports())
        .context("making the runtime folder")?;
    let lock = File::open(&run.0)?;
    lock.try_lock().context("another `hostlane-rootless serve` is running")?;
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let mut complaint = None;
    follow_peers(&run, &mut complaint);
    let listener = UnixListener::from(passing::listen(&run.socket(), SocketType::STREAM, 0o600)?);
    let (mut all, mut ticked) = (BTreeMap::<u32, Held>::new(), Instant::now());
    loop {
        wait(&listener, &all);
        let is_due = ticked.elapsed() >= TICK;
        if is_due {
            follow_peers(&run, &mut complaint);
            ticked = Instant::now();
        }
        for (pid, held) in Vec::from_iter(all.extract_if(.., |_, held| held.has_ended(&run))) {
            // Its agent must not write the report again.
            drop(held);
            let _ = fs::remove_file(run.report(pid));
        }
        if let Ok(Err(error)) = listener.accept().map(|(caller, _)| answer(&caller, &mut all)) {
            eprintln!("refused a runtime's call: {error:#}");
        }
        all.values_mut().for_each(|held| held.tend(is_due));
    }
}

fn answer(caller: &UnixStream, all: &mut BTreeMap<u32, Held>) -> Result<()> {
    let Some((mut container, descriptor)) = Container::receive(caller)? else { return Ok(()) };
    let handed = container.handed.take();
    let held = all.entry(container.state.pid).or_insert_with(|| Held::new(container));
    match handed {
        Some(Order::Companion(publication)) => held.add_companion(publication, descriptor),
        Some(Order::Filter { journal }) => held.add_filter(journal, Filter::adopt(descriptor)?),
        _ => {
            held.add_filter(fastrand::u64(..), Filter::adopt(descriptor)?);
            held.publish();
        }
    }
    Ok(())
}

/// For a caller, or for the end of a filter or an agent.
fn wait(listener: &UnixListener, all: &BTreeMap<u32, Held>) {
    let filters = all.values().flat_map(|held| held.filters.values().map(AsFd::as_fd));
    let agents = all.values().flat_map(|held| &held.agent).map(|agent| agent.orders.as_fd());
    let ends = filters.chain(agents).map(|it| PollFd::from_borrowed_fd(it, PollFlags::empty()));
    let timeout = if all.values().all(|held| held.agent.is_some()) { TICK } else { RESTART };
    let mut entries = Vec::from_iter(ends.chain([PollFd::new(listener, PollFlags::IN)]));
    let _ = poll(&mut entries, Timespec::try_from(timeout).ok().as_ref());
}

/// Agents read only the copy, so the last good file holds.
fn follow_peers(run: &Run, complaint: &mut Option<String>) {
    let copy = || match peers::check(&files::peers()?)? {
        text if peers::read(&run.peers()).is_ok_and(|last| last == text) => Ok(()),
        text => files::write(&run.peers(), text),
    };
    let before = std::mem::replace(complaint, copy().err().map(|error| format!("{error:#}")));
    if let Some(new) = complaint.as_ref().filter(|_| *complaint != before) {
        eprintln!("{new}; the last good file holds");
    }
}

impl Held {
    fn new(container: Container) -> Self {
        let (filters, companions, fault, agent, started) = Default::default();
        Self { container, filters, companions, fault, agent, started }
    }

    fn add_companion(&mut self, publication: Publication, companion: OwnedFd) {
        order(&mut self.agent, &Order::Companion(publication), Some(&companion));
        self.companions.insert(publication, companion);
    }

    fn add_filter(&mut self, journal: u64, filter: Filter) {
        order(&mut self.agent, &Order::Filter { journal }, Some(&filter));
        self.filters.insert(journal, filter);
    }

    fn has_ended(&mut self, run: &Run) -> bool {
        for (journal, _) in self.filters.extract_if(.., |_, filter| filter.has_ended()) {
            let _ = fs::remove_file(run.journal(journal));
        }
        self.filters.is_empty()
    }

    fn tend(&mut self, is_due: bool) {
        self.agent.take_if(|agent| agent.has_ended());
        if is_due {
            self.publish();
        }
        if self.agent.is_some() || self.started.is_some_and(|at| at.elapsed() < RESTART) {
            return;
        }
        self.started = Some(Instant::now());
        self.agent =
            Agent::start(&self.container).inspect_err(|error| eprintln!("starting an agent: {error:#}")).ok();
        // The companions go first, or the agent would leave a waiting `accept` to the kernel.
        for (publication, companion) in &self.companions {
            order(&mut self.agent, &Order::Companion(*publication), Some(companion));
        }
        for (&journal, filter) in &self.filters {
            order(&mut self.agent, &Order::Filter { journal }, Some(filter));
        }
        order(&mut self.agent, &Order::Fault(self.fault.clone()), None);
    }

    /// Binds the ports that are still missing.
    fn publish(&mut self) {
        let wanted = ports::parse(&self.container.metadata);
        let mut fault = wanted.as_ref().err().map(|error| format!("{error:#}"));
        for publication in wanted.unwrap_or_default() {
            match (!self.companions.contains_key(&publication)).then(|| bind(publication.host)) {
                Some(Ok(companion)) => self.add_companion(publication, companion),
                // The host has no IPv6.
                None | Some(Err(Errno::AFNOSUPPORT)) => {}
                Some(Err(error)) => fault = Some(format!("cannot listen at {}: {error}", publication.host)),
            }
        }
        let fault = fault.map(|text| String::from_iter(text.chars().take(500)));
        if std::mem::replace(&mut self.fault, fault) != self.fault {
            self.fault.iter().for_each(|fault| eprintln!("container {:?}: {fault}", self.container.state.id));
            order(&mut self.agent, &Order::Fault(self.fault.clone()), None);
        }
    }
}

fn bind(address: SocketAddr) -> Result<OwnedFd, Errno> {
    let socket = sockets::tcp(address.is_ipv6())?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, true)?;
    }
    net::bind(&socket, &address).map(|()| socket)
}

/// An agent that misses an order is ended, and its successor gets them all.
fn order(agent: &mut Option<Agent>, order: &Order, descriptor: Option<&dyn AsFd>) {
    agent.take_if(|agent| order.send(&agent.orders, descriptor).is_err());
}

impl Agent {
    fn start(container: &Container) -> Result<Self> {
        let (orders, theirs) =
            net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        sockopt::set_socket_timeout(&orders, sockopt::Timeout::Send, Some(STALL))?;
        // This very build, whatever has been installed since; and out of reach of a terminal's interrupt.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("hostlane-rootless").arg("agent").arg(serde_json::to_string(container)?);
        Ok(Self { process: command.stdin(theirs).process_group(0).spawn()?, orders })
    }

    fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(&self.orders, PollFlags::empty())], Some(&Timespec::default())) == Ok(1)
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
