//! What the router knows: the controller's view, and the sandboxes that exist on this node.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use hostlane_model::policy::{self, Attempt, Verdict};
use hostlane_model::sandbox::{Sandbox, SandboxId};
use hostlane_model::view::{LocalPod, Node, NodeView};
use parking_lot::RwLock;

/// Never held across an await.
pub type SharedState = Arc<RwLock<State>>;

#[derive(Debug, Default)]
pub struct State {
    pub node_name: String,
    /// The generation of `view`. Until the first snapshot there is none, and the kernel keeps enforcing
    /// whatever the previous router left.
    pub generation: Option<u64>,
    pub view: NodeView,
    pub sandboxes: BTreeMap<SandboxId, Arc<Sandbox>>,
    /// Services that some pod reaches on both paths, with the backends in the order of their steering TTLs.
    pub steered: BTreeMap<SocketAddr, Vec<SocketAddr>>,
    /// While there is one, pods that have limits stay off the lane.
    pub shaping_fault: Option<ShapingFault>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShapingFault {
    pub cause: String,
    /// Whether bandwidth limits fail on the overlay as well as on the lane.
    pub on_overlay: bool,
}

impl State {
    pub fn own_node(&self) -> Option<&Node> {
        self.view.nodes.get(&self.node_name)
    }

    pub fn pod_of(&self, sandbox: &Sandbox) -> Option<&LocalPod> {
        self.view.pods.get(&sandbox.pod.as_ref()?.uid)
    }

    pub fn sandbox_at(&self, address: IpAddr) -> Option<&Arc<Sandbox>> {
        self.sandboxes.values().find(|sandbox| sandbox.addresses.iter().any(|own| own.0 == address))
    }

    /// A sandbox that is no pod has no policy. One whose pod has left the cluster is denied everything.
    pub fn judge(&self, sandbox: &Sandbox, attempt: Attempt) -> Verdict<'_> {
        match (&sandbox.pod, self.pod_of(sandbox)) {
            (None, _) => Verdict::Open,
            (Some(_), None) => Verdict::Denied,
            (Some(_), Some(pod)) => policy::judge(&self.view, pod, attempt),
        }
    }
}
