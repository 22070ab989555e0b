//! NetworkPolicies, with each selector replaced by its group, as far as their namespace has room.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use hostlane_model::policy::{self, GroupId, Peer, Port, Tier};
use hostlane_model::view::PolicyName;

use super::input::{Created, Key, Policy, Rule};
use super::selector::{PodSelector, Scope, Selection, Selector};
use super::subscriptions::Topic;
use super::{Cluster, Kind, Subject};

const MAX_PER_NAMESPACE: usize = 2000;

/// What one policy holds, or all those of a namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    pub rules: usize,
    /// Selectors, their requirements, and the values of those.
    pub terms: usize,
    /// Numbered ports, blocks, and the exceptions of those.
    pub numbers: usize,
    pub named_ports: usize,
}

impl Size {
    pub const MAX_POLICY: Self = Self { rules: 250, terms: 10_000, numbers: 10_000, named_ports: 500 };
    pub const MAX_NAMESPACE: Self = Self { rules: 5000, terms: 100_000, numbers: 50_000, named_ports: 5000 };

    /// The first limit that it is past, in words.
    pub fn excess_over(self, limit: Self) -> Option<String> {
        let counts = [
            (self.rules, limit.rules, "rules"),
            (self.terms, limit.terms, "selectors, requirements and values"),
            (self.numbers, limit.numbers, "numbered ports and CIDRs"),
            (self.named_ports, limit.named_ports, "named ports"),
        ];
        let (_, limit, what) = counts.into_iter().find(|(count, limit, _)| count > limit)?;
        Some(format!("more than {limit} {what}"))
    }

    fn plus(self, other: Self) -> Self {
        Self {
            rules: self.rules + other.rules,
            terms: self.terms + other.terms,
            numbers: self.numbers + other.numbers,
            named_ports: self.named_ports + other.named_ports,
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Policies {
    namespaces: HashMap<String, Namespace>,
    /// ClusterNetworkPolicies too.
    compiled: HashMap<PolicyName, Compiled>,
    changed: HashSet<String>,
}

/// Room goes to the oldest, which every replica can tell alike.
#[derive(Debug, Default)]
struct Namespace {
    created: HashMap<String, Created>,
    by_age: BTreeMap<(Created, String), (PolicyName, Arc<Policy>)>,
    /// What each was last compiled from.
    compiled: HashMap<PolicyName, (Arc<Policy>, Fit)>,
}

/// How much of a policy is in force.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Fit {
    Whole,
    /// It isolates its pods and allows nothing, since the namespace would hold this excess.
    WithoutRules(String),
    /// It is the first of too many, and isolates the whole namespace on behalf of all that follow.
    Overflow,
}

#[derive(Debug)]
pub(super) struct Compiled {
    pub subjects: GroupId,
    pub policy: policy::Policy,
}

impl Compiled {
    /// The groups that the rules name, once per mention.
    pub fn groups(&self) -> impl Iterator<Item = GroupId> {
        let rules = self.policy.ingress.iter().chain(&self.policy.egress).flatten();
        rules.flat_map(|rule| {
            let peers = rule.peers.iter().filter_map(|peer| match peer {
                Peer::Pods(group) | Peer::Unknown(group) => Some(*group),
                _ => None,
            });
            peers.chain(rule.ports.iter().filter_map(|port| match port {
                Port::Resolved(_, group) => Some(*group),
                _ => None,
            }))
        })
    }
}

impl Policies {
    pub fn get(&self, name: &PolicyName) -> Option<&Compiled> {
        self.compiled.get(name)
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.namespaces.iter().flat_map(|(namespace, held)| {
            held.created.keys().map(|name| Key { namespace: namespace.clone(), name: name.clone() })
        })
    }

    pub fn len(&self) -> usize {
        self.namespaces.values().map(|held| held.created.len()).sum()
    }

    /// How many are not in force for want of room in their namespace.
    pub fn crowded_out(&self) -> usize {
        let compiled = self.namespaces.values().flat_map(|held| held.compiled.values());
        self.len() - compiled.filter(|(_, fit)| *fit == Fit::Whole).count()
    }
}

impl Namespace {
    fn fits(&self) -> Vec<(String, PolicyName, Arc<Policy>, Fit)> {
        let mut used = Size::default();
        let considered = self.by_age.iter().take(MAX_PER_NAMESPACE + 1).enumerate();
        let fits = considered.map(|(index, ((_, short), (name, source)))| {
            let fit = match used.plus(source.size).excess_over(Size::MAX_NAMESPACE) {
                _ if index == MAX_PER_NAMESPACE => Fit::Overflow,
                Some(excess) => Fit::WithoutRules(excess),
                None => {
                    used = used.plus(source.size);
                    Fit::Whole
                }
            };
            (short.clone(), name.clone(), source.clone(), fit)
        });
        fits.collect()
    }
}

impl Cluster {
    /// It is compiled at the next commit.
    pub fn set_policy(&mut self, key: Key, source: Option<Policy>) {
        self.doubt_base();
        let name = PolicyName::from(key.to_string());
        let held = self.policies.namespaces.entry(key.namespace.clone()).or_default();
        if let Some(created) = held.created.remove(&key.name) {
            held.by_age.remove(&(created, key.name.clone()));
        }
        if let Some(source) = source {
            held.created.insert(key.name.clone(), source.created.clone());
            held.by_age.insert((source.created.clone(), key.name), (name, Arc::new(source)));
        }
        self.policies.changed.insert(key.namespace);
    }

    pub(super) fn settle_policies(&mut self) {
        for namespace in std::mem::take(&mut self.policies.changed) {
            let Some(mut held) = self.policies.namespaces.remove(&namespace) else { continue };
            let mut gone = std::mem::take(&mut held.compiled);
            for (short, name, source, fit) in held.fits() {
                // Equal pointers are the quick way to know it next time, so the new one is kept in any case.
                let basis = (source, fit);
                if gone.remove(&name).as_ref() != Some(&basis) {
                    let compiled =
                        self.compile(Key { namespace: namespace.clone(), name: short }, &basis.0, &basis.1);
                    self.replace_policy(name.clone(), Some(compiled));
                }
                held.compiled.insert(name, basis);
            }
            gone.into_keys().for_each(|name| self.replace_policy(name, None));
            if !held.created.is_empty() {
                self.policies.namespaces.insert(namespace, held);
            }
        }
    }

    /// The new version has taken its groups before the old one lets go, so those they share live on.
    pub(super) fn replace_policy(&mut self, name: PolicyName, new: Option<Compiled>) {
        let old = self.policies.compiled.remove(&name);
        let [old_subjects, new_subjects] = [&old, &new].map(|policy| Some(policy.as_ref()?.subjects));
        if old_subjects != new_subjects {
            old_subjects.into_iter().for_each(|group| self.govern(group, &name, false));
            new_subjects.into_iter().for_each(|group| self.govern(group, &name, true));
        }
        if let Some(old) = old {
            old.groups().chain([old.subjects]).for_each(|group| self.groups.release(group));
        }
        self.policies.compiled.extend(new.map(|new| (name.clone(), new)));
        self.subscriptions.republish(Topic::Policy(name));
    }

    fn govern(&mut self, subjects: GroupId, policy: &PolicyName, applies: bool) {
        let Some(group) = self.groups.get_mut(subjects) else { return };
        if applies {
            group.governed_by.insert(policy.clone());
        } else {
            group.governed_by.remove(policy);
        }
        for pod in self.pods.selected_by(&group.selection) {
            self.touch(pod);
        }
    }

    fn compile(&mut self, key: Key, source: &Policy, fit: &Fit) -> Compiled {
        let pods = if *fit == Fit::Overflow { Selector::default() } else { source.subjects.clone() };
        let subjects = self
            .group(&Selection::of([PodSelector { scope: Scope::Namespace(key.namespace.clone()), pods }]));
        let [ingress, egress] = [&source.ingress, &source.egress].map(|rules| match fit {
            Fit::Whole => Some(rules.as_ref()?.iter().map(|rule| self.compile_rule(rule)).collect()),
            Fit::WithoutRules(_) => rules.as_ref().map(|_| Vec::new()),
            Fit::Overflow => Some(Vec::new()),
        });
        let subject = Subject { kind: Kind::NetworkPolicy, key, uid: source.uid.clone() };
        self.warnings.extend(fit.explanation().map(|cause| subject.refusal(cause)));
        Compiled { subjects, policy: policy::Policy { tier: Tier::NetworkPolicy, ingress, egress } }
    }

    pub(super) fn compile_rule(&mut self, rule: &Rule) -> policy::Rule {
        let mut compiled = rule.base.clone();
        for selection in &rule.groups {
            match selection.named_ports {
                None => compiled.peers.push(Peer::Pods(self.group(selection))),
                Some((protocol, _)) => compiled.ports.push(Port::Resolved(protocol, self.group(selection))),
            }
        }
        compiled
    }

    pub(super) fn group(&mut self, selection: &Selection) -> GroupId {
        let (group, is_new) = self.groups.acquire(selection);
        if is_new {
            self.fill(group, selection);
            let nodes = selection.nodes.first().into_iter().flat_map(|_| self.nodes.values());
            nodes.for_each(|node| self.groups.count_node_in(group, node, true));
        }
        group
    }
}

impl Fit {
    fn explanation(&self) -> Option<String> {
        match self {
            Self::Whole => None,
            Self::WithoutRules(excess) => Some(format!(
                "With the older policies of its namespace, it makes {excess}. It isolates its pods and allows nothing."
            )),
            Self::Overflow => Some(format!(
                "Its namespace has {MAX_PER_NAMESPACE} older policies. It and all newer ones allow nothing, \
                 and every pod of the namespace is isolated in both directions."
            )),
        }
    }
}
