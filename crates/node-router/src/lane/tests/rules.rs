//! The rules, case by case.

use std::net::SocketAddr;

use hostlane_model::policy::Direction;
use hostlane_model::reason::Reason::{self, *};
use hostlane_model::sandbox::SandboxId;
use hostlane_model::service::ServicePort;

use super::node::{Node, listener, pod_address};
use crate::lane::rules::{self, Fault, Pod};

const SERVICE: &str = "10.96.0.1:80";

type Change = fn(&mut Node, SandboxId);

/// A node with a pod at 10.0.0.1, which listens on port 80.
fn node_after(change: Change) -> (Node, SandboxId) {
    let mut node = Node::new(0);
    let id = node.add_pod(pod_address(0, 0));
    node.serve_pods();
    node.listen(id, listener("0.0.0.0:80", false));
    change(&mut node, id);
    (node, id)
}

fn pod(node: &mut Node, id: SandboxId) -> &mut Pod {
    node.state.facts.pods.get_mut(&id).unwrap()
}

fn opt_out(node: &mut Node, _: SandboxId) {
    node.change(|it| it.view.pods.values_mut().for_each(|pod| pod.ineligible = Some(OptedOut)));
}

fn expose(node: &mut Node, backends: Result<&[&str], Reason>) {
    let backends = backends.map(|all| all.iter().map(|backend| backend.parse().unwrap()).collect());
    node.change(|it| {
        drop(it.view.services.insert(SERVICE.parse().unwrap(), ServicePort { name: "a/b".into(), backends }))
    });
}

#[test]
fn a_dial_is_planned_or_refused_for_a_reason() {
    let cases: [(Change, &str, Option<Reason>); 12] = [
        (|_, _| (), "10.0.1.1:80", None),
        (|node, _| expose(node, Ok(&["10.0.1.1:81"])), SERVICE, None),
        (|_, _| (), "10.0.0.1:80", Some(OwnPod)),
        (|_, _| (), "[fd00::1]:80", Some(AddressFamily)),
        (|node, _| expose(node, Ok(&["10.0.1.1:81", "10.0.0.1:81"])), SERVICE, Some(OwnPod)),
        (|node, _| expose(node, Ok(&[])), SERVICE, Some(NoEndpoints)),
        (|node, _| expose(node, Err(ServiceFeature)), SERVICE, Some(ServiceFeature)),
        (opt_out, "10.0.1.1:80", Some(OptedOut)),
        (|node, id| pod(node, id).is_redirected = true, "10.0.1.1:80", Some(Redirected)),
        (|node, id| pod(node, id).is_served = false, "10.0.1.1:80", Some(NodeNotReady)),
        (
            |node, _| node.state.set_fault(Fault::Keeper, Some("down".into())),
            "10.0.1.1:80",
            Some(NodeNotReady),
        ),
        (|node, _| node.change(|it| it.view.pods.clear()), "10.0.1.1:80", Some(NodeNotReady)),
    ];
    for (index, (change, destination, expected)) in cases.into_iter().enumerate() {
        let (node, id) = node_after(change);
        assert_eq!(
            rules::plan(&node.state.facts, id, destination.parse().unwrap()).err(),
            expected,
            "case {index}"
        );
    }
}

#[test]
fn a_client_is_admitted_or_refused_for_a_reason() {
    let cases: [(Change, u16, Option<Reason>); 9] = [
        (|_, _| (), 80, None),
        (|_, _| (), 81, Some(NoListener)),
        (|node, id| node.listen(id, listener("[::]:81", false)), 81, None),
        (|node, id| node.listen(id, listener("[::]:81", true)), 81, Some(NoListener)),
        (|node, id| drop(node.state.listen(id, listener("10.0.0.1:80", false))), 80, Some(NoListener)),
        (
            |node, _| node.set_denied((Direction::Ingress, pod_address(0, 0), pod_address(1, 0)), true),
            80,
            Some(Denied),
        ),
        (opt_out, 80, Some(PeerIneligible)),
        (|node, id| pod(node, id).is_at_quota = true, 80, Some(Quota)),
        (|node, id| _ = pod(node, id).foreign_ports.insert(80, 1), 80, Some(ListenerOption)),
    ];
    for (index, (change, port, expected)) in cases.into_iter().enumerate() {
        let (Node { state, .. }, server) = (node_after(change).0, SocketAddr::new(pod_address(0, 0), port));
        assert_eq!(
            state.server.admit(&state.facts, pod_address(1, 0), server).err(),
            expected,
            "case {index}"
        );
    }
}

#[test]
fn a_router_speaks_only_for_its_own_pods() {
    let speaks_for = |client: &str| rules::speaks_for(&Node::new(0).snapshot, "1", client.parse().unwrap());
    assert_eq!(
        ["10.0.1.1", "10.0.0.1", "10.0.1.0", "192.0.2.1"].map(speaks_for),
        [true, false, false, false]
    );
}

fn rank(bound: &str, ipv6_only: bool, address: &str) -> Option<u8> {
    listener(bound, ipv6_only).bind.rank(address.parse().unwrap())
}

#[test]
fn a_listener_is_reached_only_at_the_addresses_that_it_is_bound_to() {
    assert_eq!(rank("127.0.0.1:80", false, "10.0.0.2"), None);
    assert_eq!(rank("0.0.0.0:80", false, "fd00::2"), None);
    assert_eq!(rank("[::]:80", true, "10.0.0.2"), None);
    assert_eq!(rank("[::ffff:0.0.0.0]:80", false, "fd00::2"), None);
    assert!(rank("[::]:80", true, "fd00::2").is_some());
}

#[test]
fn a_specific_address_beats_a_wildcard_and_ipv4_beats_dual_stack() {
    let ranks = ["[::]:80", "0.0.0.0:80", "[::ffff:10.0.0.2]:80", "10.0.0.2:80"];
    assert_eq!(ranks.map(|bound| rank(bound, false, "10.0.0.2")), [0, 1, 2, 3].map(Some));
}

#[test]
fn a_pod_whose_listen_found_the_router_late_leaves_nothing_in_the_guard() {
    let (mut node, id) = node_after(|node, id| node.guard.unlisted.insert(&id.0, &1).unwrap());
    node.change(|snapshot| snapshot.set_sandbox(id, None));
    assert_eq!(node.guard.unlisted.keys(), [0; 0]);
}
