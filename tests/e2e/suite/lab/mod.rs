//! Tests that need the lab itself: its scripts, its nodes' programs, or the world outside its cluster.

mod control_plane;
mod isolation;
mod node_faults;

use std::net::{IpAddr, TcpListener};
use std::time::{Duration, Instant};

use hostlane_e2e::*;

use crate::scene::{Scene, replace};

#[test]
fn cnitool_adds_checks_and_deletes() {
    let test = Test::start();
    let identity = test.pod_without_sandbox(0);
    let cnitool = |verb| {
        let settings = format!("CNI_PATH=/opt/cni/bin CNI_ARGS='{identity}'");
        on_node(0, &format!("{settings} cnitool {verb} hostlane /run/netns/{}", test.name))
    };
    let inside = |script| on_node(0, &format!("ip netns exec {} {script}", test.name));
    on_node(0, &format!("ip netns add {}", test.name)).success();
    let _remove = Undo::by(|| drop(on_node(0, &format!("ip netns delete {}", test.name))));

    let result: Value = serde_json::from_str(&cnitool("add").success()).unwrap();
    let address = api::text(&result["ips"][0]["address"]);
    assert!(inside("ip -brief address show eth0").success().contains(address), "{result}");
    cnitool("check").success();
    inside("ip address flush dev eth0").success();
    assert_ne!(cnitool("check").status, 0, "CHECK passed a pod without its address");
    cnitool("del").success();
    cnitool("del").success();
    assert_ne!(inside("ip link show eth0").status, 0, "DEL left the interface");
}

#[test]
fn traffic_that_leaves_the_cluster_takes_the_nodes_address() {
    let test = Test::start();
    let [client] = test.pods([pod("client")]);
    let variable = if client.address().is_ipv4() { "LAB_OUTSIDE_IPV4" } else { "LAB_OUTSIDE_IPV6" };
    let outside: IpAddr = std::env::var(variable).expect("tests/e2e/lab/run sets it").parse().unwrap();
    let listener = TcpListener::bind((outside, 0)).unwrap();
    client.sh(&format!("socat -u /dev/null TCP:{},connect-timeout=10", listener.local_addr().unwrap()));
    let source = listener.accept().unwrap().1.ip();
    assert!(on_node(0, "ip -brief address show eth0").success().contains(&format!(" {source}/")), "{source}");
}

#[test]
fn without_the_api_server_traffic_and_policy_carry_on() {
    let scene = Scene::set();
    scene.ride_out(|| {
        let _lost = scene.shells.each_ref().map(|shell| shell.firewall("postrouting", "tcp dport 6443 drop"));
        scene.shells.iter().for_each(|shell| drop(shell.sh("ss --kill dport = 6443")));
        let began = Instant::now();
        while began.elapsed() < Duration::from_secs(4) {
            assert_eq!(scene.client.connect(scene.server.at(80)).path(), Path::Lane);
            scene.stranger.await_failure(scene.server.at(80), "ETIMEDOUT");
        }
    });
}

#[test]
fn a_full_disk_costs_running_pods_nothing() {
    let test = Test::exclusive();
    let restart = || {
        on_node(1, "kill -KILL $(pidof hostlane-keeper)").success();
        replace(Component::Router);
    };
    on_node(1, "mkdir -p /run/disk; mount -t tmpfs -o size=64m,mode=755 disk /run/disk
                cp -a /var/lib/hostlane/. /run/disk; mount --bind /run/disk /var/lib/hostlane; umount /run/disk").success();
    let unmount = Undo::by(|| {
        on_node(1, "umount --lazy /var/lib/hostlane").success();
        restart();
    });
    restart();

    let scene = Scene::on(test);
    scene.ride_out(|| {
        assert!(on_node(1, "cat /dev/zero >/var/lib/hostlane/filler").stderr.contains("No space left"));
        scene.test.apply(pod("newcomer").on(1).0);
        scene.test.await_event("newcomer", &["No space left"]);
        replace(Component::Router);
        on_node(1, "rm /var/lib/hostlane/filler").success();
        Pod::await_ready(&scene.test.name, "newcomer").await_path(scene.server.at(80), Path::Lane);
    });
    scene.test.delete_pods("pod");
    drop(unmount);
}

#[test]
fn a_rebooted_node_reclaims_its_addresses_and_returns_to_the_lane_with_policy_in_force() {
    let test = Test::exclusive();
    crate::reboot::assert_returns(&test, 2 * TIMEOUT, || ());
    eventually("one record per pod", || {
        let pods = api::list(&format!("/api/v1/pods?fieldSelector=spec.nodeName={}", nodes()[1].name));
        let wired = pods.iter().filter(|pod| pod["spec"]["hostNetwork"] != true).count();
        let records = on_node(1, "ls /var/lib/hostlane/records/*.json").success();
        check(records.lines().count() == wired, (records, wired))
    });
}
