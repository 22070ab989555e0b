//! What is sent, to whom, and when.

use std::time::{Duration, Instant};

use hostlane_api::controller::Assembler;
use hostlane_controller::annotations::Mode;
use hostlane_controller::cluster::Kind;
use hostlane_controller::hub::{MAX_AGE, QUEUE_LENGTH};
use hostlane_controller::objects::{NetworkPolicy, Reading};
use hostlane_model::view::Change;
use serde_json::{Value, json};

use crate::services::slice;
use crate::world::*;

fn admitting_y(name: &str) -> Value {
    policy(name, json!({"ingress": [{"from": [{"namespaceSelector": matching("ns", "y")}]}]}))
}

#[test]
fn nothing_is_served_until_every_kind_is_listed() {
    let mut hub = unsynced_hub(Mode::Lane);
    for kind in Kind::ALL {
        assert!(hub.subscribe("n0").unwrap_err().contains(&format!("{kind:?}")));
        hub.freshness().confirm(kind, Instant::now());
    }
    assert!(hub.subscribe("n0").is_ok());
}

#[test]
fn a_replica_tells_its_age_and_lets_its_routers_go_while_any_one_watch_is_stale() {
    let mut world = World::empty(Mode::Lane);
    let (_, mut feed) = world.hub.subscribe("n0").unwrap();
    let (now, second) = (Instant::now(), Duration::from_secs(1));
    world.hub.freshness().confirm(Kind::NetworkPolicy, now - MAX_AGE + second);
    world.hub.tick(now);
    let last = std::iter::from_fn(|| feed.try_recv().ok()).flatten().last().unwrap();
    assert!(last.parts.is_empty() && Duration::from_millis(last.end.unwrap().age_millis) >= MAX_AGE - second);

    world.hub.tick(now + 2 * second);
    assert!(feed.is_closed());
    assert!(world.hub.subscribe("n0").unwrap_err().contains("has not heard from the API server for 31 s"));
    world.hub.freshness().confirm(Kind::NetworkPolicy, now);
    assert!(world.hub.subscribe("n0").is_ok());
}

#[test]
fn a_change_reaches_only_the_nodes_that_it_concerns() {
    let mut world = World::new();
    world.apply([pod("x/a", "10.0.0.1"), admitting_y("x/policy")]);
    let told = world.apply([pod("y/a", "10.0.1.1")]);
    assert!(matches!(&told["n0"][..], [Change::Members { added, .. }] if added.len() == 1), "{told:?}");
    assert!(matches!(told["n1"][..], [Change::Pod(..)]) && !told.contains_key("n2"), "{told:?}");
}

#[test]
fn a_change_of_no_consequence_is_not_sent() {
    let mut world = World::new();
    world.apply([pod("x/a", "10.0.0.1"), pod("y/a", "10.0.1.1"), admitting_y("x/policy")]);
    let relabelled = [pod("y/a", "10.0.1.1"), namespace("y"), node(0), admitting_y("x/policy")];
    assert_eq!(world.apply(relabelled.map(|it| it.with("metadata.labels.extra", json!("1")))), Told::new());
}

#[test]
fn equal_selectors_share_a_group() {
    let mut world = World::new();
    let expression = json!({"matchExpressions": [{"key": "ns", "operator": "In", "values": ["y"]}]});
    let reworded = policy(
        "x/two",
        json!({"ingress": [{"from": [{"namespaceSelector": expression, "podSelector": {}}]}]}),
    );
    world.apply([pod("x/a", "10.0.0.1"), admitting_y("x/one"), reworded]);
    let view = &world.routers["n0"].view;
    assert_eq!((view.policies.len(), view.groups.len()), (2, 1));
}

#[test]
fn a_relist_takes_effect_whole_and_prunes_what_it_leaves_out() {
    let mut world = World::new();
    world.apply([pod("x/a", "10.0.0.1"), admitting_y("x/old")]);
    let listed = Reading::<NetworkPolicy>::of(&admitting_y("x/new").to_string(), &allowances()).unwrap();
    world.hub.change(|cluster| Reading::replace_all(vec![listed], cluster));
    let unisolated = |change: &Change| matches!(change, Change::Pod(_, Some(pod)) if pod.policies.is_empty());
    assert!(!world.settle()["n0"].iter().any(unisolated));
    assert_eq!(world.pod("x/a").policies, ["x/new".into()]);
}

#[test]
fn a_large_snapshot_comes_in_bounded_chunks_and_counts_only_at_its_end() {
    let mut world = World::new();
    let crowd = (0..30_000).map(|n| {
        pod(&format!("y/{n}"), "10.0.9.0").with("status.podIPs", json!([{"ip": format!("fd00:9::{n:x}")}]))
    });
    world.apply(crowd.chain([pod("x/a", "10.0.0.1"), admitting_y("x/policy")]));
    let chunks = world.hub.subscribe("n0").unwrap().1.try_recv().unwrap();
    assert!(chunks.iter().all(|chunk| chunk.parts.iter().map(|part| part.len()).sum::<usize>() < 200 << 10));
    let mut assembler = Assembler::default();
    let mut outcomes: Vec<_> = chunks.into_iter().map(|chunk| assembler.push(chunk).unwrap()).collect();
    let (update, _) = outcomes.pop().unwrap().unwrap();
    assert!(update.snapshot && outcomes.len() > 3 && outcomes.iter().all(Option::is_none));
    let mut view = hostlane_model::view::NodeView::default();
    view.apply(update);
    assert_eq!(view.groups.values().map(|group| group.len()).collect::<Vec<_>>(), [30_000]);
}

#[test]
fn a_router_that_stops_reading_is_cut_off_and_the_others_carry_on() {
    let mut world = World::new();
    world.routers.remove("n0");
    let (_, stalled) = world.hub.subscribe("n0").unwrap();
    for round in 0..QUEUE_LENGTH {
        let told = world.apply([node(2).with("spec.podCIDRs", json!([format!("fd00:1:{round}::/64")]))]);
        assert!(told.contains_key("n1"));
    }
    assert!(stalled.is_closed());
    assert_eq!((world.hub.overruns(), world.hub.subscribers()), (1, 2));
    world.connect("n0");
    assert_eq!(world.routers["n0"].view.nodes, world.routers["n1"].view.nodes);
}

#[test]
fn routers_learn_of_every_replica_ready_or_not() {
    let mut world = World::new();
    let (_, mut feed) = world.hub.subscribe("n0").unwrap();
    let endpoints = vec![
        json!({"addresses": ["192.0.2.1"]}),
        json!({"addresses": ["192.0.2.2"], "conditions": {"ready": false}}),
    ];
    world.apply([slice("system/controller-1", "controller", 9640, endpoints)]);
    let last = std::iter::from_fn(|| feed.try_recv().ok()).flatten().last().unwrap();
    let replicas = last.end.unwrap().replica_addresses().unwrap();
    assert_eq!(replicas, ["192.0.2.1:9640", "192.0.2.2:9640"].map(|replica| replica.parse().unwrap()));
}
