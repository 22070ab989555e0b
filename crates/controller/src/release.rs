//! The chart's hooks: the check that `helm test` runs, and the cleanup before `helm uninstall`.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::json;
use tokio::time::Instant;

/// The name of the Deployment, its Service and its ServiceAccount.
pub const CONTROLLER: &str = "hostlane-controller";
const ROUTER: &str = "hostlane-router";
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Has every router remove hostlane from its node, and waits until they all have.
pub async fn uninstall(client: Client, namespace: &str, timeout: Duration) -> anyhow::Result<()> {
    let daemon_sets = Api::<DaemonSet>::namespaced(client, namespace);
    let Some(routers) = daemon_sets.get_opt(ROUTER).await? else { return Ok(()) };
    let containers = routers.spec.and_then(|spec| spec.template.spec).unwrap_or_default().containers;
    let (name, mut args) = containers
        .into_iter()
        .filter_map(|container| Some((container.name, container.args?)))
        .find(|(_, args)| args.first().is_some_and(|verb| verb == "run" || verb == "uninstall"))
        .with_context(|| format!("no container of DaemonSet {ROUTER} has `run` as its first argument"))?;
    args[0] = "uninstall".into();
    let patch = json!({"spec": {
        "minReadySeconds": 0,
        "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": "100%"}},
        "template": {"spec": {"containers": [{"name": name, "args": args}]}},
    }});
    daemon_sets.patch(ROUTER, &PatchParams::default(), &Patch::Strategic(patch)).await?;
    wait_for(timeout, async || routers_ready(&daemon_sets).await)
        .await
        .context("some nodes were not cleaned; `helm uninstall --no-hooks` leaves them as they are")?;
    tracing::info!("hostlane is removed from every node");
    Ok(())
}

/// Run as an ordinary pod: starting proves the CNI plugin, and reaching the API server proves the overlay.
pub async fn selftest(client: Client, namespace: &str, timeout: Duration) -> anyhow::Result<()> {
    let daemon_sets = Api::<DaemonSet>::namespaced(client.clone(), namespace);
    let deployments = Api::<Deployment>::namespaced(client, namespace);
    wait_for(timeout, async || {
        let ready = deployments.get(CONTROLLER).await?.status.and_then(|status| status.ready_replicas);
        ensure!(ready.unwrap_or(0) > 0, "no replica of the controller is ready");
        routers_ready(&daemon_sets).await
    })
    .await?;
    tracing::info!("this pod has a network, the controller is ready, and so is every router");
    Ok(())
}

async fn routers_ready(daemon_sets: &Api<DaemonSet>) -> anyhow::Result<()> {
    let routers = daemon_sets.get(ROUTER).await?;
    let status = routers.status.unwrap_or_default();
    let (wanted, ready) = (status.desired_number_scheduled, status.number_ready);
    let updated = status.updated_number_scheduled.unwrap_or(0);
    ensure!(status.observed_generation >= routers.metadata.generation, "the rollout has not begun");
    ensure!(
        updated >= wanted && ready >= wanted,
        "of {wanted} routers, {updated} are current and {ready} ready"
    );
    Ok(())
}

async fn wait_for(timeout: Duration, check: impl AsyncFn() -> anyhow::Result<()>) -> anyhow::Result<()> {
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
