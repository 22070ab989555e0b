//! The remedies of docs/troubleshooting.md that no test of a feature or a fault applies.

use hostlane_e2e::cluster::system_namespace;
use hostlane_e2e::*;

#[track_caller]
fn await_reason(test: &Test, pod: &str, reason: &str) {
    eventually(&format!("{pod} to be {reason}"), || {
        let listing = test.ask(&format!("pods {pod}"));
        check(listing["items"][0]["reason"] == reason, listing)
    });
}

#[track_caller]
fn await_description(component: Component, words: &str) {
    let selector = format!("app.kubernetes.io/component={}", component.name());
    eventually(&format!("a {} to show {words}", component.name()), || {
        let shown =
            kubectl(&["describe", "pods", "--namespace", system_namespace(), "--selector", &selector]);
        check(shown.contains(words), shown)
    });
}

#[test]
fn a_pod_takes_the_lane_once_it_is_rid_of_its_reason() {
    let test = Test::exclusive();
    let metadata = json!({"name": "plain"});
    api::apply(
        &json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": metadata, "handler": "runc"}),
    );
    let _class = Undo::by(|| drop(kubectl(&["delete", "runtimeclass", "plain"])));
    let classed = pod("classed").spec(json!({"runtimeClassName": "plain"}));
    let ports = json!({"name": "net.ipv4.ip_local_port_range", "value": "40000 40100"});
    let [server, shell, meshed, ..] = test.pods([
        pod("server").on(1).serving(80),
        node_shell(0),
        pod("meshed"),
        classed.clone(),
        pod("mistyped").annotate(MODE, "fast"),
        pod("powerful").container(json!({"securityContext": {"capabilities": {"add": ["NET_ADMIN"]}}})),
        pod("tuned").spec(json!({"securityContext": {"sysctls": [ports]}})),
    ]);

    let mesh = shell.in_network_of(&meshed);
    mesh.sh("iptables -t nat -A OUTPUT -p tcp --dport 81 -j REDIRECT --to-ports 15001");
    await_reason(&test, "meshed", "redirected");
    mesh.sh("iptables -t nat -F");
    meshed.serve(80);
    meshed.await_path(server.at(80), Path::Lane);
    server.await_path(meshed.at(80), Path::Lane);

    await_reason(&test, "classed", "sandboxed-runtime");
    await_reason(&test, "mistyped", "invalid-annotation");
    await_reason(&test, "powerful", "privileged");
    await_reason(&test, "tuned", "sysctl");
    let _listed = Release::change("lane.runtimeClasses={plain}");
    await_reason(&test, "classed", "not-injected");
    test.delete_pods("pod+in+(classed,mistyped,powerful,tuned)");
    for client in test.pods([classed, pod("mistyped").annotate(MODE, "lane"), pod("powerful"), pod("tuned")])
    {
        client.await_path(server.at(80), Path::Lane);
    }
}

#[test]
fn closed_ports_are_named_and_lane_traffic_can_be_captured() {
    let test = Test::exclusive();
    let [client, server, shells @ ..] =
        test.pods([pod("client"), pod("server").on(1).serving(80), node_shell(0), node_shell(1)]);
    let restart = || api::delete(&Component::Router.selection_on(1));

    let closed = shells.each_ref().map(|shell| shell.firewall("input", "tcp dport 9640 drop"));
    restart();
    eventually("the router to say why it is not Ready", || {
        let logs = test.logs(Component::Router);
        check(logs.contains("no answer from the controller"), logs)
    });
    drop(closed);
    Component::Router.await_rollout();

    let closed = shells[1].firewall("input", "tcp dport 9641 drop");
    eventually("the reason", || {
        let explained = test.ask("explain client server:80");
        check(explained.to_string().contains("peer-unreachable"), explained)
    });
    client.assert_transfer(server.at(80), Path::Overlay);
    drop(closed);
    client.await_path(server.at(80), Path::Lane);

    let traffic = Traffic::start(&client, server.at(80), Path::Lane);
    let captured = shells[0].in_lane().sh("tcpdump -Z root -nc 5 'tcp[tcpflags] & tcp-push != 0'");
    assert!(captured.contains(&nodes()[1].address.to_string()), "{captured}");
    traffic.assert_undisturbed();
}

#[test]
fn replicas_that_cannot_be_scheduled_say_why() {
    let _test = Test::exclusive();
    let release = Release::find();
    let restore = Undo::by(|| release.install(""));
    release.helm("upgrade", "controller.replicas=3").success();
    await_description(Component::Controller, "didn't have free ports");
    release.install("controller.replicas=1");

    api::delete(&Component::Controller.workload());
    release.helm("upgrade", "controller.nodeSelector.absent=label").success();
    await_description(Component::Controller, "didn't match Pod's node affinity/selector");
    eventually("the last replica to go", || {
        check(Component::Controller.pods().iter().all(|it| it["spec"]["nodeName"].is_null()), "one runs")
    });
    kubectl(&["delete", "configmap", "hostlane-ca", "--namespace", system_namespace()]);
    api::delete(&Component::Router.selection_on(1));
    await_description(Component::Router, r#"MountVolume.SetUp failed for volume "ca""#);
    drop(restore);
}

#[test]
fn a_pod_whose_filter_has_lost_both_holders_works_again_after_a_restart() {
    let test = Test::exclusive();
    let trapped = pod("client").annotate(INTERCEPT, "seccomp");
    let [client, server, shell] =
        test.pods([trapped.clone(), pod("server").on(1).serving(80), node_shell(0)]);
    let agent = client.trapped();
    agent.await_path(server.at(80), Path::Lane);
    shell.signal("hostlane-router", "STOP");
    shell.signal("hostlane-keeper", "KILL");
    shell.signal("hostlane-router", "KILL");
    agent.await_failure(server.at(80), "ENOSYS");

    test.await_check(0, "guard", "pass");
    client.delete();
    test.pods([trapped])[0].trapped().await_path(server.at(80), Path::Lane);
}
