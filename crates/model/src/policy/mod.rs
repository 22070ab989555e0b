//! Compiled NetworkPolicy and ClusterNetworkPolicy, and the engine that judges a connection by them.
//!
//! The controller has already resolved every selector to a [`Group`], so a verdict needs no labels.
//! A node judges only its own pods: egress at the client's node, ingress at the server's.

mod engine;

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;

pub use engine::{Index, judge, rejudge};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::view::{LocalPod, NodeView};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Ingress,
    Egress,
}

/// Names a set of pods or nodes. Equal selectors share one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct GroupId(pub u64);

/// One address of a selected pod or node. In a group that resolves a named port, `port` is the number that
/// this pod gives the name; in any other group it is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Member {
    pub address: IpAddr,
    pub port: u16,
}

pub type Group = HashSet<Member>;

/// When a policy is judged, with its priority in the tier. Ties go by name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Admin(u16),
    #[default]
    NetworkPolicy,
    Baseline(u16),
}

/// A direction that it has no say in is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub tier: Tier,
    pub ingress: Option<Vec<Rule>>,
    pub egress: Option<Vec<Rule>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum Action {
    #[default]
    Accept,
    Deny,
    /// Skips the rest of the tier.
    Pass,
}

/// Acts on a connection that matches any of the peers and any of the ports.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    /// Only the rules that are written in a ClusterNetworkPolicy have one.
    pub name: String,
    pub action: Action,
    pub peers: Vec<Peer>,
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Peer {
    Any,
    Pods(GroupId),
    /// For a new connection, an address in a podCIDR that this group lacks: a pod that the node has yet to hear of.
    Unknown(GroupId),
    Block {
        cidr: IpNet,
        except: Vec<IpNet>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Port {
    /// Every port of every IP protocol.
    Any,
    Range(Protocol, RangeInclusive<u16>),
    /// In ingress rules: a name among the local pod's own ports.
    Named(Protocol, String),
    /// In egress rules: a name, resolved per destination pod by the members of this group.
    Resolved(Protocol, GroupId),
}

/// A connection as one of a node's pods meets it. `port` is always the server's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Attempt {
    pub direction: Direction,
    pub peer: IpAddr,
    /// `None` for a protocol that NetworkPolicy cannot name, such as ICMP.
    pub protocol: Option<Protocol>,
    pub port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict<'view> {
    /// No policy has a say.
    Open,
    Allowed(Decider<'view>),
    Denied(Decider<'view>),
    /// Isolated by NetworkPolicy, and allowed by none; [`isolating`] names the policies.
    Isolated,
}

/// The rule that settled a verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decider<'view> {
    pub policy: &'view str,
    pub rule: &'view Rule,
}

/// A pod's named container ports.
pub type NamedPorts = BTreeMap<String, Vec<(Protocol, u16)>>;

impl Protocol {
    /// In an IP header.
    pub fn number(self) -> u8 {
        match self {
            Self::Tcp => 6,
            Self::Udp => 17,
            Self::Sctp => 132,
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Sctp => "sctp",
        }
    }
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];

    pub fn label(self) -> &'static str {
        if self == Self::Ingress { "ingress" } else { "egress" }
    }
}

impl Attempt {
    pub fn tcp(direction: Direction, peer: IpAddr, port: u16) -> Self {
        Self { direction, peer, protocol: Some(Protocol::Tcp), port }
    }
}

impl Verdict<'_> {
    pub fn allows(self) -> bool {
        matches!(self, Self::Open | Self::Allowed(_))
    }

    /// Whether it denies only until the node has heard of the peer.
    pub fn awaits_peer(self) -> bool {
        matches!(self, Self::Denied(by) if by.rule.awaits_peer())
    }
}

impl Decider<'_> {
    /// `None` in a NetworkPolicy.
    pub fn rule_name(&self) -> Option<&str> {
        let name = if self.rule.awaits_peer() { "unknown pod address" } else { &self.rule.name };
        (!name.is_empty()).then_some(name)
    }
}

impl fmt::Display for Decider<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rule_name() {
            Some(rule) => write!(formatter, "ClusterNetworkPolicy {}, rule {rule:?}", self.policy),
            None => formatter.write_str(self.policy),
        }
    }
}

impl Rule {
    pub fn accept(peers: Vec<Peer>, ports: Vec<Port>) -> Self {
        Self { peers, ports, ..Self::default() }
    }

    pub fn deny_all(name: String) -> Self {
        Self { name, action: Action::Deny, peers: vec![Peer::Any], ports: vec![Port::Any] }
    }

    fn awaits_peer(&self) -> bool {
        matches!(self.peers[..], [Peer::Unknown(_)])
    }
}

impl Policy {
    pub fn rules(&self, direction: Direction) -> Option<&[Rule]> {
        match direction {
            Direction::Ingress => self.ingress.as_deref(),
            Direction::Egress => self.egress.as_deref(),
        }
    }
}

/// Only a NetworkPolicy's name has a namespace.
pub fn is_cluster_wide(name: &str) -> bool {
    !name.contains('/')
}

/// The policies that have a say on `pod` in one direction, by name, with their rules.
pub fn governing<'view>(
    view: &'view NodeView,
    pod: &'view LocalPod,
    direction: Direction,
) -> impl Iterator<Item = (Tier, &'view str, &'view [Rule])> {
    pod.policies.iter().filter_map(move |name| match view.policies.get(name) {
        Some(policy) => Some((policy.tier, &**name, policy.rules(direction)?)),
        // A policy that is named but missing isolates and allows nothing: policy fails closed.
        None => Some((Tier::NetworkPolicy, &**name, &[][..])),
    })
}

/// The names of the NetworkPolicies among them.
pub fn isolating<'view>(
    view: &'view NodeView,
    pod: &'view LocalPod,
    direction: Direction,
) -> impl Iterator<Item = &'view str> {
    governing(view, pod, direction).filter(|(tier, ..)| *tier == Tier::NetworkPolicy).map(|(_, name, _)| name)
}
