//! ClusterNetworkPolicy on every path. `conformance` has the upstream suite.

use hostlane_e2e::*;

use crate::scale;

const PATHS: [Path; 2] = [Path::Lane, Path::Overlay];

fn rule(action: &str, side: &str, peer: Value) -> Value {
    json!({"name": format!("{action} it"), "action": action, side: [peer]})
}

#[test]
fn a_crd_that_comes_late_needs_no_restart_and_a_deny_cuts_every_path_and_says_why() {
    let test = Test::exclusive();
    api::delete(ClusterPolicy::CRD);
    eventually("the CRD to go", || check(api::get(ClusterPolicy::CRD).is_none(), "it is there"));
    let _rejecting = Release::change("policy.denyAction=reject");
    let [server, lane, overlay, bystander, shell] = test.pods([
        pod("server").on(1),
        pod("lane").label("trust", "none"),
        pod("overlay").label("trust", "none").path(Path::Overlay),
        pod("bystander"),
        node_shell(1),
    ]);
    server.serve(80);
    let address = server.at(80);
    let held = [(&lane, Path::Lane), (&overlay, Path::Overlay)]
        .map(|(it, path)| Held::open(it, &server, address, path));
    let (spared, datagrams) =
        (Held::open(&bystander, &server, address, Path::Lane), Chatter::udp(&lane, address));
    datagrams.await_shortcut(&shell);
    let restarts = || {
        Vec::from_iter(
            Component::Controller.pods().iter().map(|it| it["status"]["containerStatuses"].clone()),
        )
    };
    let before = restarts();

    ClusterPolicy::install_crd();
    // The namespace's owner cannot undo it.
    test.policy("open", json!({"podSelector": {}, "ingress": [{}]}));
    let untrusted = json!({"pods": {"podSelector": {"matchLabels": {"trust": "none"}}}});
    let guard = test.cluster_policy("guard", json!({"ingress": [rule("Deny", "from", untrusted)]}));
    held.iter().for_each(Held::assert_cut);
    datagrams.await_silence();
    spared.assert_alive();
    [&lane, &overlay].iter().for_each(|client| client.await_failure(address, "ETIMEDOUT"));
    shell.connect(address);
    guard.await_condition("Enforced");
    assert_eq!(restarts(), before);

    let cause = format!("denied by ClusterNetworkPolicy {}, rule \"Deny it\"", guard.name);
    assert!(test.hostlane("explain lane server:80").stdout.contains(&cause));
    test.await_event("server", &[&cause]);
    let logs = test.logs(Component::Router);
    assert!(
        logs.lines()
            .any(|it| ["connection denied", "denied_by", &guard.name].iter().all(|word| it.contains(word)))
    );

    // Here it is a pod that joins the Deny, and no rule changes.
    let held = Held::open(&bystander, &server, address, Path::Lane);
    bystander.annotate(MODE, Some("overlay"));
    let held = [held, Held::open(&bystander, &server, address, Path::Overlay)];
    bystander.label("trust", Some("none"));
    held.iter().for_each(Held::assert_cut);

    api::delete(ClusterPolicy::CRD);
    lane.await_path(address, Path::Lane);
    eventually("the CRD to go", || check(api::get(ClusterPolicy::CRD).is_none(), "it is there"));
}

#[test]
fn the_tiers_give_the_same_verdicts_on_every_path_and_in_explain() {
    let test = Test::start();
    ClusterPolicy::install_crd();
    let [server, clients @ ..] =
        test.pods([pod("server").on(1), pod("lane"), pod("overlay").path(Path::Overlay)]);
    // A port for each thing that the Admin tier can do, with each that the Baseline tier can.
    let actions = ["Accept", "Deny", "Pass", "nothing"];
    let cases =
        Vec::from_iter((8000..).zip(actions.into_iter().flat_map(|admin| actions.map(|it| [admin, it]))));
    cases.iter().for_each(|(port, _)| server.serve(*port));

    for (direction, side, kind) in [("ingress", "from", "Ingress"), ("egress", "to", "Egress")] {
        let policy =
            |name, tier: usize, priority: u16, action_for: &dyn Fn(&'static str) -> Option<&'static str>| {
                let rules = cases.iter().filter_map(|(port, case)| {
                    let to = json!({"destinationPort": {"number": port}});
                    let mut rule = rule(action_for(case[tier])?, side, test.selecting(None));
                    rule["protocols"] = json!([{"tcp": to}, {"udp": to}]);
                    Some(rule)
                });
                let tier = ["Admin", "Baseline"][tier];
                test.cluster_policy(
                    name,
                    json!({"tier": tier, "priority": priority, direction: Vec::from_iter(rules)}),
                )
            };
        let as_written = |action| Some(action).filter(|it| *it != "nothing");
        // These come first by name but last by priority, and would turn each verdict around.
        let opposite = |action| as_written(action).map(|it| if it == "Deny" { "Accept" } else { "Deny" });
        let _policies = [
            policy("c", 0, 1, &as_written),
            policy("a", 0, 2, &opposite),
            policy("d", 1, 0, &as_written),
            policy("b", 1, 900, &opposite),
        ];
        for namespaced in [None, Some(false), Some(true)] {
            test.delete_policies();
            if let Some(allows) = namespaced {
                let rules = Vec::from_iter(allows.then(|| json!({})));
                test.policy("own", json!({"podSelector": {}, "policyTypes": [kind], direction: rules}));
            }
            let allows = |[admin, baseline]: [&str; 2]| match admin {
                "Accept" | "Deny" => admin == "Accept",
                _ => namespaced.unwrap_or(baseline != "Deny"),
            };
            in_parallel(clients.iter().zip(PATHS), |(client, path)| {
                let flows =
                    || cases.iter().flat_map(|(port, case)| [false, true].map(|udp| (*port, *case, udp)));
                let expected = flows().map(|(_, case, udp)| match allows(case) {
                    true => Ok(if udp { Path::Overlay } else { path }),
                    false => Err("ETIMEDOUT".to_owned()),
                });
                let expected = Vec::from_iter(expected);
                eventually(&format!("{direction} with {namespaced:?} to be {expected:?}"), || {
                    let seen = client.probe(
                        flows().map(|(port, _, udp)| Target { udp, ..Target::hasty(server.at(port)) }),
                    );
                    let seen = Vec::from_iter(seen.into_iter().map(|outcome| outcome.map(|it| it.path())));
                    check(seen == expected, seen)
                });
            });
            for (port, case) in cases.iter().filter(|(_, case)| case[1] == "Deny" && case[0] != "nothing") {
                let explained = test.ask(&format!("explain lane server:{port}"));
                assert_eq!(explained["routes"][0]["allowed"], allows(*case), "{case:?}: {explained}");
            }
        }
        test.delete_policies();
    }
}

#[test]
fn a_deny_holds_for_every_address_of_a_node_and_for_a_pod_that_reaches_itself_through_a_service() {
    let test = Test::start();
    ClusterPolicy::install_crd();
    let [client, own, other] = test.pods([pod("client").serving(80), node_shell(0), node_shell(1)]);
    let service = test.service("own", json!({"selector": {"pod": "client"}, "ports": [{"port": 80}]}));
    let mut addresses = vec![(service[0], 80).into()];
    for shell in [&own, &other] {
        shell.serve(9876);
        let tunnel =
            shell.sh("ip -j addr show hostlane.vx scope global | grep -oP '\"local\":\"\\K[^\"]+' | head -1");
        addresses.extend([shell.at(9876), (tunnel.trim().parse::<std::net::IpAddr>().unwrap(), 9876).into()]);
    }
    addresses.iter().for_each(|address| drop(client.await_path(*address, Path::Overlay)));

    let node = json!({"nodes": {"matchLabels": {"kubernetes.io/hostname": nodes()[1].name}}});
    let _one = test.cluster_policy("one", json!({"egress": [rule("Deny", "to", node)]}));
    addresses[3..].iter().for_each(|address| client.await_failure(*address, "ETIMEDOUT"));
    addresses[..3].iter().for_each(|address| drop(client.connect(*address)));
    let rules = [json!({"nodes": {}}), test.selecting(None)].map(|peer| rule("Deny", "to", peer));
    let _all = test.cluster_policy("all", json!({"egress": rules}));
    addresses[..3].iter().for_each(|address| client.await_failure(*address, "ETIMEDOUT"));
    client.connect(client.at(80));
    let allowed = ["client:80", "svc/own:80"]
        .map(|to| test.ask(&format!("explain client {to}"))["routes"][0]["allowed"].clone());
    assert_eq!(allowed, [true, false]);
}

#[test]
fn a_rule_that_cannot_be_enforced_is_reported_on_its_policy_until_it_is_mended() {
    let test = Test::start();
    ClusterPolicy::install_crd();
    let [client, server] = test.pair();
    let selector =
        |operator| json!({"namespaces": {"matchExpressions": [{"key": "no", "operator": operator}]}});
    let guard =
        |operator| test.cluster_policy("guard", json!({"egress": [rule("Deny", "to", selector(operator))]}));
    let mistyped = guard("Exist");
    assert!(mistyped.await_condition("FailedClosed").contains("\"Exist\" is not one of"));
    client.await_failure(server.at(80), "ETIMEDOUT");
    let mended = guard("Exists");
    mended.await_condition("Enforced");
    client.await_path(server.at(80), Path::Lane);
}

/// The server's node never hears of the new pods, which is as late as its news can be.
#[test]
fn a_new_pod_never_gets_a_connection_past_a_deny() {
    let (test, strangers) = (Test::exclusive(), Namespace::create());
    ClusterPolicy::install_crd();
    let [server, friend, shell] = test.pods([pod("server").on(1), pod("friend"), node_shell(1)]);
    server.serve(80);
    let _guard =
        test.cluster_policy("guard", json!({"ingress": [rule("Deny", "from", strangers.selecting(None))]}));
    let [first] = strangers.pods([pod("first")]);
    first.await_failure(server.at(80), "ETIMEDOUT");
    let arrivals = || -> u64 { server.call(&ECHO, "count_arrivals", json!({})) };
    let before = arrivals();

    let host = server.address();
    let script = format!(
        "echo >/dev/udp/{host}/80; timeout 0.3 bash -c ': </dev/tcp/{host}/80'; trap exit TERM; sleep infinity & wait"
    );
    let eager = |n: usize| {
        pod(&format!("eager-{n}")).on(n % 2).path(PATHS[n / 2 % 2]).command(&["bash", "-c", &script])
    };
    strangers.many_pods((0..scale(8, 60)).map(eager));
    shell.signal("hostlane-router", "STOP");
    let resumed = Undo::by(|| shell.signal("hostlane-router", "CONT"));
    for late in strangers.pods(PATHS.map(|path| pod(&format!("late-{path:?}").to_lowercase()).path(path))) {
        let outcomes = late.probe([false, true].map(|udp| Target { udp, ..Target::hasty(server.at(80)) }));
        assert!(outcomes.iter().all(Result::is_err), "{outcomes:?}");
    }
    assert_eq!(arrivals(), before);
    friend.connect(server.at(80));
    drop(resumed);
    let [newcomer] = test.pods([pod("newcomer")]);
    newcomer.await_path(server.at(80), Path::Lane);
}
