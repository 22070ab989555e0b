//! `check` for a cluster that has no hostlane yet: what its Nodes say, and what a pod on each finds.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use hostlane_model::linux::{self, Version};
use hostlane_model::report::Check;
use hostlane_model::report::Outcome::{Fail, Warn};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use serde_json::json;

use crate::errand;
use crate::routers::{CONCURRENT_QUESTIONS, Listing, MACHINE_LABELS, Routers, checked, plainly};

/// Enough to pull the image.
const POD_TIME: Duration = Duration::from_secs(120);

pub async fn run(cluster: &Routers, only: Option<String>, image: Option<&str>) -> Result<Listing<Check>> {
    let api = Api::<Node>::all(cluster.client.clone());
    let nodes = match only {
        Some(name) => vec![api.get(checked(&name)?).await.map_err(plainly)?],
        None => api.list(&ListParams::default().labels(MACHINE_LABELS)).await.map_err(plainly)?.items,
    };
    let look = async |node: Node| match image {
        Some(image) => (look_inside(&cluster.system, &node.name_any(), image).await, node),
        None => (Ok(guesses(&node)), node),
    };
    let mut found = stream::iter(nodes).map(look).buffered(CONCURRENT_QUESTIONS);
    let mut listing = Listing { items: Vec::new(), errors: BTreeMap::new() };
    while let Some((inside, node)) = found.next().await {
        listing.items.extend(described(&node));
        match inside {
            Ok(checks) => listing.items.extend(checks),
            Err(error) => drop(listing.errors.insert(node.name_any(), format!("{error:#}"))),
        }
    }
    Ok(listing)
}

fn described(node: &Node) -> [Check; 2] {
    let has_range = node.spec.as_ref().is_some_and(|spec| spec.pod_cidr.is_some());
    let no_range = "it has no podCIDR: kube-controller-manager needs --allocate-node-cidrs and --cluster-cidr, \
        unless you set mode=addon";
    // A node that is Ready has some plugin.
    let mut conditions = node.status.iter().flat_map(|it| it.conditions.iter().flatten());
    let severity = if conditions.any(|it| it.type_ == "Ready" && it.status == "True") { Warn } else { Fail };
    let runtime = node
        .status
        .as_ref()
        .and_then(|it| it.node_info.as_ref())
        .map_or("", |it| &it.container_runtime_version);
    let doubt = match runtime.split_once("://").unwrap_or_default() {
        ("containerd", version) if !version.starts_with("1.") => None,
        ("containerd", _) => Some("has NRI off by default, and without it pods stay on the overlay"),
        ("docker", _) => Some("has no NRI, so pods would stay on the overlay"),
        _ => Some("is untested"),
    };
    let doubt = doubt.map(|doubt| format!("{runtime} {doubt}"));
    [
        Check::new(
            &node.name_any(),
            "addresses",
            "it has a podCIDR",
            severity,
            (!has_range).then_some(no_range),
        ),
        Check::new(&node.name_any(), "runtime", runtime, Warn, doubt.as_deref()),
    ]
}

fn guesses(node: &Node) -> Vec<Check> {
    let release =
        node.status.as_ref().and_then(|it| it.node_info.as_ref()).map_or("", |it| &it.kernel_version);
    let is_old = release.parse::<Version>().is_ok_and(|version| version < linux::OLDEST);
    let old = format!(
        "pods would stay on the overlay: the lane needs Linux {}, and this is {release}",
        linux::OLDEST
    );
    let unseen =
        "pass --image with hostlane's image, to check the kernel's options, other plugins and the folders";
    vec![
        Check::new(&node.name_any(), "kernel", &format!("Linux {release}"), Warn, is_old.then_some(&old)),
        Check::new(&node.name_any(), "node", "", Warn, Some(unseen)),
    ]
}

async fn look_inside(pods: &Api<Pod>, node: &str, image: &str) -> Result<Vec<Check>> {
    let pod = serde_json::from_value(json!({
        "metadata": {"generateName": "hostlane-preflight-"},
        "spec": {
            "nodeName": node,
            "hostPID": true,
            "containers": [{
                "name": "preflight",
                "image": image,
                "command": ["hostlane-router", "preflight", "--node-name", node, "--controller-host=::", "--controller-port=0"],
                "env": [{"name": "HOSTLANE_LOG", "value": "off"}],
                "securityContext": {"privileged": true, "readOnlyRootFilesystem": true},
            }],
        },
    }))?;
    let log = errand::run(pods, pod, POD_TIME).await?;
    serde_json::from_str(&log).ok().with_context(|| log.trim().to_owned())
}
