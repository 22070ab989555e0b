//! Ending lane connections that may no longer exist.
//!
//! The kernel lists the sockets and their tags, so this needs no record of its own and works as well on
//! connections that are older than this router, and whether or not its lane has started. Destroying one end resets the other.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use hostlane_kernel::diag::{LaneSocket, SocketDiag};
use hostlane_kernel::guard::records::{Role, Tag};
use hostlane_kernel::{guard, host};
use hostlane_model::address::NodeIp;
use hostlane_model::policy::{self, Attempt, Direction};
use hostlane_model::sandbox::{Sandbox, SandboxId};
use tokio::sync::watch;

use super::admission::tcp_attempt;
use super::probe;
use super::tickets::Ban;
use crate::audit::{Audit, Path};
use crate::state::{SharedState, State};
use crate::uplink::Uplink;

/// A connect that had passed the guard when admission closed shows up in a second sweep.
const SECOND_SWEEP: Duration = Duration::from_millis(25);
const UNLIMITED: &str = "Cut the pod's lane connections, on which this node cannot enforce its bandwidth limit. \
    New ones take the overlay";

enum Cause {
    StateChanged(Vec<Ban>),
    PodLeft,
    /// The node's policy forbids what its ticket admitted.
    Ticket(NodeIp, u64),
    /// The node's lane ports have stopped answering.
    Unreachable(NodeIp),
}

#[derive(Clone)]
pub struct Revoker {
    causes: mpsc::Sender<Cause>,
    /// Closes when the thread ends.
    running: watch::Sender<()>,
}

impl Revoker {
    pub fn start(state: SharedState, audit: Audit, uplink: Uplink) -> io::Result<Self> {
        let ((causes, received), (running, alive)) = (mpsc::channel(), watch::channel(()));
        let sweeper = Sweeper { state, audit, uplink, _alive: alive };
        thread::Builder::new().name("revoker".into()).spawn(move || sweeper.run(&received))?;
        let revoker = Self { causes, running };
        // Pods may have been deleted while no router ran.
        revoker.wake_for_leaver();
        Ok(revoker)
    }

    pub async fn ended(&self) {
        self.running.closed().await;
    }

    pub fn wake(&self, bans: Vec<Ban>) {
        let _ = self.causes.send(Cause::StateChanged(bans));
    }

    pub fn wake_for_leaver(&self) {
        let _ = self.causes.send(Cause::PodLeft);
    }

    pub fn forbid_ticket(&self, node: NodeIp, ticket: u64) {
        let _ = self.causes.send(Cause::Ticket(node, ticket));
    }

    /// Fails the connects that wait for `node`, so that their programs retry on the overlay and do not hang.
    pub fn abandon_handshakes(&self, node: NodeIp) {
        let _ = self.causes.send(Cause::Unreachable(node));
    }
}

/// What a sweep looks for besides what policy forbids.
#[derive(Default)]
struct Warrant {
    leavers: bool,
    tickets: HashSet<(NodeIp, u64)>,
    unreachable: HashSet<NodeIp>,
}

impl Warrant {
    fn add(&mut self, cause: &Cause) {
        match *cause {
            Cause::StateChanged(_) => {}
            Cause::PodLeft => self.leavers = true,
            Cause::Ticket(node, ticket) => drop(self.tickets.insert((node, ticket))),
            Cause::Unreachable(node) => drop(self.unreachable.insert(node)),
        }
    }

    fn is_empty(&self) -> bool {
        !self.leavers && self.tickets.is_empty() && self.unreachable.is_empty()
    }

    fn names(&self, socket: &LaneSocket) -> bool {
        let node = NodeIp(socket.peer_node());
        socket.tag.role == Role::CLIENT
            && (self.tickets.contains(&(node, socket.tag.ticket))
                || socket.connecting && self.unreachable.contains(&node))
    }
}

struct Sweeper {
    state: SharedState,
    audit: Audit,
    uplink: Uplink,
    _alive: watch::Receiver<()>,
}

impl Sweeper {
    fn run(self, causes: &mpsc::Receiver<Cause>) {
        let mut earlier: Vec<Cause> = Vec::new();
        loop {
            let first = match earlier.is_empty() {
                true => causes.recv().map_err(|_| mpsc::RecvTimeoutError::Disconnected),
                false => causes.recv_timeout(SECOND_SWEEP),
            };
            if matches!(first, Err(mpsc::RecvTimeoutError::Disconnected)) {
                return;
            }
            let fresh: Vec<Cause> = first.into_iter().chain(causes.try_iter()).collect();
            let mut warrant = Warrant::default();
            earlier.iter().chain(&fresh).for_each(|cause| warrant.add(cause));
            earlier = fresh;
            if (!warrant.is_empty() || self.restricts_a_pod())
                && let Err(error) = self.sweep(&warrant)
            {
                tracing::error!("lane connections could not be revoked, and will be tried again: {error}");
                earlier.push(Cause::PodLeft);
                thread::sleep(Duration::from_secs(1));
            }
            for cause in &mut earlier {
                if let Cause::StateChanged(bans) = cause {
                    bans.drain(..).for_each(Ban::announce);
                }
            }
        }
    }

    /// Listing the node's sockets takes milliseconds, which a node without policies is spared.
    fn restricts_a_pod(&self) -> bool {
        let state = self.state.read();
        state.sandboxes.values().any(|sandbox| {
            let isolated_for =
                |pod, direction| policy::isolating(&state.view, pod, direction).next().is_some();
            let is_isolated =
                |pod| isolated_for(pod, Direction::Ingress) || isolated_for(pod, Direction::Egress);
            state.pod_of(sandbox).is_none_or(is_isolated) || escapes_its_limit(&state, sandbox)
        })
    }

    fn sweep(&self, warrant: &Warrant) -> io::Result<()> {
        let tags = match guard::open_tags(&host::pins()) {
            // The node has had no lane since it booted.
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            opened => opened?,
        };
        let mut diag = SocketDiag::open()?;
        let sockets = diag.lane_sockets(&tags)?;
        let mut alike = HashMap::<_, Vec<_>>::new();
        for socket in sockets.iter().filter(|socket| socket.tag.sandbox != probe::SANDBOX) {
            alike.entry((SandboxId(socket.tag.sandbox), attempt_of(&socket.tag))).or_default().push(socket);
        }
        let (mut outcome, mut unlimited) = (Ok(()), HashMap::new());
        for ((id, attempt), mut doomed) in alike {
            match self.judge(id, attempt) {
                Ruling::Allowed => doomed.retain(|socket| warrant.names(socket) || is_anonymous(&socket.tag)),
                Ruling::PodLeft => {}
                Ruling::Unlimited(sandbox) => drop(unlimited.insert(id, sandbox)),
                Ruling::Forbidden(sandbox, attempt) => {
                    self.audit.revoked(Path::Lane, sandbox, attempt, doomed.len());
                }
            }
            outcome =
                doomed.into_iter().map(|socket| diag.destroy(socket).map(drop)).fold(outcome, Result::and);
        }
        for pod in unlimited.values().filter_map(|sandbox| sandbox.pod.as_ref()) {
            tracing::warn!(%pod, "cut lane connections whose bandwidth cannot be limited");
            self.uplink.event(pod, true, "ConnectionsRevoked", UNLIMITED.into());
        }
        outcome
    }

    /// Locks the state for one verdict at a time, so that a long sweep holds up no update.
    fn judge(&self, id: SandboxId, attempt: Option<Attempt>) -> Ruling {
        let state = self.state.read();
        let Some(sandbox) = state.sandboxes.get(&id) else { return Ruling::PodLeft };
        match attempt.filter(|_| state.generation.is_some()) {
            Some(it) if !state.judge(sandbox, it).allows() => Ruling::Forbidden(sandbox.clone(), it),
            Some(_) if escapes_its_limit(&state, sandbox) => Ruling::Unlimited(sandbox.clone()),
            _ => Ruling::Allowed,
        }
    }
}

enum Ruling {
    Allowed,
    PodLeft,
    Forbidden(Arc<Sandbox>, Attempt),
    Unlimited(Arc<Sandbox>),
}

/// `None` for a companion.
fn attempt_of(tag: &Tag) -> Option<Attempt> {
    match tag.role {
        Role::CLIENT => Some(tcp_attempt(Direction::Egress, tag.peer_pod.ip(), tag.peer_pod_port)),
        Role::SERVER => Some(tcp_attempt(Direction::Ingress, tag.peer_pod.ip(), tag.local_port)),
        _ => None,
    }
}

/// Whether the pod has a bandwidth limit that fails on the lane, and would hold on the overlay.
fn escapes_its_limit(state: &State, sandbox: &Sandbox) -> bool {
    state.shaping_fault.as_ref().is_some_and(|fault| !fault.on_overlay)
        && state.pod_of(sandbox).is_some_and(|pod| pod.limits.has_total_bandwidth())
}

/// A connection whose record of its SYN was evicted in the instant between admission and completion.
fn is_anonymous(tag: &Tag) -> bool {
    tag.role == Role::SERVER && tag.ticket == 0
}
