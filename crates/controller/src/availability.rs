//! Keeps the scheduler from nodes whose router has gone, by the condition NetworkUnavailable.
//!
//! Only a node whose router has once reported gets the condition. Until then it is not Ready, or is none of hostlane's.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client};
use serde_json::json;

use crate::hub::SharedHub;
use crate::release::ROUTER;

const INTERVAL: Duration = Duration::from_secs(1);
/// Longer than a router takes to restart.
const GRACE: Duration = Duration::from_secs(20);
const UP: &str = "HostlaneIsUp";
const DOWN: &str = "HostlaneIsDown";
const ROUTER_LABELS: &str = "app.kubernetes.io/name=hostlane,app.kubernetes.io/component=router";

/// Whether a condition with this reason says that the network is unavailable, if it is hostlane's.
pub fn read(reason: &str) -> Option<bool> {
    [UP, DOWN].contains(&reason).then_some(reason == DOWN)
}

/// Never returns.
pub async fn keep(client: Client, namespace: String, hub: SharedHub) {
    let (api, mut silent) = (Apis { client, namespace }, HashMap::<String, Instant>::new());
    loop {
        tokio::time::sleep(INTERVAL).await;
        let unsettled = {
            let hub = hub.lock();
            let nodes =
                hub.cluster().nodes().map(|(name, node)| (name, hub.hears_from(name), node.is_unavailable));
            let nodes = nodes.filter(|it| {
                hub.readiness().is_ok() && !matches!(it, (_, true, Some(false)) | (_, false, None))
            });
            Vec::from_iter(
                nodes.map(|(name, is_heard, condition)| (name.clone(), is_heard, condition == Some(true))),
            )
        };
        let earlier = std::mem::take(&mut silent);
        let mut is_installed = None;
        for (node, is_heard, is_marked) in unsettled {
            let since = earlier.get(&node).copied().unwrap_or_else(Instant::now);
            let is_due = is_marked || since.elapsed() >= GRACE;
            silent.insert(node.clone(), if is_due { Instant::now() } else { since });
            let settle = async {
                if !is_heard && is_due && is_installed.is_none() {
                    is_installed = Some(api.has_routers().await?);
                }
                match (is_heard, is_marked, is_installed) {
                    // An uninstall must not leave the mark behind.
                    (true, ..) | (_, true, Some(false)) => api.mark(&node, false).await,
                    // This replica may be the one that is cut off.
                    (_, false, Some(true)) if is_due && !api.has_ready_router(&node).await? => {
                        api.mark(&node, true).await
                    }
                    _ => Ok(()),
                }
            };
            if let Err(error) = settle.await {
                tracing::warn!(node, %error, "cannot keep the node's condition NetworkUnavailable");
            }
        }
    }
}

struct Apis {
    client: Client,
    namespace: String,
}

impl Apis {
    async fn has_routers(&self) -> kube::Result<bool> {
        let routers =
            Api::<DaemonSet>::namespaced(self.client.clone(), &self.namespace).get_opt(ROUTER).await?;
        Ok(routers.is_some_and(|it| it.metadata.deletion_timestamp.is_none()))
    }

    async fn has_ready_router(&self, node: &str) -> kube::Result<bool> {
        let selection = ListParams::default().labels(ROUTER_LABELS).fields(&format!("spec.nodeName={node}"));
        let pods = Api::<Pod>::namespaced(self.client.clone(), &self.namespace).list(&selection).await?;
        let mut conditions = pods.into_iter().filter_map(|pod| pod.status?.conditions).flatten();
        Ok(conditions.any(|it| it.type_ == "Ready" && it.status == "True"))
    }

    async fn mark(&self, node: &str, is_unavailable: bool) -> kube::Result<()> {
        let (status, reason, message) = match is_unavailable {
            true => ("True", DOWN, "hostlane's router is not running on this node, so no pod can start"),
            false => ("False", UP, "hostlane's router is running on this node"),
        };
        tracing::info!(node, "{message}");
        let condition = json!({
            "type": "NetworkUnavailable",
            "status": status,
            "reason": reason,
            "message": message,
            "lastTransitionTime": Timestamp::now().to_string(),
        });
        let patch = Patch::Strategic(json!({"status": {"conditions": [condition]}}));
        Api::<Node>::all(self.client.clone())
            .patch_status(node, &PatchParams::default(), &patch)
            .await
            .map(drop)
    }
}
