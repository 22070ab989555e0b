//! Whose address is whose: by the node's report first, and by pod status otherwise.

use hostlane_controller::cluster::Report;
use hostlane_controller::hub::StreamId;
use hostlane_model::address::NodeIp;
use serde_json::{Value, json};

use crate::world::*;

const ADDRESS: &str = "10.0.1.5";

/// `x/server` on n0 admits only pods labelled `pod=friend`.
fn guarded() -> World {
    let mut world = World::new();
    let rules = json!({"podSelector": matching("pod", "server"), "ingress": [{"from": [{"podSelector": matching("pod", "friend")}]}]});
    world.apply([pod("x/server", "10.0.0.1"), policy("x/policy", rules)]);
    world
}

fn starting(name: &str) -> Value {
    pod(name, ADDRESS).with("status", json!({}))
}

fn report(world: &mut World, node: &str, sandboxes: &[(&str, &str)]) -> StreamId {
    let stream = world.hub.open_reports(node);
    let sandboxes = sandboxes.iter().map(|(uid, address)| (uid.to_string(), vec![ip(address)])).collect();
    assert!(world.hub.report(node, stream, Some(Report { sandboxes, ..Report::default() })));
    world.settle();
    stream
}

#[test]
fn a_reported_pod_is_in_other_nodes_groups_before_its_status_says_so() {
    let mut world = guarded();
    report(&mut world, "n1", &[("x/friend", ADDRESS)]);
    assert!(!world.admits("x/server", ADDRESS), "the pod is not known yet");
    world.apply([starting("x/friend")]);
    assert!(world.admits("x/server", ADDRESS));
    assert_eq!(world.hub.cluster().pod_at(ip(ADDRESS)).unwrap().0.to_string(), "x/friend");
}

#[test]
fn a_reused_address_inherits_nothing_even_after_the_router_falls_silent() {
    let mut world = guarded();
    world.apply([pod("x/friend", ADDRESS), starting("x/stranger")]);
    assert!(world.admits("x/server", ADDRESS));
    let stream = report(&mut world, "n1", &[("x/stranger", ADDRESS)]);
    assert!(!world.admits("x/server", ADDRESS));
    world.hub.report("n1", stream, None);
    assert!(world.settle().is_empty());
}

#[test]
fn status_counts_again_once_the_router_falls_silent() {
    let mut world = guarded();
    let stream = report(&mut world, "n1", &[]);
    world.apply([pod("x/friend", ADDRESS)]);
    assert!(!world.admits("x/server", ADDRESS));
    world.hub.report("n1", stream, None);
    world.settle();
    assert!(world.admits("x/server", ADDRESS));
}

#[test]
fn the_end_of_a_superseded_stream_changes_nothing() {
    let mut world = guarded();
    world.apply([pod("x/friend", ADDRESS)]);
    let earlier = report(&mut world, "n1", &[("x/friend", ADDRESS)]);
    report(&mut world, "n1", &[]);
    assert!(!world.hub.report("n1", earlier, None));
    world.settle();
    assert!(!world.admits("x/server", ADDRESS));
}

#[test]
fn a_router_speaks_neither_for_another_nodes_pods_nor_for_its_addresses() {
    let mut world = guarded();
    world.apply([starting("x/friend")]);
    report(&mut world, "n2", &[("x/friend", "10.0.2.5")]);
    assert!(!world.admits("x/server", "10.0.2.5"));
    report(&mut world, "n1", &[("x/friend", "10.0.2.5")]);
    assert!(!world.admits("x/server", "10.0.2.5"));
}

#[test]
fn a_finished_pods_address_is_nobodys() {
    let mut world = guarded();
    world.apply([pod("x/friend", ADDRESS).with("status.phase", json!("Failed"))]);
    assert!(!world.admits("x/server", ADDRESS));
}

fn mirror(name: &str, of: &str, created: &str) -> Value {
    pod(name, "10.0.0.9")
        .with("metadata.annotations", json!({"kubernetes.io/config.mirror": of}))
        .with("metadata.creationTimestamp", json!(created))
}

#[test]
fn a_static_pod_goes_by_the_uid_that_the_runtime_knows() {
    let mut world = guarded();
    world.apply([mirror("x/static-n0", "5f3a", "2025-01-01T00:00:00Z")]);
    assert_eq!(world.pod("5f3a").name, "static-n0");
    assert!(world.find("x/static-n0").is_none());
}

#[test]
fn a_static_pod_outlives_its_mirror_and_ends_with_its_sandbox() {
    let (mut world, first) = (guarded(), mirror("x/static-n0", "5f3a", "2025-01-01T00:00:00Z"));
    world.apply([first.clone()]);
    report(&mut world, "n0", &[("5f3a", "10.0.0.9"), ("x/server", "10.0.0.1")]);
    assert!(world.delete(first.clone()).is_empty());
    let second = first.with("metadata.uid", json!("second"));
    world.apply([second.clone()]);
    world.delete(second);
    assert_eq!(world.pod("5f3a").name, "static-n0");
    report(&mut world, "n0", &[("x/server", "10.0.0.1")]);
    assert!(world.find("5f3a").is_none());
    world.delete(pod("x/server", "10.0.0.1"));
    assert!(world.find("x/server").is_none());
}

#[test]
fn a_forged_mirror_does_not_take_another_pods_place() {
    let mut world = guarded();
    let genuine = mirror("x/static-n0", "5f3a", "2025-01-01T00:00:00Z");
    world.apply([
        mirror("y/a", "x/server", "2020-01-01T00:00:00Z"),
        mirror("x/b", "5f3a", "2025-06-01T00:00:00Z"),
        genuine,
    ]);
    assert_eq!([&world.pod("x/server").name, &world.pod("5f3a").name], ["server", "static-n0"]);
    assert!(world.delete(mirror("y/a", "x/server", "2020-01-01T00:00:00Z")).is_empty());
}

#[test]
fn a_node_has_one_tunnel_address_per_family_and_the_rest_are_noted() {
    let listed = [
        ("ExternalIP", "203.0.113.1"),
        ("Hostname", "n0"),
        ("InternalIP", "fd::1"),
        ("InternalIP", "192.0.2.1"),
        ("InternalIP", "192.0.2.2"),
    ];
    let mut world = World::new();
    world.apply([node(0)
        .with("status.addresses", json!(listed.map(|(kind, at)| json!({"type": kind, "address": at}))))]);
    let seen = &world.routers["n1"].view.nodes["n0"];
    assert_eq!(seen.addresses, ["fd::1", "192.0.2.1"].map(ip).map(NodeIp));
    assert_eq!(seen.other_addresses, ["192.0.2.2", "203.0.113.1"].map(ip).map(NodeIp));
}

#[test]
fn an_addon_tells_every_router_where_an_address_is_and_when_to_doubt_the_base() {
    let mut world = World::new();
    world.hub.change(|cluster| *cluster = std::mem::take(cluster).into_addon());
    let (outside_cidrs, everywhere) = ("192.168.7.7", |node: Option<&str>| vec![node.map(String::from); 3]);
    let places = |world: &World| {
        let views = world.routers.values().map(|router| &router.view);
        Vec::from_iter(views.map(|view| view.addresses.get(&ip(outside_cidrs)).map(ToString::to_string)))
    };
    let revision = |world: &World| world.routers["n0"].view.base_revision;
    world.apply([starting("x/friend")]);
    report(&mut world, "n2", &[("x/friend", outside_cidrs)]);
    assert_eq!(places(&world), everywhere(None), "the pod is another node's");
    report(&mut world, "n1", &[("x/friend", outside_cidrs)]);
    world.connect("n0");
    assert_eq!((places(&world), revision(&world)), (everywhere(Some("n1")), 0));

    let mut relabelled = starting("x/friend");
    relabelled["metadata"]["labels"]["new"] = json!("label");
    world.apply([relabelled.clone()]);
    world.apply([policy("y/policy", json!({"podSelector": {}}))]);
    assert_eq!((places(&world), revision(&world)), (everywhere(Some("n1")), 2));
    world.delete(relabelled);
    assert_eq!(places(&world), everywhere(None));
}
