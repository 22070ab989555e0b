//! A Soft-RoCE device for each pod that asks. Its packets are UDP on the pod's own link, so the overlay carries,
//! judges and limits them as it does any others.

mod devices;
mod revocation;
mod self_test;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hostlane_model::reason::Reason;
use hostlane_model::sandbox::{Sandbox, SandboxId};
use hostlane_model::view::{LocalPod, Rdma};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::timeout;

pub use self::devices::Device;
pub use self::revocation::{PORT, attempt};
use crate::config::Config;
use crate::controller_client::Controller;
pub use crate::netlink::rdma::DeviceFile;
use crate::shaping::RdmaPods;
use crate::snapshot::{Snapshot, Snapshots};
use crate::tasks::Tasks;

/// Between looks at the queue pairs, since the kernel announces no new one.
const INTERVAL: Duration = Duration::from_secs(1);
/// Before a node or a pod that failed is tried again.
const RETRY: Duration = Duration::from_secs(30);
/// How long the CNI plugin's call waits. After that, the pod starts without its device.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Default)]
pub struct State {
    revision: u64,
    /// Why the node can give no device.
    pub fault: Option<String>,
    /// A device stays until its pod goes, since the containers hold its file.
    pub devices: BTreeMap<SandboxId, Device>,
    /// The pods that ask in vain, and why.
    pub refused: BTreeMap<SandboxId, String>,
}

#[derive(Clone)]
pub struct Status {
    config: Arc<Config>,
    snapshots: Snapshots,
    pub state: watch::Receiver<State>,
}

/// What a container needs to use its pod's device.
pub struct Access {
    pub files: [DeviceFile; 2],
    /// A line for its cgroup's `rdma.max`.
    pub quota: String,
    pub locked_bytes: u64,
}

pub fn start(
    config: Arc<Config>,
    snapshots: Snapshots,
    controller: Controller,
    pods: RdmaPods,
    tasks: &Tasks,
) -> Status {
    let (state, receiver) = watch::channel(State { devices: devices::recall(), ..State::default() });
    let owner = Owner { config: config.clone(), controller, state, pods, tried: None };
    owner.tell_shaper();
    tasks.spawn("RDMA", owner.run(snapshots.clone()));
    Status { config, snapshots, state: receiver }
}

impl Status {
    /// Waits until a sandbox that came or went in this revision has gained or lost its device, if it is to.
    pub async fn applied(&self, id: SandboxId, revision: u64) {
        let snapshot = self.snapshots.borrow().clone();
        let asks = snapshot
            .sandboxes
            .get(&id)
            .and_then(|it| snapshot.pod_of(it))
            .is_some_and(|it| it.rdma == Rdma::Asked);
        if asks || self.state.borrow().devices.contains_key(&id) {
            let _ = timeout(PATIENCE, self.state.clone().wait_for(|state| state.revision >= revision)).await;
        }
    }

    pub fn access(&self, id: SandboxId) -> Option<Access> {
        // A quota for a device that has gone would fail the container.
        let device = self.state.borrow().devices.get(&id).cloned().filter(Device::exists)?;
        Some(Access {
            quota: format!("{} hca_object={}", device.name, self.config.rdma_max_objects),
            locked_bytes: u64::from(self.config.rdma_max_memory_mib) << 20,
            files: [device.verbs, device.connection_manager],
        })
    }

    /// Ends the queue pairs from the pod at one address to another, whose node forbids them. It blocks.
    pub fn sever(&self, pod: IpAddr, from: IpAddr) {
        let sandbox = self.snapshots.borrow().sandbox_at(pod).cloned();
        let device = sandbox.as_ref().and_then(|it| self.state.borrow().devices.get(&it.id()).cloned());
        if let Some((sandbox, device)) = sandbox.zip(device) {
            revocation::end(&[(&sandbox, &device)], |_, peer| peer == from);
        }
    }
}

struct Owner {
    config: Arc<Config>,
    controller: Controller,
    state: watch::Sender<State>,
    pods: RdmaPods,
    tried: Option<Instant>,
}

impl Owner {
    async fn run(mut self, mut snapshots: Snapshots) {
        let mut swept = Instant::now();
        loop {
            let (snapshot, mut state) = (snapshots.borrow_and_update().clone(), self.state.borrow().clone());
            block_in_place(|| self.follow(&snapshot, &mut state));
            self.state.send_replace(State { revision: snapshot.revision, ..state.clone() });
            self.tell_shaper();
            if swept.elapsed() >= INTERVAL && !state.devices.is_empty() {
                block_in_place(|| revocation::sweep(&snapshots, &state.devices, &self.controller));
                swept = Instant::now();
            }
            let is_idle = state.devices.is_empty() && state.fault.is_none() && state.refused.is_empty();
            let pause = if is_idle { Duration::MAX } else { INTERVAL };
            if let Ok(Err(_)) = timeout(pause, snapshots.changed()).await {
                return;
            }
        }
    }

    fn tell_shaper(&self) {
        let pods = BTreeSet::from_iter(self.state.borrow().devices.keys().copied());
        if *self.pods.borrow() != pods {
            self.pods.send_replace(pods);
        }
    }

    fn follow(&mut self, snapshot: &Snapshot, state: &mut State) {
        let is_due = self.tried.is_none_or(|at| at.elapsed() >= RETRY);
        if is_due
            && !self.config.rdma_namespaces.is_empty()
            && (self.tried.is_none() || state.fault.is_some())
        {
            let fault = self_test::run().err().map(|error| format!("{error:#}"));
            if let Some(cause) = fault.as_ref().filter(|_| fault != state.fault) {
                tracing::warn!(cause, "this node gives its pods no RDMA device");
            }
            state.fault = fault;
        }
        if is_due {
            self.tried = Some(Instant::now());
        }
        devices::remove_all_but(&mut state.devices, |id| snapshot.sandboxes.contains_key(id));
        let before = std::mem::take(&mut state.refused);
        for (id, sandbox) in snapshot.sandboxes.iter() {
            let Some((pod, name)) = snapshot.pod_of(sandbox).zip(sandbox.pod.as_ref()) else { continue };
            if pod.rdma == Rdma::Unasked || state.devices.get(id).is_some_and(Device::exists) {
                continue;
            }
            let failed_lately = before.get(id).filter(|_| !is_due).cloned();
            let refusal = self.refusal(pod, state).or(failed_lately).or_else(|| add(sandbox, state));
            // The controller has already raised an Event about a bad annotation.
            if let Some(cause) =
                refusal.as_ref().filter(|it| before.get(id) != Some(it) && pod.rdma == Rdma::Asked)
            {
                self.controller.event(
                    name,
                    true,
                    "RdmaRefused",
                    format!("The pod has no RDMA device: {cause}."),
                );
            }
            state.refused.extend(refusal.map(|cause| (*id, cause)));
        }
    }

    fn refusal(&self, pod: &LocalPod, state: &State) -> Option<String> {
        if pod.rdma == Rdma::InvalidAnnotation {
            Some("hostlane.io/rdma is neither true nor false".into())
        } else if !self.config.rdma_namespaces.contains(&pod.namespace) {
            Some(format!("rdma.namespaces does not list {}", pod.namespace))
        } else if pod.ineligible == Some(Reason::SandboxedRuntime) {
            Some("its runtime does not share the node's kernel".into())
        } else {
            state.fault.clone()
        }
    }
}

/// Returns the cause of a failure.
fn add(sandbox: &Sandbox, state: &mut State) -> Option<String> {
    devices::add(sandbox, &mut state.devices).err().map(|error| format!("{error:#}"))
}
