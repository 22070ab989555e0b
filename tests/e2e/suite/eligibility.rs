//! Pods that the lane would harm stay on the overlay.

use hostlane_e2e::*;

const REDIRECT: &str = "for tables in iptables ip6tables; do
    $tables -t nat -A OUTPUT -p tcp --dport 80 -j REDIRECT --to-ports 15001
    $tables -t nat -A PREROUTING -p tcp --dport 80 -j REDIRECT --to-ports 15001
done";

fn redirector() -> Value {
    let security = json!({"capabilities": {"add": ["NET_ADMIN", "NET_RAW"]}});
    json!({"name": "mesh", "image": TOOLBOX, "command": ["sh", "-ec", REDIRECT], "securityContext": security})
}

/// Both ways, connections to port 80 must end at the meshed pod's proxy.
fn check_redirected(meshed: &Pod, plain: &Pod) -> Result<(), String> {
    let outbound = meshed.try_connect(plain.at(80))?;
    let inbound = plain.try_connect(meshed.at(80))?;
    let proxied = |connection: &Connection| {
        connection.server.local.port() == 15001 && connection.path() == Path::Overlay
    };
    check(proxied(&outbound) && proxied(&inbound), (outbound, inbound))
}

#[test]
fn a_pod_whose_init_container_adds_a_redirect_has_its_traffic_redirected() {
    let test = Test::start();
    let [meshed, plain, witness] = test.pods([
        pod("meshed").spec(json!({"initContainers": [redirector()]})),
        pod("plain").on(1),
        pod("witness"),
    ]);
    meshed.serve(80);
    meshed.serve(15001);
    plain.serve(80);
    witness.await_path(plain.at(80), Path::Lane);
    for _ in 0..10 {
        check_redirected(&meshed, &plain).unwrap();
    }
}

#[test]
fn a_redirect_that_an_ephemeral_container_adds_later_is_obeyed() {
    let test = Test::start();
    let [meshed, plain] = test.pair();
    meshed.serve(80);
    meshed.serve(15001);
    meshed.await_path(plain.at(80), Path::Lane);
    plain.await_path(meshed.at(80), Path::Lane);
    let containers = json!({"spec": {"ephemeralContainers": [redirector()]}});
    api::patch(&format!("{}/ephemeralcontainers", meshed.api_path()), containers);
    eventually("the redirect to take effect", || check_redirected(&meshed, &plain));
}

/// As a mesh's own CNI plugin does it. The pod has no privilege, so only the rule can take it off the lane.
#[test]
fn a_redirect_that_is_added_from_the_node_is_obeyed() {
    let test = Test::start();
    let [meshed, plain, shell] = test.pods([pod("meshed"), pod("plain").on(1), node_shell(0)]);
    plain.serve(80);
    meshed.serve(80);
    meshed.serve(15001);
    meshed.await_path(plain.at(80), Path::Lane);
    let held =
        [(&meshed, &plain), (&plain, &meshed)].map(|(from, to)| Held::open(from, to, to.at(80), Path::Lane));
    shell.in_network_of(&meshed).sh(REDIRECT);
    eventually("the redirect to take effect", || check_redirected(&meshed, &plain));
    assert_eq!(test.ask("pods meshed")["items"][0]["reason"], "redirected");
    // A redirect spares open connections. Were the probes to miss, they would be cut by now.
    std::thread::sleep(std::time::Duration::from_secs(5));
    held.iter().for_each(Held::assert_alive);
}

#[test]
fn pods_with_power_over_their_network_stay_on_the_overlay() {
    let test = Test::start();
    let with = |name, security: Value| pod(name).container(json!({"securityContext": security}));
    let [plain, witness, powerful @ ..] = test.pods([
        pod("plain").on(1),
        pod("witness"),
        with("privileged", json!({"privileged": true})),
        with("net-admin", json!({"capabilities": {"add": ["NET_ADMIN"]}})),
        with("sys-admin", json!({"capabilities": {"add": ["SYS_ADMIN"]}})),
    ]);
    plain.serve(80);
    witness.await_path(plain.at(80), Path::Lane);
    in_parallel(&powerful, |pod| {
        pod.serve(80);
        pod.assert_transfer(plain.at(80), Path::Overlay);
        assert_eq!(plain.connect(pod.at(80)).path(), Path::Overlay, "to {}", pod.name);
    });
}

#[test]
fn a_pods_own_sysctls_hold_for_its_connections() {
    let test = Test::start();
    let with = |name, sysctl: &str, value: &str| {
        pod(name).spec(json!({"securityContext": {"sysctls": [{"name": sysctl, "value": value}]}}))
    };
    let [server, keepalive, ports, low] = test.pods([
        pod("server").on(1),
        with("keepalive", "net.ipv4.tcp_keepalive_time", "77"),
        with("ports", "net.ipv4.ip_local_port_range", "40000 40100"),
        with("low", "net.ipv4.ip_unprivileged_port_start", "80"),
    ]);
    server.serve(80);
    // This one says nothing about connections, so it costs the pod nothing.
    low.await_path(server.at(80), Path::Lane);

    keepalive.await_path(server.at(80), Path::Lane);
    let script = format!(
        "import socket as s; print(s.create_connection(('{}', 80)).getsockopt(s.SOL_TCP, s.TCP_KEEPIDLE))",
        server.address()
    );
    let opened_on_the_overlay = keepalive.counters().connections;
    assert_eq!(keepalive.run(&["python3", "-c", &script]).success(), "77\n");
    assert_eq!(keepalive.counters().connections, opened_on_the_overlay);
    for connection in ports.connect_many(server.at(80), 10) {
        assert!((40000..=40100).contains(&connection.server.peer.port()), "{connection:?}");
    }
}
