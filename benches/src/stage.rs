//! A server pod and its clients on each network under comparison.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;

use hostlane_e2e::*;
use serde::{Deserialize, Serialize};

use crate::measure::Placement;

/// Where this program is in the pods.
pub const LOAD: &str = "/tmp/hostlane-bench";
pub const GO_LOAD: &str = "/tmp/go-load";
const ECHO_PORT: u16 = 15007;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Network {
    Host,
    /// Veths from the stock ptp plugin and a route between the nodes, with no tunnel.
    Routed,
    Overlay,
    Lane,
}

impl Network {
    pub const ALL: [Self; 4] = [Self::Host, Self::Routed, Self::Overlay, Self::Lane];

    /// Routed veths change the nodes' routes, which is done only to the lab's.
    pub fn available() -> Vec<Self> {
        let routable = on_the_lab() && nodes()[0].address.is_ipv4();
        Self::ALL.into_iter().filter(|&network| network != Self::Routed || routable).collect()
    }

    pub fn name(self) -> &'static str {
        ["host", "routed", "overlay", "lane"][self as usize]
    }
}

pub fn on_the_lab() -> bool {
    std::env::var_os("LAB_DIR").is_some()
}

pub struct Cast {
    pub server: Pod,
    pub clients: BTreeMap<Placement, Pod>,
}

impl Cast {
    /// The client and the server that are on different nodes.
    pub fn across(&self) -> [&Pod; 2] {
        [&self.clients[&Placement::Across], &self.server]
    }
}

pub struct Stage<'a> {
    pub test: &'a Test,
    pub casts: BTreeMap<Network, Cast>,
    nodes_share_a_kernel: bool,
    serving: Mutex<BTreeSet<u16>>,
}

impl<'a> Stage<'a> {
    pub fn set(test: &'a Test, image: &str, networks: &[Network], placements: &[Placement]) -> Self {
        if image != TOOLBOX && on_the_lab() {
            eprintln!("Loading {image}");
            lab("load", &[image.trim_start_matches("hostlane.test/").trim_end_matches(":dev")]).success();
        }
        if on_the_lab() {
            forget_closed_connections_sooner();
        }
        eprintln!("Starting pods on {} and {}", nodes()[0].name, nodes()[1].name);
        let program =
            std::fs::read(std::env::current_exe().expect("a path")).expect("this program is readable");
        let casts = in_parallel(networks, |&network| {
            let roles = placements.iter().map(|&placement| Some(placement)).chain([None]);
            let mut pods = in_parallel(roles, |role| actor(test, image, network, role, &program));
            let server = pods.pop().expect("the server is last");
            server.serve(ECHO_PORT);
            for client in &pods {
                let path = if network == Network::Lane { Path::Lane } else { Path::Overlay };
                client.await_path(server.at(ECHO_PORT), path);
            }
            (network, Cast { server, clients: placements.iter().copied().zip(pods).collect() })
        });
        let casts: BTreeMap<_, _> = casts.into_iter().collect();
        let [one, other] =
            casts[&Network::Lane].across().map(|pod| pod.read("/proc/sys/kernel/random/boot_id"));
        Self { test, casts, nodes_share_a_kernel: one == other, serving: Mutex::default() }
    }

    /// Starts a server on every network, unless that port already has one. `script` gets its own address.
    pub fn serve(&self, port: u16, script: fn(SocketAddr) -> String) {
        if self.serving.lock().expect("no holder panics").insert(port) {
            in_parallel(self.casts.values(), |Cast { server, .. }| {
                server.start(&["sh", "-ec", &script(server.at(port))]);
                server.await_listener(port);
            });
        }
    }

    pub fn add_go_program(&self) {
        let program = compile_go("benches/src/load.go");
        let pods = self.casts.values().flat_map(|cast| cast.clients.values().chain([&cast.server]));
        in_parallel(pods, |pod| pod.write(GO_LOAD, &program));
    }

    /// A ClusterIP in front of one network's server.
    pub fn service(&self, network: Network, port: u16) -> SocketAddr {
        let cast = &self.casts[&network];
        let ports = [port, ECHO_PORT].map(|port| json!({"name": format!("tcp-{port}"), "port": port}));
        let spec = json!({"selector": {"pod": cast.server.name}, "ports": ports});
        let address = self.test.service(&format!("{}-{port}", network.name()), spec)[0];
        let path = if network == Network::Lane { Path::Lane } else { Path::Overlay };
        for client in cast.clients.values() {
            client.await_path(SocketAddr::new(address, ECHO_PORT), path);
        }
        SocketAddr::new(address, port)
    }

    /// The time that all cores have spent on anything, the kernel's and hostlane's own work included.
    pub fn cpu_seconds(&self) -> f64 {
        let busy = |pod: &Pod| {
            let stat = pod.read("/proc/stat");
            let ticks: Vec<f64> =
                stat.split_whitespace().skip(1).take(7).filter_map(|cell| cell.parse().ok()).collect();
            (ticks.iter().sum::<f64>() - ticks[3] - ticks[4]) / 100.0
        };
        self.casts[&Network::Lane].across().into_iter().skip(self.nodes_share_a_kernel.into()).map(busy).sum()
    }
}

/// A client, or the server if `role` is `None`. Clients keep to one core and servers to another, since
/// where the scheduler puts the two would otherwise matter more than the network.
fn actor(test: &Test, image: &str, network: Network, role: Option<Placement>, program: &[u8]) -> Pod {
    let node = usize::from(role != Some(Placement::Across));
    let name = format!("{}-{}", network.name(), role.map_or("server", Placement::name).replace(' ', "-"));
    let spec = pod(&name).on(node).container(json!({"image": image}));
    let [plain] = test.pods([match network {
        Network::Host => spec.spec(json!({"hostNetwork": true})),
        Network::Routed => spec.spec(node_shell(node).0["spec"].clone()).container(json!({"image": image})),
        Network::Overlay => spec.path(Path::Overlay),
        Network::Lane => spec,
    }]);
    let pick = if role.is_some() { "head" } else { "tail" };
    let unshare = if network == Network::Routed { "unshare --net" } else { "" };
    let core = format!("grep Cpus_allowed_list /proc/self/status | grep -oE '[0-9]+' | {pick} -1");
    let mut pod =
        plain.under(&["sh", "-c", &format!(r#"exec {unshare} taskset -c "$({core})" "$@""#), "pin"]);
    pod.write(LOAD, program);
    if network == Network::Routed {
        pod.addresses = vec![wire_routed(&pod, node)];
    }
    pod
}

/// The configuration of ptp with host-local, in a range that is set aside for benchmarks.
pub fn ptp(node: usize) -> String {
    let ipam = json!({"type": "host-local", "dataDir": "/run/bench", "subnet": format!("198.18.{node}.0/24"), "routes": [{"dst": "0.0.0.0/0"}]});
    json!({"cniVersion": "1.0.0", "name": "bench", "type": "ptp", "ipam": ipam}).to_string()
}

fn wire_routed(pod: &Pod, node: usize) -> IpAddr {
    let pid = pod.sh("ip link set lo up; echo $PPID");
    let (pid, other) = (pid.trim(), 1 - node);
    let script = format!(
        r#"ip route replace 198.18.{other}.0/24 via {}
        export CNI_COMMAND=ADD CNI_CONTAINERID={pid} CNI_NETNS=/proc/{pid}/ns/net CNI_IFNAME=eth0
        echo '{}' | CNI_PATH=$(dirname "$(command -v ptp)") ptp"#,
        nodes()[other].address,
        ptp(node),
    );
    let result = lab("node", &[&nodes()[node].name, "sh", "-ec", &script]).success();
    let result: Value = serde_json::from_str(&result).expect("ptp speaks JSON");
    let address = api::text(&result["ips"][0]["address"]).split('/').next();
    address.and_then(|address| address.parse().ok()).expect("ptp gives an address")
}

/// Kept for the usual 120 s, the short connections fill conntrack's table, whose size is the machine's.
fn forget_closed_connections_sooner() {
    for node in nodes() {
        let setting = "net.netfilter.nf_conntrack_tcp_timeout_time_wait=30";
        lab("node", &[&node.name, "sysctl", "-qw", setting]).success();
    }
}
