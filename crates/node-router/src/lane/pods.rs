//! Pods as the lane knows them: joining, leaving, and whether they may take it.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::net::SocketAddr;
use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, Weak};

use anyhow::Context;
use hostlane_kernel::control::{Command, PodSpec};
use hostlane_kernel::diag::SocketDiag;
use hostlane_kernel::guard::records::{self, Usage};
use hostlane_kernel::{netns, socket};
use hostlane_model::reason::Reason;
use hostlane_model::sandbox::{Sandbox, SandboxId};
use tokio::task::AbortHandle;

use super::board::{Board, Spans};
use super::redirects::Lookout;
use super::survey::ForeignListeners;
use super::{Lane, Ledger, pod_api, probe};
use crate::nri::{Injection, Injector};
use crate::overlay;
use crate::state::State;

pub struct LanePod {
    pub sandbox: Arc<Sandbox>,
    pub netns_cookie: u64,
    pub board: Board,
    /// What the guard was last told. With `None`, it lets the pod dial nothing.
    pub published: Option<records::Pod>,
    pub lookout: Lookout,
    pub foreign: ForeignListeners,
    /// Whether the running keeper serves the pod. Without it, no doorbell would be rung.
    pub is_served: bool,
    /// Whether each container got the shim, by name.
    pub injected: BTreeMap<String, bool>,
    /// Why a launcher last ran its command without a filter.
    pub launch_failure: Option<String>,
    /// Lets one caller at a time dial each destination.
    pub dialing: HashMap<SocketAddr, Weak<tokio::sync::Mutex<()>>>,
    server: AbortHandle,
}

impl Drop for LanePod {
    fn drop(&mut self) {
        self.server.abort();
    }
}

impl Lane {
    /// Starts serving a sandbox. Until that succeeds, its containers get no shim and use the overlay.
    pub fn join(self: &Arc<Self>, sandbox: &Arc<Sandbox>) {
        let state = self.state.read();
        let ledger = &mut *self.ledger.lock();
        self.try_join(sandbox, ledger);
        self.publish_pods(&state, ledger);
    }

    /// Forgets a sandbox that the state no longer holds.
    pub fn leave(&self, id: SandboxId) {
        self.forget(id, &mut self.ledger.lock());
    }

    /// Adopts what the previous router left: the pods that still exist, with their doors.
    pub(super) fn take_over(self: &Arc<Self>, served: &[u64]) {
        let state = self.state.read();
        let ledger = &mut *self.ledger.lock();
        state.sandboxes.values().for_each(|sandbox| self.try_join(sandbox, ledger));
        for id in self.guard.usages.keys().iter().chain(served).map(|id| SandboxId(*id)) {
            if id.0 != probe::SANDBOX && !state.sandboxes.contains_key(&id) {
                self.forget(id, ledger);
            }
        }
        ledger.doors.restore(|id| state.sandboxes.contains_key(&id), &mut ledger.keeper);
        self.publish_pods(&state, ledger);
    }

    /// Tries again for the pods that are not wholly set up. Returns whether any now is.
    pub(super) fn retry_joins(self: &Arc<Self>, state: &State, ledger: &mut Ledger) -> bool {
        let gone: Vec<_> =
            ledger.pods.keys().copied().filter(|id| !state.sandboxes.contains_key(id)).collect();
        gone.into_iter().for_each(|id| self.forget(id, ledger));
        let served = |ledger: &Ledger| ledger.pods.values().filter(|pod| pod.is_served).count();
        let before = served(ledger);
        state.sandboxes.values().for_each(|sandbox| self.try_join(sandbox, ledger));
        served(ledger) > before
    }

    fn try_join(self: &Arc<Self>, sandbox: &Arc<Sandbox>, ledger: &mut Ledger) {
        let id = sandbox.id();
        if sandbox.pod.is_none() || ledger.pods.get(&id).is_some_and(|pod| pod.is_served) {
            return;
        }
        match self.set_up(sandbox, ledger).map_err(|error| format!("{error:#}")) {
            Ok(()) => drop(ledger.unjoined.remove(&id)),
            Err(cause) if ledger.unjoined.get(&id) == Some(&cause) => {}
            Err(cause) => {
                let pod = sandbox.pod.as_ref().map(ToString::to_string);
                tracing::warn!(
                    pod,
                    cause,
                    "the pod stays on the overlay until the lane can be set up for it"
                );
                ledger.unjoined.insert(id, cause);
            }
        }
    }

    fn set_up(self: &Arc<Self>, sandbox: &Arc<Sandbox>, ledger: &mut Ledger) -> anyhow::Result<()> {
        let id = sandbox.id();
        let pod = match ledger.pods.entry(id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(self.open(sandbox)?),
        };
        let spec = PodSpec {
            sandbox: id.0,
            directory: self.paths.staged(id),
            netns: sandbox.netns.clone(),
            max_sockets: self.config.max_pod_sockets,
        };
        ledger.keeper.call(&Command::Serve(spec), None).context("opening its keeper socket")?;
        ledger.doors.hand_over(id, &mut ledger.keeper)?;
        pod.is_served = true;
        Ok(())
    }

    fn open(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> anyhow::Result<LanePod> {
        let (id, directory) = (sandbox.id(), self.paths.staged(sandbox.id()));
        self.guard.pods.remove(&id.0);
        let (netns_cookie, lookout, sockets) = netns::run_in(&sandbox.netns, || {
            anyhow::Ok((
                socket::netns_cookie(UnixDatagram::unbound()?)?,
                Lookout::here()?,
                SocketDiag::open()?,
            ))
        })??;
        let board = Board::open(&directory, netns_cookie).context("writing its hint board")?;
        if self.guard.usages.get(&id.0).is_none() {
            self.guard.usages.insert(&id.0, &Usage::default())?;
        }
        Ok(LanePod {
            foreign: ForeignListeners::find(sockets).context("listing its listeners")?,
            server: pod_api::serve(self.clone(), id, &directory).context("opening its router socket")?,
            sandbox: sandbox.clone(),
            netns_cookie,
            board,
            published: None,
            lookout,
            is_served: false,
            injected: BTreeMap::new(),
            launch_failure: None,
            dialing: HashMap::new(),
        })
    }

    fn forget(&self, id: SandboxId, ledger: &mut Ledger) {
        ledger.pods.remove(&id);
        ledger.unjoined.remove(&id);
        self.guard.pods.remove(&id.0);
        self.guard.usages.remove(&id.0);
        ledger.grants.retain(|(sandbox, _), _| *sandbox != id);
        for door in ledger.doors.close_all(id) {
            ledger.tickets.close_door(door);
        }
        ledger.keeper.tell(&Command::Dismiss { sandbox: id.0 });
    }

    /// Tells the guard and each pod's board whether the pod may dial.
    pub(super) fn publish_pods(&self, state: &State, ledger: &mut Ledger) {
        let spans = Spans::of(&state.view);
        for (id, pod) in &mut ledger.pods {
            pod.board.set_spans(spans);
            let wanted = (ledger.fault.is_none() && pod.held_back(state).is_none()).then(|| records::Pod {
                max_connections: self.max_connections(state, &pod.sandbox),
                port_shift: self.port_shift,
                ..records::Pod::default()
            });
            if wanted != pod.published {
                pod.published = wanted.filter(|record| self.guard.pods.insert(&id.0, record).is_ok());
                if pod.published.is_none() {
                    self.guard.pods.remove(&id.0);
                }
                pod.board.set_open(pod.published.is_some());
            }
        }
    }

    pub(super) fn max_connections(&self, state: &State, sandbox: &Sandbox) -> u32 {
        let asked = state.pod_of(sandbox).and_then(|pod| pod.limits.max_connections);
        asked.unwrap_or(u32::MAX).min(self.config.max_pod_sockets)
    }

    pub(super) fn is_at_quota(&self, pod: &LanePod) -> bool {
        let usage = self.guard.usages.get(&pod.sandbox.id().0).unwrap_or_default();
        pod.published.is_some_and(|record| usage.connections() >= record.max_connections.into())
    }
}

impl LanePod {
    pub fn held_back(&self, state: &State) -> Option<Reason> {
        let Some(pod) = state.pod_of(&self.sandbox) else { return Some(Reason::NodeNotReady) };
        let unshaped = state.shaping_fault.is_some() && overlay::shapes(&pod.limits);
        pod.held_back
            .or(self.lookout.redirected.then_some(Reason::Redirected))
            .or(unshaped.then_some(Reason::Limit))
            .or((!self.is_served).then_some(Reason::NodeNotReady))
    }
}

impl Ledger {
    /// The pod, if it may take the lane now.
    pub(super) fn eligible(&self, state: &State, id: SandboxId) -> Result<&LanePod, Reason> {
        let pod = self.pods.get(&id).ok_or(Reason::NotInjected)?;
        pod.held_back(state).or(self.fault.as_ref().map(|_| Reason::NodeNotReady)).map_or(Ok(pod), Err)
    }

    fn pod_of_container(&mut self, container_id: &str) -> Option<&mut LanePod> {
        self.pods.values_mut().find(|pod| pod.sandbox.container_id == container_id)
    }
}

impl Injector for Lane {
    fn injection(&self, sandbox_container_id: &str) -> Option<Injection> {
        let state = self.state.read();
        let mut ledger = self.ledger.lock();
        let pod = ledger.pod_of_container(sandbox_container_id)?;
        let injects = match state.pod_of(&pod.sandbox) {
            Some(known) => known.held_back.is_none(),
            // Until the controller is heard from, a restarted container gets what the others have.
            None => pod.injected.values().any(|injected| *injected),
        };
        let launcher = state.pod_of(&pod.sandbox).is_some_and(|known| known.seccomp);
        injects.then(|| Injection { directory: self.paths.staged(pod.sandbox.id()), launcher })
    }

    fn observed(&self, sandbox_container_id: &str, container_name: &str, injected: bool) {
        let sandbox = self.ledger.lock().pod_of_container(sandbox_container_id).map(|pod| {
            pod.injected.insert(container_name.into(), injected);
            pod.sandbox.id()
        });
        // A chained plugin may have added a redirect since the pod joined.
        self.survey(sandbox.filter(|_| injected).as_slice());
    }
}

/// Moves the node's ephemeral ports below those that a pod starts with, if they fit there.
pub fn port_shift() -> u16 {
    let range = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let bounds: Vec<u16> = range.split_whitespace().filter_map(|bound| bound.parse().ok()).collect();
    let (first_unprivileged, pods_first_ephemeral) = (1024, 32768);
    match bounds[..] {
        [first, last] if last.saturating_sub(first) < pods_first_ephemeral - first_unprivileged => {
            first.saturating_sub(first_unprivileged)
        }
        _ => 0,
    }
}
