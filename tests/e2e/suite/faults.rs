//! The nodes and the network between them misbehave.

use std::time::{Duration, Instant};

use hostlane_e2e::*;

use crate::scene::{Scene, replace};

const LANE_PORTS: &str = "61000-64999";

fn from_node(node: usize) -> String {
    let address = nodes()[node].address;
    format!("{} saddr {address}", if address.is_ipv4() { "ip" } else { "ip6" })
}

#[test]
fn a_partition_between_nodes_heals() {
    let scene = Scene::set();
    let lanes = scene.shells.each_ref().map(Pod::in_lane);
    let cut = || {
        [0, 1].map(|node| {
            [&scene.shells[node], &lanes[node]]
                .map(|it| it.firewall("prerouting", &format!("{} drop", from_node(1 - node))))
        })
    };
    scene.survive(|| {
        // A brief one only delays the connects that it catches.
        for milliseconds in [1250, 1500] {
            scene.client.await_path(scene.server.at(80), Path::Lane);
            let (patient, _cut) = (Traffic::short(&scene.client, scene.server.at(80)), cut());
            std::thread::sleep(Duration::from_millis(milliseconds));
            drop(_cut);
            assert_eq!(patient.stop().failed, [""; 0], "after {milliseconds} ms");
        }
        let _cut = cut();
        // Long enough for every lease to run out.
        let began = Instant::now();
        while began.elapsed() < Duration::from_secs(4) {
            scene.client.await_failure(scene.server.at(80), "ETIMEDOUT");
        }
    });
}

#[test]
fn a_firewall_that_harms_only_the_lane_moves_the_peer_to_the_overlay_until_it_heals() {
    let scene = Scene::set();
    let address = scene.server.at(80);
    let lane = scene.shells[1].in_lane();
    for harm in ["drop", "tcp flags syn reset tcp option 254"] {
        let report = scene.survive(|| {
            let _firewall = lane.firewall("prerouting", &format!("tcp dport {LANE_PORTS} {harm}"));
            scene.client.await_path(address, Path::Overlay);
            let paths: Vec<_> = scene.client.connect_many(address, 50).iter().map(Connection::path).collect();
            assert_eq!(paths, [Path::Overlay; 50], "under '{harm}'");
        });
        assert!(report.outage <= 2.0, "connects failed for longer than a lease under '{harm}': {report:?}");
    }
}

#[test]
fn the_lane_works_under_syn_cookies() {
    let scene = Scene::set();
    let (node, lane) = (&scene.shells[1], scene.shells[1].in_lane());
    let set =
        |value: &str| [node, &lane].map(|it| it.sh(&format!("sysctl -w net.ipv4.tcp_syncookies={value}")));
    let cookies_sent = || -> u64 {
        lane.sh("nstat -asz TcpExtSyncookiesSent | awk 'NR == 2 { print $2 }'").trim().parse().unwrap()
    };
    scene.ride_out(|| {
        let (original, before) = (node.sh("sysctl -n net.ipv4.tcp_syncookies"), cookies_sent());
        let _restore = Undo::by(|| drop(set(&original)));
        set("2");
        for connection in scene.client.connect_many(scene.server.at(80), 100) {
            assert_eq!((connection.path(), connection.server.peer), (Path::Lane, connection.client.local));
        }
        assert!(cookies_sent() >= before + 100);
    });
}

#[test]
fn the_lane_takes_the_nodes_tcp_settings_but_keeps_its_ports_below_the_pods_own() {
    let test = Test::exclusive();
    let [client, server, shell] = test.pods([pod("client"), pod("server").on(1).serving(80), node_shell(0)]);
    // Linux picks neighbouring ports for one destination, and distant ones for different destinations.
    (81..97).for_each(|port| server.serve(port));
    let set = |range: &str| drop(shell.sh(&format!("sysctl -w net.ipv4.ip_local_port_range='{range}'")));
    let original = shell.sh("sysctl -n net.ipv4.ip_local_port_range");
    let await_low_ports = || {
        eventually("every port to be low", || {
            let connections = (81..97).flat_map(|port| client.connect_many(server.at(port), 4));
            let is_sound = |it: &Connection| it.path() == Path::Lane && it.server.peer.port() < 32768;
            let unsound: Vec<_> = connections.filter(|it| !is_sound(it)).collect();
            check(unsound.is_empty(), unsound)
        })
    };
    let _restore = Undo::by(|| (set(original.trim()), shell.sh("sysctl -w net.ipv4.tcp_fin_timeout=60")).0);
    set("10000 60999");
    shell.sh("sysctl -w net.ipv4.tcp_fin_timeout=61");
    replace(Component::Router);
    assert_eq!(shell.in_lane().sh("sysctl -n net.ipv4.tcp_fin_timeout"), "61\n");
    await_low_ports();
}

#[test]
fn flushed_rules_and_routes_and_a_forward_policy_of_drop_are_put_right() {
    let scene = Scene::set();
    let (node, address) = (&scene.shells[1], scene.server.at(80));
    let lane = Held::open(&scene.client, &scene.server, address, Path::Lane);
    let policy =
        |verdict| drop(node.sh(&format!("iptables -P FORWARD {verdict}; ip6tables -P FORWARD {verdict}")));
    let _restore = Undo::by(|| policy("ACCEPT"));
    let await_order = || {
        scene.opted_out.await_path(address, Path::Overlay);
        scene.stranger.await_failure(address, "ETIMEDOUT");
    };
    for damage in [
        "nft delete table inet hostlane",
        "ip -4 route flush dev hostlane.vx; ip -6 route flush dev hostlane.vx",
        "ip link delete hostlane.vx",
    ] {
        node.sh(damage);
        eventually("the table to return", || {
            check(node.run(&["nft", "list table inet hostlane"]).status == 0, damage)
        });
        await_order();
    }
    policy("DROP");
    await_order();
    lane.assert_alive();
}

#[test]
fn with_the_router_away_a_flushed_firewall_lets_nothing_denied_through() {
    let scene = Scene::set();
    let (node, address) = (&scene.shells[1], scene.server.at(80));
    let lane = Held::open(&scene.client, &scene.server, address, Path::Lane);
    let intrusion =
        Traffic::short(&scene.stranger, Target { timeout: Duration::from_millis(20), ..address.into() });
    for is_away in [false, true] {
        let _resume = Undo::by(|| node.signal("hostlane-router", "CONT"));
        node.signal("hostlane-router", if is_away { "STOP" } else { "CONT" });
        node.sh("nft delete table inet hostlane");
        if is_away {
            scene.opted_out.await_failure(address, "ETIMEDOUT");
        } else {
            scene.opted_out.await_path(address, Path::Overlay);
        }
    }
    scene.opted_out.await_path(address, Path::Overlay);
    let report = intrusion.stop();
    assert!(report.lane + report.overlay == 0 && !report.failed.is_empty(), "{report:?}");
    lane.assert_alive();
}

#[test]
fn damaged_or_deleted_files_are_rebuilt_and_cost_no_connection() {
    let scene = Scene::set();
    let node = &scene.shells[1];
    let in_state =
        |script: &str| node.run(&["sh", "-ec", &format!("cd /proc/1/root/var/lib/hostlane; {script}")]);
    let files = r#"cat $(grep -l '"server"' records/*.json); cksum bin/* ../../../opt/cni/bin/hostlane"#;
    let intact = in_state(files).success();
    let await_repair =
        || eventually("the files to be rebuilt", || check(in_state(files).stdout == intact, in_state(files)));
    scene.ride_out(|| {
        for damage in ["truncate -s 100 records/*.json *.json", "rm -r records"] {
            // So that only the next router can repair it.
            node.signal("hostlane-router", "STOP");
            in_state(damage).success();
            node.signal("hostlane-router", "KILL");
            replace(Component::Router);
            await_repair();
        }
        in_state("rm -r records bin/*.so; : >../../../opt/cni/bin/hostlane").success();
        await_repair();
        scene.test.pods([pod("later").on(1)])[0].await_path(scene.server.at(80), Path::Lane);
    });
}

/// A lane connection idles for longer than a firewall in front of its server remembers one.
fn assert_remembered(client: &Pod, server: &Pod, shell: &Pod) {
    let lane = shell.in_lane();
    let _firewall = lane.firewall("input", "tcp flags & syn == 0 ct state new drop");
    lane.sh("sysctl -w net.netfilter.nf_conntrack_tcp_timeout_established=3");
    let idle = Held::open(client, server, server.at(80), Path::Lane);
    std::thread::sleep(Duration::from_secs(4));
    idle.assert_alive();
}

#[test]
fn past_the_lane_ports_or_a_pods_sockets_or_buffers_connections_take_the_overlay() {
    let test = Test::exclusive();
    let ([client, server], [shell]) = (test.pair(), test.pods([node_shell(1)]));
    let small = Release::change(
        "lane.ports=65000-65015,lane.maxPodSockets=200,lane.maxPodBufferMiB=1,lane.keepaliveSeconds=1,overlay.mtu=1350",
    );
    client.await_path(server.at(80), Path::Lane);
    // A listener from before has moved to the new ports, and the lane keeps to the narrower path.
    assert_eq!(shell.in_lane().sh("ss -Hltn 'sport < 65000'"), "");
    let path_mtu = if nodes()[0].address.is_ipv4() { 1400 } else { 1420 };
    assert!(
        shell
            .in_lane()
            .sh(&format!("ip route get {}", nodes()[0].address))
            .contains(&format!("mtu {path_mtu}"))
    );

    assert_remembered(&client, &server, &shell);

    let crowd = Crowd::between(&client, &server);
    assert!((1..=200).contains(&crowd.gather(400)));
    crowd.gather(0);
    client.await_path(server.at(80), Path::Lane);

    crate::budgets::hoard(&test, &server);

    let reach = |port| {
        server.serve(port);
        client.connect(server.at(port)).path()
    };
    let paths: Vec<_> = (100..130).map(reach).collect();
    assert!(paths.contains(&Path::Lane) && paths[16..] == [Path::Overlay; 14], "{paths:?}");

    drop(small);
    eventually("running pods to get the higher limit", || check(crowd.gather(400) == 400, "they have not"));
}

#[test]
fn with_a_map_full_new_destinations_take_the_overlay_until_there_is_room() {
    let scene = Scene::set();
    scene.ride_out(|| {
        for (port, (node, map)) in (81..).zip([(0, "grants"), (0, "routes"), (1, "tickets")]) {
            scene.server.serve(port);
            let full = scene.shells[node].fill_map(map);
            assert_eq!(scene.client.connect(scene.server.at(port)).path(), Path::Overlay, "{map}");
            drop(full);
            scene.client.await_path(scene.server.at(port), Path::Lane);
        }
    });
}
