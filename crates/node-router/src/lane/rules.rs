//! The lane's rules: whether a pod may dial, whether it is admitted, and what stays valid.
//!
//! They are functions of [`Facts`] alone. Dials, rechecks and `explain` all call the same ones.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hostlane_model::address::{Family, NodeIp, PodIp};
use hostlane_model::policy::{Attempt, Direction};
use hostlane_model::reason::Reason;
use hostlane_model::sandbox::{Sandbox, SandboxId};

use crate::snapshot::Snapshot;

/// How long connections that were all short are left to the overlay, before the lane is tried again.
pub const COOLDOWN: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Facts {
    /// By the clock of leases.
    pub now: Duration,
    pub snapshot: Arc<Snapshot>,
    pub pods: BTreeMap<SandboxId, Pod>,
    /// Why no new connection takes the lane on this node.
    pub faults: BTreeMap<Fault, String>,
    pub cannot_shape: bool,
    pub uplinks: Uplinks,
}

/// Each node that the lane's namespace has been set up for, with what keeps the lane from it.
pub type Uplinks = BTreeMap<NodeIp, Option<Obstacle>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    NoRoute,
    /// With the link's name.
    NotEthernet(String),
    Ipsec,
    /// With the sign of it.
    Encrypted(String),
}

/// What a pod's host sockets take up.
#[derive(Default)]
pub struct Holdings {
    /// Whether it has made any listen, but for its companions.
    pub has_strays: bool,
    /// Bytes, in the connections that it dialed.
    pub buffered: u64,
    /// Their servers.
    pub servers: BTreeSet<SocketAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Stopping,
    Namespace,
    Audit,
    Keeper,
}

/// What this node has found out about a pod, beyond what the controller says.
#[derive(Clone, Debug, Default)]
pub struct Pod {
    /// Whether the running keeper serves it. Without that, no doorbell would be rung.
    pub is_served: bool,
    pub is_redirected: bool,
    /// Whether its namespace has been made a stock one, which answers no doorbell.
    pub is_stock: bool,
    pub is_at_quota: bool,
    pub is_over_budget: bool,
    /// The ports of listeners that have an option which no companion can copy, each with a listener's cookie.
    pub foreign_ports: BTreeMap<u16, u64>,
    /// The ports at which some listener has no companion, and would get none of the lane's connections.
    pub partial_ports: BTreeSet<u16>,
    /// Whether each container got the shim, by name.
    pub injected: BTreeMap<String, bool>,
    pub setup_failure: Option<String>,
    /// Why a launcher last ran its command without a filter.
    pub launch_failure: Option<String>,
}

/// Where in its pod a listener is bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BindAddress {
    pub address: SocketAddr,
    pub ipv6_only: bool,
}

/// One of the node's lane ports. It stands for one bind address of one pod.
#[derive(Clone, Copy, Debug)]
pub struct LanePort {
    pub id: u64,
    pub number: u16,
    pub sandbox: SandboxId,
    pub bind: BindAddress,
    /// False until it has a companion, and while a program without the shim accepts from its listener.
    pub is_open: bool,
    pub cooldown_until: Duration,
}

/// What the client's node decides about a dial by itself. A grant stands while its plan would be the same.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub source: PodIp,
    /// Each with whether the pod's egress policy allows it.
    pub backends: Vec<(SocketAddr, bool)>,
}

/// What becomes of a ticket when things change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Keep,
    /// New connections take the overlay. Those under way complete.
    Retire,
    Remove,
    /// Its connections end too.
    Forbid,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoRoute => write!(formatter, "there is no route to it"),
            Self::NotEthernet(link) => write!(formatter, "its route takes {link}, which is not Ethernet"),
            Self::Ipsec => write!(formatter, "an IPsec policy covers it, which the lane would skip"),
            Self::Encrypted(sign) => write!(formatter, "the lane might skip the base's encryption: {sign}"),
        }
    }
}

impl BindAddress {
    /// Whether a connection to `address` can reach it. Among several, the kernel picks the highest.
    pub fn rank(self, address: IpAddr) -> Option<u8> {
        let bound = self.address.ip().to_canonical();
        let wildcard = bound.is_unspecified()
            && (bound.is_ipv4() == address.is_ipv4() || (address.is_ipv4() && !self.ipv6_only));
        (bound == address || wildcard).then(|| 2 * u8::from(!wildcard) + u8::from(self.address.is_ipv4()))
    }
}

/// The pod, if it may take the lane now.
pub fn eligible(facts: &Facts, id: SandboxId) -> Result<(&Arc<Sandbox>, &Pod), Reason> {
    let (sandbox, pod) =
        facts.snapshot.sandboxes.get(&id).zip(facts.pods.get(&id)).ok_or(Reason::NotInjected)?;
    let spec = facts.snapshot.pod_of(sandbox).ok_or(Reason::NodeNotReady)?;
    let obstacle = (spec.ineligible)
        .or(pod.is_redirected.then_some(Reason::Redirected))
        .or(((facts.cannot_shape || facts.snapshot.is_addon) && spec.limits.need_shaping())
            .then_some(Reason::Limit))
        .or(pod.is_over_budget.then_some(Reason::Quota))
        .or((!pod.is_served || pod.is_stock || !facts.faults.is_empty()).then_some(Reason::NodeNotReady));
    obstacle.map_or(Ok((sandbox, pod)), Err)
}

pub fn plan(facts: &Facts, id: SandboxId, destination: SocketAddr) -> Result<Plan, Reason> {
    let (snapshot, (sandbox, _)) = (&facts.snapshot, eligible(facts, id)?);
    let source = sandbox.address(Family::of(destination.ip())).ok_or(Reason::AddressFamily)?;
    let backends = match snapshot.view.services.get(&destination) {
        Some(service) => service.backends.as_deref().map_err(|reason| *reason)?,
        None => std::slice::from_ref(&destination),
    };
    if backends.is_empty() {
        return Err(Reason::NoEndpoints);
    }
    // kube-proxy shows a pod that reaches itself the node's address, which the lane would not.
    if backends.iter().any(|backend| backend.ip() == source.0) {
        return Err(Reason::OwnPod);
    }
    let allows = |to: &SocketAddr| {
        snapshot.judge(sandbox, Attempt::tcp(Direction::Egress, to.ip(), to.port())).allows()
    };
    Ok(Plan { source, backends: backends.iter().map(|backend| (*backend, allows(backend))).collect() })
}

/// The node that has `backend`, and the addresses between which the lane runs to it.
pub fn route(facts: &Facts, backend: SocketAddr) -> Result<(&str, (NodeIp, NodeIp)), Reason> {
    let (name, _) = facts.snapshot.locate(backend.ip()).ok_or(Reason::NotAPod)?;
    let ends =
        lane_ends(&facts.snapshot, name).filter(|(own, _)| backend.is_ipv6() || own.family() == Family::V4);
    let ends = ends.ok_or(Reason::AddressFamily)?;
    match facts.uplinks.get(&ends.1).ok_or(Reason::NodeNotReady)? {
        None => Ok((name, ends)),
        Some(Obstacle::Encrypted(_)) => Err(Reason::Encrypted),
        Some(_) => Err(Reason::Uplink),
    }
}

/// This node's address, and that node's.
pub fn lane_ends(snapshot: &Snapshot, node: &str) -> Option<(NodeIp, NodeIp)> {
    snapshot.own_node()?.lane_to(snapshot.view.nodes.get(node)?)
}

/// A router speaks only for its own pods.
pub fn speaks_for(snapshot: &Snapshot, node: &str, client: IpAddr) -> bool {
    match snapshot.is_addon {
        true => snapshot.view.addresses.get(&client).is_some_and(|own| **own == *node),
        false => snapshot.view.nodes.get(node).is_some_and(|node| node.has_pod_at(client)),
    }
}

/// Among the sandbox's own lane ports, the one for the listener that the overlay would reach at `server`.
pub fn admit<'a>(
    facts: &Facts,
    sandbox: &Sandbox,
    ports: impl Iterator<Item = &'a LanePort>,
    (client, server): (IpAddr, SocketAddr),
) -> Result<&'a LanePort, Reason> {
    if client.is_ipv4() != server.is_ipv4() {
        return Err(Reason::NotAPod);
    }
    let verdict = facts.snapshot.judge(sandbox, Attempt::tcp(Direction::Ingress, client, server.port()));
    if !verdict.allows() {
        // A denial would also end the connections that are open.
        return Err(if verdict.awaits_peer() { Reason::NodeNotReady } else { Reason::Denied });
    }
    let (_, pod) = eligible(facts, sandbox.id()).map_err(|_| Reason::PeerIneligible)?;
    let ports = ports.filter(|port| port.bind.address.port() == server.port());
    let best =
        ports.filter_map(|port| Some((port.bind.rank(server.ip())?, port))).max_by_key(|(rank, _)| *rank);
    match best.map(|(_, port)| port).filter(|port| port.is_open) {
        _ if facts.snapshot.is_addon && route(facts, (client, 0).into()) == Err(Reason::Encrypted) => {
            Err(Reason::Encrypted)
        }
        _ if pod.is_at_quota => Err(Reason::Quota),
        _ if pod.foreign_ports.contains_key(&server.port()) => Err(Reason::ListenerOption),
        Some(_) if pod.partial_ports.contains(&server.port()) => Err(Reason::MixedListeners),
        Some(port) if facts.now < port.cooldown_until => Err(Reason::ShortConnections),
        port => port.ok_or(Reason::NoListener),
    }
}

/// A ticket for `port` stands while the same request would be admitted to the same port.
pub fn review(facts: &Facts, port: &LanePort, admitted: Result<&LanePort, Reason>) -> Action {
    match admitted {
        Ok(admitted) if admitted.id == port.id => Action::Keep,
        Err(Reason::Denied) if !facts.snapshot.is_addon => Action::Forbid,
        _ => Action::Retire,
    }
}

/// How long the shim may rely on a refusal, unless it is forgotten sooner because something changed.
pub fn shelf_life(reason: Reason) -> Duration {
    match reason {
        Reason::PeerUnreachable | Reason::Certificate | Reason::NodeNotReady | Reason::Quota => {
            Duration::ZERO
        }
        _ => Duration::from_secs(5),
    }
}
