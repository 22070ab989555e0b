//! Judges a connection: Admin rules in order, then NetworkPolicy, then Baseline rules in order.
//!
//! Rules are found by the connection's peer, so a verdict does not cost more for policies that are about others.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use ipnet::IpNet;

use super::*;
use crate::view::PolicyName;

/// Derived from the rest of a view when a verdict first needs it, and shared by that view's copies.
#[derive(Clone, Debug, Default)]
pub struct Index {
    rules: Arc<OnceLock<Rules>>,
    /// Sorted.
    memberships: Arc<OnceLock<Vec<(Member, GroupId)>>>,
}

#[derive(Debug, Default)]
struct Rules {
    /// In the order in which they are judged.
    policies: Vec<(PolicyName, Arc<Policy>)>,
    /// By direction, and then by stage.
    tables: [[Table; 3]; 2],
    /// By UID.
    pods: HashMap<String, Subject>,
}

/// The rules of one tier and direction.
#[derive(Debug, Default)]
struct Table {
    /// Each list is sorted.
    by_peer: HashMap<Key, Vec<Place>>,
    prefix_lengths: BTreeSet<u8>,
    known: BTreeSet<GroupId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Key {
    Any,
    In(GroupId),
    Unknown(GroupId),
    Within(IpNet),
}

/// One peer of one rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    policy: u32,
    rule: u32,
    peer: u32,
}

#[derive(Debug)]
struct Subject {
    /// By policy.
    is_selected: Vec<bool>,
    /// By direction.
    is_isolated: [bool; 2],
}

struct Question<'view> {
    view: &'view NodeView,
    rules: &'view Rules,
    pod: &'view LocalPod,
    subject: &'view Subject,
    /// Those of the peer's address.
    memberships: &'view [(Member, GroupId)],
    attempt: Attempt,
    is_new: bool,
}

/// Judges one side of a new connection, for the pod of this UID. That its own node reaches a pod is for the caller to know.
pub fn judge<'view>(view: &'view NodeView, uid: &str, attempt: Attempt) -> Verdict<'view> {
    Question::of(view, uid, attempt, true).map_or(Verdict::Isolated, Question::answer)
}

/// The same for a connection that is open. Its peer was known once, so it does not end because the peer has gone.
pub fn rejudge<'view>(view: &'view NodeView, uid: &str, attempt: Attempt) -> Verdict<'view> {
    Question::of(view, uid, attempt, false).map_or(Verdict::Isolated, Question::answer)
}

impl Index {
    pub(crate) fn forget_rules(&mut self) {
        self.rules = Arc::default();
    }

    pub(crate) fn forget_memberships(&mut self) {
        self.memberships = Arc::default();
    }
}

/// It holds nothing that the rest of a view does not.
impl PartialEq for Index {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Index {}

impl Tier {
    fn stage(self) -> usize {
        match self {
            Self::Admin(_) => 0,
            Self::NetworkPolicy => 1,
            Self::Baseline(_) => 2,
        }
    }
}

impl Rules {
    fn of(view: &NodeView) -> Self {
        let mut policies = Vec::from_iter(view.policies.iter().map(|(name, it)| (name.clone(), it.clone())));
        policies.sort_unstable_by(|one, other| (one.1.tier, &one.0).cmp(&(other.1.tier, &other.0)));
        let mut tables = <[[Table; 3]; 2]>::default();
        for (number, (_, policy)) in (0..).zip(&policies) {
            for direction in Direction::BOTH {
                let table = &mut tables[direction as usize][policy.tier.stage()];
                for (rule, Rule { peers, .. }) in (0..).zip(policy.rules(direction).unwrap_or_default()) {
                    (0..)
                        .zip(peers)
                        .for_each(|(peer, it)| table.add(it, Place { policy: number, rule, peer }));
                }
            }
        }
        let subject = |pod: &LocalPod| {
            let names = foldhash::HashSet::from_iter(&pod.policies);
            Subject {
                is_selected: policies.iter().map(|(name, _)| names.contains(name)).collect(),
                is_isolated: Direction::BOTH
                    .map(|direction| isolating(view, pod, direction).next().is_some()),
            }
        };
        let pods = view.pods.iter().map(|(uid, pod)| (uid.clone(), subject(pod))).collect();
        Self { policies, tables, pods }
    }
}

impl Table {
    fn add(&mut self, peer: &Peer, place: Place) {
        let key = match *peer {
            Peer::Any => Key::Any,
            Peer::Pods(group) => Key::In(group),
            Peer::Unknown(known) => {
                self.known.insert(known);
                Key::Unknown(known)
            }
            Peer::Block { cidr, .. } => {
                self.prefix_lengths.insert(cidr.prefix_len());
                Key::Within(cidr.trunc())
            }
        };
        self.by_peer.entry(key).or_default().push(place);
    }
}

impl<'view> Question<'view> {
    fn of(view: &'view NodeView, uid: &str, attempt: Attempt, is_new: bool) -> Option<Self> {
        let rules = view.index.rules.get_or_init(|| Rules::of(view));
        let all = view.index.memberships.get_or_init(|| {
            let groups = view.groups.iter().flat_map(|(id, group)| group.iter().map(|member| (*member, *id)));
            let mut all = Vec::from_iter(groups);
            all.sort_unstable();
            all
        });
        let from_peer = &all[all.partition_point(|(member, _)| member.address < attempt.peer)..];
        let memberships =
            &from_peer[..from_peer.partition_point(|(member, _)| member.address == attempt.peer)];
        let (pod, subject) = view.pods.get(uid).zip(rules.pods.get(uid))?;
        Some(Self { view, rules, pod, subject, memberships, attempt, is_new })
    }

    fn answer(self) -> Verdict<'view> {
        let direction = self.attempt.direction as usize;
        let [admin, namespaced, baseline] = &self.rules.tables[direction];
        self.ask(admin).unwrap_or_else(|| match self.subject.is_isolated[direction] {
            true => self.ask(namespaced).unwrap_or(Verdict::Isolated),
            false => self.ask(baseline).unwrap_or(Verdict::Open),
        })
    }

    /// What the first rule that matches says, unless it passes.
    fn ask(&self, table: &Table) -> Option<Verdict<'view>> {
        if table.by_peer.is_empty() {
            return None;
        }
        let peer = self.attempt.peer;
        let groups = self.memberships.iter().filter(|(member, _)| member.port == 0);
        let blocks = table.prefix_lengths.iter().filter_map(|length| IpNet::new(peer, *length).ok());
        let unknown = table.known.iter().filter(|known| self.is_unknown(**known));
        let keys = (groups.map(|(_, group)| Key::In(*group)))
            .chain(blocks.map(|block| Key::Within(block.trunc())))
            .chain(unknown.map(|known| Key::Unknown(*known)))
            .chain([Key::Any]);
        let mut first: Option<Place> = None;
        for places in keys.filter_map(|key| table.by_peer.get(&key)) {
            let mut earlier =
                places.iter().copied().take_while(|place| first.is_none_or(|first| *place < first));
            first = earlier.find(|place| self.matches(*place)).or(first);
        }
        let found = self.rule_at(first?)?;
        match found.rule.action {
            Action::Accept => Some(Verdict::Allowed(found)),
            Action::Deny => Some(Verdict::Denied(found)),
            Action::Pass => None,
        }
    }

    fn rule_at(&self, place: Place) -> Option<Decider<'view>> {
        let (name, policy) = &self.rules.policies[place.policy as usize];
        Some(Decider { policy: name, rule: &policy.rules(self.attempt.direction)?[place.rule as usize] })
    }

    /// For a place whose key is one of the peer's.
    fn matches(&self, place: Place) -> bool {
        self.subject.is_selected[place.policy as usize]
            && self.rule_at(place).is_some_and(|Decider { rule, .. }| {
                rule.ports.iter().any(|port| self.has_port(port))
                    && !is_excepted(&rule.peers[place.peer as usize], self.attempt.peer)
            })
    }

    fn has_port(&self, port: &Port) -> bool {
        let Attempt { protocol: spoken, port: number, .. } = self.attempt;
        match port {
            Port::Any => true,
            Port::Range(protocol, ports) => spoken == Some(*protocol) && ports.contains(&number),
            Port::Named(protocol, name) => {
                spoken == Some(*protocol)
                    && self.pod.ports.get(name).is_some_and(|own| own.contains(&(*protocol, number)))
            }
            Port::Resolved(protocol, group) => spoken == Some(*protocol) && self.is_member(*group, number),
        }
    }

    fn is_member(&self, group: GroupId, port: u16) -> bool {
        self.memberships.binary_search(&(Member { address: self.attempt.peer, port }, group)).is_ok()
    }

    fn is_unknown(&self, known: GroupId) -> bool {
        self.is_new
            && !self.is_member(known, 0)
            && self.view.nodes.values().any(|node| node.owns(self.attempt.peer))
    }
}

fn is_excepted(peer: &Peer, address: IpAddr) -> bool {
    matches!(peer, Peer::Block { except, .. } if except.iter().any(|hole| hole.contains(&address)))
}
