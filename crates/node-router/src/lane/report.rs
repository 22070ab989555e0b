//! What the lane can tell the CLI and the metrics.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use hostlane_kernel::diag::{LaneSocket, SocketDiag};
use hostlane_kernel::guard::records::{Role, Usage};
use hostlane_model::reason::Reason;
use hostlane_model::sandbox::SandboxId;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

pub use super::session::Health;
use super::{Lane, probe};

#[derive(Clone)]
pub struct Counters {
    /// Answers to pods' dials, by `path` and `reason`. One answer serves many connections.
    pub dials: Family<[(&'static str, &'static str); 2], Counter>,
    pub dial_seconds: Histogram,
}

impl Default for Counters {
    fn default() -> Self {
        Self {
            dials: Family::default(),
            dial_seconds: Histogram::new(exponential_buckets(0.000_05, 2.0, 14)),
        }
    }
}

impl Counters {
    pub(super) fn note_dial(&self, outcome: Result<(), Reason>, took: Duration) {
        let (path, reason) = outcome.map_or_else(|reason| ("overlay", reason.label()), |()| ("lane", ""));
        self.dials.get_or_create(&[("path", path), ("reason", reason)]).inc();
        self.dial_seconds.observe(took.as_secs_f64());
    }
}

pub struct PodReport {
    /// Why the pod is on the overlay.
    pub held_back: Option<Reason>,
    /// Whether each container got the shim, by name.
    pub injected: BTreeMap<String, bool>,
    /// How many of its containers run under the seccomp filter.
    pub filters: usize,
    pub launch_failure: Option<String>,
    /// Its listeners that the lane reaches.
    pub listeners: Vec<SocketAddr>,
    /// Bytes count once their connection has closed.
    pub usage: Usage,
    pub max_connections: u32,
}

impl Lane {
    /// Why no new connection takes the lane on this node.
    pub fn fault(&self) -> Option<String> {
        self.ledger.lock().fault.clone()
    }

    /// Why a listener that exists at `server` is left to the overlay.
    pub fn listener_obstacle(&self, id: SandboxId, server: SocketAddr) -> Option<Reason> {
        let ledger = self.ledger.lock();
        if ledger.pods.get(&id)?.foreign.holds(server.port()) {
            return Some(Reason::ListenerOption);
        }
        ledger.doors.leading_to(id, server)?.is_resting().then_some(Reason::ShortConnections)
    }

    /// Why some pod could not be set up, if any could not.
    pub fn join_failure(&self) -> Option<String> {
        self.ledger.lock().unjoined.values().next().cloned()
    }

    /// Whether one pod's connections to a destination on its own node are too short for the lane.
    pub fn grant_is_resting(&self, id: SandboxId, destination: SocketAddr) -> bool {
        self.ledger.lock().grants.is_resting(&(id, destination))
    }

    pub fn has_lsm(&self) -> bool {
        self.lsm
    }

    /// The nodes that this node's pods have dialed lately.
    pub fn peers(&self) -> BTreeMap<String, Health> {
        self.ledger.lock().sessions.iter().map(|(node, session)| (node.clone(), session.health())).collect()
    }

    /// Takes the state's lock.
    pub fn pods(&self) -> BTreeMap<SandboxId, PodReport> {
        let state = self.state.read();
        let ledger = self.ledger.lock();
        let report = |(&id, pod): (&SandboxId, &super::LanePod)| {
            let lacks_shim = !pod.injected.values().any(|injected| *injected);
            let doors = ledger.doors.iter().filter(|door| door.sandbox == id && !door.withdrawn);
            let report = PodReport {
                held_back: ledger.eligible(&state, id).err().or(lacks_shim.then_some(Reason::NotInjected)),
                injected: pod.injected.clone(),
                filters: ledger.keeper.filters_of(id),
                launch_failure: pod.launch_failure.clone(),
                listeners: doors.map(|door| door.place.bound).collect(),
                usage: self.guard.usages.get(&id.0).unwrap_or_default(),
                max_connections: self.max_connections(&state, &pod.sandbox),
            };
            (id, report)
        };
        ledger.pods.iter().map(report).collect()
    }

    /// Asks the kernel, which takes some milliseconds.
    pub fn connections(&self) -> io::Result<Vec<LaneSocket>> {
        let mut sockets = SocketDiag::open()?.lane_sockets(&self.guard.tags)?;
        sockets.retain(|it| {
            it.tag.sandbox != probe::SANDBOX && [Role::CLIENT, Role::SERVER].contains(&it.tag.role)
        });
        Ok(sockets)
    }
}
