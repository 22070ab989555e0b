//! Upgrades, good and bad, and the lane's switches for a whole node.

use hostlane_e2e::cluster::system_namespace;
use hostlane_e2e::*;

use crate::faults::{assert_check_fails, assert_helm_test_fails};
use crate::prometheus::Prometheus;

fn router_ids() -> [Value; 2] {
    [0, 1].map(|node| {
        api::list(&Component::Router.selection_on(node)).pop().unwrap_or_default()["metadata"]["uid"].take()
    })
}

#[test]
fn a_healthy_rollout_fires_no_alert_and_one_that_loses_the_lane_stops_at_its_first_node() {
    let (test, prometheus, release) = (Test::exclusive(), Prometheus::start(), Release::find());
    let [client, server] = test.pair();
    let traffic = Traffic::start(&client, server.at(80), Path::Lane);
    let _restore = Undo::by(|| release.install(""));
    let before = router_ids();
    release.install("router.podLabels.round=second,controller.podLabels.round=second");
    assert!(router_ids().iter().all(|id| !before.contains(id)));
    prometheus.await_calm(&test);
    assert_eq!(prometheus.query(r#"max_over_time(ALERTS{alertstate="firing"}[1h])"#), [Value::Null; 0]);

    let (before, wrong) = (router_ids(), "paths.nriSocket=/var/run/nri/wrong.sock");
    assert_ne!(release.helm("upgrade --wait --timeout 20s", wrong).status, 0);
    let replaced = Vec::from_iter((0..2).filter(|node| router_ids()[*node] != before[*node]));
    let [halted] = replaced[..] else { panic!("the routers of the nodes {replaced:?} were replaced") };
    prometheus.await_alert("HostlaneRolloutHalted", halted);
    assert_check_fails(&test, halted, "rollout", "the lane");
    assert_check_fails(&test, halted, "runtime", "NRI socket");
    assert_helm_test_fails("1 are current");
    assert_eq!(router_ids()[1 - halted], before[1 - halted]);
    helm(&["rollback", "hostlane", "--namespace", system_namespace(), "--wait"]);
    prometheus.await_calm(&test);

    release.install(&format!("{wrong},router.haltOnLoss=false"));
    prometheus.await_alert("HostlaneLaneNotReady", 1 - halted);
    traffic.assert_undisturbed();
}

#[test]
fn a_node_leaves_the_lane_by_a_drain_or_by_its_labels() {
    let test = Test::exclusive();
    let [client, server] = test.pair();
    let (node, held) = (&nodes()[1].name, Held::open(&client, &server, server.at(80), Path::Lane));
    let undrain = Undo::by(|| drop(test.hostlane(&format!("undrain node/{node}")).success()));
    test.hostlane(&format!("drain node/{node}")).success();
    held.assert_cut();
    client.assert_transfer(server.at(80), Path::Overlay);
    drop(undrain);
    client.await_path(server.at(80), Path::Lane);

    let label = |node: usize, value: Value| {
        api::patch(
            &format!("/api/v1/nodes/{}", nodes()[node].name),
            json!({"metadata": {"labels": {"pool": value}}}),
        )
    };
    let _unlabel = Undo::by(|| (0..2).for_each(|node| label(node, Value::Null)));
    label(0, json!("canary"));
    let _changed = Release::change("lane.nodeSelector.pool=canary,lane.ports=32000-32999");
    client.await_path(server.at(80), Path::Overlay);
    assert_eq!(test.ask("pods server")["items"][0]["reason"], "node-excluded");
    assert_eq!(test.ask("pods client")["items"][0]["path"], "lane");
    label(1, json!("canary"));
    client.await_path(server.at(80), Path::Lane);
    assert_check_fails(&test, 0, "ports", "NodePorts");
}
