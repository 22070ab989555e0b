//! The release is upgraded to other values.

use hostlane_e2e::*;

#[test]
fn an_upgrade_applies_changed_values_and_disturbs_no_traffic() {
    let test = Test::exclusive();
    let pinned = |name| pod(name).annotate(MODE, "lane");
    let [server, client, plain, denied] =
        test.pods([pinned("server").on(1).serving(80), pinned("client"), pod("plain"), pinned("denied")]);
    test.policy(
        "deny",
        json!({"podSelector": {"matchLabels": {"pod": "denied"}}, "policyTypes": ["Egress"]}),
    );
    client.serve(80);
    let held = Held::open(&plain, &client, client.at(80), Path::Lane);
    let traffic = Traffic::start(&client, server.at(80), Path::Lane);
    denied.await_failure(server.at(80), "ETIMEDOUT");

    let changed = Release::change("policy.denyAction=reject,defaultMode=overlay");
    denied.await_failure(server.at(80), "ECONNREFUSED");
    plain.await_path(server.at(80), Path::Overlay);
    client.await_path(server.at(80), Path::Lane);
    test.policy("deny-ingress", json!({"podSelector": {"matchLabels": {"pod": "denied"}}}));
    denied.serve(80);
    for from in [&plain, &server] {
        from.await_failure(denied.at(80), "ECONNREFUSED");
    }

    drop(changed);
    denied.await_failure(server.at(80), "ETIMEDOUT");
    plain.await_path(server.at(80), Path::Lane);
    held.assert_alive();
    traffic.assert_undisturbed();
}
