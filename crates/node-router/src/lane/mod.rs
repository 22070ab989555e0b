//! The lane: who may dial whom with a host socket, written into the guard's maps.
//!
//! One task owns the [`State`], and never waits for anything but its next job. The tasks and the thread
//! that start here do the waiting, for pods, peers and the keeper, and hand it the outcome.

mod audit;
mod client;
mod doorbell_rule;
mod handle;
mod keepalive;
mod keeper_client;
mod listener;
mod namespace;
mod peer_api;
pub mod pod_api;
mod pod_stream;
mod probe;
mod prober;
mod random;
mod redirects;
pub mod report;
mod rules;
mod server;
mod session;
mod setup;
mod state;
mod syn;
pub mod teardown;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use hostlane_ebpf::guard::{self, sockets};
use hostlane_kernel::host::{self, GuardPaths};
use hostlane_kernel::netns;
use hostlane_model::paths::Paths;
use hostlane_model::sandbox::SandboxId;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::block_in_place;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use self::handle::Job;
pub use self::handle::Lane;
use self::keeper_client::Keeper;
use self::namespace::Namespace;
use self::prober::Prober;
use self::random::random_id;
use self::rules::Fault;
use self::server::ProbePort;
use self::session::Connector;
use self::setup::{Check, Setup};
use self::state::{Parts, State};
use crate::config::Config;
use crate::controller_client::Controller;
use crate::enforce::lane_sockets::Cause;
use crate::enforce::revoker::Revoker;
use crate::flows::Flows;
use crate::netlink::watch::Subscription;
use crate::platform;
use crate::shaping::ShapingFaults;
use crate::snapshot::Snapshots;
use crate::tasks::Tasks;

const TICK: Duration = Duration::from_millis(250);
/// Half of what the container runtime allows an NRI plugin.
const CHECK_TIMEOUT: Duration = Duration::from_secs(1);

/// What the lane uses of the router.
#[derive(Clone)]
pub struct Inputs {
    pub config: Arc<Config>,
    pub snapshots: Snapshots,
    pub shaping: ShapingFaults,
    pub controller: Controller,
    pub flows: Flows,
    pub revoker: Revoker<Cause>,
}

#[derive(Clone)]
pub struct Running {
    pub lane: Lane,
    checks: mpsc::UnboundedSender<Check>,
}

/// The running lane, or why this node has only the overlay.
pub type Status = watch::Receiver<Result<Running, String>>;

/// Loads the guard, takes over from the previous router, and tests both. The snapshot must already hold
/// the node's sandboxes. After a failure, nothing runs and it can be called again.
pub async fn start(inputs: Inputs, tasks: &Tasks) -> Result<Running> {
    let Inputs { config, controller, .. } = inputs.clone();
    let root = host::ROOT.as_ref();
    if let Some(obstacle) = platform::selinux(root).or_else(|| platform::kernel(root)) {
        bail!(obstacle);
    }
    let peers = peer_api::listen(config.peer_port).context("listening for other routers")?;
    let paths = GuardPaths::prepare().context("preparing the node's cgroups and bpffs")?;
    let guard = Arc::new(block_in_place(|| guard::load::load(&paths))?);
    block_in_place(teardown::end_outsiders).context("ending connections outside the lane's namespace")?;
    let namespace = block_in_place(|| Namespace::open(config.clone(), guard.clone()));
    let namespace = namespace.context("setting up the lane's namespace")?;
    let filters = Subscription::to_filters_everywhere().context("watching filters and routes")?;
    let (jobs, queued) = mpsc::unbounded_channel();
    let (lane, hearer) = (Lane(jobs.clone()), Lane(jobs));
    let report = move |event| hearer.tell(|state| state.hear_keeper(event));
    let started = block_in_place(|| Keeper::start(Paths::default(), paths.pins, report));
    let (keeper, serves) = started.context("starting the keeper")?;

    let ((sessions, opened), (setup, changes)) = (mpsc::unbounded_channel(), mpsc::channel(1));
    let ((probes, orders), (watches, watch_orders)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    let parts = Parts {
        guard: guard.clone(),
        keeper: keeper.clone(),
        flows: inputs.flows.clone(),
        revoker: inputs.revoker.causes.clone(),
        sessions,
        probes,
        watches,
        setup,
        lane_ports: config.lane_ports.clone(),
        is_port_free,
        max_pod_sockets: config.max_pod_sockets,
        max_pod_buffer: u64::from(config.max_pod_buffer_mib) << 20,
    };
    let mut state = State::new(parts, inputs.snapshots.borrow().clone(), serves);
    let port = ProbePort { id: random_id(), number: state.server.ports.free_number()? };
    let companion = probe::open(&guard, &keeper, port).await.context("opening the probe port")?;
    probe::self_test(&guard, &keeper, port, &companion).await.context("the guard failed its self-test")?;
    state.server.probe_port = port;

    let (checks, asked) = mpsc::unbounded_channel();
    let setup = Setup {
        lane: lane.clone(),
        controller: controller.clone(),
        snapshots: inputs.snapshots.clone(),
        pods: Default::default(),
    };
    let prober = Prober {
        lane: lane.clone(),
        orders,
        watches: watch_orders,
        changes: filters,
        checks: checks.clone(),
    };
    tasks.spawn("lane namespace", namespace.run(lane.clone(), inputs.snapshots.clone()));
    tasks.spawn("keepalive", keepalive::run(guard.clone(), Duration::from_secs(config.keepalive_seconds)));
    tasks.spawn("audit", audit::run(lane.clone(), guard));
    tasks.spawn("prober", prober.run());
    tasks.spawn("lane", run(state, queued, inputs));
    tasks.spawn("lane setup", setup.run(changes, asked));
    tasks.spawn("probe port", probe::answer(companion));
    tasks.spawn("peer API", peer_api::serve(lane.clone(), peers, controller.credentials()));
    tasks.spawn("keeper client", keeper.clone().ended());
    tasks.spawn(
        "sessions",
        Connector { lane: lane.clone(), keeper, controller, peer_port: config.peer_port }.run(opened),
    );
    Ok(Running { lane, checks })
}

async fn run(mut state: State, mut jobs: mpsc::UnboundedReceiver<Job>, inputs: Inputs) {
    let Inputs { mut snapshots, mut shaping, revoker: Revoker { mut swept, .. }, .. } = inputs;
    let mut clock = interval(TICK);
    clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let deadline = state.client.deadline();
        let late = async { sleep(deadline.unwrap_or_default().saturating_sub(guard::now())).await };
        let job: Job = tokio::select! {
            Some(job) = jobs.recv() => job,
            Ok(()) = snapshots.changed() => Box::new(|_| ()),
            Ok(()) = shaping.changed() => Box::new(|_| ()),
            Ok(()) = swept.changed() => {
                let revision = *swept.borrow_and_update();
                Box::new(move |state| state.server.tickets.swept(revision))
            }
            () = late, if deadline.is_some() => Box::new(|state| state.client.give_up_late_dials(&state.facts)),
            _ = clock.tick() => Box::new(|state| {
                state.tick();
                state.probe_neighbours();
            }),
        };
        let (snapshot, cannot_shape) =
            (snapshots.borrow_and_update().clone(), shaping.borrow_and_update().is_some());
        state.facts.now = guard::now();
        state.follow(snapshot, cannot_shape);
        job(&mut state);
    }
}

impl Running {
    /// Sends new connections to the overlay until the next router starts. Established ones carry on.
    pub async fn stop(&self) {
        self.lane.call(|state| state.set_fault(Fault::Stopping, Some("the router is stopping".into()))).await;
    }

    /// For a container that is about to start: waits until its pod is set up and has been looked into, since
    /// a chained plugin may have added a redirect. Returns whether another of its containers has the shim.
    pub async fn prepare(&self, id: SandboxId) -> bool {
        let (done, checked) = oneshot::channel();
        let _ = self.checks.send((id, done));
        let _ = timeout(CHECK_TIMEOUT, checked).await;
        self.lane
            .call(move |it| it.facts.pods.get(&id).is_some_and(|pod| pod.injected.values().any(|it| *it)))
            .await
    }

    pub fn note_container(&self, id: SandboxId, name: String, has_shim: bool) {
        self.lane.tell(move |state| state.update_pod(id, |pod| _ = pod.injected.insert(name, has_shim)));
    }
}

/// The node's programs keep their ports either way, but a connection to one could be taken for a lane connection.
fn is_port_free(port: u16) -> bool {
    let is_free = || sockets::is_free(port, (random_id() >> 33) as u32 | 1 << 30);
    let in_lane = || netns::within(host::lane_netns().ok()??, is_free).ok();
    in_lane() == Some(true) && is_free()
}
