//! A pod's network namespace on a node, as the CNI plugin records it and the router reads it.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::address::{Family, PodIp};
use crate::wiring::stable_hash;

/// Every node-side veth is named with this prefix, by which the firewall knows a pod's packets.
pub const LINK_PREFIX: &str = "hlv";

/// The name of both the CNI network and the plugin.
pub const NETWORK: &str = "hostlane";

/// Names one attachment of one sandbox. Unlike an address, it is not reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SandboxId(pub u64);

impl SandboxId {
    /// DEL must arrive at the same ID as the ADD of any earlier version.
    pub fn of(container_id: &str, interface: &str) -> Self {
        Self(stable_hash(container_id.bytes().chain([0]).chain(interface.bytes())))
    }

    /// The name of the veth's node end.
    pub fn link(self) -> String {
        format!("{LINK_PREFIX}{:012x}", self.0 >> 16)
    }
}

impl fmt::Display for SandboxId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

/// The address record: one JSON file per sandbox, and the truth about which sandboxes exist.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sandbox {
    pub version: u32,
    /// A record from another boot is stale, whether or not the runtime ever says so.
    pub boot_id: String,
    pub container_id: String,
    pub interface: String,
    pub netns: PathBuf,
    pub addresses: Vec<PodIp>,
    /// Absent when the caller is not Kubernetes.
    pub pod: Option<PodRef>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodRef {
    pub namespace: String,
    pub name: String,
    /// Empty if the runtime gave none, until the router has found it.
    pub uid: String,
}

impl Sandbox {
    pub const VERSION: u32 = 1;

    pub fn id(&self) -> SandboxId {
        SandboxId::of(&self.container_id, &self.interface)
    }

    pub fn address(&self, family: Family) -> Option<PodIp> {
        self.addresses.iter().copied().find(|address| address.family() == family)
    }
}

impl fmt::Display for PodRef {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.name)
    }
}
