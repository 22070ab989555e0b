//! The snapshots and statuses that the router's tasks publish, which is all that inspection reads.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use hostlane_model::report::Filter;
use hostlane_model::sandbox::{PodRef, Sandbox, SandboxId};
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::capture::Captures;
use crate::controller_client::Name;
use crate::lane::report::Report;
use crate::lane::{self, Inputs, Lane};
use crate::recorder::Recorder;
use crate::shaping::Meter;
use crate::snapshot::Snapshot;
use crate::tunnel_probe::Tunnels;
use crate::{network, rdma};

const FETCH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Router {
    pub inputs: Inputs,
    pub network: network::Status,
    pub lane: lane::Status,
    /// Whether new containers are being offered to the lane.
    pub has_nri: watch::Receiver<bool>,
    pub rdma: rdma::Status,
    pub meter: Meter,
    pub recorder: Option<Recorder>,
    pub captures: Captures,
    /// The pods that have no network.
    pub lost: watch::Receiver<Vec<String>>,
    pub tunnels: watch::Receiver<Tunnels>,
    /// What worked before this revision, and has not yet under it. `None` until that is known.
    pub losses: watch::Receiver<Option<Vec<String>>>,
}

impl Router {
    pub fn readiness(&self) -> Result<(), String> {
        let starting = || self.losses.borrow().is_none().then(|| "the router is starting".into());
        self.network.fault().or_else(starting).or_else(|| self.halt()).map_or(Ok(()), Err)
    }

    /// Why the rollout waits at this node.
    pub(super) fn halt(&self) -> Option<String> {
        let losses = self.losses.borrow().as_ref().filter(|it| !it.is_empty())?.join(", ");
        Some(format!("the rollout waits here, for what worked before it: {losses}"))
    }

    pub(super) fn snapshot(&self) -> Arc<Snapshot> {
        self.inputs.snapshots.borrow().clone()
    }

    /// Blocks until the snapshot has this Service, on behalf of a pod, or it is clear that it will not.
    pub(super) fn with_service(&self, pod: SandboxId, frontend: SocketAddr) -> Arc<Snapshot> {
        let Inputs { controller, snapshots, .. } = &self.inputs;
        Handle::current().block_on(controller.fetch_service(
            snapshots.clone(),
            (pod, frontend),
            FETCH_TIMEOUT,
        ));
        self.snapshot()
    }

    /// Blocks while it asks the controller.
    pub(super) fn identify(&self, addresses: impl IntoIterator<Item = IpAddr>) -> HashMap<IpAddr, Name> {
        Handle::current().block_on(self.inputs.controller.identify(&self.snapshot(), addresses))
    }

    pub(super) fn recorder(&self) -> anyhow::Result<&Recorder> {
        self.recorder
            .as_ref()
            .context("its router records no flows: flows.enabled is false, or its log says why")
    }

    pub(super) fn lane(&self) -> Option<Lane> {
        self.lane.borrow().as_ref().ok().map(|running| running.lane.clone())
    }

    pub(super) fn has_shortcut(&self) -> bool {
        self.inputs.config.wants_shortcut()
            && self.network.is_ready()
            && self.network.shortcut.fault().is_none()
    }

    pub(super) fn lane_report(&self) -> Report {
        let failure = || Report { fault: self.lane.borrow().as_ref().err().cloned(), ..Report::default() };
        self.lane().map_or_else(failure, |lane| lane.report())
    }
}

pub fn selected<'a>(
    snapshot: &'a Snapshot,
    filter: &Filter,
) -> impl Iterator<Item = (&'a Arc<Sandbox>, &'a PodRef)> {
    let pods = snapshot.sandboxes.values().filter_map(|sandbox| Some((sandbox, sandbox.pod.as_ref()?)));
    pods.filter(|(_, pod)| filter.selects(&pod.namespace, &pod.name))
}
