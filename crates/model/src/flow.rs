//! What routers record of pods' flows, as `flows`, `top` and the flow log print it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::policy::Protocol;
use crate::reason::Reason;
use crate::report::{PacketBytes, Role, Verdict};

/// One thing that has happened at one pod's end of a flow.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    /// Since 1970.
    pub time_micros: u64,
    pub event: Event,
    pub node: Arc<str>,
    pub pod: Arc<Party>,
    /// Absent only when records were dropped.
    #[serde(flatten)]
    pub flow: Option<Arc<Flow>>,
    /// Payload.
    #[serde(flatten)]
    pub bytes: PacketBytes,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub round_trip_micros: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retransmissions: Option<u32>,
    /// How many connections were revoked, or how many records were dropped if that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Event {
    Opened,
    /// Not an event, but how a flow stands now.
    Open,
    Closed,
    Denied,
    Revoked,
    Dropped,
}

/// A pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Party {
    pub namespace: String,
    pub name: String,
    /// As kubectl takes it, such as `deployment/web`.
    pub workload: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Flow {
    pub role: Role,
    /// Null for one that policy cannot name, such as ICMP.
    pub protocol: Option<Protocol>,
    /// The port is zero where it is not known.
    pub local: SocketAddr,
    /// A Service's backend, where that is known.
    pub peer: SocketAddr,
    pub peer_pod: Option<Arc<Party>>,
    /// With its namespace.
    pub service: Option<Arc<str>>,
    pub service_address: Option<SocketAddr>,
    pub path: Way,
    /// Why it is not on the lane.
    pub reason: Option<Reason>,
    /// At this end, when it was recorded.
    pub policy: Verdict,
}

/// A [`Path`](crate::report::Path), with the overlay's shortcut told from its slow path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Way {
    Lane,
    Shortcut,
    Overlay,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Page {
    pub records: Vec<Record>,
    /// To ask for what comes after these.
    pub cursor: u64,
}

/// One pod's payload: on the lane since the pod started, and elsewhere since its router did.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Traffic {
    pub pod: Party,
    pub lane: PacketBytes,
    pub shortcut: PacketBytes,
    /// The slow path.
    pub overlay: PacketBytes,
    /// Off the lane, in flows that had no record or in packets of no flow.
    pub unrecorded: PacketBytes,
    /// What took the slow path, both ways, by why it did not take the lane.
    pub reasons: BTreeMap<Reason, u64>,
}

/// What a capture has gathered since it was last asked.
#[derive(Debug, Serialize, Deserialize)]
pub struct Packets {
    pub session: u64,
    pub packets: Vec<Packet>,
    /// Since the capture began.
    pub dropped: u64,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Packet {
    /// Since 1970.
    pub time_nanos: u64,
    /// An IP packet, in base64.
    pub data: String,
}

/// A pod that nothing owns is its own workload.
pub fn workload_or_own(workload: Option<&str>, pod: &str) -> String {
    workload.map_or_else(|| format!("pod/{pod}"), Into::into)
}

impl Way {
    pub fn label(self) -> &'static str {
        match self {
            Self::Lane => "lane",
            Self::Shortcut => "shortcut",
            Self::Overlay => "overlay",
        }
    }
}

impl Party {
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

impl Record {
    /// As someone may see it who has rights in its pod's namespace alone.
    pub fn confined(mut self) -> Self {
        let is_own = |peer: &Arc<Party>| peer.namespace == self.pod.namespace;
        if let Some(flow) = self.flow.as_mut().filter(|flow| !flow.peer_pod.as_ref().is_some_and(is_own)) {
            let flow = Arc::make_mut(flow);
            (flow.peer_pod, flow.peer) = (None, flow.service_address.unwrap_or(flow.peer));
        }
        self
    }
}

impl Traffic {
    /// By the label of their path.
    pub fn by_path(&self) -> [(&'static str, PacketBytes); 4] {
        [
            ("lane", self.lane),
            ("shortcut", self.shortcut),
            ("overlay", self.overlay),
            ("unrecorded", self.unrecorded),
        ]
    }
}
