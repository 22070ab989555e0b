//! `bundle`: all that a helper would ask for, as one JSON document. What cannot be had is noted in its place.

use std::time::Duration;

use anyhow::Context;
use futures::{StreamExt, stream};
use hostlane_model::paths::RUN_DIR;
use hostlane_model::report::{Filter, Question};
use k8s_openapi::api::core::v1::{Event, Node, Pod};
use kube::api::{ListParams, LogParams};
use kube::{Api, Resource, ResourceExt};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::errand;
use crate::routers::{CONCURRENT_QUESTIONS, Routers, node_of, plainly};

const LABELS: &str = "app.kubernetes.io/name=hostlane";
const LOG_LINES: i64 = 5000;
const READER_TIME: Duration = Duration::from_secs(30);

pub async fn collect(routers: &Routers, node: Option<String>) -> anyhow::Result<Value> {
    let (nodes, all) = (routers.machines(node.clone()).await, Filter::default);
    let ask = async |question| noted(routers.ask_each::<Value>(nodes.clone(), &question).await);
    let mut pods = routers.system.list(&ListParams::default().labels(LABELS)).await.map_err(plainly)?.items;
    // Every replica matters to every node.
    pods.retain(|pod| node.is_none() || !is_router(pod) || node_of(pod) == node);
    let components = stream::iter(pods).map(async |pod| (pod.name_any(), describe(routers, pod).await));
    let of_node = node.map_or_else(ListParams::default, |name| {
        ListParams::default().fields(&format!("metadata.name={name}"))
    });
    let warnings = ListParams::default().fields("type=Warning").limit(2000);
    Ok(json!({
        "version": 1,
        "status": ask(Question::Status).await,
        "check": ask(Question::Check).await,
        "pods": ask(Question::Pods(all())).await,
        "connections": ask(Question::Connections(all())).await,
        "components": components.buffered(CONCURRENT_QUESTIONS).collect::<Map<_, _>>().await,
        "nodes": noted(Api::<Node>::all(routers.client.clone()).list(&of_node).await.map_err(plainly)),
        "warnings": noted(Api::<Event>::all(routers.client.clone()).list(&warnings).await.map_err(plainly)),
    }))
}

async fn describe(routers: &Routers, pod: Pod) -> Value {
    let log = async |previous| {
        let last = LogParams { previous, tail_lines: Some(LOG_LINES), ..LogParams::default() };
        noted(routers.system.logs(&pod.name_any(), &last).await.map_err(plainly))
    };
    let mut described = json!({"pod": pod, "log": log(false).await, "previousLog": log(true).await});
    if let Some(node) = node_of(&pod).filter(|_| is_router(&pod)) {
        described["keeperLog"] = noted(match routers.ask(&node, &Question::KeeperLog).await {
            Ok(log) => Ok(log),
            Err(_) => read_beside(&routers.system, &pod).await,
        });
    }
    described
}

/// For a router that does not run: a short-lived pod of its image reads the keeper's log.
async fn read_beside(pods: &Api<Pod>, router: &Pod) -> anyhow::Result<String> {
    let spec = router.spec.as_ref().context("the router has no spec")?;
    let container = spec.containers.first().context("the router has no container")?;
    let reader = serde_json::from_value(json!({
        "metadata": {"generateName": "hostlane-bundle-", "ownerReferences": [router.owner_ref(&())]},
        "spec": {
            "nodeName": spec.node_name,
            "imagePullSecrets": spec.image_pull_secrets,
            "containers": [{
                "name": "reader",
                "image": container.image,
                "imagePullPolicy": container.image_pull_policy,
                "command": ["hostlane-router", "keeper-log"],
                "volumeMounts": [{"name": "run", "mountPath": RUN_DIR, "readOnly": true}],
            }],
            "volumes": [{"name": "run", "hostPath": {"path": RUN_DIR}}],
        },
    }))?;
    errand::run(pods, reader, READER_TIME).await
}

fn is_router(pod: &Pod) -> bool {
    pod.labels().get("app.kubernetes.io/component").is_some_and(|it| it == "router")
}

fn noted(outcome: anyhow::Result<impl Serialize>) -> Value {
    outcome.map_or_else(|error| json!({"error": format!("{error:#}")}), |value| json!(value))
}
