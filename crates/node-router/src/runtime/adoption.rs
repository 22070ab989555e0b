//! In add-on mode, the sandboxes that another plugin has wired, as the container runtime tells of them.
//!
//! Nothing is written for a pod, or done inside it, until one of its containers is to get the shim.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use hostlane_cni::stage;
use hostlane_kernel::netns;
use hostlane_model::address::PodIp;
use hostlane_model::paths::Paths;
use hostlane_model::sandbox::{PodRef, Sandbox, SandboxId};
use rtnetlink::packet_route::address::{AddressAttribute, AddressScope};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::task::block_in_place;
use tokio::time::timeout;

use super::cni::Change;
use super::nri::api::PodSandbox;
use super::records;
use crate::install;
use crate::netlink::find;
use crate::netlink::routing::Routing;
use crate::snapshot::Snapshots;

/// What every runtime asks the plugin to call it.
const INTERFACE: &str = "eth0";
/// With the lane's own set-up, this stays within the 2 s that the runtime allows a plugin.
const POD_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Adoption {
    pub changes: mpsc::Sender<Change>,
    pub snapshots: Snapshots,
}

impl Adoption {
    /// Ignores a pod that is on the node's network, or has stopped.
    pub fn add(&self, pod: &PodSandbox) {
        if !self.snapshots.borrow().sandboxes.contains_key(&SandboxId::of(&pod.id, INTERFACE))
            && let Some(sandbox) = describe(pod)
        {
            self.change(sandbox.id(), Some(sandbox));
        }
    }

    /// Gives the controller a moment to tell of a new pod.
    pub fn await_pod(&self, pod: &PodSandbox) {
        let (mut snapshots, id) = (self.snapshots.clone(), SandboxId::of(&pod.id, INTERFACE));
        let known =
            snapshots.wait_for(|it| it.view.pods.contains_key(&pod.uid) || !it.sandboxes.contains_key(&id));
        drop(wait(timeout(POD_TIMEOUT, known)));
    }

    pub fn remove(&self, pod: &PodSandbox) {
        self.forget(SandboxId::of(&pod.id, INTERFACE));
    }

    /// Forgets the sandboxes that ended while the runtime had no plugin to tell.
    pub fn sweep(&self) {
        let (paths, snapshot) = (Paths::default(), self.snapshots.borrow().clone());
        let recorded =
            records::files(paths.records()).flat_map(|path| records::read(&path)).map(|it| it.id());
        for id in Vec::from_iter(recorded.chain(snapshot.sandboxes.keys().copied())) {
            if snapshot.sandboxes.get(&id).is_none_or(|it| netns::open(&it.netns).is_err()) {
                self.forget(id);
            }
        }
    }

    /// The record lets the next router serve the pod before the runtime has listed it.
    pub fn stage(&self, sandbox: &Sandbox) -> Result<()> {
        let paths = Paths::default();
        if !paths.staged(sandbox.id()).exists() {
            block_in_place(|| records::write(&paths, sandbox))?;
            stage::create(&paths, sandbox.id()).context("staging the shim")?;
        }
        Ok(())
    }

    fn forget(&self, id: SandboxId) {
        self.change(id, None);
        let paths = Paths::default();
        if let Err(error) =
            install::remove_path(&paths.staged(id)).and_then(|()| install::remove_path(&paths.record(id)))
        {
            tracing::warn!("{error:#}");
        }
    }

    fn change(&self, id: SandboxId, sandbox: Option<Sandbox>) {
        let (reply, published) = oneshot::channel();
        let _ = wait(async { (self.changes.send((id, sandbox, reply)).await.ok(), published.await) });
    }
}

pub(super) fn wait<T>(work: impl Future<Output = T>) -> T {
    block_in_place(|| Handle::current().block_on(work))
}

fn describe(pod: &PodSandbox) -> Option<Sandbox> {
    let network =
        pod.linux.as_ref()?.namespaces.iter().find(|it| it.r#type == "network" && !it.path.is_empty());
    let netns = PathBuf::from(&network?.path);
    let (cookie, routing) = netns::run_in(&netns, || (netns::cookie(), Routing::open())).ok()?;
    (cookie.ok()? != netns::cookie().ok()?).then_some(())?;
    // containerd 2.0 does not pass the addresses on.
    let routing = routing.ok()?;
    let link = routing.links().ok()?.get(INTERFACE)?.header.index;
    let mut addresses = Vec::<PodIp>::new();
    for message in routing.addresses().ok()? {
        let own = find!(message.attributes, AddressAttribute::Local)
            .or(find!(message.attributes, AddressAttribute::Address));
        let own =
            own.filter(|_| message.header.index == link && message.header.scope == AddressScope::Universe);
        addresses.extend(
            own.copied().map(PodIp).filter(|own| addresses.iter().all(|it| it.family() != own.family())),
        );
    }
    Some(Sandbox {
        version: Sandbox::VERSION,
        boot_id: records::boot_id()?,
        container_id: pod.id.clone(),
        interface: INTERFACE.into(),
        netns,
        addresses,
        pod: Some(PodRef { namespace: pod.namespace.clone(), name: pod.name.clone(), uid: pod.uid.clone() }),
    })
}
