//! The overlay: one writer that makes the node's tunnel, routes and firewall match the router's state.

/// The value of the first netlink attribute of one variant.
macro_rules! find {
    ($attributes:expr, $variant:path) => {
        $attributes.iter().find_map(|attribute| match attribute {
            $variant(value) => Some(value),
            _ => None,
        })
    };
}

mod conflist;
mod denials;
mod failsafe;
mod firewall;
mod netfilter;
mod revoke;
mod routes;
mod shaping;
mod sysctl;
mod tc;
mod topology;
mod tunnel;
mod watch;

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use hostlane_model::wiring::PodNetwork;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::{Instant, sleep_until};
use tracing::warn;

use self::conflist::Conflist;
use self::failsafe::Failsafe;
pub use self::firewall::{Firewall, hand_over};
use self::shaping::Shaping;
pub use self::shaping::{Meter, shapes};
use self::topology::Topology;
use self::watch::Disturbances;
use crate::audit::Audit;
use crate::config::Config;
use crate::state::{ShapingFault, SharedState};

/// The name of the VXLAN device.
pub const TUNNEL: &str = "hostlane.vx";

const RETRY: Duration = Duration::from_secs(1);
/// For what the kernel does not announce, such as a changed sysctl or a deleted file.
const INSPECTION: Duration = Duration::from_secs(30);

type Waiter = oneshot::Sender<Result<(), String>>;

#[derive(Clone)]
pub struct Overlay {
    shared: Arc<Shared>,
    waiters: mpsc::UnboundedSender<Waiter>,
}

#[derive(Default)]
struct Shared {
    changed: Notify,
    ready: AtomicBool,
    meter: Meter,
    failsafe_fault: Mutex<Option<String>>,
    shaping_changed: Notify,
}

impl Overlay {
    /// Works in the network namespace of the runtime's threads, until the last clone is dropped.
    pub fn start(config: Arc<Config>, state: SharedState, audit: Audit) -> Result<Self> {
        let (waiters, waiting) = mpsc::unbounded_channel();
        let shared = Arc::new(Shared::default());
        let disturbances = Disturbances::watch().context("watching the node's routes and rules")?;
        let (sweeps, sweep_requests) = mpsc::channel(1);
        let writer = Writer {
            shared: shared.clone(),
            shaping: Shaping::new(config.lane_ports.clone(), shared.meter.clone()),
            config,
            state: state.clone(),
            netlink: connect()?,
            firewall: Firewall::default(),
            failsafe: Failsafe::default(),
            conflist: Conflist::default(),
            wired: None,
            suspect_rules: true,
            sweeps,
        };
        let denials = denials::report(state.clone(), audit.clone());
        tokio::spawn(revoke::sweep_on_request(state, audit, sweep_requests));
        tokio::spawn(async move {
            tokio::select! {
                () = writer.run(waiting, disturbances) => {}
                () = denials => {}
            }
        });
        Ok(Self { shared, waiters })
    }

    /// The state has changed.
    pub fn wake(&self) {
        self.shared.changed.notify_one();
    }

    /// Resolves once the kernel holds a state no older than that of the first poll.
    pub async fn sync(&self) -> Result<()> {
        let (waiter, outcome) = oneshot::channel();
        self.waiters.send(waiter).ok();
        outcome.await.context("the overlay has stopped")?.map_err(|cause| anyhow!(cause))
    }

    /// Whether the last pass succeeded, so that the node can take pods.
    pub fn ready(&self) -> bool {
        self.shared.ready.load(Ordering::Relaxed)
    }

    /// A Prometheus collector of what has passed, and been dropped at, each bandwidth limit.
    pub fn meter(&self) -> &Meter {
        &self.shared.meter
    }

    /// Waits for a change in the state's `shaping_fault`. Cancelling it loses nothing.
    pub async fn shaping_changed(&self) {
        self.shared.shaping_changed.notified().await;
    }

    /// Why some pod would not be cut off if the firewall were flushed.
    pub fn failsafe_fault(&self) -> Option<String> {
        self.shared.failsafe_fault.lock().clone()
    }

    /// Resolves only after a bug.
    pub async fn ended(&self) {
        self.waiters.closed().await;
    }
}

/// Removes all that it can, and reports the first failure. Forwarding stays on: others may rely on it.
pub async fn uninstall() -> Result<()> {
    let netlink = connect()?;
    let links = tunnel::links(&netlink).await?;
    // Links first, so that no pod is left connected and unfiltered.
    let unwired = routes::remove(&netlink, &links).await;
    unwired.and(shaping::remove(&netlink, &links).await).and(firewall::remove().await)
}

fn connect() -> Result<rtnetlink::Handle> {
    let (connection, handle, _) = rtnetlink::new_connection().context("opening a netlink socket")?;
    tokio::spawn(connection);
    Ok(handle)
}

struct Writer {
    shared: Arc<Shared>,
    shaping: Shaping,
    config: Arc<Config>,
    state: SharedState,
    netlink: rtnetlink::Handle,
    firewall: Firewall,
    failsafe: Failsafe,
    conflist: Conflist,
    /// What the kernel is known to hold.
    wired: Option<Topology>,
    suspect_rules: bool,
    sweeps: mpsc::Sender<()>,
}

impl Writer {
    async fn run(mut self, mut waiting: mpsc::UnboundedReceiver<Waiter>, mut disturbances: Disturbances) {
        let mut due = Instant::now();
        loop {
            let mut waiters = Vec::new();
            tokio::select! {
                count = waiting.recv_many(&mut waiters, usize::MAX) => if count == 0 { return },
                () = self.shared.changed.notified() => {}
                _ = disturbances.routes.next() => self.wired = None,
                changes = disturbances.rules.next() => {
                    self.firewall.note(changes);
                    self.suspect_rules = true;
                }
                () = sleep_until(due) => {
                    self.firewall.doubt();
                    self.failsafe.doubt();
                    (self.wired, self.suspect_rules, due) = (None, true, Instant::now() + INSPECTION);
                }
            }
            let outcome = if self.state.read().generation.is_none() {
                Err("the router has not heard from the controller yet".into())
            } else {
                self.pass().await.map_err(|error| format!("{error:#}")).inspect_err(|error| {
                    warn!(error, "the overlay is not up to date");
                    due = due.min(Instant::now() + RETRY);
                })
            };
            self.shared.ready.store(outcome.is_ok(), Ordering::Relaxed);
            for waiter in waiters {
                waiter.send(outcome.clone()).ok();
            }
        }
    }

    async fn pass(&mut self) -> Result<()> {
        let (ruleset, topology) = {
            let state = self.state.read();
            (self.firewall.compile(&self.config, &state), Topology::of(&state))
        };
        let suspect_rules = mem::take(&mut self.suspect_rules);
        // The firewall goes first: a pod becomes reachable only once its policy holds.
        let may_forbid = self.firewall.apply(ruleset).await;
        // Sockets can be destroyed even when the rules cannot be changed.
        if !matches!(may_forbid, Ok(false)) {
            self.sweeps.try_send(()).ok();
        }
        may_forbid?;
        let topology = topology?;
        if self.wired.as_ref() != Some(&topology) {
            self.wired = None;
            self.wire(&topology).await?;
            self.wired = Some(topology);
        }
        if suspect_rules {
            firewall::open_forward_chains().await?;
        }
        Ok(())
    }

    async fn wire(&mut self, topology: &Topology) -> Result<()> {
        sysctl::enable_forwarding(&topology.ranges)?;
        let links = tunnel::links(&self.netlink).await?;
        let veths =
            topology.pods.iter().filter_map(|(id, _)| Some((links.get(&id.link())?.header.index, id.link())));
        let fault = self.failsafe.reconcile(veths.collect()).err().map(|error| format!("{error:#}"));
        if mem::replace(&mut *self.shared.failsafe_fault.lock(), fault.clone()) != fault && fault.is_some() {
            warn!(cause = fault, "the failsafe is off, so pods are unfiltered if the firewall is flushed");
        }
        let device = tunnel::ensure(&self.netlink, &self.config, topology, &links).await?;
        let fault = self.shaping.reconcile(&self.netlink, &topology.limited, &device, &links).await;
        if self.state.read().shaping_fault != fault {
            if let Some(ShapingFault { cause, on_overlay }) = &fault {
                warn!(
                    cause,
                    on_overlay, "limits cannot be enforced on the lane, so limited pods stay off it"
                );
            }
            self.state.write().shaping_fault = fault;
            self.shared.shaping_changed.notify_one();
        }
        routes::reconcile(&self.netlink, topology, device.index, &links).await?;
        let network = PodNetwork { ranges: topology.ranges.clone(), mtu: device.mtu };
        self.conflist.reconcile(&self.config.cni, &network)
    }
}
