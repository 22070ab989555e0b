//! What the router knows at one moment: the controller's view, and the sandboxes that exist on this node.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use hostlane_model::address::NodeIp;
use hostlane_model::flow::{Party, workload_or_own};
use hostlane_model::policy::{self, Attempt, Verdict};
use hostlane_model::reason::Reason;
use hostlane_model::report;
use hostlane_model::sandbox::{PodRef, Sandbox, SandboxId};
use hostlane_model::shared::Shared;
use hostlane_model::view::{Encryption, LocalPod, Node, NodeView, Update};
use ipnet::IpNet;
use tokio::sync::watch;

const NEIGHBOURS: usize = 3;

pub type Snapshots = watch::Receiver<Arc<Snapshot>>;

#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    /// Rises with each snapshot. Unlike a generation, it does not depend on the controller's replica.
    pub revision: u64,
    pub node_name: String,
    /// In add-on mode, policy only withholds the lane: the base alone says what is forbidden.
    pub is_addon: bool,
    pub encrypts: bool,
    /// The generation of `view`. Until the controller is heard from there is none, and the kernel keeps
    /// enforcing whatever the previous router left.
    pub generation: Option<u64>,
    pub view: NodeView,
    pub sandboxes: Shared<BTreeMap<SandboxId, Arc<Sandbox>>>,
}

impl Snapshot {
    /// `None` leaves every Service to kube-proxy. Stale policy is safe, but a stale backend may be gone.
    pub fn apply(&mut self, update: Option<Update>) {
        let Some(update) = update else {
            return self.view.services.values_mut().for_each(|it| it.backends = Err(Reason::ControllerAway));
        };
        self.generation = Some(update.generation);
        self.view.apply(update);
    }

    pub fn set_sandbox(&mut self, id: SandboxId, sandbox: Option<Sandbox>) {
        if self.sandboxes.get(&id).map(Arc::as_ref) != sandbox.as_ref() {
            // A sandbox that was never unregistered cannot keep an address that has been given out again.
            let is_taken = |address| sandbox.as_ref().is_some_and(|new| new.addresses.contains(&address));
            self.sandboxes.retain(|other, it| *other != id && !it.addresses.iter().copied().any(is_taken));
            self.sandboxes.extend(sandbox.map(|sandbox| (id, Arc::new(sandbox))));
        }
    }

    /// Whether this very registration stands. A sandbox that was removed and added again is another.
    pub fn holds(&self, id: SandboxId, sandbox: &Arc<Sandbox>) -> bool {
        self.sandboxes.get(&id).is_some_and(|own| Arc::ptr_eq(own, sandbox))
    }

    pub fn own_node(&self) -> Option<&Node> {
        self.view.nodes.get(&self.node_name)
    }

    /// Whether nothing may pass in clear between this node and that one, with or without a key.
    pub fn encrypts_to(&self, node: &str) -> bool {
        let is_off = || self.view.nodes.get(node).is_some_and(|it| it.encryption == Encryption::Off);
        self.encrypts && node != self.node_name && !is_off()
    }

    /// The podCIDRs from which hostlane gives out addresses on this node.
    pub fn own_ranges(&self) -> &[IpNet] {
        self.own_node().filter(|_| !self.is_addon).map_or(&[], |node| &node.pod_cidrs)
    }

    /// The nodes that are machines. A virtual kubelet's has the address of its own pod, which must not pass for a node's.
    pub fn machines(&self) -> impl Iterator<Item = (&String, &Node)> {
        let ranges = self.view.nodes.values().flat_map(|node| &node.pod_cidrs);
        let ranges = BTreeMap::from_iter(ranges.map(|range| (range.network(), *range)));
        let is_pods = move |address: &NodeIp| {
            ranges.range(..=address.0).next_back().is_some_and(|(_, range)| range.contains(&address.0))
        };
        self.view
            .nodes
            .iter()
            .filter(move |(name, node)| **name == self.node_name || !node.addresses.iter().any(&is_pods))
    }

    /// The few nodes that follow this one by name. Each node probes its own, so each is probed by as many.
    pub fn neighbours(&self) -> Vec<(&String, &Node)> {
        let with_pods = BTreeSet::from_iter(self.view.addresses.values().map(|node| &**node));
        let takes_part = |(name, node): &(&String, &Node)| {
            if self.is_addon { with_pods.contains(name.as_str()) } else { !node.pod_cidrs.is_empty() }
        };
        let others = || self.machines().filter(takes_part);
        let later = others().filter(|(name, _)| **name > self.node_name);
        later.chain(others().filter(|(name, _)| **name < self.node_name)).take(NEIGHBOURS).collect()
    }

    /// The node that has the pod at `address`, with its name.
    pub fn locate(&self, address: IpAddr) -> Option<(&str, &Node)> {
        let found = match self.is_addon {
            true => self.view.nodes.get_key_value(&**self.view.addresses.get(&address)?),
            false => self.view.nodes.iter().find(|(_, node)| node.has_pod_at(address)),
        };
        found.map(|(name, node)| (&**name, node))
    }

    pub fn pod_of(&self, sandbox: &Sandbox) -> Option<&LocalPod> {
        self.view.pods.get(&sandbox.pod.as_ref()?.uid)
    }

    pub fn party(&self, sandbox: &Sandbox) -> Option<Arc<Party>> {
        let PodRef { namespace, name, .. } = sandbox.pod.clone()?;
        let workload = workload_or_own(self.pod_of(sandbox).and_then(|it| it.workload.as_deref()), &name);
        Some(Arc::new(Party { namespace, name, workload }))
    }

    /// If the pod is known. cri-dockerd gives only its name, which a predecessor may hold while it stops.
    pub fn uid_of(&self, pod: &PodRef) -> Option<&String> {
        let pods = &self.view.pods;
        let has_name = |it: &LocalPod| !it.stopping && it.namespace == pod.namespace && it.name == pod.name;
        let found = if pod.uid.is_empty() {
            pods.iter().find(|(_, it)| has_name(it))
        } else {
            pods.get_key_value(&pod.uid)
        };
        found.map(|(uid, _)| uid)
    }

    pub fn sandbox_at(&self, address: IpAddr) -> Option<&Arc<Sandbox>> {
        self.sandboxes.values().find(|sandbox| sandbox.addresses.iter().any(|own| own.0 == address))
    }

    /// On a new connection.
    pub fn judge(&self, sandbox: &Sandbox, attempt: Attempt) -> Verdict<'_> {
        self.ask(policy::judge, sandbox, attempt)
    }

    /// The verdict on a new connection, with the policies that it comes from.
    pub fn explain(&self, sandbox: &Sandbox, attempt: Attempt) -> report::Verdict {
        match self.judge(sandbox, attempt) {
            Verdict::Open => report::Verdict::Open,
            Verdict::Allowed(by) => {
                report::Verdict::Allowed { policy: by.policy.into(), rule: by.rule_name().map(Into::into) }
            }
            Verdict::Denied(by) => report::Verdict::Denied {
                policies: vec![by.policy.into()],
                rule: by.rule_name().map(Into::into),
            },
            Verdict::Isolated => {
                let pod = self.pod_of(sandbox).into_iter();
                let isolating = pod.flat_map(|pod| policy::isolating(&self.view, pod, attempt.direction));
                report::Verdict::Denied { policies: isolating.map(Into::into).collect(), rule: None }
            }
        }
    }

    /// Whether a connection that is open must end.
    pub fn forbids(&self, sandbox: &Sandbox, attempt: Attempt) -> bool {
        !self.is_addon && !self.ask(policy::rejudge, sandbox, attempt).allows()
    }

    /// A sandbox that is no pod has no policy. One whose pod has left the cluster is isolated.
    fn ask<'a>(
        &'a self,
        engine: fn(&'a NodeView, &str, Attempt) -> Verdict<'a>,
        sandbox: &Sandbox,
        attempt: Attempt,
    ) -> Verdict<'a> {
        match sandbox.pod.as_ref().map_or(Verdict::Open, |pod| engine(&self.view, &pod.uid, attempt)) {
            // NetworkPolicy never keeps a pod from itself.
            Verdict::Isolated if sandbox.addresses.iter().any(|own| own.0 == attempt.peer) => Verdict::Open,
            verdict => verdict,
        }
    }

    /// Services and addresses change more often than all the rest, and matter only to grants.
    pub fn differs_beyond_services(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.view, &other.view);
        !(self.sandboxes.is(&other.sandboxes)
            && ours.nodes.is(&theirs.nodes)
            && ours.pods.is(&theirs.pods)
            && ours.policies.is(&theirs.policies)
            && ours.groups.is(&theirs.groups))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_a_cluster_of_any_size_each_node_probes_a_few_and_is_probed_by_as_many() {
        for size in [1, 2, 4, 200] {
            let mut snapshot = Snapshot::default();
            for index in 0..size {
                let pod_cidrs = vec![format!("10.0.{index}.0/24").parse().unwrap()];
                snapshot.view.nodes.insert(format!("node{index}"), Node { pod_cidrs, ..Node::default() });
            }
            let mut probed = BTreeMap::from_iter(snapshot.view.nodes.keys().map(|name| (name.clone(), 0)));
            for index in 0..size {
                snapshot.node_name = format!("node{index}");
                snapshot.neighbours().iter().for_each(|(name, _)| *probed.get_mut(*name).unwrap() += 1);
            }
            assert!(probed.values().all(|count| *count == NEIGHBOURS.min(size - 1)), "{probed:?}");
        }
    }
}
