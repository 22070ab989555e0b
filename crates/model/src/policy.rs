//! Compiled NetworkPolicy, and the engine that judges a connection by it.
//!
//! The controller has already resolved every selector to a [`Group`], so a verdict needs no labels.
//! A node judges only its own pods: egress at the client's node, ingress at the server's.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;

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

/// Names a set of pods. Equal selectors share one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct GroupId(pub u64);

/// One address of a selected pod. In a group that resolves a named port, `port` is the number that
/// this pod gives the name; in any other group it is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Member {
    pub address: IpAddr,
    pub port: u16,
}

pub type Group = HashSet<Member>;

/// One NetworkPolicy. A direction that it does not isolate is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub ingress: Option<Vec<Rule>>,
    pub egress: Option<Vec<Rule>>,
}

/// Allows a connection that matches any of the peers and any of the ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub peers: Vec<Peer>,
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Peer {
    Any,
    Pods(GroupId),
    Block { cidr: IpNet, except: Vec<IpNet> },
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
    /// No policy isolates the pod in this direction.
    Open,
    /// Allowed by the policy of this name.
    Allowed(&'view str),
    /// Isolated, and allowed by none; [`isolating`] names the policies.
    Denied,
}

impl Protocol {
    pub fn label(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Sctp => "sctp",
        }
    }
}

impl Direction {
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
        self != Self::Denied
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

/// The policies that isolate `pod` in one direction, by name, with their rules.
pub fn isolating<'view>(
    view: &'view NodeView,
    pod: &'view LocalPod,
    direction: Direction,
) -> impl Iterator<Item = (&'view str, &'view [Rule])> {
    pod.policies.iter().filter_map(move |name| {
        // A policy that is named but missing isolates and allows nothing: policy fails closed.
        let rules = view.policies.get(name).map_or(Some(&[][..]), |policy| policy.rules(direction))?;
        Some((&**name, rules))
    })
}

/// Judges one side of a connection. That a pod reaches itself, and that its own node reaches it, is
/// for the caller to know: such connections are never judged.
pub fn judge<'view>(view: &'view NodeView, pod: &'view LocalPod, attempt: Attempt) -> Verdict<'view> {
    let mut verdict = Verdict::Open;
    for (name, rules) in isolating(view, pod, attempt.direction) {
        let allows = |rule: &Rule| {
            rule.ports.iter().any(|port| port.matches(view, &pod.ports, attempt))
                && rule.peers.iter().any(|peer| peer.matches(view, attempt.peer))
        };
        if rules.iter().any(allows) {
            return Verdict::Allowed(name);
        }
        verdict = Verdict::Denied;
    }
    verdict
}

/// A pod's named container ports.
pub type NamedPorts = BTreeMap<String, Vec<(Protocol, u16)>>;

impl Peer {
    fn matches(&self, view: &NodeView, address: IpAddr) -> bool {
        match self {
            Self::Any => true,
            Self::Pods(group) => is_member(view, *group, address, 0),
            Self::Block { cidr, except } => {
                cidr.contains(&address) && !except.iter().any(|hole| hole.contains(&address))
            }
        }
    }
}

impl Port {
    fn matches(&self, view: &NodeView, own_ports: &NamedPorts, attempt: Attempt) -> bool {
        let speaks = |protocol: &Protocol| attempt.protocol == Some(*protocol);
        match self {
            Self::Any => true,
            Self::Range(protocol, ports) => speaks(protocol) && ports.contains(&attempt.port),
            Self::Named(protocol, name) => {
                speaks(protocol)
                    && own_ports.get(name).is_some_and(|ports| ports.contains(&(*protocol, attempt.port)))
            }
            Self::Resolved(protocol, group) => {
                speaks(protocol) && is_member(view, *group, attempt.peer, attempt.port)
            }
        }
    }
}

fn is_member(view: &NodeView, group: GroupId, address: IpAddr, port: u16) -> bool {
    view.groups.get(&group).is_some_and(|members| members.contains(&Member { address, port }))
}
