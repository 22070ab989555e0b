//! NetworkPolicy when a connection is set up.

mod scenarios;
mod truth_table;

use hostlane_e2e::*;

#[test]
fn an_isolated_pod_is_still_reached_by_itself_and_by_its_own_node_alone() {
    let test = Test::start();
    let [client, server, own_node, other_node] =
        test.pods([pod("client"), pod("server").on(1), node_shell(1), node_shell(0)]);
    server.serve(80);
    client.await_path(server.at(80), Path::Lane);
    other_node.connect(server.at(80));

    test.policy("deny", json!({"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}));
    client.await_failure(server.at(80), "ETIMEDOUT");
    other_node.await_failure(server.at(80), "ETIMEDOUT");
    server.connect(server.at(80));
    own_node.connect(server.at(80));
}

#[test]
fn a_denial_is_logged_with_both_pods_and_its_cause_and_a_flood_of_them_is_not() {
    let test = Test::start();
    let [server, clients @ ..] =
        test.pods([pod("server").on(1), pod("lane"), pod("overlay").path(Path::Overlay)]);
    server.serve(80);
    test.policy("keep-out", json!({"podSelector": {"matchLabels": {"pod": "server"}}}));
    for client in &clients {
        let names =
            [format!("{}/{}", test.name, client.name), format!("{}/server", test.name), "keep-out".into()];
        let denials = || {
            let logs = test.logs(Component::Router);
            logs.lines().filter(|line| names.iter().all(|name| line.contains(name))).count()
        };
        eventually("the denial to be logged", || {
            client.await_failure(server.at(80), "ETIMEDOUT");
            check(denials() > 0, "no line names both pods and the policy")
        });
        let before = denials();
        assert!(client.probe([Target::hasty(server.at(80)); 300]).iter().all(Result::is_err));
        assert!(denials() - before < 100, "300 denials were logged {} times", denials() - before);
    }
}
