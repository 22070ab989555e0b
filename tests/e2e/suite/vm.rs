//! The lab's second node is a virtual machine, with its own kernel, systemd and cgroup v2.

mod hostile;
#[path = "lab/isolation.rs"]
mod isolation;
mod reboot;
mod scene;

use hostlane_e2e::*;

use crate::scene::{Scene, replace};

const HOSTILE_NODE: usize = 1;

fn on_vm(script: &str) -> String {
    on_node(1, script).success()
}

#[test]
fn the_node_is_what_the_lab_was_asked_for_and_its_preflight_passes() {
    let test = Test::exclusive();
    let is_oldest = std::env::var("LAB_KERNEL").unwrap() == "bookworm";
    assert_eq!(on_vm("uname -r").starts_with("6.1."), is_oldest);
    assert_eq!(on_vm("cat /sys/kernel/security/lsm").contains("bpf"), !is_oldest);
    on_vm("test -d /sys/fs/cgroup/kubepods.slice; systemctl is-active kubelet");
    let listing = test.ask("check --image hostlane.test/hostlane:dev");
    assert!(api::items(&listing["items"]).iter().all(|it| it["outcome"] == "pass"), "{listing:#}");
}

#[test]
fn pods_take_the_lane_in_every_direction_and_from_a_user_namespace() {
    let test = Test::exclusive();
    let mapped = pod("mapped").on(1).spec(json!({"hostUsers": false}));
    let pods = test.pods([pod("far"), pod("plain").on(1), mapped]);
    assert!(!pods[2].sh("cat /proc/self/uid_map").contains("4294967295"));
    pods.iter().for_each(|pod| pod.serve(80));
    for (client, server) in [(0, 1), (1, 0), (0, 2), (2, 0), (1, 2), (2, 1)] {
        let (client, server) = (&pods[client], &pods[server]);
        client.await_path(server.at(80), Path::Lane);
        let Connection { client: near, server: far } = client.assert_transfer(server.at(80), Path::Lane);
        assert_eq!((near.local.ip(), near.peer, far.peer), (client.address(), server.at(80), near.local));
    }
}

#[test]
fn both_paths_and_policy_outlast_restarts_of_the_router_systemd_and_containerd() {
    let scene = Scene::set();
    let datagrams = Chatter::udp(&scene.opted_out, scene.server.at(80));
    datagrams.await_shortcut(&scene.shells[1]);
    drop(datagrams);
    scene.ride_out(|| {
        replace(Component::Router);
        on_vm("systemctl daemon-reload; systemctl daemon-reexec; systemctl restart systemd-networkd");
    });

    // The tests' own connections to the pods pass through containerd, so these are made afterwards.
    let Scene { test, client, stranger, .. } = scene;
    test.delete_pods("pod=server");
    let [steady] = test.pods([pod("steady").on(1).serving(80)]);
    client.await_path(steady.at(80), Path::Lane);
    let traffic = Traffic::start(&client, steady.at(80), Path::Lane);
    on_vm("systemctl restart containerd");
    test.await_check(1, "runtime", "pass");
    let [server] = test.pods([pod("server").on(1).serving(80)]);
    traffic.assert_undisturbed();
    test.delete_policies();
    stranger.await_path(server.at(80), Path::Lane);
}

#[test]
fn a_rebooted_node_returns_to_the_lane_with_policy_in_force() {
    let test = Test::exclusive();
    // A power cut loses what the machine has not written, such as its images.
    reboot::assert_returns(&test, 5 * TIMEOUT, || drop(on_vm("sync")));
}

#[test]
fn under_kube_proxys_ipvs_mode_the_router_refuses_pods() {
    let test = Test::exclusive();
    let switch = |from: &str, to: &str| {
        on_vm(&format!(
            "sed -i 's/--proxy-mode {from}/--proxy-mode {to}/' /etc/systemd/system/kube-proxy.service
            systemctl daemon-reload; systemctl restart kube-proxy"
        ))
    };
    let mode = std::env::var("LAB_PROXY").unwrap();
    let back = Undo::by(|| {
        drop((switch("ipvs", &mode), on_vm("ip link delete kube-ipvs0; rmmod ip_vs_rr ip_vs || :")))
    });
    switch(&mode, "ipvs");
    assert!(test.await_check(1, "overlay", "fail").contains("IPVS"));
    drop(back);
    test.await_check(1, "overlay", "pass");
}
