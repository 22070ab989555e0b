//! Each fault fires an alert that names its node, fails `check` with its cause, and ends with its remedy.

use std::time::Duration;

use hostlane_e2e::cluster::system_namespace;
use hostlane_e2e::*;

use crate::prometheus::Prometheus;

#[track_caller]
pub fn assert_check_fails(test: &Test, node: usize, name: &str, cause: &str) {
    eventually(&format!("the check {name} to name {cause}"), || {
        let detail = test.await_check(node, name, "fail");
        check(detail.contains(cause), detail)
    });
    assert_eq!(test.hostlane("check").status, 1);
}

pub fn helm_test() -> Output {
    shell(&format!("helm test hostlane --namespace {}", system_namespace()))
}

#[track_caller]
pub fn assert_helm_test_fails(cause: &str) {
    let output = helm_test();
    assert!(output.status != 0 && format!("{output:?}").contains(cause), "{output:?}");
}

#[test]
fn a_firewall_between_the_nodes() {
    let (test, prometheus) = (Test::exclusive(), Prometheus::start());
    let [shell] = test.pods([node_shell(1)]);
    helm_test().success();

    let blocked = shell.firewall("input", "udp dport 4789 drop");
    prometheus.await_alert("HostlaneTunnelDown", 1);
    assert_check_fails(&test, 1, "tunnel", "UDP 4789");
    assert!(test.hostlane("status").success().contains("the tunnel fails"));
    assert_helm_test_fails("answer");
    drop(blocked);
    prometheus.await_calm(&test);

    let lane = shell.in_lane();
    let blocked = lane.firewall("input", "tcp dport 61000-64999 drop");
    prometheus.await_alert("HostlaneLaneBlocked", 0);
    assert_check_fails(&test, 0, "peers", "TCP 61000-64999");
    assert_helm_test_fails("the other path");
    drop(blocked);
    prometheus.await_calm(&test);

    let narrow = shell.firewall("input", "udp dport 4789 meta length > 1400 drop");
    prometheus.await_alert("HostlaneTunnelDropsLargePackets", 1);
    assert_check_fails(&test, 1, "tunnel", "overlay.mtu");
    let _lowered = Release::change("overlay.mtu=1350");
    prometheus.await_calm(&test);
    let [client, server] = test.pods([pod("client").path(Path::Overlay), pod("server").on(1).serving(80)]);
    client.assert_transfer(server.at(80), Path::Overlay);
    // Or the rollout back to the full MTU would halt.
    drop(narrow);
}

#[test]
fn a_legacy_forward_chain_that_drops() {
    let (test, prometheus) = (Test::exclusive(), Prometheus::start());
    let [client, server, shell] =
        test.pods([pod("client").path(Path::Overlay), pod("server").on(1).serving(80), node_shell(0)]);
    let _open = Undo::by(|| drop(shell.sh("iptables-legacy -P FORWARD ACCEPT; iptables-legacy -F FORWARD")));
    shell.sh("iptables-legacy -P FORWARD DROP");
    client.await_failure(server.at(80), "ETIMEDOUT");
    prometheus.await_alert("HostlaneForwardingBlocked", 0);
    assert_check_fails(&test, 0, "forwarding", "FORWARD chain of iptables-legacy");
    shell.sh("iptables-legacy -A FORWARD -i hlv+ -j ACCEPT; iptables-legacy -A FORWARD -o hlv+ -j ACCEPT");
    client.assert_transfer(server.at(80), Path::Overlay);
    prometheus.await_calm(&test);
}

#[test]
fn a_node_that_registers_again_with_a_new_and_small_pod_cidr() {
    let (test, prometheus) = (Test::exclusive(), Prometheus::start());
    let [client, _old] = test.pods([pod("client"), pod("old").on(1)]);
    let node = &nodes()[1];
    let dns = "/api/v1/namespaces/kube-system/pods?labelSelector=k8s-app=kube-dns";
    let register = |range: &str| {
        let edit = format!(
            r#"del(.metadata.uid, .metadata.resourceVersion) | .spec = {{podCIDR: "{range}", podCIDRs: ["{range}"]}}"#
        );
        shell(&format!(
            "kubectl get node {} -o json | jq '{edit}' | kubectl replace --force -f -",
            node.name
        ))
        .success();
    };
    let restore = Undo::by(|| {
        test.delete_pods("pod");
        register(&node.pod_subnets[0]);
        api::delete(dns);
    });
    register("10.244.77.0/30");
    prometheus.await_alert("HostlanePodsWithoutNetwork", 1);
    assert_check_fails(&test, 1, "links", &format!("{}/old", test.name));
    test.await_event("old", &["another podCIDR", "delete the pod"]);

    test.delete_pods("pod=old");
    let [new, _] = test.pods([pod("new").on(1).serving(80), pod("last").on(1)]);
    client.await_path(new.at(80), Path::Lane);
    test.apply(pod("homeless").on(1).0);
    prometheus.await_alert("HostlaneAddressesRunningOut", 1);
    assert_check_fails(&test, 1, "addresses", "used up");
    prometheus.await_query(r#"increase(hostlane_cni_calls_total{command="add", outcome="failed"}[5m]) > 0"#);
    prometheus.await_query("increase(hostlane_cni_add_seconds_count[5m]) > 2");
    drop(restore);
    prometheus.await_query(r#"absent(ALERTS{alertname!="HostlanePodsFailToStart"})"#);
}

#[test]
fn a_router_that_cannot_start() {
    let (test, prometheus) = (Test::exclusive(), Prometheus::start());
    let [shell] = test.pods([node_shell(1)]);
    let node = &nodes()[1].name;
    shell.signal("hostlane-keeper", "KILL");
    // The first event of a series counts too.
    prometheus.await_query(&format!(r#"increase(hostlane_keeper_restarts_total{{node="{node}"}}[1m]) > 0"#));
    test.await_check(1, "guard", "pass");
    shell.sh("echo the-last-words >>/proc/1/root/run/hostlane/keeper.log");
    let bundled = || {
        let file = tempfile::NamedTempFile::new().unwrap();
        test.hostlane(&format!("bundle --file {}", file.path().display())).success();
        let bundle: Value = serde_json::from_reader(file).unwrap();
        let mut components = bundle["components"].as_object().unwrap().values();
        let router = components.find(|it| api::text(&it["keeperLog"]).contains("the-last-words"));
        (
            api::text(&router.expect("the keeper's log")["log"]).to_owned(),
            bundle["check"]["errors"][node].clone(),
        )
    };
    assert!(bundled().1.is_null());

    let squatter =
        shell.start(&["sh", "-c", "until socat TCP4-LISTEN:9642,reuseaddr,fork /dev/null; do :; done"]);
    let mend = Undo::by(|| {
        squatter.finish(Duration::ZERO);
        api::delete(&Component::Router.selection_on(1));
        Component::Router.await_rollout();
    });
    api::delete(&Component::Router.selection_on(1));
    prometheus.await_alert("HostlaneRouterDown", 1);
    let output = test.hostlane("check");
    assert!(output.status == 1 && output.stderr.contains(&format!("node {node}: its router")), "{output:?}");
    let (log, error) = bundled();
    assert!(log.contains("binding the HTTP address") && error.is_string(), "{log}");
    let scheduled = |name: &str| pod(name).spec(json!({"nodeName": null}));
    for pod in test.many_pods(["a", "b", "c", "d"].map(scheduled)) {
        assert_eq!(api::get(&pod.api_path()).unwrap()["spec"]["nodeName"], nodes()[0].name);
    }
    drop(mend);
    prometheus.await_calm(&test);
    test.pods([scheduled("back").spec(json!({"nodeSelector": {"kubernetes.io/hostname": node}}))]);

    let only_first = format!(r"router.nodeSelector.kubernetes\.io/hostname={}", nodes()[0].name);
    let elsewhere = Release::change(&format!("{only_first},router.haltOnLoss=false"));
    let output = test.hostlane("check");
    assert!(
        output.status == 1 && output.stderr.contains(&format!("node {node}: it has no router")),
        "{output:?}"
    );
    drop(elsewhere);
    prometheus.await_calm(&test);
}

#[test]
fn every_alert_has_a_runbook() {
    let alerts = shell(r"sed -n 's/.*- alert: //p' deploy/helm/hostlane/rules.yaml").success();
    assert_eq!(shell(r"sed -n 's/^### //p' docs/alerts.md").success(), alerts);
    assert!(alerts.lines().count() > 10);
}
