//! NetworkPolicies, with each selector replaced by its group.

use hostlane_model::policy::{self, GroupId, Peer, Port};
use hostlane_model::view::PolicyName;

use super::Cluster;
use super::input::{Key, Policy, Rule, Term};
use super::selector::{Scope, Selection};
use super::subscriptions::Topic;

#[derive(Debug)]
pub(super) struct Compiled {
    pub key: Key,
    source: Policy,
    subjects: GroupId,
    pub policy: policy::Policy,
}

impl Compiled {
    /// The groups that the rules name, once per mention.
    pub fn groups(&self) -> impl Iterator<Item = GroupId> {
        let rules = self.policy.ingress.iter().chain(&self.policy.egress).flatten();
        rules.flat_map(|rule| {
            let peers = rule.peers.iter().filter_map(|peer| match peer {
                Peer::Pods(group) => Some(*group),
                _ => None,
            });
            peers.chain(rule.ports.iter().filter_map(|port| match port {
                Port::Resolved(_, group) => Some(*group),
                _ => None,
            }))
        })
    }
}

impl Cluster {
    pub fn set_policy(&mut self, key: Key, source: Option<Policy>) {
        let name = PolicyName::from(key.to_string());
        if self.policies.get(&name).map(|compiled| &compiled.source) == source.as_ref() {
            return;
        }
        // The new version takes its groups before the old one lets go, so those they share live on.
        let new = source.map(|source| self.compile(key, source));
        let old = self.policies.remove(&name);
        let [old_subjects, new_subjects] = [&old, &new].map(|policy| Some(policy.as_ref()?.subjects));
        if old_subjects != new_subjects {
            old_subjects.into_iter().for_each(|group| self.govern(group, &name, false));
            new_subjects.into_iter().for_each(|group| self.govern(group, &name, true));
        }
        if let Some(old) = old {
            old.groups().chain([old.subjects]).for_each(|group| self.groups.release(group));
        }
        self.policies.extend(new.map(|new| (name.clone(), new)));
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

    fn compile(&mut self, key: Key, source: Policy) -> Compiled {
        let scope = Scope::Namespace(key.namespace.clone());
        let subjects = self.group(&Selection { scope, pods: source.subjects.clone(), named_port: None });
        let [ingress, egress] = [&source.ingress, &source.egress]
            .map(|rules| Some(rules.as_ref()?.iter().map(|rule| self.compile_rule(rule)).collect()));
        Compiled { key, source, subjects, policy: policy::Policy { ingress, egress } }
    }

    fn compile_rule(&mut self, rule: &Rule) -> policy::Rule {
        let peers = rule.peers.iter().map(|peer| match peer {
            Term::Literal(peer) => peer.clone(),
            Term::Group(selection) => Peer::Pods(self.group(selection)),
        });
        let peers = peers.collect();
        let ports = rule.ports.iter().filter_map(|port| match port {
            Term::Literal(port) => Some(port.clone()),
            Term::Group(selection) => {
                Some(Port::Resolved(selection.named_port.as_ref()?.0, self.group(selection)))
            }
        });
        policy::Rule { peers, ports: ports.collect() }
    }

    fn group(&mut self, selection: &Selection) -> GroupId {
        let (group, is_new) = self.groups.acquire(selection);
        if is_new {
            self.fill(group, selection);
        }
        group
    }
}
