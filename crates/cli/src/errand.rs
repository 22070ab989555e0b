//! A pod that runs one command on a node, for when no router can be asked.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{Pod, Toleration};
use kube::api::{DeleteParams, LogParams, PostParams};
use kube::{Api, ResourceExt};
use tokio::time::{sleep, timeout};

use crate::routers::plainly;

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Returns what the pod's one container printed, and deletes the pod.
pub async fn run(pods: &Api<Pod>, mut pod: Pod, patience: Duration) -> Result<String> {
    let spec = pod.spec.get_or_insert_default();
    spec.host_network = Some(true);
    spec.restart_policy = Some("Never".into());
    spec.automount_service_account_token = Some(false);
    spec.active_deadline_seconds = patience.as_secs().try_into().ok();
    spec.tolerations = Some(vec![Toleration { operator: Some("Exists".into()), ..Toleration::default() }]);
    let created = pods.create(&PostParams::default(), &pod).await.map_err(plainly);
    let name = created.context("creating a pod on the node")?.name_any();
    let log = timeout(patience, await_log(pods, &name)).await;
    pods.delete(&name, &DeleteParams::default().grace_period(0)).await.map_err(plainly)?;
    log.ok().with_context(|| format!("its pod did not start within {patience:?}"))?
}

async fn await_log(pods: &Api<Pod>, name: &str) -> Result<String> {
    loop {
        let status = pods.get(name).await.map_err(plainly)?.status.unwrap_or_default();
        let state = status.container_statuses.and_then(|mut all| all.pop()?.state).unwrap_or_default();
        if state.terminated.is_some() {
            return pods.logs(name, &LogParams::default()).await.map_err(plainly);
        }
        // A container that waits with a message has failed to start.
        if let Some(cause) = state.waiting.and_then(|it| it.message).or(status.message) {
            bail!("its pod did not start: {cause}");
        }
        sleep(POLL_INTERVAL).await;
    }
}
