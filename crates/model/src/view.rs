//! What one node knows of the cluster: no more than it needs.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;

use crate::address::{Family, NodeIp, tunnel_address};
use crate::limits::Limits;
use crate::policy::{Group, GroupId, Index, Member, NamedPorts, Policy};
use crate::reason::Reason;
use crate::service::ServicePort;
use crate::shared::Shared;

/// `namespace/name` of a NetworkPolicy, or the name of a ClusterNetworkPolicy.
pub type PolicyName = Arc<str>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// InternalIPs, at most one per family. The tunnel runs between the first of each node.
    pub addresses: Vec<NodeIp>,
    /// Whatever else the node answers at, which pods must not use to reach its lane ports.
    pub other_addresses: Vec<NodeIp>,
    pub pod_cidrs: Vec<IpNet>,
    pub encryption: Encryption,
}

/// What a node's router has said of encryption.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encryption {
    /// Nothing, or that it has no key yet. A node that encrypts sends it nothing in clear.
    #[default]
    Keyless,
    Off,
    On(Wireguard),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wireguard {
    pub public_key: [u8; 32],
    pub port: u16,
}

/// A pod that is scheduled to this node and does not use the node's network.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LocalPod {
    pub namespace: String,
    pub name: String,
    /// What it is a replica of, such as `deployment/web`.
    pub workload: Option<String>,
    /// The policies that select this pod, sorted.
    pub policies: Vec<PolicyName>,
    pub ports: NamedPorts,
    pub limits: Limits,
    /// Whether its containers start through the launcher.
    pub seccomp: bool,
    pub rdma: Rdma,
    /// Why the pod's annotations or spec keep it on the overlay.
    pub ineligible: Option<Reason>,
    /// Whether it is being deleted, with a grace period of more than a few seconds.
    pub stopping: bool,
}

/// Whether a pod asks for an RDMA device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Rdma {
    #[default]
    Unasked,
    Asked,
    InvalidAnnotation,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeView {
    /// Every node, this one included, by name.
    pub nodes: Shared<BTreeMap<String, Node>>,
    /// By the UID that the runtime knows: for a static pod, not that of its mirror.
    pub pods: Shared<HashMap<String, LocalPod>>,
    pub policies: Shared<HashMap<PolicyName, Arc<Policy>>>,
    pub groups: Shared<HashMap<GroupId, Group>>,
    /// TCP ports of Services, by ClusterIP and port. Only those that the node uses have been fetched.
    pub services: Shared<HashMap<SocketAddr, ServicePort>>,
    /// Only in add-on mode, where podCIDRs say nothing: the node of each pod address.
    pub addresses: Shared<BTreeMap<IpAddr, Arc<str>>>,
    /// Only in add-on mode: changes whenever the base's policy may be about to.
    pub base_revision: u64,
    /// Whoever changes pods, policies or groups other than by [`Self::apply`] must reset this.
    pub index: Index,
}

/// One step from a view to the next. `None` removes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Node(String, Option<Node>),
    Pod(String, Option<LocalPod>),
    Policy(PolicyName, Option<Policy>),
    Members {
        group: GroupId,
        added: Vec<Member>,
        removed: Vec<Member>,
    },
    GroupRemoved(GroupId),
    /// A Service has this port. Whatever has been fetched of it stands.
    Frontend(SocketAddr),
    Service(SocketAddr, Option<ServicePort>),
    Address(IpAddr, Option<Arc<str>>),
    BaseRevision(u64),
}

/// What a router applies in one step, so that no verdict sees half of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Update {
    /// Rises with each update from one controller replica.
    pub generation: u64,
    /// The changes describe the whole view, and whatever they leave out is gone.
    pub snapshot: bool,
    pub changes: Vec<Change>,
}

impl LocalPod {
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

impl NodeView {
    pub fn apply(&mut self, update: Update) {
        if update.snapshot {
            *self = Self::default();
        }
        for change in update.changes {
            match change {
                Change::Pod(..) | Change::Policy(..) => self.index.forget_rules(),
                Change::Members { .. } | Change::GroupRemoved(_) => self.index.forget_memberships(),
                _ => {}
            }
            match change {
                Change::Node(name, Some(node)) => drop(self.nodes.insert(name, node)),
                Change::Node(name, None) => drop(self.nodes.remove(&name)),
                Change::Pod(uid, Some(pod)) => drop(self.pods.insert(uid, pod)),
                Change::Pod(uid, None) => drop(self.pods.remove(&uid)),
                Change::Policy(name, Some(policy)) => drop(self.policies.insert(name, policy.into())),
                Change::Policy(name, None) => drop(self.policies.remove(&name)),
                Change::Members { group, added, removed } => {
                    let members = self.groups.entry(group).or_default();
                    for member in &removed {
                        members.remove(member);
                    }
                    members.extend(added);
                }
                Change::GroupRemoved(group) => drop(self.groups.remove(&group)),
                Change::Frontend(address) => {
                    _ = self.services.entry(address).or_insert(ServicePort::UNFETCHED)
                }
                Change::Service(address, Some(port)) => drop(self.services.insert(address, port)),
                Change::Service(address, None) => drop(self.services.remove(&address)),
                Change::Address(address, Some(node)) => drop(self.addresses.insert(address, node)),
                Change::Address(address, None) => drop(self.addresses.remove(&address)),
                Change::BaseRevision(revision) => self.base_revision = revision,
            }
        }
    }
}

impl Node {
    /// The addresses between which the lane runs from this node to `other`. IPv4 comes first, since a
    /// socket of either family can reach it.
    pub fn lane_to(&self, other: &Self) -> Option<(NodeIp, NodeIp)> {
        let address = |node: &Self, family| node.addresses.iter().copied().find(|own| own.family() == family);
        [Family::V4, Family::V6]
            .into_iter()
            .find_map(|family| address(self, family).zip(address(other, family)))
    }

    pub fn owns(&self, address: IpAddr) -> bool {
        self.pod_cidrs.iter().any(|cidr| cidr.contains(&address))
    }

    /// Whether `address` is one that this node may give a pod, as opposed to its own on the overlay.
    pub fn has_pod_at(&self, address: IpAddr) -> bool {
        self.pod_cidrs.iter().any(|cidr| cidr.contains(&address) && tunnel_address(*cidr) != address)
    }
}
