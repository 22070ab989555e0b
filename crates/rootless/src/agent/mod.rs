//! One container's agent: answers its filters' calls. It is in the container's user namespace and the host's network.

mod accept;
mod connect;
mod names;
mod published;
mod relay;
mod routes;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, stdin};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hostlane_kernel::diag::SocketDiag;
use hostlane_kernel::seccomp::Filter;
use hostlane_kernel::socket::Borrowed;
use hostlane_kernel::{netns, passing};
use hostlane_supervisor::accept::Turns;
use hostlane_supervisor::sockets::{self, KnownDefaults, OwnNetwork};
use hostlane_supervisor::{Calls, Outcome, Supervisor, Trap};
use hostlane_wire::options::Socket;
use nix::sys::eventfd::EventFd;
use parking_lot::{Mutex, RwLock};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use self::published::Published;
pub use self::routes::is_local;
use self::routes::{Routes, Table};
use crate::files::{self, Run};
use crate::holder::protocol::{Container, Order};
use crate::peers::{self, Peers};
use crate::ports::Publication;
use crate::report::{Direction, Reason, Report};

const TICK: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(20);

/// What the container's filters share.
struct Network {
    namespace: File,
    cookie: u64,
    host_cookie: u64,
    defaults: KnownDefaults,
    routes: Routes,
    peers: RwLock<Peers>,
    published: Published,
    turns: Turns,
    /// By inode: the descriptors that a program has been given and not told of.
    untold: Mutex<BTreeMap<u64, i32>>,
    report: Arc<Mutex<Report>>,
}

/// Without a network, every call continues.
struct ContainerCalls(Option<Arc<Network>>);

pub fn run(description: &str) -> Result<()> {
    let (run, container): (_, Container) = (Run::find()?, serde_json::from_str(description)?);
    rustix::thread::set_name(c"hostlane-agent")?;
    let path = run.report(container.state.pid);
    let earlier = Report::read(&path).filter(|it| it.container == container.state.id).unwrap_or_default();
    let report = Arc::new(Mutex::new(earlier));
    report.lock().container = container.state.id.clone();

    // Until it has joined the container, this process may have no other thread.
    let mut orders = Vec::new();
    let first = loop {
        match Order::receive(stdin()).context("the holder has gone")? {
            (Order::Filter { journal }, Some(filter)) => break (journal, Filter::adopt(filter)?),
            order => orders.push(order),
        }
    };
    let network = Network::join(container.state.pid, &first.1, report.clone());
    let failure = network.as_ref().err().map(|error| format!("nothing is swapped: {error:#}"));
    let (network, retired) = (network.ok(), Arc::new(EventFd::new()?));
    let (filters, companions, holders_fault, peers) = Default::default();
    let mut agent = Agent { run, network, retired, filters, companions, holders_fault, peers };
    agent.follow_peers();
    orders.into_iter().try_for_each(|order| agent.obey(order))?;
    agent.supervise(first.0, first.1)?;

    let (mut written, mut has_holder) = (None, true);
    while !agent.filters.is_empty() || has_holder {
        if !has_holder {
            if agent.hand_over(&container).is_ok() {
                return Ok(());
            }
            thread::sleep(TICK / 10);
        } else if is_readable(stdin(), TICK) {
            let order = Order::receive(stdin());
            has_holder = order.is_some();
            order.map_or(Ok(()), |order| agent.obey(order))?;
        }
        agent.filters.retain(|_, filter| !filter.has_ended());
        agent.follow_peers();
        let mut now = report.lock().clone();
        let own_fault = agent.network.as_ref().and_then(|it| it.published.fault());
        now.faults = [&failure, &agent.holders_fault, &own_fault].into_iter().flatten().cloned().collect();
        if written.as_ref() != Some(&now) && files::write(&path, serde_json::to_vec(&now)?).is_ok() {
            written = Some(now);
        }
    }
    Ok(fs::remove_file(path)?)
}

struct Agent {
    run: Run,
    network: Option<Arc<Network>>,
    retired: Arc<EventFd>,
    /// By journal.
    filters: BTreeMap<u64, Arc<Filter>>,
    companions: Vec<(Publication, Arc<OwnedFd>)>,
    holders_fault: Option<String>,
    /// The text of those in force.
    peers: Option<String>,
}

impl Agent {
    fn obey(&mut self, order: (Order, Option<OwnedFd>)) -> Result<()> {
        match order {
            (Order::Filter { journal }, Some(filter)) => self.supervise(journal, Filter::adopt(filter)?)?,
            (Order::Companion(publication), Some(companion)) => {
                let companion = Arc::new(companion);
                self.network.iter().try_for_each(|it| it.published.add(publication, companion.clone()))?;
                self.companions.push((publication, companion));
            }
            (Order::Fault(fault), _) => self.holders_fault = fault,
            _ => {}
        }
        Ok(())
    }

    fn supervise(&mut self, journal: u64, filter: Filter) -> io::Result<()> {
        let (filter, calls) = (Arc::new(filter), ContainerCalls(self.network.clone()));
        self.filters.insert(journal, filter.clone());
        Supervisor::start(filter, &self.run.journal(journal), calls, self.retired.clone())
    }

    fn follow_peers(&mut self) {
        let text = peers::read(&self.run.peers()).ok().filter(|text| self.peers.as_ref() != Some(text));
        if let Some((text, network)) = text.zip(self.network.as_ref()) {
            *network.peers.write() = Peers::parse(&text).unwrap_or_default();
            self.peers = Some(text);
        }
    }

    /// Sends a new holder all that the last one held, as a runtime would. Its agent takes over once this one has ended.
    fn hand_over(&self, container: &Container) -> Result<()> {
        let send = |order, descriptor: BorrowedFd<'_>| {
            let message = serde_json::to_vec(&Container { handed: Some(order), ..container.clone() })?;
            Ok(passing::send(UnixStream::connect(self.run.socket())?, &message, Some(descriptor))
                .map(drop)?)
        };
        self.filters
            .iter()
            .try_for_each(|(&journal, filter)| send(Order::Filter { journal }, filter.as_fd()))?;
        self.companions
            .iter()
            .try_for_each(|(publication, it)| send(Order::Companion(*publication), it.as_fd()))
    }
}

impl Network {
    fn join(pid: u32, filter: &Filter, report: Arc<Mutex<Report>>) -> Result<Arc<Self>> {
        // The runtime's process shuts others out until it has run the container's command.
        let mut has_run = false;
        let namespace = loop {
            match File::open(format!("/proc/{pid}/ns/net")) {
                Err(_) if !has_run => has_run = is_readable(filter, RETRY),
                opened => break opened.context("opening the container's network namespace")?,
            }
        };
        netns::join_owner(&namespace).context("the container has no network namespace of its own")?;
        // It now has the container's user, and the host's network.
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        let (cookie, table, diag) =
            inside(&namespace, || Ok((netns::cookie()?, Table::open()?, SocketDiag::open()?)))?;
        let host_cookie = netns::cookie()?;
        ensure!(cookie != host_cookie, "the container is in the host's network");
        let (routes, published) = (Routes::new(Table::open()?, table), Published::new(diag)?);
        let (defaults, peers, turns, untold) = Default::default();
        let network = Arc::new(Self {
            namespace,
            cookie,
            host_cookie,
            defaults,
            routes,
            peers,
            published,
            turns,
            untold,
            report,
        });
        let ringing = network.clone();
        thread::Builder::new().spawn(move || {
            let Err(error) = published::ring(&ringing);
            eprintln!("published ports have failed: {error}");
            std::process::exit(1)
        })?;
        Ok(network)
    }

    fn is_own(&self, socket: &OwnedFd) -> bool {
        Borrowed(socket.as_fd()).netns_cookie() == Some(self.cookie)
    }

    fn is_hosts(&self, socket: &OwnedFd) -> bool {
        Borrowed(socket.as_fd()).netns_cookie() == Some(self.host_cookie)
    }

    fn note(&self, direction: Direction, peer: SocketAddr, reason: Option<Reason>) {
        self.report.lock().note(direction, peer, reason);
    }
}

impl OwnNetwork for Network {
    fn socket(&self, ipv6: bool) -> Option<OwnedFd> {
        inside(&self.namespace, || Ok(sockets::tcp(ipv6)?)).ok()
    }

    fn defaults(&self) -> &KnownDefaults {
        &self.defaults
    }
}

impl Calls for ContainerCalls {
    fn serve(&self, trap: &Trap) -> Option<Outcome> {
        let network = self.0.as_deref()?;
        match trap.call.number {
            libc::SYS_connect => connect::serve(network, trap),
            libc::SYS_listen => accept::listen(network, trap),
            libc::SYS_accept | libc::SYS_accept4 => accept::serve(network, trap),
            libc::SYS_getsockname | libc::SYS_getpeername => names::serve(network, trap),
            _ => None,
        }
    }
}

/// On a thread of its own, since none may return to the host's namespace.
fn inside<T: Send>(namespace: &File, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    netns::on_own_thread(|| netns::enter(namespace).and_then(|()| work()))
}

fn is_readable(source: impl AsFd, patience: Duration) -> bool {
    poll(&mut [PollFd::new(&source, PollFlags::IN)], Timespec::try_from(patience).ok().as_ref()) == Ok(1)
}
