//! What of a ClusterNetworkPolicy cannot be enforced, and what is then said on it.

use hostlane_api::controller::change::Kind as Sent;
use hostlane_api::controller::{self as api, Assembler, Changes, End};
use hostlane_controller::cluster::Report;
use hostlane_controller::enforcement;
use hostlane_model::policy::Direction::Egress;
use hostlane_model::policy::Protocol::Tcp;
use hostlane_model::policy::{Attempt, Rule, judge, rejudge};
use hostlane_model::view::Change;
use prost::Message;
use serde_json::{Value, json};

use crate::world::*;

const PEER: &str = "10.0.1.1";
const OUTSIDE: &str = "198.51.100.1";

fn guard(egress: Value) -> Value {
    let subject = json!({"namespaces": matching("ns", "x")});
    cluster_policy("guard", json!({"tier": "Admin", "priority": 5, "subject": subject, "egress": egress}))
}

fn under(policy: Value) -> World {
    let mut world = World::new();
    world.apply([pod("x/a", "10.0.0.1"), pod("y/b", PEER), policy]);
    world
}

fn reaches(world: &World, pod: &str) -> [bool; 2] {
    [PEER, OUTSIDE].map(|peer| world.allows(pod, Egress, peer, Tcp, 80))
}

/// The reason and the message.
fn condition(world: &World) -> String {
    let [(_, _, condition)] = &enforcement::due(world.hub.cluster())[..] else { panic!("not one is due") };
    format!("{}: {}", condition.reason, condition.message)
}

#[test]
fn a_rule_that_cannot_be_read_fails_closed_and_is_reported() {
    let (pods, anywhere) = (json!({"namespaces": {}}), json!({"networks": ["0.0.0.0/0"]}));
    let expression = |operator, values| json!({"matchExpressions": [{"key": "a", "operator": operator, "values": values}]});
    for (fields, cause) in [
        (json!({"to": [pods, {}]}), "single key"),
        (json!({"to": [pods, {"serviceAccounts": {}}]}), "serviceAccounts"),
        (json!({"to": []}), "no peers"),
        (json!({"to": [{"namespaces": expression("Equals", json!(["b"]))}]}), "\"Equals\" is not one of"),
        (json!({"to": [{"nodes": expression("NotIn", json!([]))}]}), "needs values"),
        (json!({"to": [{"networks": ["10.0.0.0/33"]}]}), "not a CIDR"),
        (json!({"to": [pods], "protocols": [{"icmp": {}}]}), "icmp"),
        (json!({"to": [pods], "protocols": [{"tcp": {"flags": "S"}}]}), "flags"),
        (json!({"to": [anywhere], "protocols": [{"destinationNamedPort": "web"}]}), "no named ports"),
        (json!({"to": [pods], "when": "Sunday"}), "when"),
        (json!({"to": [{"domainNames": ["example.org"]}]}), "domainNames"),
    ] {
        for (action, then) in [("Accept", "Deny"), ("Deny", "Accept"), ("Pass", "Accept"), ("Log", "Accept")]
        {
            let rules =
                json!([fields.clone().with("action", json!(action)), {"action": then, "to": [anywhere]}]);
            let mut world = under(guard(rules));
            assert_eq!(
                [reaches(&world, "x/a"), reaches(&world, "y/b")],
                [[false; 2], [true; 2]],
                "{action} {fields}"
            );
            let (said, cause) = (condition(&world), if action == "Log" { "" } else { cause });
            assert!(said.starts_with("FailedClosed: In spec.egress[0]: ") && said.contains(cause), "{said}");
            assert_eq!((world.warnings().len(), world.hub.cluster().refused()), (1, 1));
        }
    }
}

#[test]
fn an_accept_keeps_the_peers_beside_its_domain_names() {
    let to = json!([{"domainNames": ["example.org"]}, {"namespaces": {}}]);
    let world = under(guard(
        json!([{"action": "Accept", "to": to}, {"action": "Deny", "to": [{"networks": ["0.0.0.0/0"]}]}]),
    ));
    assert_eq!(reaches(&world, "x/a"), [true, false]);
}

#[test]
fn a_policy_whose_reach_is_in_doubt_denies_for_all_that_it_may_mean_and_allows_for_none() {
    let rules = json!([{"action": "Accept", "to": [{"namespaces": {}}]}, {"action": "Deny", "to": [{"networks": ["10.0.0.0/8"]}]}]);
    let mistyped = json!([{"key": "a", "operator": "in", "values": ["b"]}]);
    for (path, value, others) in [
        ("spec.subject.namespaces.matchExpressions", mistyped, [true, true]),
        ("spec.subject", json!({}), [false, true]),
        ("spec.tier", json!("Novel"), [true, true]),
    ] {
        let world = under(guard(rules.clone()).with(path, value));
        assert_eq!([reaches(&world, "x/a"), reaches(&world, "y/b")], [[false, true], others], "{path}");
        assert!(condition(&world).starts_with("FailedClosed"));
    }
}

#[test]
fn a_condition_is_written_once_and_tells_no_router_anything() {
    let policy =
        guard(json!([{"action": "Deny", "to": [{"nodes": {}}]}])).with("metadata.generation", json!(3));
    let mut world = under(policy.clone());
    let (_, _, written) = enforcement::due(world.hub.cluster()).remove(0);
    assert_eq!((&*written.status, written.observed_generation), ("True", Some(3)));
    assert!(world.apply([policy.with("status.conditions", json!([written]))]).is_empty());
    assert!(enforcement::due(world.hub.cluster()).is_empty());

    let stream = world.hub.open_reports("n2");
    world.hub.report("n2", stream, Some(Report { enforces_tiers: false, ..Report::default() }));
    assert!(condition(&world).starts_with("OutdatedRouters") && condition(&world).contains("n2"));
    world.delete(node(2));
    assert!(enforcement::due(world.hub.cluster()).is_empty());
}

#[test]
fn a_pod_address_that_is_not_known_gets_no_new_connection_past_a_deny_but_keeps_an_open_one() {
    let mut world = under(guard(json!([{"action": "Deny", "to": [{"namespaces": matching("ns", "z")}]}])));
    assert_eq!(reaches(&world, "x/a"), [true, true]);
    world.delete(pod("y/b", PEER));
    let (view, attempt) = (&world.routers["n0"].view, Attempt::tcp(Egress, ip(PEER), 80));
    assert!(judge(view, "x/a", attempt).awaits_peer() && rejudge(view, "x/a", attempt).allows());
}

#[test]
fn a_router_that_knows_no_tiers_is_sent_none_as_a_network_policy_and_one_that_knows_too_little_denies() {
    let mut world = World::new();
    let told =
        world.apply([pod("x/a", "10.0.0.1"), guard(json!([{"action": "Pass", "to": [{"nodes": {}}]}]))]);
    let mut sent = Changes::decode(&api::parts(&told["n0"]).concat()[..]).unwrap();
    for kind in sent.changes.iter_mut().flat_map(|change| &mut change.kind) {
        match kind {
            Sent::Policy(policy) => panic!("{policy:?}"),
            Sent::Pod(pod) => assert!(pod.value.as_ref().unwrap().policies.is_empty()),
            Sent::ClusterPolicy(it) => {
                it.value.as_mut().unwrap().egress.as_mut().unwrap().rules[0].peers[0].kind = None
            }
            _ => {}
        }
    }
    let chunk = api::chunks(vec![sent.encode_to_vec().into()], End::default()).remove(0);
    let (update, _) = Assembler::default().push(chunk).unwrap().unwrap();
    let denies_all = Some(vec![Rule::deny_all("spec.egress[0]".into())]);
    assert!(
        update.changes.iter().any(|it| matches!(it, Change::Policy(_, Some(it)) if it.egress == denies_all))
    );
}
