//! Annotations, and what in a pod's spec keeps it on the overlay.

use hostlane_controller::annotations::Mode;
use hostlane_model::limits::Limits;
use hostlane_model::reason::Reason;
use serde_json::{Value, json};

use crate::world::*;

fn subject() -> Value {
    pod("x/a", "10.0.0.1")
}

fn annotated(object: Value, key: &str, value: Option<&str>) -> Value {
    object.with("metadata.annotations", json!(value.map(|value| json!({key: value}))))
}

fn ineligible(path: &str, value: Value) -> Option<Reason> {
    let mut world = World::new();
    world.apply([subject().with(path, value)]);
    world.pod("x/a").ineligible
}

#[test]
fn the_mode_is_the_pods_or_else_the_namespaces_or_else_the_default() {
    let (opted_out, invalid) = (Some(Reason::OptedOut), Some(Reason::InvalidAnnotation));
    for (own, inherited, default, expected) in [
        (None, None, Mode::Lane, None),
        (None, None, Mode::Overlay, opted_out),
        (None, Some("lane"), Mode::Overlay, None),
        (None, Some(" OverLay\n"), Mode::Lane, opted_out),
        (Some("LANE "), Some("overlay"), Mode::Overlay, None),
        (Some("overlay"), Some("lane"), Mode::Lane, opted_out),
        (Some("fast"), Some("lane"), Mode::Lane, invalid),
        (None, Some(""), Mode::Lane, invalid),
        (Some("lane"), Some("fast"), Mode::Lane, None),
    ] {
        let mut world = World::empty(default);
        world.connect("n0");
        world.apply([namespace("x"), annotated(subject(), "hostlane.io/mode", own)]);
        world.apply([annotated(namespace("x"), "hostlane.io/mode", inherited)]);
        assert_eq!(world.pod("x/a").ineligible, expected, "{own:?} over {inherited:?} over {default:?}");
    }
}

#[test]
fn an_unknown_value_is_complained_of_once_with_the_valid_ones() {
    let mut world = World::new();
    let pod = annotated(subject(), "hostlane.io/mode", Some("fast"));
    world.apply([pod.clone()]);
    world.apply([pod.with("metadata.labels.changed", json!("yes"))]);
    let expected =
        "x/a: hostlane.io/mode is \"fast\": the valid values are lane and overlay. Pods stay on the overlay.";
    assert_eq!(world.warnings(), [expected]);
    assert_eq!(world.pod("x/a").ineligible, Some(Reason::InvalidAnnotation));
}

#[test]
fn a_misspelt_key_is_complained_of_and_changes_nothing() {
    let mut world = World::new();
    world.apply([annotated(subject(), "hostlane.io/mdoe", Some("overlay"))]);
    assert!(world.warnings()[0].starts_with("x/a: \"hostlane.io/mdoe\" is ignored"));
    assert_eq!(world.pod("x/a").ineligible, None);
}

#[test]
fn limits_merge_field_by_field() {
    let mut world = World::new();
    let inherited = json!({"kubernetes.io/egress-bandwidth": "1G", "kubernetes.io/ingress-bandwidth": "2Mi"});
    let own = json!({"kubernetes.io/egress-bandwidth": " 1.5M", "hostlane.io/connection-bandwidth": "1e6", "hostlane.io/dscp": "cs1", "hostlane.io/max-connections": "0"});
    world.apply([
        namespace("x").with("metadata.annotations", inherited),
        subject().with("metadata.annotations", own),
    ]);
    let limits = Limits {
        egress_bandwidth: Some(1_500_000),
        ingress_bandwidth: Some(2 << 20),
        connection_bandwidth: Some(1_000_000),
        dscp: Some(8),
        max_connections: Some(0),
    };
    assert_eq!(world.pod("x/a").limits, limits);
}

/// The API server refuses these, unless they are older than hostlane's admission policy.
#[test]
fn a_bad_limit_is_complained_of_and_leaves_the_namespaces_in_force() {
    let mut world = World::new();
    let limited = |object, value| annotated(object, "kubernetes.io/egress-bandwidth", Some(value));
    world.apply([limited(namespace("x"), "10M")]);
    for bad in ["fast", "10m", "-1M", "2P", "1e99"] {
        world.apply([limited(subject(), bad)]);
        assert_eq!(world.pod("x/a").limits.egress_bandwidth, Some(10_000_000));
        assert!(world.warnings()[0].contains(bad));
    }
    assert_eq!(world.pod("x/a").ineligible, None);
}

#[test]
fn only_allowed_namespaces_raise_their_priority() {
    let mut world = World::new();
    let marked = |name, class| annotated(pod(name, "10.0.0.1"), "hostlane.io/dscp", Some(class));
    world.apply([
        marked("x/a", "EF"),
        marked("x/b", "LE"),
        marked("y/a", "EF"),
        marked("y/b", "af21"),
        marked("y/c", "64"),
    ]);
    let marks = ["x/a", "x/b", "y/a", "y/b", "y/c"].map(|uid| world.pod(uid).limits.dscp);
    assert_eq!(marks, [None, Some(1), Some(46), Some(18), None]);
    assert_eq!(world.warnings().len(), 2);
}

#[test]
fn power_over_the_network_in_any_container_holds_a_pod_back() {
    let adding = |capability| json!({"capabilities": {"add": [capability]}});
    for field in ["spec.containers", "spec.initContainers", "spec.ephemeralContainers"] {
        let verdict = |context| ineligible(field, json!([{"name": "one", "securityContext": context}]));
        for context in
            [json!({"privileged": true}), adding("NET_ADMIN"), adding("cap_sys_admin"), adding("ALL")]
        {
            assert_eq!(verdict(context), Some(Reason::Privileged), "in {field}");
        }
        assert_eq!(verdict(adding("NET_RAW")), None);
    }
}

#[test]
fn a_runtime_class_not_known_to_be_native_holds_a_pod_back() {
    assert_eq!(ineligible("spec.runtimeClassName", json!("gvisor")), Some(Reason::SandboxedRuntime));
    assert_eq!(ineligible("spec.runtimeClassName", json!("runc")), None);
}

#[test]
fn a_sysctl_that_a_host_socket_would_not_follow_holds_a_pod_back() {
    let verdict = |name| ineligible("spec.securityContext.sysctls", json!([{"name": name, "value": "1"}]));
    assert_eq!(["net.ipv4.tcp_rmem", "net/ipv4/ip_local_port_range"].map(verdict), [Some(Reason::Sysctl); 2]);
    assert_eq!(
        ["net.ipv4.tcp_keepalive_time", "net/core/somaxconn", "kernel.shm_rmid_forced"].map(verdict),
        [None; 3]
    );
}

#[test]
fn a_ceiling_holds_whatever_the_pod_asks_for_and_leaves_it_free_below() {
    let [ceiling, limit] = ["hostlane.io/max-egress-bandwidth", "kubernetes.io/egress-bandwidth"];
    for (own, expected) in [
        (json!({}), 10),
        (
            json!({limit: "1P", ceiling: "1P", "hostlane.io/mode": "lane", "hostlane.io/allow-lane": "true"}),
            10,
        ),
        (json!({limit: "bad", ceiling: "bad", "hostlane.io/allow-lane": "bad"}), 10),
        (json!({limit: "3M"}), 3),
        (json!({limit: "30M", ceiling: "2M"}), 2),
    ] {
        let mut world = World::new();
        let ceilings = json!({ceiling: "10M", "hostlane.io/max-ingress-bandwidth": "5M", "hostlane.io/allow-lane": " False"});
        world.apply([
            namespace("x").with("metadata.annotations", ceilings),
            subject().with("metadata.annotations", own),
        ]);
        let pod = world.pod("x/a");
        assert_eq!(
            (pod.limits.egress_bandwidth, pod.limits.ingress_bandwidth, pod.ineligible),
            (Some(expected * 1_000_000), Some(5_000_000), Some(Reason::Forbidden))
        );
    }
    let mut world = World::new();
    world.apply([
        annotated(namespace("x"), "hostlane.io/allow-lane", Some("no")),
        annotated(subject(), "hostlane.io/mode", Some("lane")),
    ]);
    assert_eq!(world.pod("x/a").ineligible, Some(Reason::InvalidAnnotation));
}
