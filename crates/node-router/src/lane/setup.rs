//! The task that sets the lane up for each pod, and looks into it for what the lane would skip.

use std::collections::{BTreeMap, HashMap};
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
use super::handle::Lane;
use super::keeper_client::socket_in;
use super::pod_api::{self, PodApi};
use super::redirects::{RedirectCheck, legacy_modules};
use super::state::{Serving, State};
use crate::controller_client::Controller;

/// A mesh can enrol a running pod from outside it, and a program can set an option without the shim.
const INTERVAL: Duration = Duration::from_secs(5);

/// A pod to look into, and who waits for that.
pub type Check = (SandboxId, oneshot::Sender<()>);

pub struct Setup {
    pub lane: Lane,
    pub controller: Controller,
    pub pods: HashMap<SandboxId, Attached>,
}

/// What the router holds of a pod.
pub struct Attached {
    sandbox: Arc<Sandbox>,
    redirects: RedirectCheck,
    sockets: SocketDiag,
    api: AbortHandle,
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
        let unserved = Vec::from_iter(unserved.map(|(id, _)| id));
        for &id in &unserved {
            let outcome = self.serve(&snapshot.sandboxes[&id]).await.map_err(|error| format!("{error:#}"));
            self.lane.tell(move |state| state.end_serving(id, outcome));
        }
        if !unserved.is_empty() {
            self.lane.call(State::reconcile).await;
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
            pod: (sandbox.clone(), netns_cookie),
        };
        let api = pod_api::serve(calls, &directory).context("opening its router socket")?;
        self.pods.insert(sandbox.id(), Attached { sandbox: sandbox.clone(), redirects, sockets, api });
        Ok(hints)
    }

    async fn check(&mut self, pods: Vec<SandboxId>) {
        // `None` for a pod that is known to have no listener of interest.
        let foreign_ports = |state: &mut State, id| {
            let pod = state.facts.pods.get(&id)?;
            // Their clients have left by now, and the next router would not know of them.
            pod.foreign_ports.values().for_each(|cookie| state.server.ports.unlist(id, *cookie));
            let matters =
                !pod.is_served || !pod.foreign_ports.is_empty() || state.server.ports.of(id).next().is_some();
            matters.then(|| pod.foreign_ports.clone())
        };
        let known = self
            .lane
            .call(move |state| Vec::from_iter(pods.into_iter().map(|id| (id, foreign_ports(state, id)))))
            .await;
        let modules = legacy_modules();
        let look = |(id, before): (SandboxId, Option<BTreeMap<u16, u64>>)| {
            let pod = self.pods.get_mut(&id)?;
            let foreign = before.and_then(|before| Some((pod.foreign_ports(&before)?, before)));
            Some((id, pod.is_redirected(modules), foreign.unwrap_or_default()))
        };
        let found = block_in_place(|| Vec::from_iter(known.into_iter().filter_map(look)));
        let apply = |state: &mut State| {
            for (id, is_redirected, (foreign, before)) in found {
                state.update_pod(id, |pod| {
                    pod.is_redirected = is_redirected;
                    // The shim may have reported another meanwhile.
                    pod.foreign_ports.retain(|port, cookie| before.get(port) != Some(cookie));
                    pod.foreign_ports.extend(foreign);
                });
            }
        };
        self.lane.call(apply).await;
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

    /// Those of `known` that still listen, and those whose option the kernel shows.
    fn foreign_ports(&mut self, known: &BTreeMap<u16, u64>) -> Option<BTreeMap<u16, u64>> {
        let listeners = self.sockets.listeners().ok()?.into_iter();
        let foreign = listeners.filter(|it| it.has_attachments || known.get(&it.port) == Some(&it.cookie));
        Some(foreign.map(|it| (it.port, it.cookie)).collect())
    }
}
