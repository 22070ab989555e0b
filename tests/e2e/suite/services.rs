//! Services take the lane with kube-proxy's semantics, or stay with kube-proxy.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use hostlane_e2e::*;

fn backend(name: &str, node: usize) -> PodSpec {
    pod(name).on(node).label("app", "echo").serving(8080)
}

/// A Service of the backends, on port 80, with `extra` merged into its spec.
fn expose(test: &Test, name: &str, extra: Value) -> SocketAddr {
    let mut spec = json!({"selector": {"app": "echo"}, "ports": [{"port": 80, "targetPort": 8080}]});
    api::merge(&mut spec, extra);
    SocketAddr::new(test.service(name, spec)[0], 80)
}

/// Waits until 40 connections in a row reach just these backends, each of them, on these paths.
fn await_backends(client: &Pod, service: SocketAddr, expected: &[(&str, Path)]) {
    eventually(&format!("{service} to lead to {expected:?}"), || {
        let mut seen = Vec::new();
        for _ in 0..40 {
            let connection = client.try_connect(Target::hasty(service))?;
            assert_eq!(connection.client.peer, service, "{connection:?}");
            let reached = (connection.server.pod.clone(), connection.path());
            if !seen.contains(&reached) {
                seen.push(reached);
            }
        }
        let known = |(pod, path): &(String, Path)| expected.contains(&(pod, *path));
        check(seen.len() == expected.len() && seen.iter().all(known), &seen)
    });
}

#[test]
fn a_cluster_ip_and_a_headless_name_take_the_lane() {
    let test = Test::start();
    let service = expose(&test, "echo", json!({}));
    test.service("headless", json!({"clusterIP": "None", "selector": {"app": "echo"}}));
    let [client, server] = test.pods([pod("client"), backend("server", 1)]);
    client.await_path(service, Path::Lane);
    let connection = client.assert_transfer(service, Path::Lane);
    assert_eq!(connection.client.peer, service);
    assert_eq!(connection.server.local, server.at(8080));
    assert_eq!(connection.server.peer, connection.client.local);
    assert_eq!(connection.client.local.ip(), client.address());
    assert_eq!(client.connect(service).server.pod, "server");

    let resolved = eventually("the headless name to resolve", || {
        let output = client.run(&["getent", "ahosts", "headless"]);
        output.stdout.split_whitespace().next().and_then(|word| word.parse().ok()).ok_or(output.stderr)
    });
    client.await_path(SocketAddr::new(resolved, 8080), Path::Lane);
}

#[test]
fn a_named_target_port_is_each_backends_own_and_policy_is_judged_on_it() {
    let test = Test::start();
    let service = expose(&test, "echo", json!({"ports": [{"port": 80, "targetPort": "echo"}]}));
    let on_port = |name, port: u16| {
        backend(name, 1).serving(port).container(json!({"ports": [{"name": "echo", "containerPort": port}]}))
    };
    let [client, old, new] = test.pods([pod("client"), on_port("old", 8080), on_port("new", 9090)]);
    await_backends(&client, service, &[("old", Path::Lane), ("new", Path::Lane)]);
    for connection in client.connect_many(service, 20) {
        assert_eq!(
            connection.server.local,
            if connection.server.pod == "old" { old.at(8080) } else { new.at(9090) }
        );
    }

    // The Service's own port opens nothing.
    let ports = json!([{"port": 80}, {"port": 9090}]);
    test.policy(
        "new-only",
        json!({"podSelector": {}, "policyTypes": ["Egress"], "egress": [{"ports": ports}]}),
    );
    client.await_failure(old.at(8080), "ETIMEDOUT");
    client.await_path(new.at(9090), Path::Lane);
    let outcomes = client.probe([Target::hasty(service); 40]);
    let reached: Vec<_> = outcomes.iter().flatten().map(|connection| &*connection.server.pod).collect();
    assert!((1..40).contains(&reached.len()) && !reached.contains(&"old"), "{outcomes:?}");
}

/// kube-proxy picks again for each repeated SYN, and so gets past a backend that drops it.
#[test]
fn a_blocking_connect_gets_past_a_backend_that_denies_it_as_on_the_overlay() {
    let test = Test::start();
    let service = expose(&test, "echo", json!({}));
    let [lane, overlay, shut, _] =
        test.pods([pod("lane"), pod("overlay").path(Path::Overlay), backend("shut", 0), backend("open", 1)]);
    await_backends(&lane, service, &[("shut", Path::Lane), ("open", Path::Lane)]);
    test.policy("shut", json!({"podSelector": {"matchLabels": {"pod": "shut"}}}));
    lane.await_failure(shut.at(8080), "ETIMEDOUT");
    let target = Target { blocking: true, timeout: Duration::from_secs(8), ..service.into() };
    for reached in in_parallel([&lane, &overlay], |client| client.probe([target; 60])) {
        // With four tries, one in sixteen fails. With one, every other would.
        assert!(reached.iter().flatten().count() >= 45, "{reached:?}");
    }
}

#[test]
fn a_pod_that_dials_its_own_service_reaches_every_backend_through_kube_proxy() {
    let test = Test::start();
    let service = expose(&test, "echo", json!({}));
    let [own, _] = test.pods([backend("own", 0), backend("other", 1)]);
    await_backends(&own, service, &[("own", Path::Overlay), ("other", Path::Overlay)]);
}

#[test]
fn only_ready_endpoints_serve_and_terminating_ones_are_the_last_resort() {
    let test = Test::start();
    let service = expose(&test, "echo", json!({}));
    let gated = |name| backend(name, 1).spec(json!({"terminationGracePeriodSeconds": 300}));
    let [client, twin] = test.pods([pod("client"), pod("twin").path(Path::Overlay)]);
    // kube-router accepts the packet ahead of the rule by which kube-proxy would refuse it.
    let errno = if over_kube_router() { "ETIMEDOUT" } else { "ECONNREFUSED" };
    [&twin, &client].iter().for_each(|pod| pod.await_failure(service, errno));

    test.apply(
        backend("unready", 1).spec(json!({"readinessGates": [{"conditionType": "hostlane.test/never"}]})).0,
    );
    let [leaving, staying] = test.pods([gated("leaving"), backend("staying", 0)]);
    let _hurry = Undo::by(|| leaving.interrupt());
    await_backends(&client, service, &[("leaving", Path::Lane), ("staying", Path::Lane)]);
    let held = Traffic::start(&client, leaving.at(8080), Path::Lane);
    api::delete(&leaving.api_path());
    await_backends(&client, service, &[("staying", Path::Lane)]);
    staying.delete();
    await_backends(&client, service, &[("leaving", Path::Lane)]);
    held.assert_undisturbed();
}

#[test]
fn affinity_traffic_policy_and_traffic_distribution_hold() {
    let test = Test::start();
    let sticky = expose(&test, "sticky", json!({"sessionAffinity": "ClientIP"}));
    let local = expose(&test, "local", json!({"internalTrafficPolicy": "Local"}));
    let close = expose(&test, "close", json!({"trafficDistribution": "PreferSameNode"}));
    let plain = expose(&test, "plain", json!({}));
    let [client, near, _] = test.pods([pod("client"), backend("near", 0), backend("far", 1)]);
    await_backends(&client, plain, &[("near", Path::Lane), ("far", Path::Lane)]);

    // kube-proxy forgets its choice whenever the endpoints change, so let it settle.
    let await_only = |service, name: Option<&str>| {
        eventually(&format!("{service} to lead to one backend"), || {
            let first = client.try_connect(Target::hasty(service))?.server.pod;
            let reached = client.probe([Target::hasty(service); 40]);
            let same = |outcome: &Outcome| {
                outcome.as_ref().is_ok_and(|reached| reached.server.pod == name.unwrap_or(&first))
            };
            check(reached.iter().all(same), &reached)
        })
    };
    await_only(sticky, None);
    assert_eq!(client.connect(sticky).path(), Path::Overlay, "only kube-proxy remembers its choice");
    await_only(local, Some("near"));
    await_only(close, Some("near"));
    near.delete();
    await_only(close, Some("far"));
    client.await_failure(local, "ETIMEDOUT");
}

#[test]
fn connections_spread_evenly_and_all_go_to_kube_proxy_while_one_backend_is_opted_out() {
    let test = Test::start();
    let service = expose(&test, "echo", json!({}));
    let names = ["a", "b", "c", "d", "e"];
    let specs = names.iter().enumerate().map(|(index, name)| backend(name, index % 2));
    let pods = test.many_pods([pod("client")].into_iter().chain(specs));
    for (mode, path) in [(None, Path::Lane), (Some("overlay"), Path::Overlay), (None, Path::Lane)] {
        pods[5].annotate(MODE, mode);
        await_backends(&pods[0], service, &names.map(|name| (name, path)));
        let mut shares = BTreeMap::<String, u32>::new();
        for connection in pods[0].connect_many(service, 3500).into_iter().filter(|it| it.path() == path) {
            *shares.entry(connection.server.pod).or_default() += 1;
        }
        assert!(names.iter().all(|name| (560..=820).contains(&shares[*name])), "on the {path:?}: {shares:?}");
    }
}

#[test]
fn a_rolling_update_under_load_fails_no_more_connections_than_on_the_overlay() {
    let test = Test::start();
    let service = expose(&test, "echo", json!({}));
    let roll_out = |revision: &str| {
        let spec = json!({"nodeName": null, "terminationGracePeriodSeconds": 3});
        let template = backend("echo", 0).label("revision", revision).spec(spec).0;
        test.apply(json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "echo"}, "spec": {
            "replicas": 5,
            "selector": {"matchLabels": {"app": "echo"}},
            "strategy": {"rollingUpdate": {"maxSurge": 2, "maxUnavailable": 1}},
            "template": {"metadata": {"labels": template["metadata"]["labels"]}, "spec": template["spec"]},
        }}));
        within(2 * TIMEOUT, "the rollout", || {
            let pods = api::list(&test.path("pods?labelSelector=app=echo"));
            let current = pods
                .iter()
                .filter(|pod| api::is_ready(pod) && pod["metadata"]["labels"]["revision"] == revision);
            let counts = (current.count(), pods.len());
            check(counts == (5, 5), counts)
        });
    };
    roll_out("old");
    let clients = test.pods([pod("lane"), pod("overlay").path(Path::Overlay)]);
    clients[0].await_path(service, Path::Lane);
    clients[1].await_path(service, Path::Overlay);
    let traffic = clients.each_ref().map(|client| Traffic::short(client, service));
    roll_out("new");
    let [lane, overlay] = traffic.map(Traffic::stop);
    assert!(
        lane.failed.len() <= overlay.failed.len() && lane.lane > lane.overlay,
        "{lane:?} against {overlay:?}"
    );
}
