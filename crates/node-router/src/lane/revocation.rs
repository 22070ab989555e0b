//! Ending lane connections that may no longer exist.
//!
//! The kernel lists the sockets and their tags, so this needs no record of its own and works as well on
//! connections that are older than this router. Destroying one end resets the other.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use hostlane_kernel::diag::{LaneSocket, SocketDiag};
use hostlane_kernel::guard::Guard;
use hostlane_kernel::guard::records::{Role, Tag};
use hostlane_model::address::NodeIp;
use hostlane_model::policy::{self, Attempt, Direction};
use hostlane_model::sandbox::{Sandbox, SandboxId};

use super::admission::tcp_attempt;
use super::probe;
use super::tickets::Ban;
use crate::audit::{Audit, Path};
use crate::state::{SharedState, State};

/// A connect that had passed the guard when admission closed shows up in a second sweep.
const SECOND_SWEEP: Duration = Duration::from_millis(25);

enum Cause {
    StateChanged(Vec<Ban>),
    PodLeft,
    /// The node's policy forbids what its ticket admitted.
    Ticket(NodeIp, u64),
    /// The node's lane ports have stopped answering.
    Unreachable(NodeIp),
}

pub struct Revoker(mpsc::Sender<Cause>);

impl Revoker {
    pub fn start(guard: Arc<Guard>, state: SharedState, audit: Audit) -> io::Result<Self> {
        let (sender, causes) = mpsc::channel();
        let sweeper = Sweeper { diag: SocketDiag::open()?, guard, state, audit };
        thread::Builder::new().name("revoker".into()).spawn(move || sweeper.run(&causes))?;
        Ok(Self(sender))
    }

    pub fn wake(&self, bans: Vec<Ban>) {
        let _ = self.0.send(Cause::StateChanged(bans));
    }

    pub fn wake_for_leaver(&self) {
        let _ = self.0.send(Cause::PodLeft);
    }

    pub fn forbid_ticket(&self, node: NodeIp, ticket: u64) {
        let _ = self.0.send(Cause::Ticket(node, ticket));
    }

    /// Fails the connects that wait for `node`, so that their programs retry on the overlay and do not hang.
    pub fn abandon_handshakes(&self, node: NodeIp) {
        let _ = self.0.send(Cause::Unreachable(node));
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
    diag: SocketDiag,
    guard: Arc<Guard>,
    state: SharedState,
    audit: Audit,
}

impl Sweeper {
    fn run(mut self, causes: &mpsc::Receiver<Cause>) {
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
            if (!warrant.is_empty() || self.policy_governs_a_connection())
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

    /// Listing the node's sockets takes milliseconds, and most changes concern none of them.
    fn policy_governs_a_connection(&self) -> bool {
        let state = self.state.read();
        let is_isolated = |sandbox: &Sandbox| {
            let isolated_for =
                |pod, direction| policy::isolating(&state.view, pod, direction).next().is_some();
            state.pod_of(sandbox).is_none_or(|pod| {
                isolated_for(pod, Direction::Ingress) || isolated_for(pod, Direction::Egress)
            })
        };
        let is_connected =
            |id: &SandboxId| self.guard.usages.get(&id.0).is_some_and(|usage| usage.connections() > 0);
        state.sandboxes.iter().any(|(id, sandbox)| is_isolated(sandbox) && is_connected(id))
    }

    fn sweep(&mut self, warrant: &Warrant) -> io::Result<()> {
        let sockets = self.diag.lane_sockets(&self.guard.tags)?;
        let mut doomed = Vec::new();
        let mut forbidden: HashMap<_, (Arc<Sandbox>, Attempt, usize)> = HashMap::new();
        let state = self.state.read();
        for socket in sockets.iter().filter(|socket| socket.tag.sandbox != probe::SANDBOX) {
            let sandbox = state.sandboxes.get(&SandboxId(socket.tag.sandbox));
            if let Some((sandbox, attempt)) =
                sandbox.and_then(|it| Some((it, forbidden_attempt(&state, it, &socket.tag)?)))
            {
                let key = (sandbox.id(), attempt.direction, attempt.peer, attempt.port);
                forbidden.entry(key).or_insert_with(|| (sandbox.clone(), attempt, 0)).2 += 1;
                doomed.push(socket);
            } else if sandbox.is_none() || warrant.names(socket) || is_anonymous(&socket.tag) {
                doomed.push(socket);
            }
        }
        drop(state);

        let outcomes: Vec<_> = doomed.into_iter().map(|socket| self.diag.destroy(socket)).collect();
        for (sandbox, attempt, connections) in forbidden.into_values() {
            self.audit.revoked(Path::Lane, sandbox, attempt, connections);
        }
        outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))
    }
}

fn forbidden_attempt(state: &State, sandbox: &Sandbox, tag: &Tag) -> Option<Attempt> {
    let attempt = match tag.role {
        Role::CLIENT => tcp_attempt(Direction::Egress, tag.peer_pod.ip(), tag.peer_pod_port),
        Role::SERVER => tcp_attempt(Direction::Ingress, tag.peer_pod.ip(), tag.local_port),
        _ => return None,
    };
    (state.generation.is_some() && !state.judge(sandbox, attempt).allows()).then_some(attempt)
}

/// A connection whose record of its SYN was evicted in the instant between admission and completion.
fn is_anonymous(tag: &Tag) -> bool {
    tag.role == Role::SERVER && tag.ticket == 0
}
