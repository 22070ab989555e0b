//! Dual-stack nodes on one switch, which also plays the world outside.

use std::io::Write;
use std::net::IpAddr;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use hostlane_model::address::{Family, NodeIp};
use hostlane_model::sandbox::SandboxId;
use hostlane_model::view::{self, LocalPod};
use hostlane_router::snapshot::Snapshot;
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::namespace::Namespace;
use crate::router::{CNI_FOLDER, Publisher, Router};

pub const FAMILIES: [Family; 2] = [Family::V4, Family::V6];
pub const OUTSIDE: usize = 100;

pub struct Cluster {
    pub outside: Arc<Namespace>,
    pub nodes: Vec<Node>,
}

pub struct Node {
    pub router: Option<Router>,
    pub host: Namespace,
    pub state: Publisher,
    /// The plugin's part of the list that the router wrote.
    pub config: Value,
    /// The node's uplink lasts only as long as this.
    _switch: Arc<Namespace>,
}

pub struct Pod {
    pub name: String,
    pub host: Namespace,
    pub result: Value,
}

/// The address of a node, or of [`OUTSIDE`], on the switch.
pub fn underlay(index: usize, family: Family) -> IpAddr {
    let number = index + 1;
    if family == Family::V4 { format!("192.0.2.{number}") } else { format!("2001:db8::{number}") }
        .parse()
        .unwrap()
}

pub fn node_entry(index: usize, tunnel: Family) -> (String, view::Node) {
    let mut addresses = FAMILIES.map(|family| NodeIp(underlay(index, family))).to_vec();
    addresses.sort_by_key(|address| address.family() != tunnel);
    let pod_cidrs = [format!("10.244.{index}.0/24"), format!("fd00:244:{index}::/64")]
        .map(|range| range.parse().unwrap());
    (format!("node{index}"), view::Node { addresses, pod_cidrs: pod_cidrs.into(), ..Default::default() })
}

fn assign(index: usize, link: &str) -> String {
    let [v4, v6] = FAMILIES.map(|family| underlay(index, family));
    format!("ip addr add {v4}/24 dev {link}; ip addr add {v6}/64 dev {link} nodad; ip link set {link} up")
}

impl Cluster {
    pub fn new(size: usize) -> Self {
        Self::with(size, Family::V4, &[])
    }

    pub fn with(size: usize, tunnel: Family, flags: &[&str]) -> Self {
        let outside = Arc::new(Namespace::new());
        outside.sh(&format!(
            "ip link add switch address 02:00:00:00:00:01 type bridge mcast_snooping 0; {}",
            assign(OUTSIDE, "switch")
        ));
        let node = |index| {
            let host = Namespace::new();
            let [v4, v6] = FAMILIES.map(|family| underlay(index, family));
            outside.sh(&format!(
                "ip link add port{index} type veth peer name uplink netns {}; ip link set port{index} master switch up
                 ip route add 10.244.{index}.0/24 via {v4}; ip route add fd00:244:{index}::/64 via {v6}",
                host.path()
            ));
            host.sh(&assign(index, "uplink"));
            let mut state =
                Snapshot { node_name: format!("node{index}"), generation: Some(1), ..Snapshot::default() };
            state.view.nodes.extend((0..size).map(|index| node_entry(index, tunnel)));
            let mut node = Node {
                router: None,
                host,
                state: Publisher(tokio::sync::watch::Sender::new(state.into())),
                config: Value::Null,
                _switch: outside.clone(),
            };
            node.start_router(flags);
            node.sync();
            node.config = node.conflist()["plugins"][0].clone();
            node.config["cniVersion"] = "1.1.0".into();
            node
        };
        let nodes = (0..size).map(node).collect();
        Self { outside, nodes }
    }

    pub fn change(&self, edit: impl Fn(&mut Snapshot)) {
        self.nodes.iter().for_each(|node| node.change(&edit));
    }
}

impl Node {
    pub fn start_router(&mut self, flags: &[&str]) {
        self.router = None;
        self.router = Some(self.host.enter(|| Router::start(self.state.clone(), flags)));
    }

    #[track_caller]
    pub fn sync(&self) {
        self.router.as_ref().unwrap().sync().unwrap();
    }

    #[track_caller]
    pub fn change(&self, edit: impl FnOnce(&mut Snapshot)) {
        self.state.edit(edit);
        self.sync();
    }

    pub fn conflist(&self) -> Value {
        serde_json::from_str(&self.host.sh(&format!("cat {CNI_FOLDER}/10-hostlane.conflist"))).unwrap()
    }

    /// A pod that the router has heard of, and the plugin has not.
    pub fn schedule(&self, name: &str) -> Pod {
        self.state.edit(|it| it.view.pods.insert(name.into(), LocalPod::default()));
        Pod { name: name.into(), host: Namespace::new(), result: Value::Null }
    }

    pub fn pod(&self, name: &str) -> Pod {
        let pod = self.schedule(name);
        Pod { result: self.call("ADD", &pod, json!({})).unwrap(), ..pod }
    }

    /// Runs the plugin with `fields` laid over the node's configuration.
    pub fn call(&self, command: &str, pod: &Pod, fields: Value) -> Result<Value, Value> {
        finish(self.spawn(command, &pod.name, &pod.host.path(), fields))
    }

    pub fn spawn(&self, command: &str, name: &str, netns: &str, fields: Value) -> Child {
        let mut config = self.config.clone();
        config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let arguments = format!("K8S_POD_NAMESPACE=test;K8S_POD_NAME={name};K8S_POD_UID={name}");
        let mut plugin = Command::new(std::env::current_exe().unwrap().with_file_name("../hostlane-cni"));
        plugin.env_clear().stdin(Stdio::piped()).stdout(Stdio::piped());
        plugin.envs([("CNI_COMMAND", command), ("CNI_CONTAINERID", name), ("CNI_IFNAME", "eth0")]);
        plugin.envs([("CNI_NETNS", netns), ("CNI_ARGS", &arguments)]);
        let mut child = self.host.enter(|| plugin.spawn().unwrap());
        child.stdin.take().unwrap().write_all(config.to_string().as_bytes()).unwrap();
        child
    }
}

/// The plugin's result, or its error.
pub fn finish(plugin: Child) -> Result<Value, Value> {
    let output = plugin.wait_with_output().unwrap();
    let printed =
        if output.stdout.is_empty() { Value::Null } else { serde_json::from_slice(&output.stdout).unwrap() };
    if output.status.success() { Ok(printed) } else { Err(printed) }
}

impl Pod {
    pub fn id(&self) -> SandboxId {
        SandboxId::of(&self.name, "eth0")
    }

    pub fn address(&self, family: Family) -> IpAddr {
        let ips = self.result["ips"].as_array().unwrap().iter();
        let mut addresses = ips.map(|ip| ip["address"].as_str().unwrap().parse::<IpNet>().unwrap().addr());
        addresses.find(|address| Family::of(*address) == family).unwrap()
    }
}
