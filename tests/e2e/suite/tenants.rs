//! No tenant can stop another, or read about it.

use std::net::SocketAddr;

use hostlane_e2e::cluster::system_namespace;
use hostlane_e2e::*;

use crate::scene::replace;

fn many(count: usize, item: impl Fn(usize) -> Value) -> Value {
    (0..count).map(item).collect()
}

fn only(pod: &str) -> Value {
    json!({"matchLabels": {"pod": pod}})
}

fn at_node(node: usize, port: u16) -> SocketAddr {
    (nodes()[node].address, port).into()
}

#[test]
fn a_wide_policy_is_enforced_and_a_neighbours_deny_and_new_pod_still_get_through() {
    let (test, tenant) = (Test::start(), Namespace::create());
    let named = json!({"ports": [{"name": "p149", "containerPort": 80}]});
    let [wide, target] = tenant.pods([pod("wide").on(1), pod("a149").serving(80).container(named)]);
    let [client, server] = test.pods([pod("client").path(Path::Overlay), pod("server").on(1)]);
    server.serve(80);
    let held = Held::open(&client, &server, server.at(80), Path::Overlay);
    let rule = json!({
        "to": many(150, |n| json!({"podSelector": only(&format!("a{n}"))})),
        "ports": many(150, |n| json!({"port": format!("p{n}")})),
    });
    tenant.policy("wide", json!({"podSelector": only("wide"), "policyTypes": ["Egress"], "egress": [rule]}));
    wide.await_failure(server.at(80), "ETIMEDOUT");
    wide.await_path(target.at(80), Path::Lane);
    target.annotate(MODE, Some("overlay"));
    wide.await_path(target.at(80), Path::Overlay);

    test.policy("deny", json!({"podSelector": only("server")}));
    held.assert_cut();
    test.pods([pod("new").on(1)]);
}

#[test]
fn a_policy_past_a_limit_isolates_only_its_own_pods_and_is_named() {
    let test = Test::start();
    let [client, server, other] =
        test.pods([pod("client"), pod("server").on(1).serving(80), pod("other").on(1).serving(80)]);
    let welcome = |rules| {
        test.policy("huge", json!({"podSelector": only("server"), "ingress": many(rules, |_| json!({}))}))
    };
    welcome(251);
    let event = test.await_event("huge", &["more than 250 rules", "allows nothing"]);
    assert_eq!(
        (&event["reason"], &event["involvedObject"]["kind"]),
        (&json!("ObjectRefused"), &json!("NetworkPolicy"))
    );
    client.await_failure(server.at(80), "ETIMEDOUT");
    client.await_path(other.at(80), Path::Lane);
    welcome(250);
    client.await_path(server.at(80), Path::Lane);
}

#[test]
fn a_policy_with_a_time_past_the_calendar_and_a_mapped_exception_holds_through_a_restart() {
    let test = Test::exclusive();
    let [client, stranger, server] =
        test.pods([pod("client"), pod("stranger"), pod("server").on(1).serving(80)]);
    let (everyone, hole) = match stranger.address() {
        std::net::IpAddr::V4(address) => ("0.0.0.0/0", format!("::ffff:{address}/128")),
        address => ("::/0", format!("{address}/128")),
    };
    let history = json!({
        "manager": "far", "operation": "Update", "apiVersion": "networking.k8s.io/v1", "time": "9999-12-31T23:59:59Z",
        "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {"f:labels": {"f:unset": {}}}},
    });
    let policy = json!({
        "metadata": {"name": "odd", "managedFields": [history]},
        "spec": {"podSelector": only("server"), "ingress": [{"from": [{"ipBlock": {"cidr": everyone, "except": [hole]}}]}]},
    });
    let policies = format!("/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies", test.name);
    let (code, stored) = api::request("POST", &policies, "application/json", &policy.to_string());
    assert!(code == 201 && stored.contains("9999-12-31"), "{stored}");
    stranger.await_failure(server.at(80), "ETIMEDOUT");

    replace(Component::Controller);
    test.pods([pod("later").on(1)])[0].await_path(server.at(80), Path::Lane);
    client.await_path(server.at(80), Path::Lane);
    assert!(stranger.try_connect(Target::hasty(server.at(80))).is_err());
}

#[test]
fn a_revocations_event_does_not_name_another_namespaces_pod() {
    let (test, other) = (Test::start(), Namespace::create());
    let ([server], [payroll]) = (test.pods([pod("server").on(1)]), other.pods([pod("payroll")]));
    server.serve(80);
    let _held = Held::open(&payroll, &server, server.at(80), Path::Lane);
    test.policy("deny", json!({"podSelector": {}}));
    let event = test.await_event("server", &["Cut", &payroll.address().to_string()]);
    assert!(!api::text(&event["message"]).contains("payroll"), "{event}");
}

#[test]
fn only_the_node_and_the_operators_scraper_see_pods_in_the_metrics() {
    let test = Test::exclusive();
    let secret = json!({
        "apiVersion": "v1", "kind": "Secret", "stringData": {"token": "open sesame\r\n"},
        "metadata": {"namespace": system_namespace(), "name": "e2e-scraper"},
    });
    api::apply(&secret);
    let _secret = Undo::by(|| api::delete(&api::path_of(&secret)));
    let [curious, _payroll, shell] = test.pods([pod("curious"), pod("payroll").on(1), node_shell(1)]);
    let names_pods = |node, token: &str| {
        let url = format!("http://{}/metrics", at_node(node, Component::Router.http_port()));
        let text = curious.sh(&format!("curl -sSf -H 'Authorization: Bearer {token}' {url}"));
        assert!(text.contains("hostlane_overlay_ready 1") && text.ends_with("# EOF\n"), "{text}");
        text.contains(&test.name)
    };
    assert!(shell.scrape(Component::Router).contains("payroll"));
    assert_eq!([names_pods(0, ""), names_pods(1, ""), names_pods(1, "open sesame")], [false; 3]);

    let _allowed = Release::change("metrics.tokenSecret=e2e-scraper");
    assert_eq!(
        [names_pods(1, "open sesame"), names_pods(1, "open"), names_pods(1, "")],
        [true, false, false]
    );
}

#[test]
fn a_pod_can_neither_crowd_out_a_health_check_or_a_scrape_nor_reach_the_controller() {
    let test = Test::start();
    let [crowd, scraper, shell] = test.pods([pod("crowd"), pod("scraper"), node_shell(1)]);
    let http = at_node(1, Component::Router.http_port());
    let hold = format!(
        "import socket, time; held = [socket.create_connection(('{}', {})) for _ in range(600)]
open('/tmp/held', 'w'); time.sleep(60)",
        http.ip(),
        http.port()
    );
    crowd.start(&["python3", "-S", "-c", &hold]);
    eventually("the connections", || check(crowd.run(&["ls", "/tmp/held"]).status == 0, "none yet"));
    shell.sh(&format!("curl -sSf http://127.0.0.1:{}/healthz http://{http}/readyz", http.port()));
    // It shares the crowd's address, by masquerade.
    scraper.sh(&format!("curl -sSf http://{http}/metrics"));

    let service = format!("/api/v1/namespaces/{}/services/hostlane-controller", system_namespace());
    let service = api::text(&api::get(&service).unwrap()["spec"]["clusterIP"]).parse().unwrap();
    for target in [at_node(0, 9640), at_node(1, 9640), SocketAddr::new(service, 9640)] {
        let knock = format!("socat -u /dev/null TCP:{target},connect-timeout=0.5");
        assert!(scraper.run(&["sh", "-c", &knock]).stderr.contains("timed out"), "{target} is open to pods");
    }
    shell.sh(&format!("socat -u /dev/null TCP:{},connect-timeout=10", SocketAddr::new(service, 9640)));
}

#[test]
fn the_controller_may_write_its_own_secret_and_no_other() {
    let _test = Test::start();
    let namespace = system_namespace();
    let try_as_controller = |verb: &str, name: &str, kind: &str| {
        let annotations = json!({"kubernetes.io/service-account.name": "default"});
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "type": kind, "metadata": {"name": name, "annotations": annotations}});
        let user = format!("system:serviceaccount:{namespace}:hostlane-controller");
        shell(&format!(
            "kubectl {verb} --dry-run=server --as {user} --namespace {namespace} -f - <<<'{secret}'"
        ))
    };
    for verb in ["create", "apply --server-side"] {
        let refusal = try_as_controller(verb, "bootstrap-token-abcdef", "bootstrap.kubernetes.io/token");
        assert!(refusal.stderr.contains("forbidden"), "{refusal:?}");
    }
    try_as_controller("apply --server-side", "hostlane-ca", "Opaque").success();
}
