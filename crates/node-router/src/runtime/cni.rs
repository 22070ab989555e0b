//! What the CNI plugin's calls do: each returns once the kernel holds its outcome.

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use hostlane_model::paths::Paths;
use hostlane_model::sandbox::{Sandbox, SandboxId};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::block_in_place;
use tokio::time::{Instant, timeout, timeout_at};

use super::records;
use crate::snapshot::Snapshots;
use crate::{lane, network, rdma};

/// How long a registration waits to hear of its pod before the CNI plugin has to ask again.
const POD_TIMEOUT: Duration = Duration::from_secs(5);
/// How long the first pod waits for the runtime to accept the NRI plugin. After that, it gets no shim.
const NRI_TIMEOUT: Duration = Duration::from_secs(1);

/// A sandbox to add, or to remove if there is none, and who waits for the revision that has the change.
pub type Change = (SandboxId, Option<Sandbox>, oneshot::Sender<u64>);

pub struct Cni {
    pub changes: mpsc::Sender<Change>,
    pub snapshots: Snapshots,
    pub network: network::Status,
    pub rdma: rdma::Status,
    pub lane: lane::Status,
    pub has_nri: watch::Receiver<bool>,
    pub first_pod: OnceLock<Instant>,
}

impl Cni {
    /// Until this returns, the firewall may let the sandbox send nothing.
    pub async fn register(&self, mut sandbox: Sandbox) -> Result<()> {
        if let Some(cause) = self.network.refusal.borrow().clone() {
            bail!(cause);
        }
        if let Some(pod) = &mut sandbox.pod {
            let (mut snapshots, mut uid) = (self.snapshots.clone(), None);
            let known = snapshots.wait_for(|snapshot| {
                uid = snapshot.uid_of(pod).cloned();
                uid.is_some()
            });
            drop(timeout(POD_TIMEOUT, known).await);
            let uid = uid.context("the controller has not told of the pod")?;
            if std::mem::replace(&mut pod.uid, uid).is_empty() {
                block_in_place(|| records::write(&Paths::default(), &sandbox))?;
            }
        }
        let deadline = *self.first_pod.get_or_init(Instant::now) + NRI_TIMEOUT;
        if self.lane.borrow().is_ok() {
            let _ = timeout_at(deadline, self.has_nri.clone().wait_for(|connected| *connected)).await;
        }
        self.change(sandbox.id(), Some(sandbox)).await
    }

    /// Returns once the sandbox's addresses may be given to another.
    pub async fn unregister(&self, id: SandboxId) -> Result<()> {
        self.change(id, None).await
    }

    async fn change(&self, id: SandboxId, sandbox: Option<Sandbox>) -> Result<()> {
        let (reply, revision) = oneshot::channel();
        self.changes.send((id, sandbox, reply)).await.ok().context("the router is stopping")?;
        let revision = revision.await?;
        self.network.applied(revision).await?;
        self.rdma.applied(id, revision).await;
        Ok(())
    }
}
