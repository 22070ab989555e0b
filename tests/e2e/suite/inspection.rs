//! The CLI and the metrics, against connections whose path the kernel has confirmed.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::Stdio;

use hostlane_e2e::*;

const MEBIBYTE: u64 = 1 << 20;

#[track_caller]
fn assert_holds(actual: &Value, expected: Value) {
    let mut merged = actual.clone();
    api::merge(&mut merged, expected.clone());
    assert_eq!(*actual, merged, "expected {expected}");
}

#[track_caller]
fn assert_line(text: &str, words: &[&str]) {
    assert!(text.lines().any(|line| words.iter().all(|word| line.contains(word))), "no {words:?} in\n{text}");
}

fn web_service(test: &Test) -> SocketAddr {
    let spec = json!({"selector": {"app": "web"}, "ports": [{"port": 8080, "targetPort": 80}]});
    (test.service("web", spec)[0], 8080).into()
}

#[test]
fn status_check_pods_and_connections_show_what_is_on_which_path() {
    let test = Test::start();
    let [client, server, slow] = test.pods([
        pod("client").annotate("hostlane.io/max-connections", "50"),
        pod("server").on(1).label("app", "web"),
        pod("slow").path(Path::Overlay),
    ]);
    server.serve(80);
    let service = web_service(&test);
    let (here, there) = (&nodes()[0].name, &nodes()[1].name);
    client.await_path(service, Path::Lane);
    let held = Held::open(&client, &server, service, Path::Lane);
    let other = Held::open(&slow, &server, server.at(80), Path::Overlay);

    let status = &test.ask(&format!("status {here}"))["items"][0];
    assert_holds(status, json!({"node": here, "overlayReady": true, "controllerConnected": true}));
    assert!(status["laneFault"].is_null() && status["generation"].is_u64(), "{status}");
    assert_eq!(status["peers"].get(there), Some(&Value::Null), "{status}");
    assert_line(&test.hostlane("status").success(), &[there, "ready", "connected"]);
    assert_line(&test.hostlane("check").success(), &[there, "guard", "pass"]);

    let pods = &test.ask("pods")["items"];
    assert_holds(&pods[0], json!({"name": "client", "path": "lane", "limits": {"maxConnections": 50}}));
    assert_holds(&pods[1], json!({"name": "server", "node": there, "containers": {"main": true}}));
    assert_holds(&pods[2], json!({"name": "slow", "path": "overlay", "reason": "opted-out"}));
    assert_line(&test.hostlane("pods -A").success(), &[&test.name, "slow", "hostlane.io/mode is overlay"]);

    let named = |pod: &str| format!("{}/{pod}", test.name);
    let listed = test.ask("connections");
    let end = |pod: &str, peer: &str| {
        let found =
            api::items(&listed["items"]).iter().find(|it| it["pod"] == pod && it["peerPod"] == named(peer));
        found.unwrap_or_else(|| panic!("nothing from {pod} to {peer} in {listed:#}"))
    };
    let dialed = json!({"path": "lane", "role": "client", "service": named("web"), "peer": server.at(80)});
    assert_holds(end("client", "server"), dialed);
    assert_holds(end("server", "client"), json!({"path": "lane", "role": "server", "local": server.at(80)}));
    assert_holds(end("slow", "server"), json!({"path": "overlay", "role": "client"}));
    assert_holds(end("server", "slow"), json!({"path": "overlay", "role": "server"}));
    for pod in ["client", "slow"] {
        let end = end(pod, "server");
        assert!(
            end["bytesReceived"].as_u64() > Some(0) && end["roundTripMicros"].as_u64() > Some(0),
            "{end}"
        );
    }

    let mut watch =
        test.hostlane_command("connections client --watch").stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    assert_eq!(lines.map(Result::unwrap).filter(|line| line.starts_with("NAMESPACE")).take(2).count(), 2);
    assert!(watch.wait().unwrap().success(), "it ends quietly when its reader does");
    held.assert_alive();
    other.assert_alive();
}

#[test]
fn explain_foretells_the_verdict_and_the_path() {
    let test = Test::start();
    let web = |name| pod(name).on(1).label("app", "web").serving(80);
    let [client, fast, slow] = test.pods([pod("client"), web("fast"), web("slow").path(Path::Overlay)]);
    web_service(&test);
    let route = |arguments: &str| test.ask(&format!("explain client {arguments}"))["routes"][0].clone();
    let named = |name: &str| format!("{}/{name}", test.name);

    client.await_path(fast.at(80), Path::Lane);
    client.await_path(slow.at(80), Path::Overlay);
    let open = json!({"verdict": "open"});
    assert_holds(
        &route("fast:80"),
        json!({"allowed": true, "path": "lane", "egress": open, "ingress": open}),
    );
    assert_holds(&route(&slow.at(80).to_string()), json!({"pod": named("slow"), "reason": "peer-held-back"}));
    assert_holds(&route("pod/fast:81"), json!({"path": "overlay", "reason": "no-listener"}));
    assert_holds(&route("fast:80 --protocol udp"), json!({"path": "overlay", "reason": "not-tcp"}));
    eventually("both backends", || {
        let explanation = test.ask(&format!("explain client web.{}:8080", test.name));
        let mut reasons: Vec<_> =
            api::items(&explanation["routes"]).iter().map(|it| api::text(&it["reason"])).collect();
        reasons.sort_unstable();
        check(reasons == ["mixed-service", "peer-held-back"], &explanation)
    });

    test.policy("closed", json!({"podSelector": {"matchLabels": {"app": "web"}}}));
    client.await_failure(fast.at(80), "ETIMEDOUT");
    let denied = json!({"verdict": "denied", "policies": [named("closed")]});
    assert_holds(&route("fast:80"), json!({"allowed": false, "egress": open, "ingress": denied}));
    assert_line(&test.hostlane("explain client fast:80").success(), &["Ingress", "denied", &named("closed")]);

    test.policy("web", json!({"podSelector": {}, "ingress": [{"ports": [{"port": 80}]}]}));
    client.await_path(fast.at(80), Path::Lane);
    assert_holds(
        &route("fast:80"),
        json!({"allowed": true, "path": "lane", "ingress": {"policy": named("web")}}),
    );

    for (arguments, cause) in [
        ("explain nobody fast:80", "has no pod nobody"),
        ("explain client nowhere:80", "no Service or pod nowhere"),
        ("explain client web:80", "[8080]"),
        ("status no-such-node", "it has no router"),
        ("status --hostlane-namespace default", "no router runs in namespace default"),
    ] {
        let output = test.hostlane(arguments);
        assert!(output.status == 1 && output.stderr.contains(cause), "{arguments}: {}", output.stderr);
    }
}

/// The sum of a metric's series that have all of `labels`, over some nodes.
fn metric(component: Component, shells: &[Pod], name: &str, labels: &[&str]) -> u64 {
    let text: String = shells.iter().map(|shell| shell.scrape(component)).collect();
    let wanted = |line: &&str| {
        line.split(['{', ' ']).next() == Some(name) && labels.iter().all(|it| line.contains(it))
    };
    text.lines().filter(wanted).map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}

#[test]
fn metrics_agree_with_the_traffic_sent() {
    let test = Test::start();
    let slow = pod("slow").on(1).path(Path::Overlay).serving(80);
    let [client, server, slow, shells @ ..] =
        test.pods([pod("client"), pod("server").on(1), slow, node_shell(0), node_shell(1)]);
    server.serve(80);
    let router = |name: &str, labels: &[&str]| metric(Component::Router, &shells, name, labels);
    let namespace = format!("namespace=\"{}\"", test.name);
    let readings = || {
        [
            router("hostlane_pod_lane_connections_total", &[&namespace, "pod=\"client\"", "role=\"client\""]),
            router("hostlane_pod_lane_connections_total", &[&namespace, "pod=\"server\"", "role=\"server\""]),
            router("hostlane_pod_lane_bytes_total", &[&namespace, "pod=\"client\"", "egress"]) / MEBIBYTE,
            router("hostlane_pod_lane_bytes_total", &[&namespace, "pod=\"server\"", "ingress"]) / MEBIBYTE,
        ]
    };
    let fallbacks = || router("hostlane_dials_total", &["path=\"overlay\"", "peer-held-back"]);
    let (fallbacks_before, denials_before) = (fallbacks(), router("hostlane_policy_denials_total", &[]));

    // One connection stays open, and its bytes count all the same.
    let held = Held::open(&client, &server, server.at(80), Path::Lane);
    let opened = test.ask("pods client")["items"][0]["lane"]["dialed"].as_u64().unwrap();
    assert!(client.connect_many(server.at(80), 20).iter().all(|connection| connection.path() == Path::Lane));
    client.assert_transfer(server.at(80), Path::Lane);
    client.assert_transfer(slow.at(80), Path::Overlay);
    eventually("the metrics to count the lane's traffic alone", || {
        let seen = readings();
        check(seen == [opened + 21, opened + 21, 4, 4], seen)
    });
    assert_eq!(router("hostlane_pod_lane_open_connections", &[&namespace, "pod=\"client\""]), 1);
    assert!(fallbacks() > fallbacks_before && router("hostlane_dial_seconds_count", &[]) > 0);
    assert!(router("hostlane_pods", &["reason=\"opted-out\""]) > 0);
    assert_eq!(metric(Component::Router, &shells[..1], "hostlane_lane_ready", &[]), 1);

    let revocations_before = router("hostlane_policy_revocations_total", &["lane"]);
    test.policy("closed", json!({"podSelector": {}}));
    held.assert_cut();
    client.await_failure(server.at(80), "ETIMEDOUT");
    assert!(router("hostlane_policy_revocations_total", &["lane"]) > revocations_before);
    assert!(router("hostlane_policy_denials_total", &[]) > denials_before);
    assert!(router("hostlane_sync_lag_seconds_count", &[]) > 0);
    let followers = Component::Controller.pods().into_iter().map(|replica| {
        let (path, port) = (
            api::path_of(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": replica["metadata"]})),
            Component::Controller.http_port(),
        );
        let (_, text) = api::request("GET", &format!("{path}:{port}/proxy/metrics"), "text/plain", "");
        text.lines().find_map(|line| line.strip_prefix("hostlane_controller_routers ")?.parse::<usize>().ok())
    });
    assert_eq!(followers.sum::<Option<usize>>(), Some(Component::Router.pods().len()));
}
