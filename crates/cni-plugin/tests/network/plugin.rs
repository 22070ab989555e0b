//! The plugin's commands, as a container runtime calls them.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use hostlane_model::address::Family;
use hostlane_model::sandbox::Sandbox;
use hostlane_model::view::LocalPod;
use serde_json::{Value, json};

use crate::cluster::{Cluster, FAMILIES, Node, Pod, finish};
use crate::namespace::eventually;

const RECORDS: &str = "/var/lib/hostlane/records";

fn node() -> Node {
    Cluster::new(1).nodes.remove(0)
}

fn check(node: &Node, pod: &Pod) -> Result<Value, Value> {
    node.call("CHECK", pod, json!({"prevResult": pod.result}))
}

#[track_caller]
fn assert_error(outcome: Result<Value, Value>, code: u32, cause: &str) {
    let error = outcome.unwrap_err();
    assert!(error["code"] == code && error["msg"].as_str().unwrap().contains(cause), "{error}");
    assert!(error["cniVersion"].is_string());
}

/// Every record, staged file, link, route and firewall entry that belongs to a pod.
fn traces(node: &Node) -> String {
    node.host.sh("find /var/lib/hostlane/records /var/lib/hostlane/pods -mindepth 1 2>/dev/null || true
                  { ip -br link; ip route; nft list ruleset; } | grep 'hlv[0-9a-f]' || true")
}

#[test]
fn add_wires_and_stages_a_pod_and_del_leaves_nothing() {
    let node = node();
    node.host.sh("mkdir -p /var/lib/hostlane/bin; echo shim >/var/lib/hostlane/bin/libhostlane.so");
    let pod = node.pod("a");
    assert_eq!(FAMILIES.map(|family| pod.address(family).to_string()), ["10.244.0.1", "fd00:244::2"]);
    assert_eq!(pod.result["interfaces"][1]["sandbox"], pod.host.path());
    assert_eq!(pod.host.sh("ip -o link show eth0 | grep -o 'mtu [0-9]*'"), "mtu 1450");
    let staged = node
        .host
        .sh(&format!("cd /var/lib/hostlane/pods/{}; stat -c %a .; stat -c %h libhostlane.so", pod.id()));
    assert_eq!(staged, "755\n2");
    for doorbell in ["10.244.9.9", "fd00:244:9::9"] {
        assert!(
            pod.host
                .sh(&format!("ip route get {doorbell} mark {}", hostlane_wire::DOORBELL_MARK))
                .starts_with("local")
        );
    }
    assert_eq!(check(&node, &pod), Ok(Value::Null));

    for _ in 0..2 {
        assert_eq!(node.call("DEL", &pod, json!({})), Ok(Value::Null));
        assert_eq!(traces(&node), "");
    }
    assert_error(check(&node, &pod), 3, "no address");
    let again = Pod { result: node.call("ADD", &pod, json!({})).unwrap(), ..pod };
    assert_eq!(again.address(Family::V4).to_string(), "10.244.0.2");
}

#[test]
fn each_version_gets_its_own_result_after_the_previous_plugins() {
    let node = node();
    let previous =
        json!({"interfaces": [{"name": "lo"}], "ips": [{"address": "127.0.0.1/8", "interface": 0}]});
    for (version, family, mtu) in [
        ("0.4.0", json!("4"), json!(null)),
        ("1.0.0", json!(null), json!(null)),
        ("1.1.0", json!(null), json!(1450)),
    ] {
        let pod = node.schedule(version);
        let result = node.call("ADD", &pod, json!({"cniVersion": version, "prevResult": previous})).unwrap();
        assert_eq!((&result["cniVersion"], &result["ips"][0]), (&json!(version), &previous["ips"][0]));
        assert_eq!((&result["ips"][1]["interface"], &result["ips"][1]["version"]), (&json!(2), &family));
        assert_eq!(result["interfaces"][2]["mtu"], mtu);
        let answer = node.call("VERSION", &pod, json!({"cniVersion": version}));
        assert_eq!(
            answer,
            Ok(json!({"cniVersion": version, "supportedVersions": ["0.4.0", "1.0.0", "1.1.0"]}))
        );
    }
}

#[test]
fn a_refused_add_leaves_nothing_and_del_follows_it() {
    let node = node();
    let pod = node.schedule("refused");
    assert_error(node.call("ADD", &pod, json!({})), 11, "the test says no");
    assert_error(node.call("ADD", &pod, json!({"mtu": 0})), 7, "mtu");
    for netns in ["/run/absent", "/dev/null", "/proc/self/ns/pid", &node.host.path()] {
        assert_error(finish(node.spawn("ADD", "a", netns, json!({}))), 4, "CNI_NETNS");
    }
    assert_eq!(traces(&node), "");
    assert_eq!(pod.host.sh("ip -br link | cut -d' ' -f1"), "lo");
    assert_eq!(node.call("DEL", &pod, json!({})), Ok(Value::Null));
}

#[test]
fn del_works_without_a_namespace_and_without_a_router() {
    let mut node = node();
    let (kept, gone) = (node.pod("kept"), node.pod("gone"));
    node.router = None;
    drop(gone);
    for name in ["kept", "gone", "never-added"] {
        assert_eq!(finish(node.spawn("DEL", name, "", json!({}))), Ok(Value::Null));
    }
    assert_eq!(node.host.sh(&format!("ls {RECORDS}; ls /var/lib/hostlane/pods")), "");
    assert_eq!(kept.host.sh("ip -br link | cut -d' ' -f1"), "lo");
}

#[test]
fn add_waits_for_the_router_and_for_its_knowledge_of_the_pod() {
    let mut node = node();
    let pod = node.schedule("early");
    node.router = None;
    node.state.edit(|it| it.view.pods.clear());
    let mut add = node.spawn("ADD", "early", &pod.host.path(), json!({}));
    eventually("the pod is staged", || traces(&node).contains("pods/"));
    node.start_router(&[]);
    node.sync();
    assert!(add.try_wait().unwrap().is_none());
    node.state.edit(|it| it.view.pods.insert("early".into(), LocalPod::default()));
    assert_eq!(check(&node, &Pod { result: finish(add).unwrap(), ..pod }), Ok(Value::Null));
}

#[test]
fn simultaneous_adds_fill_the_range_without_sharing_an_address() {
    let node = node();
    let pods: Vec<_> = (0..34).map(|index| node.schedule(&format!("p{index}"))).collect();
    let small = || json!({"ranges": ["fd00:244::/64", "10.244.0.0/27"]});
    let adds: Vec<_> =
        pods.iter().map(|pod| node.spawn("ADD", &pod.name, &pod.host.path(), small())).collect();
    let (added, refused): (Vec<_>, Vec<_>) =
        pods.iter().zip(adds.into_iter().map(finish)).partition(|(_, add)| add.is_ok());
    let addresses = added.iter().flat_map(|(_, add)| add.as_ref().unwrap()["ips"].as_array().unwrap());
    assert_eq!(addresses.map(|ip| ip["address"].to_string()).collect::<HashSet<_>>().len(), 2 * 30);
    assert_eq!(node.host.sh(&format!("ls {RECORDS} | wc -l")), "30");
    refused.iter().for_each(|(_, add)| assert_error(add.clone(), 100, "10.244.0.0/27"));

    node.call("DEL", added[7].0, json!({})).unwrap();
    assert_eq!(
        node.call("ADD", refused[0].0, small()).unwrap()["ips"][1],
        added[7].1.as_ref().unwrap()["ips"][1]
    );
}

#[test]
fn add_does_not_touch_an_interface_that_exists() {
    let node = node();
    let (pod, other) = (node.pod("a"), node.schedule("b"));
    assert_error(node.call("ADD", &pod, json!({})), 101, "eth0 already exists");
    assert_error(finish(node.spawn("ADD", "b", &pod.host.path(), json!({}))), 101, "eth0 already exists");
    assert_error(finish(node.spawn("ADD", "a", &other.host.path(), json!({}))), 101, "another namespace");
    assert_eq!(check(&node, &pod), Ok(Value::Null));
}

#[test]
fn check_notices_each_kind_of_damage() {
    let node = node();
    let damages = [
        ("ip link del eth0", "down or gone"),
        ("ip link set eth0 down", "down or gone"),
        ("ip link set eth0 address 02:00:00:00:00:09", "MAC"),
        ("ip -6 addr flush dev eth0 scope global", "lost the address fd00"),
    ];
    for (index, (damage, warning)) in damages.into_iter().enumerate() {
        let pod = node.pod(&format!("p{index}"));
        pod.host.sh(damage);
        assert_error(check(&node, &pod), 103, warning);
    }
    let pod = node.pod("last");
    assert_error(node.call("CHECK", &pod, json!({"prevResult": {}})), 103, "prevResult");
}

#[test]
fn check_passes_a_pod_with_routes_of_its_own_while_the_router_is_away() {
    let mut node = node();
    let pod = node.pod("vpn");
    pod.host.sh("ip route del default; ip -6 route del default");
    node.router = None;
    assert_eq!(check(&node, &pod), Ok(Value::Null));
}

#[test]
fn status_outlasts_a_restart_of_the_router_but_not_a_reboot() {
    let mut node = node();
    node.router = None;
    assert_eq!(finish(node.spawn("STATUS", "", "", json!({}))), Ok(Value::Null));
    node.host.sh("rm -r /run/hostlane");
    assert_error(finish(node.spawn("STATUS", "", "", json!({}))), 50, "hostlane-router");
}

#[test]
fn gc_removes_what_the_runtime_does_not_list() {
    let node = node();
    let kept = node.pod("kept");
    let before = traces(&node);
    let _leaked = node.pod("leaked");
    let valid = json!({"cni.dev/valid-attachments": [{"containerID": "kept", "ifname": "eth0"}]});
    assert_eq!(finish(node.spawn("GC", "", "", valid)), Ok(Value::Null));
    assert_eq!((traces(&node), check(&node, &kept)), (before, Ok(Value::Null)));
}

/// A node with room for two pods, and both of them.
fn full_node() -> (Node, [Pod; 2]) {
    let mut node = node();
    node.config["ranges"] = json!(["10.244.0.0/30"]);
    let pods = ["a", "b"].map(|name| node.pod(name));
    (node, pods)
}

#[test]
fn addresses_come_back_after_a_reboot_without_del_or_gc() {
    let (node, pods) = full_node();
    pods.iter().for_each(|pod| drop(pod.host.sh("ip link del eth0")));
    node.host.sh(&format!(r#"sed -i 's/"bootId":"/&earlier/' {RECORDS}/*"#));
    node.change(|state| state.sandboxes.clear());
    node.call("DEL", &node.pod("c"), json!({})).unwrap();
    assert_eq!(traces(&node), "");
}

#[test]
fn a_corrupt_record_keeps_its_address_until_its_pod_is_gone() {
    let (node, [a, b]) = full_node();
    node.host.sh(&format!("truncate -s 20 {RECORDS}/{}.json", a.id()));
    assert_error(check(&node, &a), 5, "corrupt");
    assert_error(node.call("ADD", &node.schedule("c"), json!({})), 100, "in use");
    a.host.sh("ip link del eth0");
    assert_eq!(node.pod("c").address(Family::V4), a.address(Family::V4));
    assert_eq!(check(&node, &b), Ok(Value::Null));
}

#[test]
fn a_deleted_record_keeps_its_address_too() {
    let (node, _pods) = full_node();
    node.host.sh(&format!("rm -r {RECORDS}"));
    assert_error(node.call("ADD", &node.schedule("c"), json!({})), 100, "in use");
}

#[test]
fn the_files_of_the_released_version_keep_their_meaning() {
    let node = crate::cluster::Cluster::new(2).nodes.remove(1);
    let released = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/released");
    node.host.sh(&format!(
        r#"mkdir -p {RECORDS}; cp {released}/records/* {RECORDS}; cp {released}/recent.v1.json {RECORDS}/..
           sed -i "s/\"bootId\":\"[^\"]*/\"bootId\":\"$(cat /proc/sys/kernel/random/boot_id)/" {RECORDS}/*"#
    ));
    let path = node.host.sh(&format!("ls {RECORDS}/*"));
    let text = node.host.sh(&format!("cat {path}"));
    let record: Sandbox = serde_json::from_str(&text).unwrap();
    assert_eq!(
        (serde_json::to_string(&record).unwrap(), format!("{RECORDS}/{}.json", record.id())),
        (text, path)
    );
    assert_eq!((record.version, record.id().link()), (Sandbox::VERSION, "hlvf2e3390a7908".into()));

    // The configuration is the released one's, its cursor is at .3, and its record holds .1.
    let list: Value =
        serde_json::from_str(&node.host.sh(&format!("cat {released}/10-hostlane.conflist"))).unwrap();
    let add = |name, fields| {
        let pod = node.schedule(name);
        (node.call("ADD", &pod, fields).unwrap()["ips"][0]["address"].clone(), pod)
    };
    assert_eq!(add("next", list["plugins"][0].clone()).0, "10.244.1.4/32");
    assert_eq!(add("wrapped", json!({"ranges": ["10.244.1.0/30"]})).0, "10.244.1.2/32");
    finish(node.spawn("DEL", &record.container_id, "", json!({}))).unwrap();
    assert!(!node.host.sh(&format!("ls {RECORDS}")).contains(&record.id().to_string()));
}

#[test]
fn a_full_disk_fails_add_clearly_and_lets_del_through() {
    let node = node();
    let (kept, leaving) = (node.pod("kept"), node.pod("leaving"));
    let before = traces(&node);
    node.host.sh("head -c 8M /dev/zero >/var/lib/ballast || true");
    assert_error(node.call("ADD", &node.schedule("late"), json!({})), 5, "No space left");
    assert_eq!(traces(&node), before);
    assert_eq!(node.call("DEL", &leaving, json!({})), Ok(Value::Null));
    assert_eq!(check(&node, &kept), Ok(Value::Null));
}

#[test]
fn del_cleans_up_after_an_add_or_del_that_was_killed_at_any_point() {
    let node = node();
    let (bystander, pod) = (node.pod("bystander"), node.schedule("victim"));
    let before = traces(&node);
    let kill_after = |command, delay| {
        let (mut plugin, start) =
            (node.spawn(command, "victim", &pod.host.path(), json!({})), Instant::now());
        while start.elapsed() < delay && plugin.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_micros(50));
        }
        plugin.kill().unwrap();
        plugin.wait().unwrap().success()
    };
    let (mut delay, mut unfinished) = (Duration::from_micros(100), 0);
    while !kill_after("ADD", delay) {
        unfinished += usize::from(traces(&node) != before);
        kill_after("DEL", delay);
        assert_eq!(node.call("DEL", &pod, json!({})), Ok(Value::Null));
        assert_eq!(traces(&node), before, "killed after {delay:?}");
        delay = delay.mul_f32(1.15);
    }
    assert!(unfinished > 0, "no ADD was caught half-way");
    assert_eq!(check(&node, &bystander), Ok(Value::Null));
}
