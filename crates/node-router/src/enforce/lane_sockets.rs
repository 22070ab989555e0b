//! Ending lane connections that may no longer exist.
//!
//! The kernel lists the sockets and their tags, so this needs no record of its own and works as well on
//! connections that are older than this router, and whether or not its lane has started. Destroying one end
//! resets the other.

use std::collections::{HashMap, HashSet};
use std::io;
use std::time::Duration;

use hostlane_ebpf::guard::records::{PROBE_SANDBOX, Role, Tag};
use hostlane_ebpf::guard::{self, LaneSocket};
use hostlane_kernel::diag::SocketDiag;
use hostlane_kernel::host;
use hostlane_model::address::NodeIp;
use hostlane_model::policy::{self, Attempt, Direction};
use hostlane_model::report::Path;
use hostlane_model::sandbox::{Sandbox, SandboxId};

use super::revoker::Sockets;
use crate::controller_client::Controller;
use crate::flows::Flows;
use crate::shaping::ShapingFaults;
use crate::snapshot::{Snapshot, Snapshots};

const UNLIMITED: &str = "Cut the pod's lane connections, on which this node cannot enforce its bandwidth limit. \
    New ones take the overlay";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cause {
    /// Of policy, or of what can be shaped.
    Change,
    DeletedPod,
    /// The node's policy forbids what its ticket admitted.
    Ticket(NodeIp, u64),
    /// The node's lane ports have stopped answering. Failing the connects that wait for it has their
    /// programs retry on the overlay, and not hang.
    Unreachable(NodeIp),
}

pub struct LaneSockets {
    pub flows: Flows,
    pub controller: Controller,
    pub shaping: ShapingFaults,
}

impl Sockets for LaneSockets {
    type Cause = Cause;
    const NAME: &str = "lane revoker";
    /// For a connect that had passed the guard when admission closed.
    const SECOND_SWEEP: Option<Duration> = Some(Duration::from_millis(25));
    const PAUSE: u32 = 0;

    fn sweep(&self, snapshots: &Snapshots, causes: &[Cause]) -> io::Result<()> {
        let snapshot = snapshots.borrow().clone();
        // Listing the node's sockets takes milliseconds, which a node without policies is spared.
        let is_restricted =
            |it: &Sandbox| is_isolated(&snapshot, it) || self.escapes_its_limit(&snapshot, it);
        if causes.iter().all(|it| *it == Cause::Change)
            && !snapshot.sandboxes.values().any(|it| is_restricted(it))
        {
            return Ok(());
        }
        let (causes, mut alike) = (causes.iter().collect(), HashMap::<_, Vec<_>>::new());
        for socket in
            guard::lane_sockets(&host::pins())?.into_iter().filter(|it| it.tag.sandbox != PROBE_SANDBOX)
        {
            alike.entry((SandboxId(socket.tag.sandbox), attempt_of(&socket.tag))).or_default().push(socket);
        }
        let snapshot = snapshots.borrow().clone();
        let (mut diag, mut outcome, mut unlimited) = (SocketDiag::open()?, Ok(()), HashMap::new());
        for ((id, attempt), mut doomed) in alike {
            match (snapshot.sandboxes.get(&id), attempt.filter(|_| snapshot.generation.is_some())) {
                (None, _) => {}
                (Some(sandbox), Some(attempt)) if !snapshot.judge(sandbox, attempt).allows() => {
                    self.flows.revoked(Path::Lane, sandbox.clone(), attempt, doomed.len());
                }
                (Some(sandbox), Some(_)) if self.escapes_its_limit(&snapshot, sandbox) => {
                    unlimited.insert(id, sandbox);
                }
                _ => doomed.retain(|socket| is_named(socket, &causes) || is_anonymous(&socket.tag)),
            }
            outcome = doomed.iter().map(|socket| diag.destroy(socket).map(drop)).fold(outcome, Result::and);
        }
        for pod in unlimited.values().filter_map(|sandbox| sandbox.pod.as_ref()) {
            tracing::warn!(%pod, "cut lane connections whose bandwidth cannot be limited");
            self.controller.event(pod, true, "ConnectionsRevoked", UNLIMITED.into());
        }
        outcome
    }
}

impl LaneSockets {
    /// Whether the pod has a bandwidth limit that fails on the lane, and would hold on the overlay.
    fn escapes_its_limit(&self, snapshot: &Snapshot, sandbox: &Sandbox) -> bool {
        self.shaping.borrow().as_ref().is_some_and(|fault| !fault.on_overlay)
            && snapshot.pod_of(sandbox).is_some_and(|pod| pod.limits.has_total_bandwidth())
    }
}

fn is_isolated(snapshot: &Snapshot, sandbox: &Sandbox) -> bool {
    let isolates = |pod, direction| policy::isolating(&snapshot.view, pod, direction).next().is_some();
    snapshot
        .pod_of(sandbox)
        .is_none_or(|pod| isolates(pod, Direction::Ingress) || isolates(pod, Direction::Egress))
}

fn is_named(socket: &LaneSocket, causes: &HashSet<&Cause>) -> bool {
    let node = NodeIp(socket.peer_node());
    socket.tag.role == Role::CLIENT
        && (causes.contains(&Cause::Ticket(node, socket.tag.ticket))
            || socket.connecting && causes.contains(&Cause::Unreachable(node)))
}

/// `None` for a companion.
fn attempt_of(tag: &Tag) -> Option<Attempt> {
    match tag.role {
        Role::CLIENT => Some(Attempt::tcp(Direction::Egress, tag.peer_pod.ip(), tag.peer_pod_port)),
        Role::SERVER => Some(Attempt::tcp(Direction::Ingress, tag.peer_pod.ip(), tag.local_port)),
        _ => None,
    }
}

/// A connection whose record of its SYN was evicted in the instant between admission and completion.
fn is_anonymous(tag: &Tag) -> bool {
    tag.role == Role::SERVER && tag.ticket == 0
}
