//! The installed release: its names, and waiting for its rollouts.

use std::time::Duration;

use anyhow::{bail, ensure};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::Api;
use tokio::time::Instant;

/// The name of the Deployment, its Service and its ServiceAccount.
pub const CONTROLLER: &str = "hostlane-controller";
pub(crate) const ROUTER: &str = "hostlane-router";
const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) async fn rolled_out(daemon_sets: &Api<DaemonSet>, name: &str) -> anyhow::Result<()> {
    let daemon_set = daemon_sets.get(name).await?;
    let status = daemon_set.status.unwrap_or_default();
    let (wanted, ready) = (status.desired_number_scheduled, status.number_ready);
    let updated = status.updated_number_scheduled.unwrap_or(0);
    ensure!(status.observed_generation >= daemon_set.metadata.generation, "the rollout has not begun");
    ensure!(
        updated >= wanted && ready >= wanted,
        "of {wanted} pods of {name}, {updated} are current and {ready} ready"
    );
    Ok(())
}

pub(crate) async fn wait_for(
    timeout: Duration,
    check: impl AsyncFn() -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let deadline = Instant::now() + timeout;
    let mut cause = anyhow::anyhow!("the API server did not answer");
    while Instant::now() < deadline {
        match tokio::time::timeout_at(deadline, check()).await {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(error)) => cause = error,
            Err(_) => break,
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    bail!("after {} s: {cause:#}", timeout.as_secs())
}
