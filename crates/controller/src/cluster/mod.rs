//! The incremental core: objects go in, and each router's changes come out. No kube, no tonic, no I/O.
//!
//! Each `set_*` call costs in proportion to what it touches. [`Cluster::commit`] then yields the net
//! effect, so that routers see any number of calls as one step.

mod addon;
mod groups;
pub mod input;
mod keys;
mod pods;
mod policies;
pub mod selector;
mod services;
mod subscriptions;
mod tiers;

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;

use hostlane_model::view::Encryption;
use input::{Key, Node};
pub use pods::Sandboxes;
pub use policies::Size;
pub use subscriptions::{Commit, Delivery, Topic};

use crate::annotations::Mode;

#[derive(Debug, Default)]
pub struct Cluster {
    default_mode: Mode,
    addon: Option<addon::Addon>,
    nodes: HashMap<String, Node>,
    keys: keys::Keys,
    pods: pods::Pods,
    groups: groups::Groups,
    policies: policies::Policies,
    tiers: tiers::Tiers,
    services: services::Services,
    subscriptions: subscriptions::Subscriptions,
    warnings: Vec<Warning>,
    /// The objects that could not be read, or are too large.
    refused: HashMap<(Kind, Key), Warning>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Node,
    Namespace,
    Pod,
    NetworkPolicy,
    ClusterNetworkPolicy,
    Service,
    EndpointSlice,
}

impl Kind {
    pub const ALL: [Self; 7] = [
        Self::Node,
        Self::Namespace,
        Self::Pod,
        Self::NetworkPolicy,
        Self::ClusterNetworkPolicy,
        Self::Service,
        Self::EndpointSlice,
    ];

    pub fn api_version(self) -> &'static str {
        match self {
            Self::NetworkPolicy => "networking.k8s.io/v1",
            Self::ClusterNetworkPolicy => "policy.networking.k8s.io/v1beta1",
            Self::EndpointSlice => "discovery.k8s.io/v1",
            _ => "v1",
        }
    }
}

/// A router's word on its node.
#[derive(Debug)]
pub struct Report {
    pub sandboxes: Sandboxes,
    pub used_services: BTreeSet<SocketAddr>,
    pub enforces_tiers: bool,
    pub encryption: Encryption,
}

impl Default for Report {
    fn default() -> Self {
        let (sandboxes, used_services) = Default::default();
        Self { sandboxes, used_services, enforces_tiers: false, encryption: Encryption::Off }
    }
}

/// What an Event is about.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Subject {
    pub kind: Kind,
    pub key: Key,
    pub uid: String,
}

/// What is wrong with an object, reported once.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Warning {
    pub subject: Subject,
    pub reason: &'static str,
    pub message: String,
}

impl Subject {
    fn warning(&self, reason: &'static str, message: String) -> Warning {
        Warning { subject: self.clone(), reason, message }
    }

    fn refusal(&self, message: String) -> Warning {
        self.warning("ObjectRefused", message)
    }
}

impl Cluster {
    pub fn new(default_mode: Mode) -> Self {
        Self { default_mode, ..Self::default() }
    }

    pub fn set_node(&mut self, Key { name, .. }: Key, node: Option<Node>) {
        let earlier = self.nodes.remove(&name);
        if earlier.as_ref().map(Node::zone) != node.as_ref().map(Node::zone) {
            self.subscriptions.touch_zone(&name);
        }
        if earlier.as_ref().and_then(|node| node.ineligible) != node.as_ref().and_then(|node| node.ineligible)
        {
            self.pods.uids_on(&name).for_each(|uid| self.subscriptions.touch_pod(&name, uid));
        }
        earlier.iter().for_each(|earlier| self.groups.count_node(earlier, false));
        match &node {
            Some(node) => self.groups.count_node(node, true),
            None => self.set_needs(&name, BTreeSet::new(), true),
        }
        let rewired = earlier.as_ref().map(|node| &node.network) != node.as_ref().map(|node| &node.network);
        self.nodes.extend(node.map(|node| (name.clone(), node)));
        if rewired {
            self.readdress_node(&name);
            self.subscriptions.changed_nodes.insert(name);
        }
    }

    /// `None` notes that the router fell silent. What it last needed stands.
    pub fn set_report(&mut self, node: &str, report: Option<Report>) {
        let sandboxes = report.map(|Report { sandboxes, used_services, enforces_tiers, encryption }| {
            self.set_encryption(node, encryption);
            self.set_needs(node, used_services, enforces_tiers);
            sandboxes
        });
        self.set_sandboxes(node, sandboxes);
    }

    fn set_needs(&mut self, node: &str, used_services: BTreeSet<SocketAddr>, enforces_tiers: bool) {
        self.subscriptions.set_used_services(node, used_services);
        let outdated = &mut self.tiers.outdated;
        _ = if enforces_tiers { outdated.remove(node) } else { outdated.insert(node.into()) };
    }

    pub fn nodes(&self) -> impl Iterator<Item = (&String, &Node)> {
        self.nodes.iter()
    }

    pub fn has_node(&self, name: &str) -> bool {
        self.nodes.contains_key(name)
    }

    /// The objects of one kind that the cluster holds.
    pub fn keys(&self, kind: Kind) -> Vec<Key> {
        let unscoped = |name: &String| Key { namespace: String::new(), name: name.clone() };
        let mut keys: Vec<_> = match kind {
            Kind::Node => self.nodes.keys().map(unscoped).collect(),
            Kind::Namespace => self.pods.namespaces.keys().map(unscoped).collect(),
            Kind::Pod => self.pods.keys().cloned().collect(),
            Kind::NetworkPolicy => self.policies.keys().collect(),
            Kind::ClusterNetworkPolicy => self.tiers.policies.keys().map(unscoped).collect(),
            Kind::Service => self.services.services.keys().cloned().collect(),
            Kind::EndpointSlice => self.services.slices.keys().cloned().collect(),
        };
        keys.extend(self.refused.keys().filter(|(own, _)| *own == kind).map(|(_, key)| key.clone()));
        keys
    }

    /// Notes why an object was not taken as it is, or with `None` that it was, or is gone.
    pub fn set_refusal(&mut self, subject: Subject, cause: Option<String>) {
        let refusal = cause.map(|cause| subject.refusal(cause));
        let key = (subject.kind, subject.key);
        if self.refused.remove(&key) != refusal {
            self.warnings.extend(refusal.clone());
        }
        self.refused.extend(refusal.map(|refusal| (key, refusal)));
    }

    /// How many objects are not in force as they are written.
    pub fn refused(&self) -> usize {
        self.refused.len() + self.policies.crowded_out() + self.services.oversized.len()
    }

    /// How many of each thing the cluster holds.
    pub fn census(&self) -> [(&'static str, usize); 5] {
        [
            ("node", self.nodes.len()),
            ("pod", self.pods.keys().len()),
            ("policy", self.policies.len() + self.tiers.policies.len()),
            ("group", self.groups.len()),
            ("service-port", self.services.frontends.len()),
        ]
    }

    pub fn take_warnings(&mut self) -> Vec<Warning> {
        std::mem::take(&mut self.warnings)
    }
}
