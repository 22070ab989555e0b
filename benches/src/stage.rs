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
/// Shell for the last core. With both ends on it, a rate is the inverse of the CPU time that an operation
/// costs. On two cores it would depend more on how soon an idle one wakes than on the network.
const CORE: &str = "$(grep Cpus_allowed_list /proc/self/status | grep -oE '[0-9]+' | tail -1)";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Network {
    Host,
    /// Other pods on the host network. How far they are from 1.0 shows what the benchmark can resolve.
    Control,
    /// Veths from the stock ptp plugin and a route between the nodes, with no tunnel.
    Routed,
    Overlay,
    Lane,
}

impl Network {
    pub const ALL: [Self; 5] = [Self::Host, Self::Control, Self::Routed, Self::Overlay, Self::Lane];

    pub const COMPARED: [Self; 4] = [Self::Host, Self::Routed, Self::Overlay, Self::Lane];

    /// Routed veths change the nodes' routes, which is done only to the lab's.
    pub fn available() -> Vec<Self> {
        let routable = on_the_lab() && nodes()[0].address.is_ipv4();
        Self::ALL.into_iter().filter(|&network| network != Self::Routed || routable).collect()
    }

    pub fn name(self) -> &'static str {
        ["host", "host again", "routed", "overlay", "lane"][self as usize]
    }
}

pub fn on_the_lab() -> bool {
    std::env::var_os("LAB_DIR").is_some()
}

pub struct Cast {
    pub server: Pod,
    pub clients: BTreeMap<Placement, Pod>,
    /// Added to every port, since the two sets of pods on the host network share their nodes' ports.
    port_offset: u16,
}

impl Cast {
    pub fn at(&self, port: u16) -> SocketAddr {
        self.server.at(port + self.port_offset)
    }

    /// The client and the server that are on different nodes.
    pub fn across(&self) -> [&Pod; 2] {
        [&self.clients[&Placement::Across], &self.server]
    }
}

pub struct Stage<'a> {
    pub test: &'a Test,
    pub casts: BTreeMap<Network, Cast>,
    pub shells: [Pod; 2],
    serving: Mutex<BTreeSet<u16>>,
}

impl<'a> Stage<'a> {
    pub fn set(test: &'a Test, image: &str, networks: &[Network], placements: &[Placement]) -> Self {
        if image != TOOLBOX && on_the_lab() {
            eprintln!("Loading {image}");
            lab("load", &[image.trim_start_matches("hostlane.test/").trim_end_matches(":dev")]).success();
        }
        let shells = test.pods([0, 1].map(node_shell));
        if on_the_lab() {
            shells.iter().for_each(prepare_node);
        }
        eprintln!("Starting pods on {} and {}", nodes()[0].name, nodes()[1].name);
        let casts = in_parallel(networks, |&network| {
            let roles = placements.iter().map(|&placement| Some(placement)).chain([None]);
            let mut pods = in_parallel(roles, |role| actor(test, image, network, role));
            let server = pods.pop().expect("the server is last");
            let port_offset = if network == Network::Control { 10_000 } else { 0 };
            let cast = Cast { server, clients: placements.iter().copied().zip(pods).collect(), port_offset };
            cast.server.serve(cast.at(ECHO_PORT).port());
            for client in cast.clients.values() {
                let path = if network == Network::Lane { Path::Lane } else { Path::Overlay };
                client.await_path(cast.at(ECHO_PORT), path);
            }
            (network, cast)
        });
        Self { test, casts: casts.into_iter().collect(), shells, serving: Mutex::default() }
    }

    /// Starts a server on every network, unless that port already has one. `script` gets its own address.
    pub fn serve(&self, port: u16, script: fn(SocketAddr) -> String) {
        if self.serving.lock().expect("no holder panics").insert(port) {
            in_parallel(self.casts.values(), |cast| {
                cast.server.start(&["sh", "-ec", &script(cast.at(port))]);
                cast.server.await_listener(cast.at(port).port());
            });
        }
    }

    pub fn add_go_program(&self) {
        let program = compile_go("benches/go");
        let pods = self.casts.values().flat_map(|cast| cast.clients.values().chain([&cast.server]));
        in_parallel(pods, |pod| pod.write(GO_LOAD, &program));
    }

    /// A ClusterIP in front of one network's server.
    pub fn service(&self, network: Network, port: u16) -> SocketAddr {
        let cast = &self.casts[&network];
        let ports = [("tcp", port), ("udp", port), ("tcp", ECHO_PORT)].map(|(protocol, port)| {
            let (name, target) = (format!("{protocol}-{port}"), cast.at(port).port());
            json!({"name": name, "protocol": protocol.to_uppercase(), "port": port, "targetPort": target})
        });
        let spec = json!({"selector": {"pod": cast.server.name}, "ports": ports});
        let address = self.test.service(&format!("{}-{port}", cast.server.name), spec)[0];
        let path = if network == Network::Lane { Path::Lane } else { Path::Overlay };
        for client in cast.clients.values() {
            client.await_path(SocketAddr::new(address, ECHO_PORT), path);
        }
        SocketAddr::new(address, port)
    }

    /// As on a NIC that cannot segment tunnelled packets, which leaves that to the CPU.
    pub fn disable_tunnel_offload(&self) -> Undo<'_> {
        let set = |state: &str| {
            let features = format!("tx-udp_tnl-segmentation {state} tx-udp_tnl-csum-segmentation {state}");
            self.shells.iter().for_each(|shell| drop(shell.sh(&format!("ethtool -K eth0 {features}"))));
        };
        set("off");
        Undo::by(move || set("on"))
    }

    /// Waits until kube-proxy and the controllers have caught up.
    pub fn await_quiet(&self) {
        let busy_seconds = |shell: &Pod| {
            let stat = shell.read("/proc/stat");
            let ticks: Vec<f64> =
                stat.split_whitespace().skip(1).take(7).filter_map(|cell| cell.parse().ok()).collect();
            (ticks.iter().sum::<f64>() - ticks[3] - ticks[4]) / 100.0
        };
        for shell in &self.shells {
            within(3 * TIMEOUT, "the nodes to be quiet", || {
                let before = busy_seconds(shell);
                std::thread::sleep(std::time::Duration::from_secs(1));
                let busy = busy_seconds(shell) - before;
                check(busy < 0.5, format_args!("{busy:.2} cores are busy"))
            });
        }
    }
}

/// The same pod with the load generator, and with all that it runs on [`CORE`].
pub fn pinned(pod: &Pod, wrapper: &str) -> Pod {
    let pod = pod.under(&["sh", "-c", &format!(r#"exec {wrapper} taskset -c {CORE} "$@""#), "pin"]);
    let program = std::env::current_exe().and_then(std::fs::read).expect("this program is readable");
    pod.write(LOAD, program);
    pod
}

/// A client, or the server if `role` is `None`.
fn actor(test: &Test, image: &str, network: Network, role: Option<Placement>) -> Pod {
    let node = usize::from(role != Some(Placement::Across));
    let name = format!("{}-{}", network.name(), role.map_or("server", Placement::name)).replace(' ', "-");
    let spec = pod(&name).on(node).container(json!({"image": image}));
    let [plain] = test.pods([match network {
        Network::Host | Network::Control => spec.spec(json!({"hostNetwork": true})),
        Network::Routed => spec.spec(node_shell(node).0["spec"].clone()).container(json!({"image": image})),
        Network::Overlay => spec.path(Path::Overlay),
        Network::Lane => spec,
    }]);
    let mut pod = pinned(&plain, if network == Network::Routed { "unshare --net" } else { "" });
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
    let result = on_node(node, &script).success();
    let result: Value = serde_json::from_str(&result).expect("ptp speaks JSON");
    let address = api::text(&result["ips"][0]["address"]).split('/').next();
    address.and_then(|address| address.parse().ok()).expect("ptp gives an address")
}

/// The lab's nodes share the machine's cores, and its conntrack table, which short connections would fill.
fn prepare_node(shell: &Pod) {
    shell.sh("cd /proc/sys/net/netfilter; echo 5 >nf_conntrack_tcp_timeout_time_wait; echo 1 >nf_conntrack_udp_timeout");
    for keeper in shell.processes("hostlane-keeper") {
        shell.sh(&format!("taskset --all-tasks --pid --cpu-list {CORE} {keeper}"));
    }
}
