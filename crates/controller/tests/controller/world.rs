//! A hub, and routers that follow it through the real encoding.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Instant;

use hostlane_api::controller::Assembler;
use hostlane_controller::annotations::Mode;
use hostlane_controller::cluster::input::Key;
use hostlane_controller::cluster::{Cluster, Kind, Report};
use hostlane_controller::hub::{Feed, Hub};
use hostlane_controller::objects::{
    Allowances, ClusterNetworkPolicy, EndpointSlice, Namespace, NetworkPolicy, Node, Object, Pod, Reading,
    Service,
};
use hostlane_model::policy::{Attempt, Direction, Protocol, judge};
use hostlane_model::view::{Change, LocalPod, NodeView};
use serde_json::{Value, json};

/// Node `nN` owns 10.0.N.0/24 and fd00:N::/64.
pub const NODES: [&str; 3] = ["n0", "n1", "n2"];

pub struct Router {
    feed: Feed,
    assembler: Assembler,
    pub view: NodeView,
}

impl Router {
    pub fn new(feed: Feed) -> Self {
        Self { feed, assembler: Assembler::default(), view: NodeView::default() }
    }

    /// Applies what has arrived, and returns it.
    pub fn catch_up(&mut self) -> Vec<Change> {
        let mut changes = Vec::new();
        while let Ok(chunks) = self.feed.try_recv() {
            for (update, _) in chunks.into_iter().filter_map(|chunk| self.assembler.push(chunk).unwrap()) {
                changes.extend(update.changes.clone());
                self.view.apply(update);
            }
        }
        changes
    }
}

pub struct World {
    pub hub: Hub,
    pub routers: BTreeMap<&'static str, Router>,
}

/// What each router was told.
pub type Told = BTreeMap<&'static str, Vec<Change>>;

pub fn unsynced_hub(default_mode: Mode) -> Hub {
    let service = Key { namespace: "system".into(), name: "controller".into() };
    Hub::new(Cluster::new(default_mode), service, 9640)
}

impl World {
    /// No objects, and no routers.
    pub fn empty(default_mode: Mode) -> Self {
        let hub = unsynced_hub(default_mode);
        Kind::ALL.into_iter().for_each(|kind| hub.freshness().confirm(kind, Instant::now()));
        Self { hub, routers: BTreeMap::new() }
    }

    /// Three nodes with their routers, and namespaces `x` and `y`.
    pub fn new() -> Self {
        let mut world = Self::empty(Mode::Lane);
        world.apply((0..NODES.len()).map(node).chain(["x", "y"].map(namespace)));
        NODES.into_iter().for_each(|node| world.connect(node));
        world
    }

    pub fn connect(&mut self, node: &'static str) {
        self.routers.insert(node, Router::new(self.hub.subscribe(node).unwrap().1));
        self.settle();
    }

    pub fn apply(&mut self, objects: impl IntoIterator<Item = Value>) -> Told {
        self.hub.change(|cluster| objects.into_iter().for_each(|object| store(cluster, object, true)));
        self.settle()
    }

    pub fn delete(&mut self, object: Value) -> Told {
        self.hub.change(|cluster| store(cluster, object, false));
        self.settle()
    }

    /// A report that has come and gone, so that pods keep the addresses in their status.
    pub fn uses(&mut self, node: &str, frontends: &[&str]) -> Told {
        let used_services = frontends.iter().map(|it| it.parse().unwrap()).collect();
        self.hub.change(|cluster| {
            cluster
                .set_report(node, Some(Report { used_services, enforces_tiers: true, ..Report::default() }));
            cluster.set_report(node, None);
        });
        self.settle()
    }

    pub fn settle(&mut self) -> Told {
        let told = self.routers.iter_mut().map(|(node, router)| (*node, router.catch_up()));
        told.filter(|(_, changes)| !changes.is_empty()).collect()
    }

    /// The Events that have become due, each as `namespace/name: message`.
    pub fn warnings(&mut self) -> Vec<String> {
        let warnings = self.hub.change(Cluster::take_warnings);
        warnings.into_iter().map(|it| format!("{}: {}", it.subject.key, it.message)).collect()
    }

    /// A pod, by the `namespace/name` that is also its UID, with its node's view.
    pub fn find(&self, uid: &str) -> Option<(&NodeView, &LocalPod)> {
        self.routers.values().find_map(|router| Some((&router.view, router.view.pods.get(uid)?)))
    }

    pub fn pod(&self, uid: &str) -> &LocalPod {
        self.find(uid).unwrap().1
    }

    pub fn allows(&self, uid: &str, direction: Direction, peer: &str, protocol: Protocol, port: u16) -> bool {
        let (view, _) = self.find(uid).unwrap();
        judge(view, uid, Attempt { direction, peer: ip(peer), protocol: Some(protocol), port }).allows()
    }

    pub fn admits(&self, uid: &str, client: &str) -> bool {
        self.allows(uid, Direction::Ingress, client, Protocol::Tcp, 80)
    }
}

pub fn allowances() -> Allowances {
    Allowances {
        priority_namespaces: vec!["y".into()],
        native_runtime_classes: vec!["runc".into()],
        ..Allowances::default()
    }
}

pub fn store(cluster: &mut Cluster, object: Value, exists: bool) {
    fn typed<K: Object>(cluster: &mut Cluster, object: Value, exists: bool) {
        let json = object.to_string();
        let reading = if exists { Reading::<K>::of(&json, &allowances()) } else { Reading::deletion(&json) };
        reading.unwrap().apply(cluster);
    }
    let store = match object["kind"].as_str().unwrap() {
        "Node" => typed::<Node>,
        "Namespace" => typed::<Namespace>,
        "Pod" => typed::<Pod>,
        "NetworkPolicy" => typed::<NetworkPolicy>,
        "ClusterNetworkPolicy" => typed::<ClusterNetworkPolicy>,
        "Service" => typed::<Service>,
        "EndpointSlice" => typed::<EndpointSlice>,
        other => panic!("{other} is not watched"),
    };
    store(cluster, object, exists);
}

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub trait With {
    /// Sets the field at a path of keys separated by dots.
    fn with(self, path: &str, value: Value) -> Self;
}

impl With for Value {
    fn with(mut self, path: &str, value: Value) -> Self {
        *path.split('.').fold(&mut self, |field, key| &mut field[key]) = value;
        self
    }
}

/// `name` is `namespace/name` for kinds that have a namespace.
pub fn object(kind: &str, name: &str) -> Value {
    let metadata = match name.split_once('/') {
        Some((namespace, short)) => json!({"namespace": namespace, "name": short, "uid": name}),
        None => json!({"name": name, "uid": name}),
    };
    json!({"kind": kind, "metadata": metadata})
}

pub fn node(number: usize) -> Value {
    object("Node", NODES[number])
        .with("spec.podCIDRs", json!([format!("10.0.{number}.0/24"), format!("fd00:{number}::/64")]))
        .with("status.addresses", json!([{"type": "InternalIP", "address": format!("192.0.2.{number}")}]))
}

pub fn namespace(name: &str) -> Value {
    object("Namespace", name).with("metadata.labels", json!({"ns": name}))
}

/// A pod labelled `pod=NAME`, on the node that owns its IPv4 address.
pub fn pod(name: &str, address: &str) -> Value {
    let node = format!("n{}", address.split('.').nth(2).unwrap());
    object("Pod", name)
        .with("metadata.labels.pod", json!(name.split('/').next_back()))
        .with("spec", json!({"nodeName": node, "containers": [{"name": "main"}]}))
        .with("status.podIPs", json!([{"ip": address}]))
}

pub fn policy(name: &str, spec: Value) -> Value {
    object("NetworkPolicy", name).with("spec", spec)
}

pub fn cluster_policy(name: &str, spec: Value) -> Value {
    object("ClusterNetworkPolicy", name).with("spec", spec)
}

pub fn matching(key: &str, value: &str) -> Value {
    json!({"matchLabels": {key: value}})
}
