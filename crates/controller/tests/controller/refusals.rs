//! Objects that are huge, or cannot be read, harm only their own pods, fail closed, and are named.

use hostlane_controller::cluster::Size;
use hostlane_controller::objects::MAX_LABELS;
use hostlane_model::policy::Direction::Egress;
use hostlane_model::policy::Protocol::Tcp;
use hostlane_model::reason::Reason;
use serde_json::{Map, Value, json};

use crate::services::slice;
use crate::world::*;

const XA: &str = "10.0.0.1";
const XB: &str = "10.0.0.2";
const YA: &str = "10.0.0.3";

fn populated() -> World {
    let mut world = World::new();
    world.apply([pod("x/a", XA), pod("x/b", XB), pod("y/a", YA)]);
    world
}

fn many(count: usize, item: impl Fn(usize) -> Value) -> Value {
    (0..count).map(item).collect()
}

/// Selects `x/a`, and would admit everyone by its last rule.
fn welcoming(name: &str, mut rules: Value) -> Value {
    rules.as_array_mut().unwrap().push(json!({}));
    policy(name, json!({"podSelector": matching("pod", "a"), "policyTypes": ["Ingress"], "ingress": rules}))
}

/// Whether each of the three pods admits a stranger.
fn open(world: &World) -> [bool; 3] {
    ["x/a", "x/b", "y/a"].map(|uid| world.admits(uid, "198.51.100.1"))
}

#[track_caller]
fn assert_refused(world: &mut World, name: &str, words: &str) {
    let warnings = world.warnings();
    assert!(
        matches!(&warnings[..], [only] if only.starts_with(name) && only.contains(words)),
        "{warnings:?}"
    );
    assert_eq!(world.hub.cluster().refused(), 1);
}

#[test]
fn peers_and_named_ports_make_one_group_each_and_not_one_per_pair() {
    let mut world = populated();
    let ports = json!([{"name": "p7", "containerPort": 80}, {"name": "other", "containerPort": 81}]);
    let rule = json!({
        "to": many(400, |n| json!({"podSelector": matching("app", &format!("a{n}"))})),
        "ports": many(400, |n| json!({"port": format!("p{n}")})),
    });
    world.apply([
        pod("x/b", XB)
            .with("metadata.labels.app", json!("a399"))
            .with("spec.containers", json!([{"ports": ports}])),
        policy("x/wide", json!({"egress": [rule]})),
    ]);
    assert_eq!(world.routers["n0"].view.groups.len(), 2);
    assert_eq!([80, 81].map(|port| world.allows("x/a", Egress, XB, Tcp, port)), [true, false]);
}

#[test]
fn a_policy_holds_at_each_limit_and_past_it_isolates_only_its_own_pods() {
    let Size { rules, terms, numbers, named_ports } = Size::MAX_POLICY;
    let values = |count| json!({"matchExpressions": [{"key": "k", "operator": "In", "values": many(count, |n| json!(n.to_string()))}]});
    let holes = |count| json!({"cidr": "10.0.0.0/8", "except": many(count, |_| json!("10.1.0.0/16"))});
    let shapes: [(&str, &dyn Fn(usize) -> Value); 5] = [
        ("250 rules", &|more| many(rules - 1 + more, |_| json!({}))),
        ("10000 selectors", &|more| json!([{"from": [{"podSelector": values(terms - 5 + more)}]}])),
        ("10000 numbered", &|more| json!([{"ports": many(numbers + more, |n| json!({"port": n + 1}))}])),
        ("CIDRs", &|more| json!([{"from": [{"ipBlock": holes(numbers - 1 + more)}]}])),
        (
            "500 named",
            &|more| json!([{"ports": many(named_ports + more, |n| json!({"port": format!("p{n}")}))}]),
        ),
    ];
    for (limit, shape) in shapes {
        let mut world = populated();
        for _ in 0..2 {
            world.apply([welcoming("x/big", shape(1))]);
        }
        assert_eq!(open(&world), [false, true, true], "past {limit}");
        assert!(world.allows("x/a", Egress, YA, Tcp, 80));
        assert_refused(&mut world, "x/big", limit);
        world.apply([welcoming("x/big", shape(0))]);
        assert_eq!((open(&world), world.hub.cluster().refused()), ([true; 3], 0), "at {limit}");
    }
}

fn created(policy: Value, second: usize) -> Value {
    policy.with(
        "metadata.creationTimestamp",
        json!(format!("2025-01-01T00:{:02}:{:02}Z", second / 60, second % 60)),
    )
}

#[test]
fn a_namespaces_room_goes_to_its_oldest_policies_in_whatever_order_they_arrive() {
    let mut world = populated();
    let rules = many(Size::MAX_POLICY.rules, |_| json!({}));
    let filler = |n| {
        created(
            policy(&format!("x/z{n}"), json!({"podSelector": matching("pod", "none"), "ingress": rules})),
            n,
        )
    };
    world.apply([created(welcoming("x/new", json!([])), 100), welcoming("y/new", json!([]))]);
    world.apply((0..Size::MAX_NAMESPACE.rules / Size::MAX_POLICY.rules).map(filler));
    assert_eq!(open(&world), [false, true, true]);
    assert_refused(&mut world, "x/new", "more than 5000 rules");
    world.delete(filler(0));
    assert_eq!((open(&world), world.hub.cluster().refused()), ([true; 3], 0));
}

#[test]
fn past_two_thousand_policies_one_isolates_the_namespace_for_all_that_follow() {
    let mut world = populated();
    let unrelated =
        |n| created(policy(&format!("x/p{n}"), json!({"podSelector": matching("pod", "none")})), n);
    world.apply((0..2000).map(unrelated));
    assert_eq!(open(&world), [true; 3]);
    world.apply((2000..2100).map(|n| created(welcoming(&format!("x/p{n}"), json!([])), n)));
    assert_eq!((open(&world), world.pod("x/a").policies.len()), ([false, false, true], 1));
    assert!(matches!(&world.warnings()[..], [only] if only.starts_with("x/p2000: ")));
    assert_eq!(world.hub.cluster().refused(), 100);
}

#[test]
fn fields_that_are_of_no_concern_may_hold_anything() {
    let (mut world, far) = (populated(), json!("9999-12-31T23:59:59Z"));
    let nested = (0..500).fold(json!({}), |inner, _| json!({"f:a": inner}));
    let objects = [
        node(0).with("spec.taints", json!([{"timeAdded": far}])),
        namespace("x").with("status.conditions", json!([{"lastTransitionTime": far}])),
        pod("x/a", XA).with("status.startTime", far.clone()).with("spec.volumes", json!(7)),
        policy("x/deny", json!({"podSelector": matching("pod", "a")})),
    ];
    world.apply(
        objects.map(|it| it.with("metadata.managedFields", json!([{"time": far, "fieldsV1": nested}]))),
    );
    assert_eq!((open(&world), world.warnings()), ([false, true, true], vec![]));
}

#[test]
fn an_unreadable_policy_isolates_its_pods_or_else_its_namespace() {
    for (field, expected) in [
        ("spec.ingress", [false, true, true]),
        ("spec.podSelector", [false, false, true]),
        ("spec", [false, false, true]),
    ] {
        let mut world = populated();
        world.apply([welcoming("x/odd", json!([])).with(field, json!("odd"))]);
        assert_eq!(open(&world), expected, "{field}");
        assert_refused(&mut world, "x/odd", "cannot read it");
        world.delete(policy("x/odd", json!(null)));
        assert_eq!((open(&world), world.hub.cluster().refused()), ([true; 3], 0));
    }
}

#[test]
fn a_pod_or_namespace_that_is_refused_loses_its_network_and_no_other_does() {
    let labels: Map<_, _> = (0..=MAX_LABELS).map(|n| (n.to_string(), json!(""))).collect();
    let ports = many(501, |n| json!({"name": format!("p{n}"), "containerPort": n + 1}));
    for (object, name, words, survivors) in [
        (pod("x/a", XA).with("metadata.labels", json!(labels)), "x/a", "1000 labels", 2),
        (pod("x/a", XA).with("spec.containers", json!([{"ports": ports}])), "x/a", "500 named ports", 2),
        (pod("x/a", XA).with("spec.hostNetwork", json!("odd")), "x/a", "cannot read it", 2),
        (namespace("x").with("metadata.labels", json!(labels)), "/x", "1000 labels", 1),
    ] {
        let mut world = populated();
        world.apply([object]);
        assert!(world.find("x/a").is_none() && world.find("y/a").is_some());
        assert_eq!(world.routers["n0"].view.pods.len(), survivors);
        assert_refused(&mut world, name, words);
    }
}

#[test]
fn a_service_that_is_too_large_or_partly_unreadable_is_left_to_kube_proxy() {
    let service = |ports| {
        let ports = many(
            ports,
            |n| json!({"name": if n == 0 { String::new() } else { format!("p{n}") }, "port": 80 + n}),
        );
        object("Service", "x/web").with("spec", json!({"clusterIPs": ["10.96.0.1"], "ports": ports}))
    };
    let backends = |name, count| {
        slice(name, "web", 80, (0..count).map(|n| json!({"addresses": [format!("10.0.1.{n}")]})).collect())
    };
    let ineligible = Some(Err(Reason::ServiceFeature));
    for (object, name, words, expected) in [
        (service(1001), "x/web", "1000 ports", None),
        (service(1000), "x/web", "ports times its endpoints", ineligible.clone()),
        (backends("x/web-2", 1).with("endpoints", json!("odd")), "x/web-2", "cannot read it", ineligible),
    ] {
        let mut world = populated();
        world.uses("n0", &["10.96.0.1:80"]);
        world.apply([service(1), backends("x/web-1", 100), object]);
        let frontend = world.routers["n0"].view.services.get(&"10.96.0.1:80".parse().unwrap());
        assert_eq!(frontend.map(|port| port.backends.clone()), expected, "{words}");
        assert_refused(&mut world, name, words);
    }
}
