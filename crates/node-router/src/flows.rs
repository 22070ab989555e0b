//! The log of what policy denied and revoked on either path, and the counts of the router's other doings.

use std::collections::HashMap;
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use futures::StreamExt;
use hostlane_ebpf::flows::FlowTable;
use hostlane_model::policy::{self, Attempt, Direction, Protocol, Verdict};
use hostlane_model::reason::Reason;
use hostlane_model::report::Path;
use hostlane_model::sandbox::{Sandbox, SandboxId};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tracing::{info, warn};

use crate::controller_client::Controller;
use crate::snapshot::{Snapshot, Snapshots};

const WINDOW: Duration = Duration::from_secs(1);
/// Lines per window, for denials and for revocations each, so that neither hides the other.
const POD_LINES: u32 = 5;
const NODE_LINES: u32 = 100;
const POLICIES_SHOWN: usize = 8;
const DIALS_REMEMBERED: usize = 8192;
/// More than can be granted between two of the recorder's sweeps.
pub const QUEUE_LENGTH: usize = 4 * NODE_LINES as usize;

/// The refusal, if there was one, by pod and destination.
type Dials = HashMap<(SandboxId, SocketAddr), Option<Reason>>;
type Labels = [(&'static str, &'static str); 2];

/// No call on it blocks.
#[derive(Clone)]
pub struct Flows {
    /// Unless flows are not recorded.
    pub table: Option<Arc<FlowTable>>,
    dropped: Counter,
    last_dials: Arc<Mutex<Dials>>,
    entries: mpsc::Sender<Entry>,
    denials: Arc<Tally>,
    revocations: Arc<Tally>,
    /// By `path` and `reason`. One answer serves many connections.
    dials: Family<Labels, Counter>,
    dial_seconds: Histogram,
    resets: Family<[(&'static str, &'static str); 1], Counter>,
    pub keeper_restarts: Counter,
    cni_calls: Family<Labels, Counter>,
    cni_add_seconds: Histogram,
}

/// Why hostlane ends a lane connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reset(&'static str);

impl Reset {
    pub const POLICY: Self = Self("policy");
    pub const POD_DELETED: Self = Self("pod-deleted");
    pub const DRAINED: Self = Self("drained");
    pub const LIMIT: Self = Self("limit");
    pub const BUFFERS: Self = Self("buffers");
    pub const FILTERED: Self = Self("filtered");
    pub const UPLINK: Self = Self("uplink");
    pub const PROBE_FAILED: Self = Self("probe-failed");
    pub const UNACCEPTED: Self = Self("unaccepted");
    const ALL: [Self; 9] = [
        Self::POLICY,
        Self::POD_DELETED,
        Self::DRAINED,
        Self::LIMIT,
        Self::BUFFERS,
        Self::FILTERED,
        Self::UPLINK,
        Self::PROBE_FAILED,
        Self::UNACCEPTED,
    ];
}

#[derive(Default)]
struct Tally {
    total: Family<Labels, Counter>,
    budget: Mutex<Budget>,
}

#[derive(Clone)]
pub struct Entry {
    pub time_micros: u64,
    pub path: Path,
    pub sandbox: Arc<Sandbox>,
    pub attempt: Attempt,
    /// Zero if it is not known.
    pub client_port: u16,
    peer_name: Option<String>,
    /// How many connections were cut; none for a denial.
    pub revoked: Option<usize>,
    /// The pod's entries of this kind that the rate limit has left out since its previous one.
    pub suppressed: u64,
}

pub fn now_micros() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}

impl Flows {
    /// The queue is for [`write`].
    pub fn new() -> (Self, mpsc::Receiver<Entry>) {
        let (entries, queue) = mpsc::channel(QUEUE_LENGTH);
        let flows = Self {
            table: None,
            dropped: Counter::default(),
            last_dials: Arc::default(),
            entries,
            denials: Arc::default(),
            revocations: Arc::default(),
            dials: Family::default(),
            dial_seconds: Histogram::new(exponential_buckets(0.000_05, 2.0, 14)),
            resets: Family::default(),
            keeper_restarts: Counter::default(),
            cni_calls: Family::default(),
            cni_add_seconds: Histogram::new(exponential_buckets(0.005, 2.0, 14)),
        };
        flows.start_at_zero();
        (flows, queue)
    }

    /// Prometheus would miss the first event of a series that began with it.
    fn start_at_zero(&self) {
        for (one, other) in [(true, true), (true, false), (false, true), (false, false)] {
            let path = if one { Path::Lane } else { Path::Overlay };
            let labels = policy_labels(path, if other { Direction::Ingress } else { Direction::Egress });
            [&self.denials, &self.revocations].iter().for_each(|it| drop(it.total.get_or_create(&labels)));
            drop(self.cni_calls.get_or_create(&cni_labels(one, other)));
        }
        for refusal in Reason::ALL.iter().copied().map(Some).chain([None]) {
            drop(self.dials.get_or_create(&dial_labels(refusal)));
        }
        Reset::ALL.into_iter().for_each(|reason| self.reset(reason, 0));
    }

    pub fn register(&self, registry: &mut Registry) {
        let (denials, revocations) = (self.denials.total.clone(), self.revocations.total.clone());
        registry.register("policy_denials", "Connection attempts that NetworkPolicy denied", denials);
        registry.register("policy_revocations", "Live connections that a policy change cut", revocations);
        registry.register(
            "flow_records_dropped",
            "Flows and denials that got no record",
            self.dropped.clone(),
        );
        registry.register("dials", "Decisions on a pod's path to a destination", self.dials.clone());
        registry.register("dial_seconds", "How long a decision took", self.dial_seconds.clone());
        registry.register("lane_resets", "Lane connections that hostlane ended", self.resets.clone());
        registry.register("keeper_restarts", "Keepers that died or stalled", self.keeper_restarts.clone());
        registry.register("cni_calls", "The CNI plugin's ADDs and DELs", self.cni_calls.clone());
        registry.register("cni_add_seconds", "How long an ADD took", self.cni_add_seconds.clone());
    }

    pub fn reset(&self, Reset(reason): Reset, connections: u64) {
        self.resets.get_or_create(&[("reason", reason)]).inc_by(connections);
    }

    pub fn cni_called(&self, is_add: bool, failed: bool, took: Duration) {
        self.cni_calls.get_or_create(&cni_labels(is_add, failed)).inc();
        if is_add {
            self.cni_add_seconds.observe(took.as_secs_f64());
        }
    }

    pub fn dialed(&self, dialed: (SandboxId, SocketAddr), refusal: Option<Reason>, took: Duration) {
        self.dials.get_or_create(&dial_labels(refusal)).inc();
        self.dial_seconds.observe(took.as_secs_f64());
        let mut last = self.last_dials.lock();
        if last.len() == DIALS_REMEMBERED {
            last.clear();
        }
        last.insert(dialed, refusal);
    }

    /// Why the pod's last dial of this destination was refused, if it has lately made one.
    pub fn last_dial(&self, pod: SandboxId, destination: SocketAddr) -> Option<Option<Reason>> {
        self.last_dials.lock().get(&(pod, destination)).copied()
    }

    pub fn records_dropped(&self, count: u64) {
        self.dropped.inc_by(count);
    }

    pub fn denied(
        &self,
        path: Path,
        sandbox: Arc<Sandbox>,
        attempt: Attempt,
        client_port: u16,
        peer_name: Option<String>,
    ) {
        self.submit(&self.denials, Entry { client_port, peer_name, ..Entry::new(path, sandbox, attempt) });
    }

    pub fn revoked(&self, path: Path, sandbox: Arc<Sandbox>, attempt: Attempt, connections: usize) {
        self.submit(
            &self.revocations,
            Entry { revoked: Some(connections), ..Entry::new(path, sandbox, attempt) },
        );
    }

    fn submit(&self, tally: &Tally, entry: Entry) {
        let labels = policy_labels(entry.path, entry.attempt.direction);
        tally.total.get_or_create(&labels).inc_by(entry.revoked.unwrap_or(1) as u64);
        let (mut budget, id) = (tally.budget.lock(), entry.sandbox.id());
        if let Some(suppressed) = budget.spend(id, Instant::now())
            && self.entries.try_send(Entry { suppressed, ..entry }).is_err()
        {
            budget.suppressed.insert(id, suppressed + 1);
        }
    }
}

fn policy_labels(path: Path, direction: Direction) -> Labels {
    [("path", path.label()), ("direction", direction.label())]
}

fn dial_labels(refusal: Option<Reason>) -> Labels {
    [("path", Path::unless(refusal).label()), ("reason", refusal.map_or("", Reason::label))]
}

fn cni_labels(is_add: bool, failed: bool) -> Labels {
    [("command", if is_add { "add" } else { "del" }), ("outcome", if failed { "failed" } else { "ok" })]
}

/// Logs each entry, and passes it on to the recorder.
pub async fn write(
    queue: mpsc::Receiver<Entry>,
    recorder: mpsc::Sender<Entry>,
    snapshots: Snapshots,
    controller: Controller,
) {
    let record = |entry: Entry| {
        let _ = recorder.try_send(entry.clone());
        entry.record(snapshots.borrow().clone(), &controller)
    };
    ReceiverStream::new(queue).for_each_concurrent(16, record).await;
}

impl Entry {
    fn new(path: Path, sandbox: Arc<Sandbox>, attempt: Attempt) -> Self {
        let time_micros = now_micros();
        Self {
            time_micros,
            path,
            sandbox,
            attempt,
            client_port: 0,
            peer_name: None,
            revoked: None,
            suppressed: 0,
        }
    }

    async fn record(self, snapshot: Arc<Snapshot>, controller: &Controller) {
        let Attempt { direction, peer: peer_address, protocol, port } = self.attempt;
        let (denied_by, isolated_by) = match snapshot.judge(&self.sandbox, self.attempt) {
            Verdict::Denied(decider) => (Some(decider.to_string()), None),
            _ => (None, Some(self.isolation(&snapshot))),
        };
        let peer = match self.peer_name {
            Some(name) => Some(name),
            None => {
                let names = controller.identify(&snapshot, [peer_address]).await;
                names.values().find_map(|name| Some(name.pod()?.full_name()))
            }
        };
        let pod = self.sandbox.pod.as_ref().map(ToString::to_string);
        let (path, side) = (self.path.label(), direction.label());
        let (protocol, suppressed) = (protocol.map_or("other", Protocol::label), self.suppressed);

        let Some(connections) = self.revoked else {
            info!(
                path, direction = side, pod, peer, %peer_address, protocol, port, isolated_by, denied_by, suppressed,
                "connection denied"
            );
            return;
        };
        warn!(
            path, direction = side, pod, peer, %peer_address, protocol, port, isolated_by, denied_by, connections, suppressed,
            "connections revoked"
        );
        if let Some(pod) = &self.sandbox.pod {
            let way = if direction == Direction::Ingress { "from" } else { "to" };
            // The Event is for the pod's namespace, which is not to learn the names in another.
            let is_neighbour = |peer: &String| peer.split('/').next() == Some(&pod.namespace);
            let peer = peer.filter(is_neighbour).unwrap_or_else(|| peer_address.to_string());
            let (how, by) =
                denied_by.map_or(("isolated", isolated_by.unwrap_or_default()), |by| ("denied", by));
            let message = format!(
                "Cut {connections} {path} connection(s) {way} {peer} on port {port}: {side} is {how} by {by}"
            );
            controller.event(pod, true, "ConnectionsRevoked", message);
        }
    }

    fn isolation(&self, snapshot: &Snapshot) -> String {
        let Some(pod) = snapshot.pod_of(&self.sandbox) else { return "the pod's deletion".into() };
        let names: Vec<_> = policy::isolating(&snapshot.view, pod, self.attempt.direction).collect();
        match names.len() {
            0 => "a policy that has since been removed".into(),
            1..=POLICIES_SHOWN => names.join(", "),
            count => format!("{} and {} more", names[..POLICIES_SHOWN].join(", "), count - POLICIES_SHOWN),
        }
    }
}

#[derive(Default)]
struct Budget {
    opened: Option<Instant>,
    by_pod: HashMap<SandboxId, u32>,
    by_node: u32,
    suppressed: HashMap<SandboxId, u64>,
}

impl Budget {
    /// Grants a line, and says how many of the pod's were refused since its last.
    fn spend(&mut self, sandbox: SandboxId, now: Instant) -> Option<u64> {
        if self.opened.is_none_or(|opened| now - opened >= WINDOW) {
            // A pod that has gone never comes back for its count.
            let suppressed =
                Some(mem::take(&mut self.suppressed)).filter(|all| all.len() < NODE_LINES as usize * 10);
            *self = Self { opened: Some(now), suppressed: suppressed.unwrap_or_default(), ..Self::default() };
        }
        let by_pod = self.by_pod.entry(sandbox).or_default();
        if *by_pod == POD_LINES || self.by_node == NODE_LINES {
            *self.suppressed.entry(sandbox).or_default() += 1;
            return None;
        }
        *by_pod += 1;
        self.by_node += 1;
        Some(self.suppressed.remove(&sandbox).unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_noisy_pod_does_not_silence_its_neighbour() {
        let (mut budget, now) = (Budget::default(), Instant::now());
        assert_eq!((0..1000).filter_map(|_| budget.spend(SandboxId(1), now)).count(), POD_LINES as usize);
        assert_eq!(budget.spend(SandboxId(2), now), Some(0));
        assert_eq!(budget.spend(SandboxId(1), now + WINDOW), Some(1000 - u64::from(POD_LINES)));
    }

    #[test]
    fn many_pods_share_the_limit_of_the_node() {
        let (mut budget, now) = (Budget::default(), Instant::now());
        assert_eq!(
            (0..1000).filter_map(|pod| budget.spend(SandboxId(pod), now)).count(),
            NODE_LINES as usize
        );
    }
}
