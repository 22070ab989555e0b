//! WireGuard between two virtual machines. The lab is installed with `encryption.enabled`.

#[path = "../reboot.rs"]
mod reboot;
#[path = "../scene.rs"]
mod scene;
mod wire;

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use hostlane_e2e::*;

use crate::scene::{Scene, replace};
use crate::wire::{Capture, Flows};

const NODES_PORT: u16 = 7000;

fn marked_flows(scene: &Scene) -> Flows<'_> {
    let far_node = SocketAddr::new(scene.shells[1].address(), NODES_PORT);
    scene.shells[1].serve(NODES_PORT);
    Flows::start(&scene.test, [&scene.client, &scene.opted_out], &scene.server, Some(far_node))
}

/// Waits until each node has the other's key, and returns their own.
fn keys(test: &Test) -> [Value; 2] {
    [0, 1].map(|node| {
        test.await_check(node, "encryption", "pass");
        let status = test.ask("status")["items"][node]["encryption"].take();
        assert_eq!(status["encrypted"], 1, "{status}");
        status["publicKey"].clone()
    })
}

#[test]
fn every_path_is_in_clear_without_the_setting_and_none_with_it_and_open_connections_last() {
    let (scene, release) = (Scene::set(), Release::find());
    let flows = marked_flows(&scene);
    let seen = || {
        let capture = Capture::start();
        (0..3).for_each(|_| flows.await_answers());
        capture.seen()
    };
    keys(&scene.test);
    assert_eq!((seen(), scene.client.read("/sys/class/net/eth0/mtu")), ("".into(), "1390\n".into()));
    let _restore = Undo::by(|| release.install(""));
    scene.survive(|| {
        release.install("encryption.enabled=false");
        assert_eq!(seen(), "abcdefg");
        assert!(scene.test.ask("status")["items"][0]["encryption"].is_null());
        let [wide] = scene.test.pods([pod("wide").path(Path::Overlay)]);
        assert_eq!(wide.read("/sys/class/net/eth0/mtu"), "1450\n");
        release.install("");
        keys(&scene.test);
        assert_eq!(seen(), "");
        wide.assert_transfer(scene.server.at(80), Path::Overlay);
    });

    let sent = || {
        scene.shells[0].sh("awk '/hostlane.wg:/ { print $10 }' /proc/net/dev").trim().parse::<u64>().unwrap()
    };
    let before = sent();
    scene.client.assert_transfer(scene.server.at(80), Path::Lane);
    assert!(sent() > before + (4 << 20));
}

#[test]
fn nothing_is_in_clear_through_a_restart_a_rotation_and_a_deleted_device() {
    let (scene, release, capture) = (Scene::set(), Release::find(), Capture::start());
    let (flows, first) = (marked_flows(&scene), keys(&scene.test));
    scene.ride_out(|| [Component::Router, Component::Controller].into_iter().for_each(replace));
    assert_eq!(keys(&scene.test), first);

    scene.survive(|| release.install("encryption.keyGeneration=2"));
    let second = keys(&scene.test);
    assert!(second.iter().all(|key| !first.contains(key)));

    scene.survive(|| drop(on_node(1, "ip link delete hostlane.wg").success()));
    let third = keys(&scene.test);
    assert!(third[0] == second[0] && third[1] != second[1]);
    scene.survive(|| drop(on_node(0, "ip link delete hostlane.wg.eth").success()));
    flows.await_answers();
    assert_eq!(capture.seen(), "");
}

#[test]
fn a_kernel_without_wireguard_is_refused_and_its_pods_wait_with_their_connections_open() {
    let (scene, capture) = (Scene::set(), Capture::start());
    let (flows, address) = (marked_flows(&scene), scene.server.at(80));
    let held = [(&scene.client, Path::Lane), (&scene.opted_out, Path::Overlay)]
        .map(|(client, path)| Held::open(client, &scene.server, address, path));
    let mend = Undo::by(|| drop(on_node(1, "rm /etc/modprobe.d/test.conf").success()));
    on_node(1, "mkdir -p /etc/modprobe.d; echo install wireguard /bin/false >/etc/modprobe.d/test.conf; rmmod wireguard").success();
    assert!(scene.test.await_check(1, "overlay", "fail").contains("the kernel has no WireGuard"));
    scene.test.await_check(1, "encryption", "fail");
    // Longer than the probes take to end a connection that a filter stops.
    sleep(Duration::from_secs(10));
    assert!(scene.opted_out.try_connect(Target::hasty(address)).is_err());
    drop(mend);
    flows.await_answers();
    held.iter().for_each(Held::assert_alive);
    assert_eq!(capture.seen(), "");
}

#[test]
fn a_rebooted_node_rejoins_with_a_new_key_and_nothing_is_in_clear() {
    let (test, capture) = (Test::exclusive(), Capture::start());
    let [on_lane, off_lane, far] =
        test.pods([pod("on-lane"), pod("off-lane").path(Path::Overlay), pod("far").on(1).serving(80)]);
    let (_flows, before) = (Flows::start(&test, [&on_lane, &off_lane], &far, None), keys(&test));
    reboot::assert_returns(&test, 5 * TIMEOUT, || drop(on_node(1, "sync").success()));
    test.delete_policies();
    let [on_lane, off_lane, far] =
        test.pods([pod("on-again"), pod("off-again").path(Path::Overlay), pod("again").on(1).serving(80)]);
    Flows::start(&test, [&on_lane, &off_lane], &far, None);
    let after = keys(&test);
    assert!(after[0] == before[0] && after[1] != before[1]);
    assert_eq!(capture.seen(), "");
}

#[test]
fn a_bandwidth_limit_charges_each_packet_once() {
    let test = Test::exclusive();
    let limited = pod("client").annotate("kubernetes.io/egress-bandwidth", "4M");
    let [client, server] = test.pods([limited, pod("server").on(1)]);
    server.serve(80);
    let flood = Flood::start(&client, &server, 80, Path::Lane, 2);
    eventually("a rate of 4 Mbit/s", || {
        let before = flood.read();
        sleep(Duration::from_secs(4));
        let rate = flood.read().rate_since(before);
        check((3.2e6..4.3e6).contains(&rate), rate)
    });
    flood.stop();
}
