//! The CLI's questions and the routers' answers. The answers are also what `-o json` prints.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use crate::limits::Limits;
use crate::policy::Protocol;
use crate::reason::Reason;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "ask", rename_all = "camelCase")]
pub enum Question {
    /// Answered by a list of one [`NodeStatus`].
    Status,
    /// Answered by a list of [`Check`].
    Check,
    /// Answered by a list of [`PodStatus`].
    Pods(Filter),
    /// Answered by a list of [`Connection`].
    Connections(Filter),
    /// Answered by a list of [`ShortcutFlow`].
    Shortcuts(Filter),
    /// Closes up to `most` lane connections of the pods that are off the lane. Answered by a list of [`Draining`].
    Drain { pods: Filter, most: usize },
    /// Asked of the client's node, and answered by an [`Explanation`] that lacks the servers' side.
    #[serde(rename = "departure")]
    ClientSide { pod: Filter, destination: SocketAddr, protocol: Protocol },
    /// Asked of the server's node, and answered by a [`ServerSide`], or null if no pod has the address.
    #[serde(rename = "arrival")]
    ServerSide { client: IpAddr, server: SocketAddr, protocol: Protocol },
    /// Answered by a [`Page`](crate::flow::Page) of what came after the cursor, or with none of all that is known.
    Flows { pods: Filter, cursor: Option<u64> },
    /// Answered by a list of [`Traffic`](crate::flow::Traffic).
    Traffic(Filter),
    /// Answered by [`Packets`](crate::flow::Packets). With no session, it begins one.
    Capture { pod: Filter, session: Option<u64>, ends: bool },
    /// Ends the queue pairs that lead from the one address to the other, whose node forbids them. Answered by null.
    Sever { pod: IpAddr, from: IpAddr },
    /// Answered by a string.
    KeeperLog,
}

/// The group and version under which the API server takes questions.
pub const API: &str = "hostlane.io/v1";

/// What RBAC must allow for a question.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Router,
    Flow,
    Capture,
    Drain,
}

impl Resource {
    pub const ALL: [Self; 4] = [Self::Router, Self::Flow, Self::Capture, Self::Drain];

    pub fn name(self) -> &'static str {
        match self {
            Self::Router => "routers",
            Self::Flow => "flows",
            Self::Capture => "captures",
            Self::Drain => "drains",
        }
    }

    /// Whether its verb is `create`, and not `get`.
    pub fn acts(self) -> bool {
        matches!(self, Self::Capture | Self::Drain)
    }
}

impl Question {
    pub fn resource(&self) -> Resource {
        match self {
            Self::Status | Self::Check | Self::KeeperLog => Resource::Router,
            Self::Drain { .. } | Self::Sever { .. } => Resource::Drain,
            Self::Capture { .. } => Resource::Capture,
            Self::Pods(_)
            | Self::Connections(_)
            | Self::Shortcuts(_)
            | Self::ClientSide { .. }
            | Self::ServerSide { .. }
            | Self::Flows { .. }
            | Self::Traffic(_) => Resource::Flow,
        }
    }

    pub fn pods(&self) -> Option<&Filter> {
        match self {
            Self::Status | Self::Check | Self::KeeperLog | Self::ServerSide { .. } | Self::Sever { .. } => {
                None
            }
            Self::Pods(pods) | Self::Connections(pods) | Self::Shortcuts(pods) | Self::Traffic(pods) => {
                Some(pods)
            }
            Self::Drain { pods, .. } | Self::Flows { pods, .. } => Some(pods),
            Self::ClientSide { pod, .. } | Self::Capture { pod, .. } => Some(pod),
        }
    }

    /// Whether rights in that namespace can be enough. Only its router knows whose a server's address is.
    pub fn is_within(&self, namespace: &str) -> bool {
        matches!(self, Self::ServerSide { .. })
            || self.pods().is_some_and(|it| it.namespace.as_deref() == Some(namespace))
    }
}

/// On a pod, a namespace or a node: `true` keeps new connections off the lane, whatever the mode.
pub const DRAINED: &str = "hostlane.io/drained";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Filter {
    pub namespace: Option<String>,
    pub name: Option<String>,
}

impl Filter {
    pub fn selects(&self, namespace: &str, name: &str) -> bool {
        self.namespace.as_ref().is_none_or(|own| own == namespace)
            && self.name.as_ref().is_none_or(|own| own == name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Path {
    Lane,
    Overlay,
}

impl Path {
    pub fn unless(obstacle: Option<Reason>) -> Self {
        if obstacle.is_some() { Self::Overlay } else { Self::Lane }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Lane => "lane",
            Self::Overlay => "overlay",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeStatus {
    pub node: String,
    pub version: String,
    /// Whether another plugin's network takes the overlay's place.
    #[serde(default)]
    pub addon: bool,
    pub overlay_ready: bool,
    /// Why new connections or new containers do not get the lane.
    pub lane_fault: Option<String>,
    /// Whether the overlay's flows can take the shortcut.
    #[serde(default)]
    pub shortcut_ready: bool,
    /// Whether hostlane uses BPF LSM, which it never does. The field is part of the CLI's JSON.
    pub lsm: bool,
    pub controller_connected: bool,
    /// Of the policy and view in force. Comparable only between nodes that follow the same replica.
    pub generation: Option<u64>,
    /// The node enforces every change that is older than this. Null if its router has had no controller.
    #[serde(default)]
    pub policy_age_seconds: Option<u64>,
    pub policies: usize,
    pub pods: usize,
    pub lane_pods: usize,
    /// The node's neighbours, and those that its pods have dialed lately, each with why the lane to it is down, or null.
    pub peers: BTreeMap<String, Option<Reason>>,
    /// By neighbour.
    #[serde(default)]
    pub tunnels: BTreeMap<String, Tunnel>,
    /// Null on a node that does not encrypt.
    #[serde(default)]
    pub encryption: Option<EncryptionStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EncryptionStatus {
    /// As `wg` prints it. Null while the node has no WireGuard device.
    pub public_key: Option<String>,
    /// How many nodes it has a key for.
    pub encrypted: usize,
    /// The nodes that do not encrypt.
    pub in_clear: Vec<String>,
    /// The nodes whose packets it drops, for want of a key.
    pub without_key: Vec<String>,
}

/// What comes back through the tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Tunnel {
    Works,
    OnlySmallPackets,
    NoAnswer,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Draining {
    pub namespace: String,
    pub pod: String,
    /// False until its router has heard of the drain.
    pub drained: bool,
    /// Its lane connections, before this round.
    pub open: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Check {
    pub node: String,
    pub name: String,
    pub outcome: Outcome,
    pub detail: String,
}

impl Check {
    /// It passes, with the detail `good`, unless there is `trouble`.
    pub fn new(node: &str, name: &str, good: &str, severity: Outcome, trouble: Option<&str>) -> Self {
        let (outcome, detail) = trouble.map_or((Outcome::Pass, good), |trouble| (severity, trouble));
        Self { node: node.into(), name: name.into(), outcome, detail: detail.into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Pass,
    Warn,
    Fail,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodStatus {
    pub namespace: String,
    pub name: String,
    pub node: String,
    pub addresses: Vec<IpAddr>,
    pub path: Path,
    pub reason: Option<Reason>,
    /// Whether each container has the shim, by name.
    pub containers: BTreeMap<String, bool>,
    /// What to do if the pod's traffic is not on the path that it should be.
    #[serde(default)]
    pub advice: Option<String>,
    /// The listeners that the lane reaches.
    pub listeners: Vec<SocketAddr>,
    pub policies: Vec<String>,
    /// `max_connections` is the quota in force, whether or not the pod lowered it.
    pub limits: Limits,
    pub lane: LaneUsage,
    /// Since the node's router started.
    #[serde(default)]
    pub shortcut: PacketBytes,
    /// By the pod's interface, since the pod started.
    #[serde(default)]
    pub overlay: PacketBytes,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rdma: Option<RdmaUsage>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RdmaUsage {
    pub device: String,
    /// Those of the pod's programs.
    pub queue_pairs: u64,
    /// As the device counts them.
    #[serde(flatten)]
    pub bytes: PacketBytes,
}

/// Of whole IP packets, as the pod's interface counts them, unless its field says payload.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PacketBytes {
    pub bytes_sent: u64,
    pub bytes_received: u64,
}

impl PacketBytes {
    pub fn both_ways(self) -> u64 {
        self.bytes_sent.saturating_add(self.bytes_received)
    }

    pub fn since(self, before: Self) -> Self {
        [
            self.bytes_sent.saturating_sub(before.bytes_sent),
            self.bytes_received.saturating_sub(before.bytes_received),
        ]
        .into()
    }
}

impl From<[u64; 2]> for PacketBytes {
    fn from([bytes_sent, bytes_received]: [u64; 2]) -> Self {
        Self { bytes_sent, bytes_received }
    }
}

impl AddAssign for PacketBytes {
    fn add_assign(&mut self, more: Self) {
        *self = [
            self.bytes_sent.saturating_add(more.bytes_sent),
            self.bytes_received.saturating_add(more.bytes_received),
        ]
        .into();
    }
}

/// One pod's end of a flow that has lately taken the shortcut.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ShortcutFlow {
    pub namespace: String,
    pub pod: String,
    pub node: String,
    pub protocol: Protocol,
    pub local: SocketAddr,
    /// As the pod sees it, which for a Service is the ClusterIP.
    pub peer: SocketAddr,
    pub peer_pod: Option<String>,
    #[serde(flatten)]
    pub usage: PacketBytes,
}

/// Since the pod started.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LaneUsage {
    pub open: u64,
    pub dialed: u64,
    pub accepted: u64,
    pub bytes_sent: u64,
    pub bytes_received: u64,
}

/// One end of a TCP connection.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Connection {
    pub namespace: String,
    pub pod: String,
    pub node: String,
    pub role: Role,
    pub local: SocketAddr,
    /// A Service's backend on the lane; on the overlay, only kube-proxy knows it, and this is the ClusterIP.
    pub peer: SocketAddr,
    pub peer_pod: Option<String>,
    pub service: Option<String>,
    pub path: Path,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub round_trip_micros: u64,
    /// Segments that this end has sent again.
    #[serde(default)]
    pub retransmissions: u32,
    /// On the lane: the addresses and ports that its packets have between the nodes.
    #[serde(default)]
    pub node_local: Option<SocketAddr>,
    #[serde(default)]
    pub node_peer: Option<SocketAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Client,
    Server,
}

/// What would become of a new connection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Explanation {
    pub source: IpAddr,
    pub destination: SocketAddr,
    pub service: Option<String>,
    /// Set, with no routes, for a Service whose backends the node does not track.
    pub reason: Option<Reason>,
    /// One for each backend of a Service, or else one.
    pub routes: Vec<Route>,
    /// What else stands in the client's way, or slows it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Route {
    pub server: SocketAddr,
    pub pod: Option<String>,
    /// The node whose router judges ingress.
    pub node: Option<String>,
    /// Whether the server is in a namespace that the user may not see. Only egress is then judged.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hidden: bool,
    pub egress: Verdict,
    pub ingress: Option<Verdict>,
    pub allowed: bool,
    pub path: Path,
    pub reason: Option<Reason>,
    /// What else stands in the way at the server.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "verdict", rename_all = "lowercase")]
pub enum Verdict {
    /// No policy applies.
    Open,
    Allowed {
        policy: String,
        /// Only of a ClusterNetworkPolicy.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        rule: Option<String>,
    },
    /// These isolate the pod, and none of them allows the connection. With a rule, one ClusterNetworkPolicy denies it.
    Denied {
        policies: Vec<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        rule: Option<String>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServerSide {
    pub pod: Option<String>,
    pub ingress: Verdict,
    pub reason: Option<Reason>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

impl Route {
    /// Completes the client's half of a route with the server's.
    pub fn complete(&mut self, server_side: Option<ServerSide>) {
        let obstacle = server_side
            .as_ref()
            .map_or((!self.hidden).then_some(Reason::NotAPod), |server_side| server_side.reason);
        (self.pod, self.ingress, self.notes) =
            server_side.map(|it| (it.pod, Some(it.ingress), it.notes)).unwrap_or_default();
        self.allowed =
            !self.ingress.iter().chain([&self.egress]).any(|it| matches!(it, Verdict::Denied { .. }));
        self.reason = if self.allowed { self.reason.or(obstacle) } else { Some(Reason::Denied) };
        self.path = Path::unless(self.reason);
    }
}
