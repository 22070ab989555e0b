//! What the released version printed and accepted, as kept in `tests/released`, is still printed and accepted.

use std::collections::BTreeSet;

use hostlane_e2e::*;

fn fixture(name: &str) -> String {
    std::fs::read_to_string(in_repository("tests/released").join(name)).unwrap()
}

/// Each field's path, and its type unless it is null. Lists count as one item, and so do maps by name.
fn fields(value: &Value, path: &str, found: &mut BTreeSet<String>) {
    found.insert(path.into());
    let is_map = [".peers", ".containers"].iter().any(|name| path.ends_with(name));
    match value {
        Value::Object(all) => {
            for (name, value) in all {
                fields(value, &format!("{path}.{}", if is_map { "*" } else { name }), found);
            }
        }
        Value::Array(all) => all.iter().for_each(|value| fields(value, &format!("{path}[]"), found)),
        Value::Bool(_) => _ = found.insert(format!("{path}: boolean")),
        Value::Number(_) => _ = found.insert(format!("{path}: number")),
        Value::String(_) => _ = found.insert(format!("{path}: string")),
        Value::Null => {}
    }
}

#[track_caller]
fn assert_keeps(what: &str, released: BTreeSet<String>, now: BTreeSet<String>) {
    assert!(!released.is_empty(), "the fixture of {what} is empty");
    assert_eq!(released.difference(&now).collect::<Vec<_>>(), [""; 0], "{what} has lost these");
}

/// Each series as its name and the names of its labels.
fn series(text: &str) -> BTreeSet<String> {
    let shape = |line: &str| {
        let (name, labels) = line.split_once('{').unwrap_or((line.split(' ').next().unwrap(), ""));
        let labels: BTreeSet<_> =
            labels.split(',').filter_map(|label| Some(label.split_once('=')?.0)).collect();
        [name].into_iter().chain(labels).collect::<Vec<_>>().join(" ")
    };
    text.lines().filter(|line| !line.starts_with('#')).map(shape).collect()
}

#[test]
fn the_clis_json_and_the_metrics_keep_every_field_and_name() {
    let test = Test::exclusive();
    let limited = pod("client")
        .annotate("kubernetes.io/egress-bandwidth", "100M")
        .annotate("kubernetes.io/ingress-bandwidth", "200M")
        .annotate("hostlane.io/connection-bandwidth", "50M")
        .annotate("hostlane.io/dscp", "CS1");
    let [client, slow, stranger, server, shells @ ..] = test.pods([
        limited,
        pod("slow").path(Path::Overlay),
        pod("stranger"),
        pod("server").on(1),
        node_shell(0),
        node_shell(1),
    ]);
    server.serve(80);
    let service = test.service("web", json!({"selector": {"pod": "server"}, "ports": [{"port": 80}]}));
    let clients = [(&client, Path::Lane), (&slow, Path::Overlay), (&stranger, Path::Lane)];
    let [.., unwelcome] =
        clients.map(|(from, path)| Held::open(from, &server, (service[0], 80).into(), path));
    let others = json!({"matchExpressions": [{"key": "pod", "operator": "NotIn", "values": ["stranger"]}]});
    let rules = json!([{"from": [{"podSelector": others}]}]);
    test.policy("known", json!({"podSelector": {"matchLabels": {"pod": "server"}}, "ingress": rules}));
    unwelcome.assert_cut();
    stranger.await_failure(server.at(80), "ETIMEDOUT");

    for (name, arguments) in [
        ("status", "status"),
        ("check", "check"),
        ("pods", "pods"),
        ("connections", "connections"),
        ("explain-allowed", "explain client web:80"),
        ("explain-denied", "explain stranger web:80"),
    ] {
        let answers =
            [serde_json::from_str(&fixture(&format!("cli/{name}.json"))).unwrap(), test.ask(arguments)];
        let [released, now] = answers.map(|answer: Value| {
            let mut found = BTreeSet::new();
            fields(&answer, "", &mut found);
            let checks = api::items(&answer["items"]).iter().filter(|_| name == "check");
            found.extend(checks.map(|check| format!("the check {}", check["name"])));
            found
        });
        // The changelog has the step for this one.
        assert_keeps(name, &released - &[r#"the check "lsm""#.into()].into(), now);
    }

    let lines = |name: &str| fixture(name).lines().map(str::to_owned).collect();
    let routers = shells.each_ref().map(|shell| shell.scrape(Component::Router)).concat();
    assert_keeps("a router's metrics", lines("router-metrics.txt"), series(&routers));
    let replica = api::text(&Component::Controller.pods()[0]["status"]["podIP"]).parse().unwrap();
    let replica = std::net::SocketAddr::new(replica, Component::Controller.http_port());
    let controller = slow.sh(&format!("curl -sSf http://{replica}/metrics"));
    assert_keeps("the controller's metrics", lines("controller-metrics.txt"), series(&controller));
}

#[test]
fn the_chart_takes_every_released_value_with_the_same_default() {
    let render =
        |flags: &str| shell(&format!("helm template hostlane deploy/helm/hostlane {flags}")).success();
    assert_eq!(render("--values tests/released/values.yaml"), render(""));
    // As under `--reuse-values`, which leaves out the defaults of values that are new.
    assert!(
        render("--set metrics=null,serviceMonitor.enabled=true")
            .contains("name: \"hostlane-metrics\", key: token")
    );
}
