//! ClusterNetworkPolicies: the tiers before and after NetworkPolicy.

use std::collections::{BTreeMap, BTreeSet};

use hostlane_model::policy::{self, Action, Peer};

use super::Cluster;
use super::input::{ClusterPolicy, Key, Rule, TieredPolicy};
use super::policies::Compiled;
use super::selector::{PodSelector, Selection, Selector};

#[derive(Debug, Default)]
pub(super) struct Tiers {
    pub policies: BTreeMap<String, ClusterPolicy>,
    /// The nodes whose routers are too old to enforce them.
    pub outdated: BTreeSet<String>,
}

impl Cluster {
    pub fn set_cluster_policy(&mut self, Key { name, .. }: Key, source: Option<ClusterPolicy>) {
        let earlier = self.tiers.policies.remove(&name);
        if earlier.as_ref().map(|it| &it.spec) != source.as_ref().map(|it| &it.spec) {
            let compiled = source.as_ref().map(|it| self.compile_tiered(&it.spec));
            self.replace_policy(name.as_str().into(), compiled);
        }
        self.tiers.policies.extend(source.map(|source| (name, source)));
    }

    pub fn cluster_policies(&self) -> &BTreeMap<String, ClusterPolicy> {
        &self.tiers.policies
    }

    /// The nodes whose routers ignore ClusterNetworkPolicy.
    pub fn outdated_routers(&self) -> &BTreeSet<String> {
        &self.tiers.outdated
    }

    fn compile_tiered(&mut self, source: &TieredPolicy) -> Compiled {
        let subjects = self.group(&Selection::of([source.subjects.clone()]));
        let [ingress, egress] = [&source.ingress, &source.egress].map(|rules| {
            let mut compiled =
                Vec::from_iter(rules.iter().any(restricts_pods).then(|| self.deny_unknown_pods()));
            compiled.extend(rules.iter().map(|rule| self.compile_rule(rule)));
            (!compiled.is_empty()).then_some(compiled)
        });
        Compiled { subjects, policy: policy::Policy { tier: source.tier, ingress, egress } }
    }

    /// A new pod is in no group until its address has come to a node, and would slip past a Deny until then.
    fn deny_unknown_pods(&mut self) -> policy::Rule {
        let known =
            Selection { nodes: [Selector::default()].into(), ..Selection::of([PodSelector::every_pod()]) };
        policy::Rule {
            peers: vec![Peer::Unknown(self.group(&known))],
            ..policy::Rule::deny_all(String::new())
        }
    }
}

fn restricts_pods(rule: &Rule) -> bool {
    rule.base.action != Action::Accept && rule.groups.iter().any(|selection| !selection.any_of.is_empty())
}
