//! Says on each ClusterNetworkPolicy whether it is enforced as it is written.
//!
//! Every replica knows the same objects and hears from every router, so they all come to the same condition.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use kube::api::{Patch, PatchParams, Request};
use serde_json::json;

use crate::cluster::Cluster;
use crate::hub::SharedHub;
use crate::objects::{ClusterNetworkPolicy, Object};

pub const CONDITION: &str = "hostlane.io/Enforced";
const INTERVAL: Duration = Duration::from_secs(1);

/// Never returns.
pub async fn report(client: Client, hub: SharedHub) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let due = {
            let hub = hub.lock();
            hub.readiness().map(|()| due(hub.cluster())).unwrap_or_default()
        };
        for (policy, version, condition) in due {
            match write(&client, &policy, version, condition).await {
                // It has gone, or another replica came first.
                Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => {}
                Err(error) => tracing::warn!(policy, %error, "cannot write the policy's status"),
                Ok(()) => {}
            }
        }
    }
}

/// The policies whose condition is out of date, each with its version and the condition that it should have.
pub fn due(cluster: &Cluster) -> Vec<(String, String, Condition)> {
    let outdated = cluster.outdated_routers().first().map(|node| {
        format!("It is ignored on each node whose router has yet to be upgraded, such as {node}.")
    });
    let all = cluster.cluster_policies().iter().filter_map(|(name, policy)| {
        let (status, reason, message) = match (&policy.shortfall, &outdated) {
            (Some(shortfall), _) => ("False", "FailedClosed", shortfall.as_str()),
            (_, Some(outdated)) => ("False", "OutdatedRouters", outdated.as_str()),
            _ => ("True", "Enforced", "hostlane enforces every rule as it is written."),
        };
        let since =
            policy.condition.as_ref().filter(|it| it.status == status).map(|it| &it.last_transition_time);
        let condition = Condition {
            type_: CONDITION.into(),
            status: status.into(),
            reason: reason.into(),
            message: message.into(),
            observed_generation: policy.generation,
            last_transition_time: since.cloned().unwrap_or_else(|| Time(Timestamp::now())),
        };
        (policy.condition.as_ref() != Some(&condition))
            .then(|| (name.clone(), policy.version.clone(), condition))
    });
    all.collect()
}

async fn write(client: &Client, name: &str, version: String, condition: Condition) -> kube::Result<()> {
    let patch = Patch::Apply(json!({
        "apiVersion": ClusterNetworkPolicy::KIND.api_version(),
        "kind": "ClusterNetworkPolicy",
        "metadata": {"name": name, "resourceVersion": version},
        "status": {"conditions": [condition]},
    }));
    let params = PatchParams::apply("hostlane").force();
    let request = Request::new(ClusterNetworkPolicy::PATH).patch_subresource("status", name, &params, &patch);
    client.request_text(request.map_err(kube::Error::BuildRequest)?).await.map(drop)
}
