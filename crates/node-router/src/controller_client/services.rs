//! The Services that this node's pods use. The controller sends the backends of those alone.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use hostlane_api::controller::{Endpoint, MAX_USED_SERVICES};
use hostlane_model::sandbox::SandboxId;

use crate::snapshot::Snapshot;

/// Past this, a pod's further Services are left to kube-proxy.
const MAX_PER_POD: usize = 1000;

#[derive(Default)]
pub(super) struct Used(BTreeMap<SandboxId, BTreeSet<SocketAddr>>);

impl Used {
    /// Says whether the pod may have it.
    pub fn add(&mut self, pod: SandboxId, frontend: SocketAddr) -> bool {
        let own = self.0.entry(pod).or_default();
        own.contains(&frontend) || own.len() < MAX_PER_POD && own.insert(frontend)
    }

    pub fn forget_what_has_gone(&mut self, snapshot: &Snapshot) {
        self.0.retain(|pod, own| {
            own.retain(|frontend| snapshot.view.services.contains_key(frontend));
            snapshot.sandboxes.contains_key(pod)
        });
    }

    pub fn list(&self) -> Vec<Endpoint> {
        BTreeSet::from_iter(self.0.values().flatten().copied())
            .into_iter()
            .take(MAX_USED_SERVICES)
            .map(Into::into)
            .collect()
    }
}
