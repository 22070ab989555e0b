//! The cluster under test, and hostlane's own pods in it.

use std::net::IpAddr;
use std::sync::LazyLock;
use std::time::Duration;

use serde_json::Value;

use crate::api::{self, items, text};
use crate::wait::{check, within};

pub struct Node {
    pub name: String,
    pub address: IpAddr,
    /// As compilers spell it.
    pub cpu: &'static str,
    /// One per family, the cluster's primary family first.
    pub pod_subnets: Vec<String>,
}

/// The schedulable nodes, by name. There are at least two.
pub fn nodes() -> &'static [Node] {
    static NODES: LazyLock<Vec<Node>> = LazyLock::new(|| {
        let all = api::list("/api/v1/nodes");
        let nodes: Vec<_> = all.iter().filter(|node| is_schedulable(node)).map(describe).collect();
        assert!(nodes.len() >= 2, "two schedulable nodes are needed, and the cluster has {}", nodes.len());
        nodes
    });
    &NODES
}

fn is_schedulable(node: &Value) -> bool {
    let forbids = |taint: &Value| {
        taint["effect"] != "PreferNoSchedule" && !text(&taint["key"]).starts_with("node.kubernetes.io/")
    };
    node["spec"]["unschedulable"] != true && !items(&node["spec"]["taints"]).iter().any(forbids)
}

fn describe(node: &Value) -> Node {
    let internal = items(&node["status"]["addresses"]).iter().find(|entry| entry["type"] == "InternalIP");
    Node {
        name: text(&node["metadata"]["name"]).to_owned(),
        address: internal.and_then(|entry| text(&entry["address"]).parse().ok()).expect("an InternalIP"),
        cpu: if node["status"]["nodeInfo"]["architecture"] == "arm64" { "aarch64" } else { "x86_64" },
        pod_subnets: items(&node["spec"]["podCIDRs"]).iter().map(|subnet| text(subnet).to_owned()).collect(),
    }
}

/// The usual background load would leave two emulated nodes no time for their kubelets.
pub fn is_all_emulated() -> bool {
    std::env::var("LAB_VMS").is_ok_and(|it| it.split_whitespace().count() > 1)
}

/// The address that listens in all of the cluster's families.
pub fn any_address() -> &'static str {
    if nodes()[0].pod_subnets.iter().any(|subnet| subnet.contains(':')) { "::" } else { "0.0.0.0" }
}

/// The namespace of the release `hostlane`: `HOSTLANE_NAMESPACE`, or kube-system.
pub fn system_namespace() -> &'static str {
    static NAME: LazyLock<String> =
        LazyLock::new(|| std::env::var("HOSTLANE_NAMESPACE").unwrap_or_else(|_| "kube-system".into()));
    &NAME
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Component {
    Router,
    Controller,
}

impl Component {
    pub fn name(self) -> &'static str {
        match self {
            Self::Router => "router",
            Self::Controller => "controller",
        }
    }

    /// By the chart's default.
    pub fn http_port(self) -> u16 {
        if self == Self::Router { 9642 } else { 9643 }
    }

    /// The API path of its pod on one of the [`nodes`], as a collection.
    pub fn selection_on(self, node: usize) -> String {
        format!("{}&fieldSelector=spec.nodeName={}", self.selection(), nodes()[node].name)
    }

    /// The API path of its DaemonSet or Deployment.
    pub fn workload(self) -> String {
        let kind = if self == Self::Router { "daemonsets" } else { "deployments" };
        format!("/apis/apps/v1/namespaces/{}/{kind}/hostlane-{}", system_namespace(), self.name())
    }

    /// The API path of its pods, as a collection.
    pub fn selection(self) -> String {
        let selector = format!("app.kubernetes.io/name=hostlane,app.kubernetes.io/component={}", self.name());
        format!("/api/v1/namespaces/{}/pods?labelSelector={selector}", system_namespace())
    }

    pub fn pods(self) -> Vec<Value> {
        api::list(&self.selection())
    }

    /// What its pods logged lately, each line after its pod's node. Never fails.
    pub fn logs(self, last: Duration) -> String {
        let (_, pods) = api::request("GET", &self.selection(), "", "");
        let pods: Value = serde_json::from_str(&pods).unwrap_or_default();
        let mut lines = String::new();
        for pod in items(&pods["items"]) {
            let path =
                format!("/api/v1/namespaces/{}/pods/{}", system_namespace(), text(&pod["metadata"]["name"]));
            let (_, log) =
                api::request("GET", &format!("{path}/log?sinceSeconds={}", last.as_secs() + 2), "", "");
            lines.extend(log.lines().map(|line| format!("{} {line}\n", text(&pod["spec"]["nodeName"]))));
        }
        lines
    }

    /// Waits until every pod that it should have is of the latest revision, and Ready.
    #[track_caller]
    pub fn await_rollout(self) {
        within(Duration::from_secs(180), &format!("the {}s to be ready", self.name()), || {
            let workload = api::get(&self.workload()).ok_or("hostlane is not installed")?;
            let status = &workload["status"];
            let (wanted, updated) = match self {
                Self::Router => (&status["desiredNumberScheduled"], &status["updatedNumberScheduled"]),
                Self::Controller => (&workload["spec"]["replicas"], &status["updatedReplicas"]),
            };
            let observed = status["observedGeneration"] == workload["metadata"]["generation"];
            let pods = self.pods();
            let ready = *wanted == pods.len() && pods.iter().all(api::is_ready);
            // The API leaves out a count of zero.
            check(observed && *wanted == updated.as_u64().unwrap_or(0) && ready, format_args!("{status}"))
        });
    }
}
