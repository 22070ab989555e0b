//! The task that sets the lane up for each pod, and looks into it for what the lane would skip.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hostlane_kernel::diag::SocketDiag;
use hostlane_kernel::netns;
use hostlane_model::paths::Paths;
use hostlane_model::sandbox::{Sandbox, SandboxId};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{AbortHandle, block_in_place};
use tokio::time::{MissedTickBehavior, interval};

use super::client::hints::HintsFile;
use super::doorbell_rule;
use super::handle::Lane;
use super::keeper_client::socket_in;
use super::pod_api::{self, PodApi};
use super::redirects::{RedirectCheck, legacy_modules};
use super::state::{Serving, State};
use crate::controller_client::Controller;
use crate::snapshot::Snapshots;

/// A mesh can enrol a running pod from outside it, and a program can set an option without the shim.
const INTERVAL: Duration = Duration::from_secs(5);

/// A pod to look into, and who waits for that.
pub type Check = (SandboxId, oneshot::Sender<()>);

pub struct Setup {
    pub lane: Lane,
    pub controller: Controller,
    pub snapshots: Snapshots,
    pub pods: HashMap<SandboxId, Attached>,
}

/// What the router holds of a pod.
pub struct Attached {
    sandbox: Arc<Sandbox>,
    redirects: RedirectCheck,
    sockets: SocketDiag,
    has_doorbell_rule: Option<bool>,
    /// The listeners that had no companion at the last look, though their port had some.
    left_out: BTreeSet<u64>,
    api: AbortHandle,
}

/// What the lane knows of a pod's listeners.
struct Known {
    foreign_ports: BTreeMap<u16, u64>,
    partial_ports: BTreeSet<u16>,
    with_companions: BTreeMap<SocketAddr, BTreeSet<u64>>,
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.api.abort();
    }
}

impl Setup {
    pub async fn run(mut self, mut changes: mpsc::Receiver<()>, mut checks: mpsc::UnboundedReceiver<Check>) {
        let mut clock = interval(INTERVAL);
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let mut asked = Vec::new();
            tokio::select! {
                Some(()) = changes.recv() => self.follow().await,
                1.. = checks.recv_many(&mut asked, usize::MAX) => {
                    self.follow().await;
                    self.check(asked.iter().map(|(id, _)| *id).collect()).await;
                }
                _ = clock.tick() => {
                    self.follow().await;
                    self.check(self.pods.keys().copied().collect()).await;
                }
            }
        }
    }

    /// Lets go of the pods that have left, and tries each one that the keeper does not serve.
    async fn follow(&mut self) {
        let served =
            |state: &State| Vec::from_iter(state.facts.pods.iter().map(|(id, pod)| (*id, pod.is_served)));
        let (snapshot, pods) =
            self.lane.call(move |state| (state.facts.snapshot.clone(), served(state))).await;
        self.pods.retain(|id, pod| snapshot.holds(*id, &pod.sandbox));
        let unserved = pods.into_iter().filter(|(id, is_served)| !(*is_served && self.pods.contains_key(id)));
        // An add-on leaves a pod alone until it is to get the shim.
        let is_ours = |id: &SandboxId| !snapshot.is_addon || Paths::default().staged(*id).exists();
        let unserved = Vec::from_iter(unserved.map(|(id, _)| id).filter(is_ours));
        for &id in &unserved {
            let outcome = self.serve(&snapshot.sandboxes[&id]).await.map_err(|error| format!("{error:#}"));
            self.lane.tell(move |state| state.end_serving(id, outcome));
        }
        if !unserved.is_empty() {
            self.lane.call(State::reconcile).await;
        }
        self.set_doorbell_rules(self.pods.keys().copied().collect()).await;
    }

    /// One that fails is tried again at the next look.
    async fn set_doorbell_rules(&mut self, pods: Vec<SandboxId>) {
        let needs = |state: &mut State| {
            Vec::from_iter(pods.into_iter().filter_map(|id| Some((id, state.needs_doorbells(id)?))))
        };
        for (id, is_needed) in self.lane.call(needs).await {
            if let Some(pod) = self.pods.get_mut(&id).filter(|pod| pod.has_doorbell_rule != Some(is_needed)) {
                pod.has_doorbell_rule =
                    block_in_place(|| doorbell_rule::set(&pod.sandbox, is_needed)).ok().map(|()| is_needed);
                let is_stock = pod.has_doorbell_rule != Some(true);
                self.lane.tell(move |state| state.update_pod(id, |pod| pod.is_stock = is_stock));
            }
        }
    }

    async fn serve(&mut self, sandbox: &Arc<Sandbox>) -> Result<u64> {
        let hints = (!self.pods.contains_key(&sandbox.id()))
            .then(|| block_in_place(|| self.attach(sandbox)))
            .transpose()?;
        self.check(vec![sandbox.id()]).await;
        let sandbox = sandbox.clone();
        let Serving { keeper, served, companions } =
            self.lane.call(move |it| it.begin_serving(&sandbox, hints)).await?;
        served.await?.context("opening its keeper socket")?;
        for (reserved, reply) in companions {
            let companion = socket_in(reply).await;
            // A listener whose companion cannot be had leaves the lane by itself.
            self.lane.tell(move |state| drop(state.server.ports.fill(reserved, companion)));
        }
        Ok(keeper)
    }

    fn attach(&mut self, sandbox: &Arc<Sandbox>) -> Result<HintsFile> {
        let directory = Paths::default().staged(sandbox.id());
        let (netns_cookie, redirects, sockets) = netns::run_in(&sandbox.netns, || {
            anyhow::Ok((netns::cookie()?, RedirectCheck::here()?, SocketDiag::open()?))
        })??;
        let hints = HintsFile::open(&directory, netns_cookie).context("writing its hints file")?;
        let calls = PodApi {
            lane: self.lane.clone(),
            controller: self.controller.clone(),
            snapshots: self.snapshots.clone(),
            pod: (sandbox.clone(), netns_cookie),
        };
        let api = pod_api::serve(calls, &directory).context("opening its router socket")?;
        let (sandbox, left_out) = (sandbox.clone(), BTreeSet::new());
        self.pods.insert(
            sandbox.id(),
            Attached { sandbox, redirects, sockets, has_doorbell_rule: None, left_out, api },
        );
        Ok(hints)
    }

    async fn check(&mut self, pods: Vec<SandboxId>) {
        // `None` for a pod that is known to have no listener of interest.
        let listeners = |state: &mut State, id| {
            let pod = state.facts.pods.get(&id)?;
            // Their clients have left by now, and the next router would not know of them.
            pod.foreign_ports.values().for_each(|cookie| state.server.ports.unlist(id, *cookie));
            let (foreign_ports, partial_ports) = (pod.foreign_ports.clone(), pod.partial_ports.clone());
            let with_companions = state.server.ports.listeners(id);
            let is_plain = foreign_ports.is_empty() && partial_ports.is_empty() && with_companions.is_empty();
            (!(pod.is_served && is_plain)).then_some(Known { foreign_ports, partial_ports, with_companions })
        };
        let asked = pods.clone();
        let known = self
            .lane
            .call(move |state| Vec::from_iter(asked.into_iter().map(|id| (id, listeners(state, id)))))
            .await;
        let modules = legacy_modules();
        let look = |(id, before): (SandboxId, Option<Known>)| {
            let pod = self.pods.get_mut(&id)?;
            let ports = before.and_then(|before| Some((pod.ports_off_lane(&before)?, before)));
            Some((id, pod.is_redirected(modules), ports))
        };
        let found = block_in_place(|| Vec::from_iter(known.into_iter().filter_map(look)));
        let apply = |state: &mut State| {
            for (id, is_redirected, ports) in found {
                state.update_pod(id, |pod| {
                    pod.is_redirected = is_redirected;
                    let Some(((foreign, partial), before)) = ports else { return };
                    // The shim may have reported others meanwhile.
                    pod.foreign_ports.retain(|port, cookie| before.foreign_ports.get(port) != Some(cookie));
                    pod.foreign_ports.extend(foreign);
                    pod.partial_ports = &(&pod.partial_ports - &before.partial_ports) | &partial;
                });
            }
        };
        self.lane.call(apply).await;
        self.set_doorbell_rules(pods).await;
    }
}

impl Attached {
    fn is_redirected(&mut self, legacy_modules: usize) -> bool {
        if !self.redirects.is_current(legacy_modules)
            && let Ok(Ok(fresh)) = netns::run_in(&self.sandbox.netns, RedirectCheck::here)
        {
            self.redirects = fresh;
        }
        self.redirects.redirected
    }

    /// The foreign ports and the partial ones, as the kernel's list of listeners has them now.
    fn ports_off_lane(&mut self, known: &Known) -> Option<(BTreeMap<u16, u64>, BTreeSet<u16>)> {
        let listeners = self.sockets.listeners().ok()?;
        let foreign = listeners
            .iter()
            .filter(|it| it.has_attachments || known.foreign_ports.get(&it.port) == Some(&it.cookie));
        let left_out = listeners.iter().filter(|it| {
            known
                .with_companions
                .get(&(it.address, it.port).into())
                .is_some_and(|all| !all.contains(&it.cookie))
        });
        // A new listener may be just about to get its companion.
        let before = std::mem::replace(&mut self.left_out, left_out.clone().map(|it| it.cookie).collect());
        let partial =
            left_out.filter(|it| before.contains(&it.cookie) || known.partial_ports.contains(&it.port));
        Some((foreign.map(|it| (it.port, it.cookie)).collect(), partial.map(|it| it.port).collect()))
    }
}
