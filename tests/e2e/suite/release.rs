//! The chart's life: upgrade with other values, uninstall, and install again.

use hostlane_e2e::cluster::system_namespace;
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

/// Everything on a node that bears our name.
const TRACES: &str = r#"
    cd /proc/1/root
    find etc/cni opt/cni var/lib run sys/fs/bpf sys/fs/cgroup/ -maxdepth 2 -iname '*hostlane*' ! -name '*hostlane-lab*'
    { ip -oneline link; ip rule; ip -6 rule; nft list tables; iptables -S; } | grep hostlane || true"#;

#[test]
fn uninstall_leaves_no_trace_and_a_new_install_works() {
    let test = Test::exclusive();
    let shells = test.pods([node_shell(0), node_shell(1)]);
    let [client, server] = test.pair();
    client.await_path(server.at(80), Path::Lane);
    assert!(shells.iter().all(|shell| shell.sh(TRACES).contains("hostlane.vx")));
    test.delete_pods("pod%20in%20(client,server)");

    let release = Release::find();
    let reinstall = Undo::by(|| {
        release.install("");
        // Their network went with the plugin.
        let dns = "/api/v1/namespaces/kube-system/pods?labelSelector=k8s-app=kube-dns";
        api::delete(dns);
        eventually("DNS to return", || check(api::list(dns).iter().any(api::is_ready), "no pod is ready"));
    });
    helm(&["uninstall", "hostlane", "--namespace", system_namespace(), "--wait"]);
    eventually("hostlane's objects to go", || {
        let kinds = "pods,secrets,configmaps,serviceaccounts,services,jobs,roles,clusterroles";
        let names = kubectl(&["get", kinds, "--namespace", system_namespace(), "--output", "name"]);
        // The control plane's pods are named after their node, which on kind is named after us.
        let ours: Vec<_> =
            names.lines().filter(|name| name.contains("hostlane") && !name.contains("-hostlane-")).collect();
        check(ours.is_empty(), ours)
    });
    for shell in &shells {
        assert_eq!(shell.sh(TRACES), "", "on {}", shell.name);
        assert_eq!(shell.processes("hostlane-keeper"), [0; 0]);
    }

    drop(reinstall);
    let [client, server] = test.pair();
    client.await_path(server.at(80), Path::Lane);
    client.assert_transfer(server.at(80), Path::Lane);
}
