//! All that the lane knows, and the order in which its parts follow a change.
//!
//! One task owns it. Nothing here waits, reads a clock or opens a socket, so a simulation can drive it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use hostlane_ebpf::guard::Guard;
use hostlane_ebpf::guard::records::{self, PROBE_SANDBOX, Usage};
use hostlane_keeper::control::{Command, KeeperEvent, PodSpec};
use hostlane_model::paths::Paths;
use hostlane_model::sandbox::{Sandbox, SandboxId};
use tokio::sync::mpsc;

use super::client::Client;
use super::client::hints::{AddressRanges, HintsFile};
use super::client::pairs::{Order, Pairs};
use super::client::sessions::Opened;
use super::keeper_client::{Event, Keeper, Reply};
use super::rules::{self, COOLDOWN, Facts, Fault, Holdings, Obstacle, Pod, Uplinks};
use super::server::ports::{Listener, Ports, Reserved};
use super::server::tickets::Tickets;
use super::server::{ProbePort, Server, WatchOrder};
use crate::enforce::lane_sockets::Cause;
use crate::flows::{Flows, Reset};
use crate::snapshot::Snapshot;

/// At this multiple of its budget, a pod loses connections.
const HOARDING: u64 = 4;
/// The base takes a while to enforce a change, so it is probed after each of these seconds.
const BASE_LAGS: [u64; 4] = [0, 1, 3, 5];

pub struct State {
    pub facts: Facts,
    pub client: Client,
    pub server: Server,
    pub parts: Parts,
    /// What the guard was last told of each pod. One that is missing can dial nothing.
    published: BTreeMap<SandboxId, records::Pod>,
    /// When every pair is to be probed again.
    doubts: Vec<Duration>,
    ticks: u64,
}

/// What the state acts on.
pub struct Parts {
    pub guard: Arc<Guard>,
    pub keeper: Keeper,
    pub flows: Flows,
    pub revoker: mpsc::UnboundedSender<Cause>,
    pub sessions: mpsc::UnboundedSender<Opened>,
    pub probes: mpsc::UnboundedSender<Order>,
    pub watches: mpsc::UnboundedSender<WatchOrder>,
    /// Told when some pod has to be set up or taken down.
    pub setup: mpsc::Sender<()>,
    pub lane_ports: RangeInclusive<u16>,
    pub is_port_free: fn(u16) -> bool,
    pub max_pod_sockets: u32,
    pub max_pod_buffer: u64,
}

/// The keeper's answers to come, on serving a pod and on each of its companions.
pub struct Serving {
    pub keeper: u64,
    pub served: Reply,
    pub companions: Vec<(Reserved, Reply)>,
}

impl State {
    /// Takes over what the previous router left in the guard, and what the keeper still `serves`.
    pub fn new(parts: Parts, snapshot: Arc<Snapshot>, serves: Vec<u64>) -> Self {
        let Parts { guard, keeper, flows, .. } = &parts;
        guard.pods.clear();
        let ports = Ports::new(guard.clone(), keeper.clone(), parts.lane_ports.clone(), parts.is_port_free);
        let (tickets, probe_port) = (Tickets::new(guard.clone()), ProbePort::default());
        let known =
            guard.usages.keys().into_iter().chain(serves).chain(ports.all().map(|port| port.sandbox.0));
        let known = Vec::from_iter(known.filter(|id| *id != PROBE_SANDBOX).map(SandboxId));
        let mut state = Self {
            facts: Facts::default(),
            client: Client::new(
                guard,
                parts.sessions.clone(),
                Pairs::new(parts.probes.clone()),
                flows.clone(),
                parts.revoker.clone(),
            ),
            server: Server {
                ports,
                tickets,
                probe_port,
                flows: flows.clone(),
                watches: parts.watches.clone(),
            },
            parts,
            published: BTreeMap::new(),
            doubts: Vec::new(),
            ticks: 0,
        };
        known.into_iter().filter(|id| !snapshot.sandboxes.contains_key(id)).for_each(|id| state.forget(id));
        state.follow(snapshot, false);
        state
    }

    /// Does nothing if both are as they were.
    pub fn follow(&mut self, snapshot: Arc<Snapshot>, cannot_shape: bool) {
        let before = std::mem::replace(&mut self.facts.snapshot, snapshot.clone());
        if !snapshot.sandboxes.is(&before.sandboxes) {
            let gone = before.sandboxes.iter().filter(|(id, known)| !snapshot.holds(**id, known));
            gone.for_each(|(id, _)| self.forget(*id));
            for (id, _) in snapshot.sandboxes.iter().filter(|(_, sandbox)| sandbox.pod.is_some()) {
                self.facts.pods.entry(*id).or_default();
            }
            let _ = self.parts.setup.try_send(());
        }
        let (view, was) = (&snapshot.view, &before.view);
        let shaping_changed = std::mem::replace(&mut self.facts.cannot_shape, cannot_shape) != cannot_shape;
        if shaping_changed || snapshot.differs_beyond_services(&before) {
            self.reconcile();
            // The revoker has swept already, and does so again now that admission has closed.
            let _ = self.parts.revoker.send(Cause::Change);
            let _ = self.parts.setup.try_send(());
        } else if !(view.services.is(&was.services) && view.addresses.is(&was.addresses)) {
            self.publish_pods();
            self.client.reconcile(&self.facts);
            self.client.forget_refusals(|to| {
                view.services.get(&to) != was.services.get(&to)
                    || view.addresses.get(&to.ip()) != was.addresses.get(&to.ip())
            });
        }
        if view.base_revision != was.base_revision {
            self.doubts = BASE_LAGS.map(|lag| self.facts.now + Duration::from_secs(lag)).into();
        }
    }

    /// Brings the guard and the hints in line with the facts.
    pub fn reconcile(&mut self) {
        self.publish_pods();
        self.check_quotas();
        self.server.reconcile(&self.facts);
        self.client.reconcile(&self.facts);
        self.client.forget_refusals(|_| true);
    }

    /// Every quarter of a second.
    pub fn tick(&mut self) {
        self.ticks += 1;
        if self.server.ports.close(|_, is_listening| !is_listening) | self.check_quotas() {
            self.server.reconcile(&self.facts);
        }
        if self.doubts.extract_if(.., |due| *due <= self.facts.now).count() > 0 {
            self.client.pairs.doubt(None, self.facts.now);
        }
        self.client.pairs.tick(&self.facts, &mut self.client.sessions);
        if self.ticks.is_multiple_of(2) {
            self.client.sessions.renew(self.facts.now);
        }
        if self.ticks.is_multiple_of(8) {
            self.client.grants.expire(self.facts.now);
            self.server.tickets.expire(self.facts.now);
        }
    }

    /// Dials the node's neighbours every ten seconds, so that a fault shows before a pod meets it. Call it with each tick.
    pub fn probe_neighbours(&mut self) {
        if !self.ticks.is_multiple_of(40) && !self.client.sessions.by_node.is_empty() {
            return;
        }
        for (node, _) in self.facts.snapshot.neighbours() {
            let is_open = |(_, peer): &(_, _)| self.facts.uplinks.get(peer) == Some(&None);
            if let Some(ends) = rules::lane_ends(&self.facts.snapshot, node).filter(is_open) {
                let _ = self.client.sessions.for_dial(node, ends, self.facts.now);
            }
        }
    }

    pub fn set_fault(&mut self, fault: Fault, cause: Option<String>) {
        let before = match cause.clone() {
            Some(cause) => self.facts.faults.insert(fault, cause),
            None => self.facts.faults.remove(&fault),
        };
        if before != cause {
            if let Some(cause) = cause.filter(|_| fault != Fault::Stopping) {
                tracing::error!("{cause}, so new connections take the overlay");
            }
            self.reconcile();
        }
    }

    pub fn set_uplinks(&mut self, uplinks: Uplinks) {
        let before = std::mem::replace(&mut self.facts.uplinks, uplinks);
        for (node, obstacle) in self.facts.uplinks.iter().filter(|(node, it)| before.get(node) != Some(it)) {
            let Some(obstacle) = obstacle else { continue };
            tracing::warn!(%node, "the overlay is used to the node: {obstacle}");
            // Without a route, connections wait for it to return, as on the overlay.
            if *obstacle != Obstacle::NoRoute {
                let _ = self.parts.revoker.send(Cause::Uplink(*node));
            }
        }
        if before != self.facts.uplinks {
            self.reconcile();
        }
    }

    /// Takes each audit.
    pub fn set_holdings(&mut self, holdings: BTreeMap<SandboxId, Holdings>) {
        let (budget, mut changed) = (self.parts.max_pod_buffer, false);
        for (id, pod) in &mut self.facts.pods {
            let (has_strays, buffered) =
                holdings.get(id).map_or((false, 0), |it| (it.has_strays, it.buffered));
            let is_over = has_strays || buffered > budget;
            changed |= std::mem::replace(&mut pod.is_over_budget, is_over) != is_over;
            if buffered > HOARDING * budget {
                let _ = self.parts.revoker.send(Cause::Hoarding(*id, budget));
            }
        }
        if holdings.values().any(|it| it.has_strays) {
            let _ = self.parts.revoker.send(Cause::Stray);
        }
        self.server.ports.release(|_| true);
        let pods = holdings.iter().filter(|(id, _)| self.facts.pods.contains_key(id));
        let connected = pods.flat_map(|(id, it)| it.servers.iter().map(|server| (*id, *server)));
        let Client { pairs, sessions, grants, .. } = &mut self.client;
        pairs.follow(&self.facts, sessions, connected.chain(grants.pairs()));
        if changed {
            self.reconcile();
        }
    }

    /// A filter or a route has changed on this node, or in one of its pods.
    pub fn doubt_filters(&mut self) {
        self.client.pairs.doubt(None, self.facts.now);
        self.server.tickets.ask_for_probes();
    }

    pub fn hear_keeper(&mut self, event: Event) {
        match event {
            Event::Lost => {
                self.server.ports.keepers_lost += 1;
                self.parts.flows.keeper_restarts.inc();
                self.serve_again();
            }
            Event::Restarted(failure) => {
                self.set_fault(Fault::Keeper, failure.map(|cause| format!("the keeper is down: {cause}")));
                let _ = self.parts.setup.try_send(());
            }
            Event::Heard(events) => {
                for event in events {
                    let (KeeperEvent::Relayed(slot) | KeeperEvent::ShortConnections(slot)) = event else {
                        self.parts.flows.reset(Reset::UNACCEPTED, 1);
                        continue;
                    };
                    let Some(port) = self.server.ports.at(slot) else { continue };
                    if let KeeperEvent::ShortConnections(_) = event {
                        port.cooldown_until = self.facts.now + COOLDOWN;
                    } else if std::mem::take(&mut port.is_open) {
                        let pod =
                            self.facts.snapshot.sandboxes.get(&port.sandbox).and_then(|it| it.pod.as_ref());
                        tracing::info!(
                            pod = pod.map(ToString::to_string),
                            listener = %port.bind.address,
                            "a program without the shim accepts from this listener, so it leaves the lane"
                        );
                    }
                }
                self.server.reconcile(&self.facts);
            }
        }
    }

    /// Asks the keeper to serve a pod, which comes with its hints file the first time.
    pub fn begin_serving(&mut self, sandbox: &Sandbox, hints: Option<HintsFile>) -> Result<Serving> {
        let (id, Parts { guard, keeper, max_pod_sockets, .. }) = (sandbox.id(), &self.parts);
        anyhow::ensure!(self.facts.pods.contains_key(&id), "the pod has gone");
        self.client.hints.extend(hints.map(|hints| (id, hints)));
        if guard.usages.get(&id.0).is_none() {
            guard.usages.insert(&id.0, &Usage::default())?;
        }
        let spec = PodSpec {
            sandbox: id.0,
            directory: Paths::default().staged(id),
            netns: sandbox.netns.clone(),
            max_sockets: *max_pod_sockets,
        };
        let (served, ports) = (keeper.ask(Command::Serve(spec), None), &self.server.ports);
        Ok(Serving { keeper: ports.keepers_lost, served, companions: ports.hand_over(id) })
    }

    /// `keeper` is the one that [`Serving`] named. It takes effect with the next [`Self::reconcile`].
    pub fn end_serving(&mut self, id: SandboxId, keeper: Result<u64, String>) {
        let Some(pod) = self.facts.pods.get_mut(&id) else { return };
        if let Some(cause) = keeper.as_ref().err().filter(|cause| pod.setup_failure.as_ref() != Some(cause)) {
            let pod = self.facts.snapshot.sandboxes[&id].pod.as_ref().map(ToString::to_string);
            tracing::warn!(pod, cause, "the pod stays on the overlay until the lane can be set up for it");
        }
        (pod.is_served, pod.setup_failure) = (keeper == Ok(self.server.ports.keepers_lost), keeper.err());
    }

    pub fn listen(&mut self, id: SandboxId, listener: Listener) -> Result<(Reserved, Reply)> {
        // A router that has just started does not know the pod yet, but the shim in it shows what it was.
        let is_known = self.facts.snapshot.generation.is_some();
        if is_known || !self.facts.pods.get(&id).is_some_and(|pod| pod.is_served) {
            rules::eligible(&self.facts, id).map_err(|reason| anyhow!(reason.explanation()))?;
        }
        let reserved = self.server.ports.reserve(id, listener);
        if reserved.is_err() && self.server.ports.of(id).any(|port| port.bind == listener.bind) {
            self.update_pod(id, |pod| _ = pod.partial_ports.insert(listener.bind.address.port()));
        }
        reserved
    }

    /// Takes the keeper's answer to [`Self::listen`].
    pub fn open_port(&mut self, reserved: Reserved, companion: Result<OwnedFd>) -> Result<Arc<OwnedFd>> {
        let companion = self.server.ports.fill(reserved, companion)?;
        if self.server.ports.at(reserved.slot).is_some_and(|port| !std::mem::replace(&mut port.is_open, true))
        {
            self.server.reconcile(&self.facts);
        }
        Ok(companion)
    }

    pub fn update_pod(&mut self, id: SandboxId, update: impl FnOnce(&mut Pod)) {
        let Some(pod) = self.facts.pods.get_mut(&id) else { return };
        let judged_by = |pod: &Pod| {
            let foreign_ports = Vec::from_iter(pod.foreign_ports.keys().copied());
            (pod.is_redirected, pod.is_stock, foreign_ports, pod.partial_ports.clone())
        };
        let before = judged_by(pod);
        update(pod);
        if judged_by(pod) != before {
            self.reconcile();
        }
    }

    /// Whether the pod needs to answer doorbells, if that is known. From a "no" on, it is sent none.
    pub fn needs_doorbells(&mut self, id: SandboxId) -> Option<bool> {
        let (snapshot, pod) = (&self.facts.snapshot, self.facts.pods.get_mut(&id)?);
        let is_off = snapshot.pod_of(snapshot.sandboxes.get(&id)?)?.ineligible.is_some() || pod.is_redirected;
        // A relay needs them for as long as it runs.
        let is_idle = || self.parts.guard.usages.get(&id.0).is_none_or(|usage| usage.connections() == 0);
        let is_spared = is_off && (pod.is_stock || is_idle());
        pod.is_stock |= is_spared;
        Some(!is_spared)
    }

    pub fn max_connections(&self, sandbox: &Sandbox) -> u32 {
        let asked = self.facts.snapshot.pod_of(sandbox).and_then(|pod| pod.limits.max_connections);
        asked.unwrap_or(u32::MAX).min(self.parts.max_pod_sockets)
    }

    fn serve_again(&mut self) {
        self.facts.pods.values_mut().for_each(|pod| pod.is_served = false);
        self.reconcile();
        let _ = self.parts.setup.try_send(());
    }

    fn forget(&mut self, id: SandboxId) {
        self.facts.pods.remove(&id);
        self.published.remove(&id);
        self.client.hints.remove(&id);
        self.parts.guard.pods.remove(&id.0);
        self.parts.guard.usages.remove(&id.0);
        self.parts.guard.unlisted.remove(&id.0);
        self.server.ports.close(|port, _| port.sandbox == id);
        self.parts.keeper.ask(Command::Dismiss { sandbox: id.0 }, None);
    }

    /// Tells the guard and each pod's hints whether the pod may dial.
    fn publish_pods(&mut self) {
        let ranges = AddressRanges::of(&self.facts.snapshot);
        for id in self.facts.pods.keys() {
            let wanted = rules::eligible(&self.facts, *id).ok().map(|(sandbox, _)| records::Pod {
                max_connections: self.max_connections(sandbox),
                time_waits: 0,
            });
            if wanted.as_ref() != self.published.get(id) {
                match wanted.filter(|record| self.parts.guard.pods.insert(&id.0, record).is_ok()) {
                    Some(record) => drop(self.published.insert(*id, record)),
                    None => (self.parts.guard.pods.remove(&id.0), self.published.remove(id)).0,
                }
            }
            if let Some(hints) = self.client.hints.get_mut(id) {
                hints.set_header(self.published.contains_key(id), ranges);
            }
        }
    }

    /// The guard refuses a client at its quota by itself, but a server's peers must be told. Returns
    /// whether anything changed.
    fn check_quotas(&mut self) -> bool {
        let mut changed = false;
        for (id, pod) in &mut self.facts.pods {
            let is_asked = self.server.tickets.any_held() && self.server.ports.of(*id).next().is_some();
            let usage = || self.parts.guard.usages.get(&id.0).unwrap_or_default().connections();
            let is_at_quota =
                is_asked && self.published.get(id).is_some_and(|it| usage() >= it.max_connections.into());
            changed |= std::mem::replace(&mut pod.is_at_quota, is_at_quota) != is_at_quota;
        }
        changed
    }
}
