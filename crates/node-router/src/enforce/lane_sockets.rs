//! Ending lane connections that may no longer exist.
//!
//! The kernel lists the sockets and their tags, so this needs no record of its own and works as well on
//! connections that are older than this router, and whether or not its lane has started. Destroying one end
//! resets the other.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use hostlane_ebpf::guard::records::{PROBE_SANDBOX, Role, Tag};
use hostlane_ebpf::guard::{self, LaneSocket};
use hostlane_kernel::diag::SocketDiag;
use hostlane_kernel::host;
use hostlane_model::address::NodeIp;
use hostlane_model::policy::{Attempt, Direction};
use hostlane_model::report::Path;
use hostlane_model::sandbox::{Sandbox, SandboxId};

use super::revoker::Sockets;
use crate::controller_client::Controller;
use crate::flows::{Flows, Reset};
use crate::shaping::ShapingFaults;
use crate::snapshot::{Snapshot, Snapshots};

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
    /// The way to the node has become one that the lane must not take.
    Uplink(NodeIp),
    /// The pod network drops what the pod sends to this server.
    Filtered(SandboxId, SocketAddr),
    /// The connections that the pod has dialed must come to buffer no more than so many bytes.
    Hoarding(SandboxId, u64),
    /// The pod must come to have no more than so many connections.
    Drain(SandboxId, usize),
    /// Some pod has made a host socket listen, which takes a source port.
    Stray,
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
        let is_restricted = |it: &Sandbox| {
            snapshot.pod_of(it).is_none_or(|pod| !pod.policies.is_empty())
                || self.escapes_its_limit(&snapshot, it)
        };
        if causes.iter().all(|it| *it == Cause::Change)
            && !snapshot.sandboxes.values().any(|it| is_restricted(it))
        {
            return Ok(());
        }
        let Some(mut diag) = SocketDiag::of_lane()? else { return Ok(()) };
        let (sockets, mut alike) =
            (guard::lane_sockets(&host::pins(), &mut diag)?, HashMap::<_, Vec<_>>::new());
        let (causes, surplus) = (causes.iter().collect(), surplus(&sockets, causes));
        for socket in sockets.into_iter().filter(|it| it.tag.sandbox != PROBE_SANDBOX) {
            alike.entry((SandboxId(socket.tag.sandbox), attempt_of(&socket.tag))).or_default().push(socket);
        }
        let (snapshot, mut outcome, mut events) = (snapshots.borrow().clone(), Ok(()), HashSet::new());
        for ((id, attempt), sockets) in alike {
            let for_all =
                match (snapshot.sandboxes.get(&id), attempt.filter(|_| snapshot.generation.is_some())) {
                    (None, _) => Some(Reset::POD_DELETED),
                    (Some(sandbox), Some(attempt)) if snapshot.forbids(sandbox, attempt) => {
                        self.flows.revoked(Path::Lane, sandbox.clone(), attempt, sockets.len());
                        Some(Reset::POLICY)
                    }
                    (Some(sandbox), Some(_)) if self.escapes_its_limit(&snapshot, sandbox) => {
                        Some(Reset::LIMIT)
                    }
                    _ => None,
                };
            for socket in &sockets {
                let reset = for_all.or(reset_of(socket, &causes)).or(surplus.get(&socket.cookie()).copied());
                if reset.is_none() && !is_stray(socket) {
                    continue;
                }
                let destroyed = diag.destroy(socket);
                if let (Some(reset), Ok(true), Some(_)) = (reset, &destroyed, attempt) {
                    self.flows.reset(reset, 1);
                    events.extend(event_for(reset).map(|event| (id, event)));
                }
                outcome = outcome.and(destroyed.map(drop));
            }
        }
        for (id, event) in events {
            if let Some(pod) = &snapshot.sandboxes[&id].pod {
                tracing::warn!(%pod, "{event}");
                self.controller.event(pod, true, "ConnectionsRevoked", event.into());
            }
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

/// Policy has an Event of its own.
fn event_for(reset: Reset) -> Option<&'static str> {
    Some(match reset {
        Reset::LIMIT => {
            "Cut the pod's lane connections, on which this node cannot enforce its bandwidth limit. \
             New ones take the overlay"
        }
        Reset::FILTERED => {
            "Cut lane connections that the pod network has begun to drop: probes over the overlay no longer reach \
             their server, or get no answer"
        }
        Reset::BUFFERS => "Cut the pod's fullest lane connections, whose buffers were far past its budget",
        Reset::UPLINK => {
            "Cut lane connections to a node that the lane can no longer reach. New ones take the overlay"
        }
        Reset::DRAINED => "Cut lane connections for a drain. New ones take the overlay",
        _ => return None,
    })
}

fn reset_of(socket: &LaneSocket, causes: &HashSet<&Cause>) -> Option<Reset> {
    let (Tag { sandbox, role, peer_pod, peer_pod_port, ticket, .. }, node) =
        (socket.tag, NodeIp(socket.peer_node()));
    let names_client = |cause| role == Role::CLIENT && causes.contains(&cause);
    let reasons = [
        (
            names_client(Cause::Filtered(SandboxId(sandbox), peer_pod.with_port(peer_pod_port))),
            Reset::FILTERED,
        ),
        (causes.contains(&Cause::Uplink(node)), Reset::UPLINK),
        (names_client(Cause::Ticket(node, ticket)), Reset::POLICY),
        (socket.connecting && names_client(Cause::Unreachable(node)), Reset::PROBE_FAILED),
        (is_anonymous(&socket.tag), Reset::UNACCEPTED),
    ];
    reasons.into_iter().find_map(|(holds, reset)| holds.then_some(reset))
}

/// By cookie, the sockets that must go for each pod to be within what a cause allows it.
fn surplus(sockets: &[LaneSocket], causes: &[Cause]) -> HashMap<u64, Reset> {
    let mut surplus = HashMap::new();
    let fullest_first = |id: SandboxId, roles: &[Role]| {
        let mut own = Vec::from_iter(
            sockets.iter().filter(|it| it.tag.sandbox == id.0 && roles.contains(&it.tag.role)),
        );
        own.sort_by_key(|socket| (Reverse(socket.buffered), socket.cookie()));
        own
    };
    for cause in causes {
        match *cause {
            Cause::Hoarding(id, limit) => {
                let own = fullest_first(id, &[Role::CLIENT]);
                let mut buffered: u64 = own.iter().map(|socket| socket.buffered).sum();
                for socket in own {
                    surplus.extend((buffered > limit).then(|| (socket.cookie(), Reset::BUFFERS)));
                    buffered -= socket.buffered;
                }
            }
            // Those with the least in flight go first.
            Cause::Drain(id, kept) => {
                let own = fullest_first(id, &[Role::CLIENT, Role::SERVER]);
                surplus.extend(own.into_iter().skip(kept).map(|socket| (socket.cookie(), Reset::DRAINED)));
            }
            _ => {}
        }
    }
    surplus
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

pub fn is_stray(socket: &LaneSocket) -> bool {
    socket.listening && socket.tag.role != Role::COMPANION
}
