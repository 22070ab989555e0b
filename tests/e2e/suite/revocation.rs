//! A change that forbids a live connection ends it, and no other connection notices.

use std::time::Duration;

use hostlane_e2e::*;

/// Members of the club may reach `server`, if their namespace is a member too.
fn members_only() -> Value {
    let member = json!({"matchLabels": {"club": "member"}});
    json!({
        "podSelector": {"matchLabels": {"pod": "server"}},
        "ingress": [{"from": [{"namespaceSelector": member, "podSelector": member}]}],
    })
}

/// Runs `forbid` on the namespace of four clients: on each path, one on the server's node and one not.
/// Their connections must be cut, while those of a bystander carry on.
fn cuts(forbid: impl Fn(&Test, &Namespace, &[Pod])) {
    let (test, guests) = (Test::start(), Namespace::create());
    let member = |name: &str| pod(name).label("club", "member");
    let kinds = [(Path::Lane, 0), (Path::Lane, 1), (Path::Overlay, 0), (Path::Overlay, 1)];
    test.label("club", Some("member"));
    guests.label("club", Some("member"));
    test.policy("members-only", members_only());
    let [server, bystander, shell] = test.pods([pod("server").on(1), member("bystander"), node_shell(1)]);
    let clients = guests.pods(
        kinds.map(|(path, node)| member(&format!("{path:?}-{node}").to_lowercase()).on(node).path(path)),
    );
    server.serve(80);
    let doomed = in_parallel(clients.iter().zip(kinds), |(client, (path, _))| {
        Held::open(client, &server, server.at(80), path)
    });
    let innocent = Held::open(&bystander, &server, server.at(80), Path::Lane);
    let traffic = Traffic::start(&bystander, server.at(80), Path::Lane);
    doomed.iter().for_each(Held::assert_alive);
    let datagrams = in_parallel(&clients[2..], |client| Chatter::udp(client, server.at(80)));
    in_parallel(&datagrams, |flow| flow.await_shortcut(&shell));

    forbid(&test, &guests, &clients);
    doomed.iter().for_each(Held::assert_cut);
    in_parallel(&datagrams, Chatter::await_silence);
    in_parallel(&clients, |client| client.await_failure(server.at(80), "ETIMEDOUT"));
    innocent.assert_alive();
    traffic.assert_undisturbed();
}

#[test]
fn an_ingress_policy_cuts_what_it_forbids() {
    cuts(|test, _, _| {
        let mut policy = members_only();
        policy["ingress"] = json!([{"from": [{"podSelector": {}}]}]);
        test.policy("members-only", policy);
    });
}

#[test]
fn an_egress_policy_cuts_what_it_forbids() {
    cuts(|_, guests, _| guests.policy("stay-home", json!({"podSelector": {}, "policyTypes": ["Egress"]})));
}

#[test]
fn a_pod_label_cuts_what_it_forbids() {
    cuts(|_, _, clients| clients.iter().for_each(|client| client.label("club", None)));
}

#[test]
fn a_namespace_label_cuts_what_it_forbids() {
    cuts(|_, guests, _| guests.label("club", Some("former")));
}

#[test]
fn deleting_a_pod_ends_its_connections_and_deleting_a_policy_ends_none() {
    let test = Test::start();
    test.policy("neighbours", json!({"podSelector": {}, "ingress": [{"from": [{"podSelector": {}}]}]}));
    let [stays, bystander, lane, overlay] = test.pods([
        pod("stays"),
        pod("bystander").on(1),
        pod("lane").on(1),
        pod("overlay").on(1).path(Path::Overlay),
    ]);
    in_parallel([&stays, &lane, &overlay], |pod| pod.serve(80));
    let innocent = Held::open(&bystander, &stays, stays.at(80), Path::Lane);
    let held = [(&lane, Path::Lane), (&overlay, Path::Overlay)].map(|(goes, path)| {
        [Held::open(&stays, goes, goes.at(80), path), Held::open(goes, &stays, stays.at(80), path)]
    });
    test.delete_policies();
    Namespace::create().pods([pod("outsider")])[0].await_path(stays.at(80), Path::Lane);
    held.as_flattened().iter().for_each(Held::assert_alive);

    in_parallel([&lane, &overlay], Pod::delete);
    for connection in held.as_flattened() {
        connection.await_end(&stays);
    }
    innocent.assert_alive();
}

#[test]
fn a_revocation_is_logged_with_both_pods_and_its_cause_and_raises_an_event() {
    let test = Test::start();
    let [client, server] = test.pair();
    let held = Held::open(&client, &server, server.at(80), Path::Lane);
    test.policy("members-only", members_only());
    held.assert_cut();

    let words = [
        format!("{}/client", test.name),
        format!("{}/server", test.name),
        "members-only".into(),
        "revoked".into(),
    ];
    eventually("the revocation to be logged", || {
        let logs = test.logs(Component::Router);
        check(logs.lines().any(|line| words.iter().all(|word| line.contains(word))), &words)
    });
    test.await_event("server", &["client", "members-only"]);
}

static FLIPS: Module =
    Module { name: "flips", source: include_str!("../src/agent/flips.py"), imports: &[&ECHO] };

#[test]
fn no_connection_outlives_any_of_a_hundred_denials_under_constant_reconnecting() {
    let test = Test::start();
    let [server, lane, overlay] =
        test.pods([pod("server").on(1), pod("lane"), pod("overlay").path(Path::Overlay)]);
    server.serve(80);
    let clients = [(&lane, true), (&overlay, false)];
    let target = Target { timeout: Duration::from_millis(80), ..server.at(80).into() };
    in_parallel(clients, |(client, _)| {
        client.call::<()>(&FLIPS, "start", json!({"target": target.to_json()}))
    });
    for flip in 1..=100 {
        test.delete_policies();
        for (client, lane) in clients {
            let opened: bool = client.call(&FLIPS, "await_open", json!({"lane": lane, "seconds": 30}));
            assert!(opened, "{} did not get back on its path before denial {flip}", client.name);
        }
        let direction = if flip % 2 == 0 { "Ingress" } else { "Egress" };
        test.policy("deny", json!({"podSelector": {}, "policyTypes": [direction]}));
        in_parallel(clients, |(client, _)| {
            let survivors: Vec<bool> = client.call(&FLIPS, "await_shut_out", json!({"seconds": 20}));
            assert!(
                survivors.is_empty(),
                "outlived denial {flip} in {} (true is the lane): {survivors:?}",
                client.name
            );
        });
    }
    in_parallel(clients, |(client, _)| client.call::<()>(&FLIPS, "stop", json!({})));
}

#[test]
fn fifteen_thousand_lane_connections_are_held_at_once_and_all_revoked() {
    let test = Test::exclusive();
    let [client, server] = test.pair();
    client.await_path(server.at(80), Path::Lane);
    let crowd = Crowd::between(&client, &server);
    assert_eq!(crowd.gather(15_000), 15_000);
    test.policy("deny", json!({"podSelector": {}}));
    crowd.await_cut();
}
