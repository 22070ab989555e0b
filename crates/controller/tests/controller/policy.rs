//! The corners of NetworkPolicy that implementations get wrong.

use hostlane_model::policy::Direction::{Egress, Ingress};
use hostlane_model::policy::Protocol::{Sctp, Tcp, Udp};
use hostlane_model::policy::{Attempt, Verdict, judge};
use hostlane_model::view::Change;
use serde_json::{Value, json};

use crate::world::*;

const XA: &str = "10.0.0.1";
const XB: &str = "10.0.1.2";
const YA: &str = "10.0.1.3";
const YB: &str = "10.0.2.4";
const OUTSIDE: &str = "198.51.100.1";

fn serving(name: &str, address: &str, web: u16) -> Value {
    pod(name, address)
        .with("spec.containers", json!([{"name": "main", "ports": [{"name": "web", "containerPort": web}]}]))
}

/// Pods `a` and `b` in namespaces `x` and `y`, and one policy in `x`. Port `web` is 80 at `a` and 81 at `b`.
fn under(spec: Value) -> World {
    let mut world = World::new();
    world.apply([
        serving("x/a", XA, 80),
        serving("x/b", XB, 81),
        serving("y/a", YA, 80),
        serving("y/b", YB, 81),
    ]);
    world.apply([policy("x/policy", spec)]);
    world
}

fn admitted(world: &World) -> Vec<&'static str> {
    [XB, YA, YB, OUTSIDE].into_iter().filter(|client| world.admits("x/a", client)).collect()
}

fn admitted_from(peers: Value) -> Vec<&'static str> {
    admitted(&under(json!({"ingress": [{"from": peers}]})))
}

#[test]
fn two_selectors_in_one_peer_must_both_hold_and_two_peers_either() {
    let (namespaces, pods) = (matching("ns", "y"), matching("pod", "b"));
    assert_eq!(admitted_from(json!([{"namespaceSelector": namespaces, "podSelector": pods}])), [YB]);
    assert_eq!(
        admitted_from(json!([{"namespaceSelector": namespaces}, {"podSelector": pods}])),
        [XB, YA, YB]
    );
}

#[test]
fn an_empty_namespace_selector_means_every_namespace_and_an_absent_one_the_policys_own() {
    assert_eq!(admitted_from(json!([{"podSelector": {}}])), [XB]);
    assert_eq!(admitted_from(json!([{"podSelector": {}, "namespaceSelector": {}}])), [XB, YA, YB]);
}

#[test]
fn no_rules_allow_nothing_and_an_empty_rule_everything() {
    for nothing in [json!({}), json!({"ingress": []})] {
        assert_eq!(admitted(&under(nothing)), [""; 0]);
    }
    for rule in [json!({}), json!({"from": [], "ports": []})] {
        assert_eq!(admitted(&under(json!({"ingress": [rule]}))), [XB, YA, YB, OUTSIDE]);
    }
}

#[test]
fn policy_types_default_to_ingress_and_to_egress_if_it_has_rules() {
    let isolation = |spec| {
        let world = under(spec);
        [Ingress, Egress].map(|direction| !world.allows("x/a", direction, OUTSIDE, Tcp, 1))
    };
    let rules = json!([{"ports": [{"port": 53}]}]);
    assert_eq!(isolation(json!({"egress": []})), [true, false]);
    assert_eq!(isolation(json!({"egress": rules})), [true, true]);
    assert_eq!(isolation(json!({"policyTypes": ["Egress"]})), [false, true]);
    assert_eq!(isolation(json!({"policyTypes": ["Ingress"], "egress": rules})), [true, false]);
}

#[test]
fn a_protocol_without_a_port_means_all_of_its_ports_and_sctp_is_not_tcp() {
    let world = under(json!({"ingress": [{"ports": [{"protocol": "SCTP"}]}]}));
    for port in [1, 80, 65535] {
        assert_eq!(
            [Tcp, Udp, Sctp].map(|it| world.allows("x/a", Ingress, XB, it, port)),
            [false, false, true]
        );
    }
}

#[test]
fn both_ends_of_a_port_range_are_inside() {
    let world = under(json!({"ingress": [{"ports": [{"port": 100, "endPort": 200}]}]}));
    let verdicts = [99, 100, 200, 201].map(|port| world.allows("x/a", Ingress, XB, Tcp, port));
    assert_eq!(verdicts, [false, true, true, false]);
}

#[test]
fn an_ingress_named_port_resolves_per_pod() {
    let world = under(json!({"ingress": [{"ports": [{"port": "web"}]}]}));
    let open = |server| [80, 81].map(|port| world.allows(server, Ingress, YA, Tcp, port));
    assert_eq!([open("x/a"), open("x/b")], [[true, false], [false, true]]);
    assert!(!world.allows("x/a", Ingress, YA, Udp, 80));
}

#[test]
fn an_egress_named_port_is_the_destinations() {
    for peers in [json!([]), json!([{"namespaceSelector": {}}]), json!([{"ipBlock": {"cidr": "0.0.0.0/0"}}])]
    {
        let world = under(json!({"egress": [{"to": peers, "ports": [{"port": "web"}]}]}));
        let open = |server| [80, 81].map(|port| world.allows("x/a", Egress, server, Tcp, port));
        assert_eq!([YA, YB, OUTSIDE].map(open), [[true, false], [false, true], [false, false]]);
    }
}

#[test]
fn a_sidecars_named_port_counts_and_a_plain_init_containers_does_not() {
    let mut world = under(json!({"ingress": [{"ports": [{"port": "web"}]}]}));
    for (restart, counts) in [(json!("Always"), true), (json!(null), false)] {
        let init = json!([{"name": "init", "restartPolicy": restart, "ports": [{"name": "web", "containerPort": 80}]}]);
        world.apply([pod("x/a", XA).with("spec.initContainers", init)]);
        assert_eq!(world.admits("x/a", XB), counts);
    }
}

#[test]
fn an_egress_rule_never_satisfies_ingress() {
    let world =
        under(json!({"policyTypes": ["Ingress", "Egress"], "egress": [{"to": [{"podSelector": {}}]}]}));
    assert!(world.allows("x/a", Egress, XB, Tcp, 80));
    assert!(!world.admits("x/b", XA));
}

#[test]
fn an_ip_block_matches_pods_less_its_exceptions_and_may_have_host_bits() {
    assert_eq!(
        admitted_from(json!([{"ipBlock": {"cidr": "10.0.7.7/16", "except": ["10.0.1.3/32"]}}])),
        [XB, YB]
    );
    assert_eq!(admitted_from(json!([{"ipBlock": {"cidr": "010.000.002.001/24"}}])), [YB]);
    assert_eq!(admitted_from(json!([{"ipBlock": {"cidr": "::/0"}}])), [""; 0]);
}

#[test]
fn a_cidr_means_what_it_does_to_the_api_server_however_it_is_spelt() {
    for hole in
        ["::ffff:10.0.1.0/120", "::FFFF:a00:1ff/120", "0:0:0:0:0:0ffff:010.0.01.00/0120", "10.0.0001.0/024"]
    {
        let outside = admitted_from(json!([{"ipBlock": {"cidr": "0.0.0.0/0", "except": [hole]}}]));
        assert_eq!(
            (outside, admitted_from(json!([{"ipBlock": {"cidr": hole}}]))),
            (vec![YB, OUTSIDE], vec![XB, YA]),
            "{hole}"
        );
    }
    assert_eq!(admitted_from(json!([{"ipBlock": {"cidr": "::ffff:0:0/96"}}])), [XB, YA, YB, OUTSIDE]);
    // One bit wider, it is a range of IPv6.
    assert_eq!(admitted_from(json!([{"ipBlock": {"cidr": "::ffff:0:0/95"}}])), [""; 0]);
}

#[test]
fn one_blocks_exception_does_not_cancel_another_peer() {
    let block = json!({"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8"]}});
    assert_eq!(admitted_from(json!([block, {"podSelector": {}}])), [XB, OUTSIDE]);
}

#[test]
fn what_cannot_be_read_allows_nothing() {
    let unknown = json!({"matchExpressions": [{"key": "pod", "operator": "Near"}]});
    for peer in [
        json!({}),
        json!({"ipBlock": {"cidr": "everything"}}),
        json!({"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.0.0.0/33"]}}),
        json!({"podSelector": unknown}),
    ] {
        assert_eq!(admitted_from(json!([peer])), [""; 0]);
    }
    for port in [json!({"protocol": "QUIC"}), json!({"port": 65616}), json!({"port": 81, "endPort": 80})] {
        assert_eq!(admitted(&under(json!({"ingress": [{"ports": [port]}]}))), [""; 0]);
    }
}

#[test]
fn relabelling_a_pod_or_a_namespace_is_a_policy_change() {
    let peer = json!({"namespaceSelector": matching("ns", "y"), "podSelector": matching("pod", "b")});
    let mut world = under(json!({"podSelector": matching("pod", "a"), "ingress": [{"from": [peer]}]}));
    world.apply([pod("y/a", YA).with("metadata.labels.pod", json!("b"))]);
    assert_eq!(admitted(&world), [YA, YB]);
    world.apply([namespace("y").with("metadata.labels.ns", json!("other"))]);
    assert_eq!(admitted(&world), [""; 0]);
    world.apply([pod("x/a", XA).with("metadata.labels.pod", json!("other"))]);
    assert_eq!(admitted(&world), [XB, YA, YB, OUTSIDE]);
}

#[test]
fn deleting_a_pods_last_policy_opens_it_in_one_step() {
    let mut world = under(json!({"ingress": [{"from": [{"podSelector": {}}]}]}));
    let mut feed = world.hub.subscribe("n0").unwrap().1;
    world.hub.change(|cluster| store(cluster, policy("x/policy", json!({})), false));
    let updates = std::iter::from_fn(|| feed.try_recv().ok()).count();
    assert_eq!(updates, 2, "a snapshot, and one change");
    world.connect("n0");
    let (view, _) = world.find("x/a").unwrap();
    let attempt = Attempt { direction: Ingress, peer: ip(XB), protocol: Some(Tcp), port: 80 };
    assert_eq!(judge(view, "x/a", attempt), Verdict::Open);
}

#[test]
fn a_router_hears_of_a_pod_with_its_policy_and_before_it_has_an_address() {
    let mut world = under(json!({"policyTypes": ["Ingress", "Egress"]}));
    let told = world.apply([pod("x/new", "10.0.2.9").with("status", json!({"phase": "Pending"}))]);
    assert!(matches!(told["n2"][..], [Change::Pod(_, Some(_)), Change::Policy(_, Some(_))]), "{told:?}");
    assert!(!world.allows("x/new", Egress, OUTSIDE, Tcp, 80));
}

#[test]
fn a_pod_on_the_nodes_network_is_neither_subject_nor_peer() {
    let mut world = under(json!({"ingress": [{"from": [{"podSelector": {}}]}]}));
    world.apply([pod("x/b", XB).with("spec.hostNetwork", json!(true))]);
    assert!(world.find("x/b").is_none() && !world.admits("x/a", XB));
}
