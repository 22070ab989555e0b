//! A large cluster through the controller's own code, from the API server's JSON to each router's chunks.
//!
//! Left out: the network, and TLS. Each size runs in a process of its own, so that its memory is its own.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, ensure};
use hostlane_controller::cluster::input::Key;
use hostlane_controller::cluster::{Cluster, Kind, Report};
use hostlane_controller::hub::{Feed, Hub};
use hostlane_controller::objects::{
    Allowances, EndpointSlice, Namespace, NetworkPolicy, Node, Object, Pod, Reading, Service,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const SIZE_VARIABLE: &str = "HOSTLANE_SCALE_NODES";
const NODES: usize = 5000;
const PODS_PER_NODE: usize = 30;
/// Each application has a Service and a policy.
const PODS_PER_APP: usize = 15;
const APPS_PER_NAMESPACE: usize = 10;
const NAMESPACES_PER_TEAM: usize = 5;
/// No two pods of a node use the same.
const SERVICES_PER_POD: usize = 5;
const RELABELLINGS: usize = 200;

#[derive(Serialize, Deserialize)]
struct Figures {
    listed: Duration,
    synced: Duration,
    peak_mebibytes: u64,
    sent_mebibytes: usize,
    /// The median and the worst.
    pod_label: [Duration; 2],
    namespace_label: [Duration; 2],
}

struct Shape {
    nodes: usize,
}

impl Shape {
    fn apps(&self) -> usize {
        self.nodes * PODS_PER_NODE / PODS_PER_APP
    }

    fn namespaces(&self) -> usize {
        self.apps() / APPS_PER_NAMESPACE
    }

    fn node(&self, node: usize) -> Value {
        let (high, low) = (node / 256, node % 256);
        json!({
            "metadata": {"name": format!("node-{node}")},
            "spec": {"podCIDRs": [format!("10.{high}.{low}.0/24")]},
            "status": {"addresses": [{"type": "InternalIP", "address": format!("172.16.{high}.{low}")}]},
        })
    }

    fn namespace(&self, namespace: usize, team: usize) -> Value {
        let name = format!("namespace-{namespace}");
        let labels = json!({"kubernetes.io/metadata.name": name, "team": format!("team-{team}")});
        json!({"metadata": {"name": name, "uid": name, "labels": labels}})
    }

    /// An application's pods are scattered, so that a node's pods share few policies.
    fn place(&self, pod: usize) -> (usize, IpAddr) {
        let (round, slot) = (pod / self.nodes, pod % self.nodes);
        let node = (slot * 7919 + round * 97) % self.nodes;
        (node, [10, (node / 256) as u8, node as u8, round as u8 + 2].into())
    }

    fn uid(pod: usize) -> String {
        format!("00000000-0000-4000-8000-{pod:012}")
    }

    fn metadata(&self, app: usize, name: String) -> Value {
        json!({"namespace": format!("namespace-{}", app / APPS_PER_NAMESPACE), "name": name})
    }

    /// Every namespace uses the same few values of `app`, which is the hard case for an index.
    fn app_label(app: usize) -> String {
        format!("app-{}", app % APPS_PER_NAMESPACE)
    }

    fn pod(&self, pod: usize, labelled_as: usize) -> Value {
        let (app, (node, address)) = (pod / PODS_PER_APP, self.place(pod));
        let mut metadata = self.metadata(app, format!("app-{app}-7d9f8b6c5-{pod}"));
        metadata["uid"] = json!(Self::uid(pod));
        metadata["labels"] = json!({
            "app": Self::app_label(labelled_as),
            "pod-template-hash": format!("7d9f{app}"),
            "tier": if app == 0 { "monitoring" } else { "backend" },
            "version": "v1",
        });
        let container = json!({"name": "main", "image": "example/app:1", "ports": [{"name": "web", "containerPort": 8080}]});
        json!({
            "metadata": metadata,
            "spec": {"nodeName": format!("node-{node}"), "containers": [container]},
            "status": {"phase": "Running", "podIPs": [{"ip": address}]},
        })
    }

    /// In from a sibling, from the team and from cluster-wide monitoring; out to a sibling's named port and a block.
    fn policy(&self, app: usize) -> Value {
        let pods = |app| json!({"matchLabels": {"app": Self::app_label(app)}});
        let team = json!({"matchLabels": {"team": format!("team-{}", app / APPS_PER_NAMESPACE / NAMESPACES_PER_TEAM)}});
        let monitoring =
            json!({"namespaceSelector": {}, "podSelector": {"matchLabels": {"tier": "monitoring"}}});
        json!({"metadata": self.metadata(app, format!("policy-{app}")), "spec": {
            "podSelector": pods(app),
            "ingress": [
                {"from": [{"podSelector": pods(app + 1)}, {"namespaceSelector": team, "podSelector": pods(app)}], "ports": [{"port": "web"}]},
                {"from": [monitoring], "ports": [{"port": 9090}]},
            ],
            "egress": [
                {"to": [{"podSelector": pods(app + 2)}], "ports": [{"port": "web"}]},
                {"to": [{"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8"]}}], "ports": [{"port": 443}]},
            ],
        }})
    }

    fn frontend(app: usize) -> SocketAddr {
        ([10, 96, (app / 256) as u8, app as u8], 80).into()
    }

    fn used_services(&self, node: usize) -> BTreeSet<SocketAddr> {
        (0..PODS_PER_NODE * SERVICES_PER_POD)
            .map(|it| Self::frontend((node * 31 + it * 61) % self.apps()))
            .collect()
    }

    fn service(&self, app: usize) -> Value {
        let spec = json!({"clusterIPs": [Self::frontend(app).ip()], "ports": [{"port": 80}]});
        json!({"metadata": self.metadata(app, format!("service-{app}")), "spec": spec})
    }

    fn slice(&self, app: usize) -> Value {
        let mut metadata = self.metadata(app, format!("service-{app}-abcde"));
        metadata["labels"] = json!({"kubernetes.io/service-name": format!("service-{app}")});
        let endpoints = (0..PODS_PER_APP).map(|replica| self.place(app * PODS_PER_APP + replica));
        let endpoints: Vec<_> = endpoints
            .map(|(node, address)| json!({"addresses": [address], "nodeName": format!("node-{node}")}))
            .collect();
        json!({"metadata": metadata, "addressType": "IPv4", "ports": [{"port": 8080}], "endpoints": endpoints})
    }
}

fn read<K: Object>(object: Value) -> Reading<K> {
    Reading::of(&object.to_string(), &Allowances::default()).expect("the simulation writes valid objects")
}

fn list<K: Object>(hub: &mut Hub, count: usize, object: impl Fn(usize) -> Value) {
    let listed = (0..count).map(|index| read::<K>(object(index))).collect();
    hub.change(|cluster| Reading::replace_all(listed, cluster));
    hub.freshness().confirm(K::KIND, Instant::now());
}

/// Empties the routers' queues, and returns how many bytes they held.
fn drain(feeds: &mut [Feed]) -> usize {
    let chunks = feeds.iter_mut().flat_map(|feed| std::iter::from_fn(|| feed.try_recv().ok())).flatten();
    chunks.flat_map(|chunk| chunk.parts).map(|part| part.len()).sum()
}

fn relabel<K: Object>(
    hub: &mut Hub,
    feeds: &mut [Feed],
    object: impl Fn(usize) -> Value,
) -> anyhow::Result<[Duration; 2]> {
    let mut times = Vec::new();
    for round in 0..RELABELLINGS {
        let (reading, start) = (read::<K>(object(round)), Instant::now());
        hub.change(|cluster| reading.apply(cluster));
        times.push(start.elapsed());
        ensure!(drain(feeds) > 0, "a change of labels reached no router");
    }
    times.sort();
    Ok([times[RELABELLINGS / 2], times[RELABELLINGS - 1]])
}

fn simulate(shape: Shape) -> anyhow::Result<Figures> {
    let (mut hub, start) = (Hub::new(Cluster::default(), Key::default(), 0), Instant::now());
    let (pods, apps, namespaces) = (shape.nodes * PODS_PER_NODE, shape.apps(), shape.namespaces());
    list::<Node>(&mut hub, shape.nodes, |node| shape.node(node));
    list::<Namespace>(&mut hub, namespaces, |index| shape.namespace(index, index / NAMESPACES_PER_TEAM));
    list::<NetworkPolicy>(&mut hub, apps, |app| shape.policy(app));
    list::<Service>(&mut hub, apps, |app| shape.service(app));
    list::<EndpointSlice>(&mut hub, apps, |app| shape.slice(app));
    list::<Pod>(&mut hub, pods, |pod| shape.pod(pod, pod / PODS_PER_APP));
    hub.freshness().confirm(Kind::ClusterNetworkPolicy, Instant::now());
    let listed = start.elapsed();
    let mut reports = Vec::from_iter((0..shape.nodes).map(|node| Report {
        used_services: shape.used_services(node),
        enforces_tiers: true,
        ..Report::default()
    }));
    for pod in 0..pods {
        let (node, address) = shape.place(pod);
        reports[node].sandboxes.insert(Shape::uid(pod), vec![address]);
    }
    for (node, report) in reports.into_iter().enumerate() {
        hub.change(|cluster| cluster.set_report(&format!("node-{node}"), Some(report)));
    }

    // Every snapshot is queued before any is read, as when all routers return at once.
    let feeds = (0..shape.nodes).map(|node| Ok(hub.subscribe(&format!("node-{node}"))?.1));
    let mut feeds: Vec<_> = feeds.collect::<Result<_, String>>().map_err(anyhow::Error::msg)?;
    let sent_mebibytes = drain(&mut feeds) >> 20;
    let synced = start.elapsed();

    let pod_label = relabel::<Pod>(&mut hub, &mut feeds, |round| {
        let pod = round * (pods / RELABELLINGS) + PODS_PER_APP;
        shape.pod(pod, pod / PODS_PER_APP + 1)
    })?;
    let teams = namespaces / NAMESPACES_PER_TEAM;
    let namespace_label = relabel::<Namespace>(&mut hub, &mut feeds, |round| {
        let index = round % namespaces;
        shape.namespace(index, (index / NAMESPACES_PER_TEAM + 1 + round / namespaces) % teams)
    })?;
    Ok(Figures {
        listed,
        synced,
        peak_mebibytes: peak_kibibytes()? >> 10,
        sent_mebibytes,
        pod_label,
        namespace_label,
    })
}

fn peak_kibibytes() -> anyhow::Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    Ok(peak.context("no VmHWM in /proc/self/status")?.parse()?)
}

fn main() -> anyhow::Result<()> {
    if let Ok(nodes) = env::var(SIZE_VARIABLE) {
        println!("{}", serde_json::to_string(&simulate(Shape { nodes: nodes.parse()? })?)?);
        return Ok(());
    }
    println!(
        "| Nodes | Pods | Policies | Listed | Synced | Peak memory | Sent | Pod label, median / worst | Namespace label |"
    );
    println!("|---|---|---|---|---|---|---|---|---|");
    for nodes in [NODES / 10, NODES] {
        let child = Command::new(env::current_exe()?).env(SIZE_VARIABLE, nodes.to_string()).output()?;
        ensure!(child.status.success(), "{}", String::from_utf8_lossy(&child.stderr));
        let Figures { listed, synced, peak_mebibytes, sent_mebibytes, pod_label, namespace_label } =
            serde_json::from_slice(&child.stdout)?;
        let (pods, policies) = (nodes * PODS_PER_NODE, Shape { nodes }.apps());
        let [pod, namespace] =
            [pod_label, namespace_label].map(|[median, worst]| format!("{median:.1?} / {worst:.1?}"));
        println!(
            "| {nodes} | {pods} | {policies} | {listed:.2?} | {synced:.2?} | {peak_mebibytes} MiB | {sent_mebibytes} MiB | {pod} | {namespace} |"
        );
    }
    Ok(())
}
