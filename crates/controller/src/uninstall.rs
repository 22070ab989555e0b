//! The uninstall Job. It has every node rehearse its cleanup, and changes nothing unless all succeed.
//!
//! A DaemonSet of cleaners comes with the Job, and starts out rehearsing. Neither needs the rest of
//! hostlane to be there, so running both again finishes an uninstall wherever it stopped.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::release::{ROUTER, rolled_out, wait_for};

/// The name of the Job, and of the cleaners' DaemonSet.
const NAME: &str = "hostlane-uninstall";
const CLEANER_LABELS: &str = "app.kubernetes.io/name=hostlane,app.kubernetes.io/component=cleaner";
const NODES_NAMED: usize = 10;
/// Together they end before the Job's deadline does.
const REHEARSAL_TIMEOUT: Duration = Duration::from_secs(45);
const STEP_TIMEOUT: Duration = Duration::from_secs(100);

pub async fn run(client: Client, namespace: &str) -> anyhow::Result<()> {
    let uninstall = Uninstall {
        daemon_sets: Api::namespaced(client.clone(), namespace),
        pods: Api::namespaced(client.clone(), namespace),
    };
    let job = Api::<Job>::namespaced(client, namespace).get(NAME).await?;
    let outcome = uninstall.run(&job).await;
    // A cleaner that was left would wipe its node again after a later install.
    let removed = uninstall.daemon_sets.delete(NAME, &DeleteParams::background()).await;
    outcome.and(removed.map(drop).context("removing the cleaners"))
}

struct Uninstall {
    daemon_sets: Api<DaemonSet>,
    pods: Api<Pod>,
}

impl Uninstall {
    async fn run(&self, job: &Job) -> anyhow::Result<()> {
        let by_kubectl =
            job.managed_fields().iter().flat_map(|it| &it.manager).any(|it| it.starts_with("kubectl"));
        ensure!(
            !(by_kubectl && job.annotations().contains_key("helm.sh/hook")),
            "nothing was changed: this is the hook of `helm uninstall`, but kubectl applied it"
        );
        self.await_cleaners(REHEARSAL_TIMEOUT).await.context(
            "nothing was changed, because some nodes cannot be cleaned. Mend them or delete their Node objects, \
             and uninstall again",
        )?;
        self.clean().await.context(
            "hostlane is removed only in part. Uninstall again to finish, or install it again to go back",
        )?;
        tracing::info!("hostlane is removed from every node");
        Ok(())
    }

    async fn clean(&self) -> anyhow::Result<()> {
        // A router would repair whatever a cleaner removes.
        if self.daemon_sets.get_opt(ROUTER).await?.is_some() {
            self.daemon_sets.delete(ROUTER, &DeleteParams::foreground()).await?;
        }
        wait_for(STEP_TIMEOUT, async || {
            ensure!(self.daemon_sets.get_opt(ROUTER).await?.is_none(), "some routers have not stopped");
            Ok(())
        })
        .await?;
        let cleaner = json!({"name": "clean", "args": []});
        let patch = json!({"spec": {"template": {"spec": {"initContainers": [cleaner]}}}});
        self.daemon_sets.patch(NAME, &PatchParams::default(), &Patch::Strategic(patch)).await?;
        self.await_cleaners(STEP_TIMEOUT).await
    }

    async fn await_cleaners(&self, timeout: Duration) -> anyhow::Result<()> {
        let Err(error) = wait_for(timeout, async || rolled_out(&self.daemon_sets, NAME).await).await else {
            return Ok(());
        };
        let cleaners = self.pods.list(&ListParams::default().labels(CLEANER_LABELS)).await?;
        let troubles: Vec<_> = cleaners.iter().filter_map(trouble).take(NODES_NAMED).collect();
        Err(anyhow!("{error}: {}", troubles.join("; ")))
    }
}

/// The node of a cleaner that is not ready, and why.
fn trouble(cleaner: &Pod) -> Option<String> {
    let status = cleaner.status.as_ref()?;
    if status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "True") {
        return None;
    }
    let container = status.init_container_statuses.iter().flatten().next();
    let states = || container.into_iter().flat_map(|it| it.state.iter().chain(&it.last_state));
    let last_words = states().find_map(|state| state.terminated.as_ref()?.message.as_deref());
    let waiting = states().find_map(|state| state.waiting.as_ref()?.reason.as_deref());
    let node = cleaner.spec.as_ref()?.node_name.as_deref().unwrap_or("a node with no room for a pod");
    Some(format!("{node}: {}", last_words.or(waiting).unwrap_or("its kubelet does not answer").trim()))
}
