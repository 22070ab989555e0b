//! Pods that were there before notice neither an install, nor an upgrade, nor an uninstall.

use std::time::{Duration, Instant};

use hostlane_e2e::cluster::system_namespace;
use hostlane_e2e::*;

/// All of a node's network that is not a pod's own link or kube-proxy's rules, and all that bears our name.
const STATE: &str = r#"
    ip -brief link | cut -d' ' -f1 | grep -v ^veth | sort
    { ip rule; ip -4 route show table all; nft list tables; tc qdisc show dev eth0; } | grep -v veth | sort
    find /etc/cni /opt/cni -type f | sort | xargs cksum
    find /var/lib /run /sys/fs/bpf /sys/fs/cgroup/ -maxdepth 2 -name '*hostlane*' ! -name '*hostlane-lab*'
    { iptables-save; nft list ruleset; } 2>&1 | grep -i hostlane | grep -v hostlane-controller || true
    pgrep -c -r R,S,D -x hostlane-keeper || true"#;

fn states() -> [String; 2] {
    [0, 1].map(|node| on_node(node, STATE).success())
}

fn uninstall() {
    helm(&["uninstall", "hostlane", "--namespace", system_namespace(), "--wait"]);
    eventually("the controller to go", || check(Component::Controller.pods().is_empty(), "it runs"));
}

#[test]
fn install_upgrade_and_uninstall_fail_no_request_and_leave_the_nodes_as_they_were() {
    let (test, release) = (Test::exclusive(), Release::find());
    let _reinstall = Undo::by(|| release.install(""));
    uninstall();
    let [old, old_server] = test.pair();
    let service = test.service("server", json!({"selector": {"pod": "server"}, "ports": [{"port": 80}]}))[0];
    old.await_path((service, 80).into(), Path::Overlay);
    let inside = || old.sh("ip rule; ip route show table all; sysctl net.ipv4.fwmark_reflect");
    let (before, inside_before) = (states(), inside());
    let steady = Held::open(&old, &old_server, old_server.at(80), Path::Overlay);
    let traffic = Traffic::start(&old, (service, 80).into(), Path::Overlay);

    let advice = test.hostlane("check --image hostlane.test/hostlane:dev").success();
    assert!(advice.contains("set mode=addon"), "{advice}");
    release.helm("install", "mode=").success();
    eventually("each router to name the value", || {
        let routers = Component::Router.pods();
        let names_it = |pod: &Value| pod["status"].to_string().contains("set mode=addon");
        check(routers.len() == 2 && routers.iter().all(names_it), "not yet")
    });
    test.pods([pod("meanwhile")])[0].assert_transfer(old_server.at(80), Path::Overlay);
    uninstall();
    assert_eq!(states(), before);

    release.install("");
    eventually("the old pods to be listed", || {
        let listing = test.ask("pods client");
        check(listing["items"][0]["reason"] == "not-injected", listing)
    });
    let new = |spec: PodSpec| spec.label("age", "new");
    let [client, server] = test.pods([new(pod("new")), new(pod("new-server").on(1))]);
    let trapped = client.trapped();
    server.serve(80);
    let held = Held::open(&client, &server, server.at(80), Path::Lane);
    trapped.await_path(server.at(80), Path::Lane);
    client.assert_transfer(old_server.at(80), Path::Overlay);

    // An upgrade that forgets the mode keeps it.
    release.install("mode=,logLevel=warn");
    held.assert_alive();
    client.await_path(server.at(80), Path::Lane);
    let short = Traffic::short(&trapped, server.at(80));

    let began = Instant::now();
    std::thread::scope(|scope| {
        scope.spawn(uninstall);
        while began.elapsed() < Duration::from_secs(15) {
            held.assert_alive();
        }
    });
    held.assert_cut();
    let report = short.stop();
    assert!(report.failed.is_empty() && report.lane > 0 && report.overlay > 0, "{report:?}");
    for client in [&client, &trapped, &client.under(&[])] {
        client.assert_transfer(server.at(80), Path::Overlay);
    }

    test.delete_pods("age=new");
    eventually("the nodes to be as they were", || check(states() == before, (states(), &before)));
    assert_eq!(inside(), inside_before);
    steady.assert_alive();
    traffic.assert_undisturbed();
}
