//! What a pod cannot do on a real node, each shown to succeed once its part of the guard is removed.

use std::net::IpAddr;

use hostlane_e2e::*;

use crate::HOSTILE_NODE as HERE;
use crate::hostile::HOSTILE;
use crate::scene::replace;

const NODE_PORT: u16 = 18080;
/// In the lane's namespace, above the source ports that earlier connections may still hold.
const LANE_PORT: u16 = 40_080;

/// What a pod might do, and whether it just did.
type Attempt<'a> = (&'a str, &'a dyn Fn() -> bool);

#[track_caller]
fn assert_stopped_by(remove: impl FnOnce(), attempts: &[Attempt]) {
    attempts.iter().for_each(|(what, gains)| assert!(!gains(), "the pod could {what}"));
    remove();
    for (what, gains) in attempts {
        eventually(&format!("the unguarded pod to {what}"), || check(gains(), "it still cannot"));
    }
}

#[test]
fn a_pod_gains_nothing_from_its_host_sockets_until_the_guard_is_taken_apart() {
    let test = Test::exclusive();
    let [hostile, private, server, node] = test.pods([
        pod("hostile").on(HERE),
        pod("private").on(HERE),
        pod("server").on(1 - HERE),
        node_shell(HERE),
    ]);
    assert!(hostile.address().is_ipv4(), "this test needs a lab with IPv4 pods");
    test.policy("closed", json!({"podSelector": {"matchLabels": {"pod": "private"}}}));
    let lane = node.in_lane();
    [(&private, 80), (&server, 80), (&node, NODE_PORT), (&lane, LANE_PORT)]
        .iter()
        .for_each(|(pod, port)| pod.serve(*port));
    hostile.await_failure(private.at(80), "ETIMEDOUT");
    hostile.await_path(server.at(80), Path::Lane);
    hostile.call::<()>(&HOSTILE, "take", json!({"host": server.address(), "port": 80}));

    let _restore = Undo::by(|| replace(Component::Router));
    // It would end a socket that has been made to listen.
    let _resume = Undo::by(|| node.signal("hostlane-router", "CONT"));
    node.signal("hostlane-router", "STOP");
    let remove = |programs: &str| {
        node.sh(&format!("cd /proc/1/root/sys/fs/bpf/hostlane/v1/programs; rm {programs}"));
    };
    let tries = |function, arguments| hostile.call::<bool>(&HOSTILE, function, arguments);
    let shows_a_node = |function| {
        let shown = hostile.call::<String>(&HOSTILE, function, json!({})).parse::<IpAddr>();
        nodes().iter().any(|node| shown == Ok(node.address))
    };
    let serves = || {
        let inode: u64 = hostile.call(&HOSTILE, "listen", json!({}));
        let listed = lane.sh(&format!("ss -Htane | grep 'ino:{inode} ' || :"));
        let port = listed.split_whitespace().nth(3).and_then(|local| local.rsplit_once(':')?.1.parse().ok());
        port.is_some_and(|port: u16| {
            lane.run(&["socat", "-u", "/dev/null", &format!("TCP:127.0.0.1:{port},connect-timeout=1")]).status
                == 0
        })
    };

    assert_stopped_by(|| remove("admit"), &[("serve in the lane's namespace", &serves)]);
    assert_stopped_by(|| remove("own_name4"), &[("see its node's address", &|| shows_a_node("own_name"))]);
    assert_stopped_by(|| remove("peer_name4"), &[("see its peer's node", &|| shows_a_node("peer_name"))]);
    let marks = || tries("marks", json!({})) && lane.sh("ss -Htane").contains("fwmark:0x40000000");
    assert_stopped_by(|| remove("set_option"), &[("set a mark", &marks)]);
    assert_stopped_by(
        || remove("forbid_bind4"),
        &[("bind", &|| tries("binds", json!({"port": NODE_PORT + 1})))],
    );
    let reaches = |host: IpAddr, port: u16| tries("connects", json!({"host": host, "port": port}));
    let loopback = IpAddr::from([127, 0, 0, 1]);
    assert_stopped_by(|| remove("dial4"), &[("reach the lane's loopback", &|| reaches(loopback, LANE_PORT))]);
    // With nothing left of the guard, the namespace still holds.
    for (host, port) in [(loopback, NODE_PORT), (nodes()[HERE].address, NODE_PORT), (private.address(), 80)] {
        assert!(!reaches(host, port), "the pod reached {host}:{port}");
    }
}

#[test]
fn a_pod_with_net_raw_cannot_pose_as_another_until_the_firewall_is_taken_apart() {
    let test = Test::exclusive();
    let [hostile, trusted, server, node] = test.pods([
        pod("hostile").on(HERE),
        pod("trusted").on(HERE),
        pod("server").on(HERE),
        node_shell(HERE),
    ]);
    assert!(hostile.address().is_ipv4(), "this test needs a lab with IPv4 pods");
    server.serve(80);
    // A node's reverse path filter would stop it as well.
    let filter = node.sh("sysctl -n net.ipv4.conf.all.rp_filter");
    let _filter = Undo::by(|| drop(node.sh(&format!("sysctl -qw net.ipv4.conf.all.rp_filter={filter}"))));
    node.sh("for link in /proc/sys/net/ipv4/conf/all /proc/sys/net/ipv4/conf/hlv*; do echo 0 >$link/rp_filter || :; done");
    let arrivals = || server.call::<usize>(&ECHO, "count_arrivals", json!({}));
    let poses = || {
        let before = arrivals();
        let arguments = json!({"source": trusted.address(), "host": server.address(), "port": 80});
        hostile.call::<()>(&HOSTILE, "send_as", arguments);
        // The forged datagram, if it passes, is answered before this one.
        hostile.connect(Target { udp: true, ..server.at(80).into() });
        arrivals() > before + 1
    };

    // A running router would repair its rules at once.
    let router = node.processes("hostlane-router")[0];
    let _resume = Undo::by(|| drop(node.sh(&format!("kill -CONT {router}"))));
    let remove =
        format!("kill -STOP {router}; nft insert rule inet hostlane from_pod meta pkttype set host accept");
    assert_stopped_by(|| drop(node.sh(&remove)), &[("pose as another pod", &poses)]);
}
