//! Nodes that are not as hostlane would like them: each runs pods, or says why not.

use hostlane_e2e::cluster::system_namespace;
use hostlane_e2e::*;

use crate::faults::assert_check_fails;

const PREFLIGHT: &str = "check --image hostlane.test/hostlane:dev";

fn on_second(script: &str) -> String {
    on_node(1, script).success()
}

fn change_node(change: &str, undo: &'static str) -> Undo<'static> {
    on_second(change);
    Undo::by(move || drop(on_second(undo)))
}

fn restart_router() {
    api::delete(&Component::Router.selection_on(1));
    Component::Router.await_rollout();
}

#[track_caller]
fn assert_foreseen(test: &Test, name: &str, outcome: &str, words: &str) {
    let output = test.hostlane(&format!("{PREFLIGHT} {} -o json", nodes()[1].name));
    let listing: Value = serde_json::from_str(&output.stdout).unwrap();
    let check = api::items(&listing["items"]).iter().find(|it| it["name"] == name);
    assert!(
        check.is_some_and(|it| it["outcome"] == outcome && api::text(&it["detail"]).contains(words)),
        "{output:?}"
    );
    assert_eq!(output.status == 0, outcome != "fail");
}

#[track_caller]
fn assert_refuses(test: &Test, name: &str, cause: &str) {
    assert_foreseen(test, name, "fail", cause);
    assert_check_fails(test, 1, "overlay", cause);
    eventually("the router to be unready", || {
        check(!api::list(&Component::Router.selection_on(1)).iter().any(api::is_ready), "it is ready")
    });
}

#[test]
fn under_ipvs_no_pod_starts_and_each_is_told_why() {
    let test = Test::exclusive();
    let [client, server] = test.pair();
    let ipvs = change_node("ip link add kube-ipvs0 type bridge", "ip link delete kube-ipvs0");
    assert_refuses(&test, "proxy", "IPVS");
    test.apply(pod("new").on(1).0);
    test.await_event("new", &["IPVS", "nftables mode"]);
    client.assert_transfer(server.at(80), Path::Lane);
    drop(ipvs);
    Pod::await_ready(&test.name, "new").await_path(server.at(80), Path::Lane);
}

#[test]
fn a_leftover_configuration_is_named() {
    let test = Test::exclusive();
    let leftover = change_node(
        r#"echo '{"cniVersion": "0.4.0", "name": "cbr0", "plugins": [{"type": "flannel"}]}' >/etc/cni/net.d/10-flannel.conflist"#,
        "rm /etc/cni/net.d/10-flannel.conflist",
    );
    assert_refuses(&test, "network", "10-flannel.conflist");
    drop(leftover);
    test.await_check(1, "overlay", "pass");
    test.pair();
}

#[test]
fn pods_run_with_host_ports_on_a_node_with_no_plugins_and_a_newer_nfts_ruleset() {
    let test = Test::exclusive();
    let [shell] = test.pods([node_shell(1)]);
    shell.sh(
        "nft 'add table inet newer; add set inet newer s { typeof ip saddr . tcp dport; comment \"new\"; }'",
    );
    let _table = Undo::by(|| drop(shell.sh("nft delete table inet newer")));
    on_second("rm /opt/cni/bin/*");
    restart_router();
    let port = json!({"ports": [{"containerPort": 80, "hostPort": 8080}]});
    let [client, server] = test.pods([pod("client"), pod("server").on(1).serving(80).container(port)]);
    client.await_path(server.at(80), Path::Lane);
    client.await_path((nodes()[1].address, 8080).into(), Path::Overlay);
    assert_eq!(
        on_second("jq -c .cniVersions /etc/cni/net.d/10-hostlane.conflist"),
        "[\"0.4.0\",\"1.1.0\"]\n"
    );

    let own = "/opt/cni/bin/loopback";
    let sum = on_second(&format!("echo own >>{own}; cksum {own}"));
    restart_router();
    assert_eq!(on_second(&format!("cksum {own}")), sum, "the node's own plugin was replaced");
}

#[test]
fn under_selinux_pods_get_no_shim_and_keep_their_policy() {
    let test = Test::exclusive();
    let _lane = Undo::by(restart_router);
    let _selinux = change_node(
        "mkdir -p /run/sys/selinux /run/sys/bpf /run/sys/cgroup; echo 1 >/run/sys/selinux/enforce
        mount --rbind /sys/fs/bpf /run/sys/bpf; mount --rbind /sys/fs/cgroup /run/sys/cgroup
        mount --make-rprivate /run/sys/bpf; mount --make-rprivate /run/sys/cgroup; mount --rbind /run/sys /sys/fs",
        "echo 0 >/run/sys/selinux/enforce",
    );
    assert_foreseen(&test, "selinux", "warn", "would stay on the overlay");
    restart_router();
    assert_check_fails(&test, 1, "guard", "SELinux");
    let [client, server] = test.pods([pod("client"), pod("server").on(1).serving(80)]);
    assert_eq!(server.sh("env | grep -c LD_PRELOAD || :"), "0\n");
    client.assert_transfer(server.at(80), Path::Overlay);
    test.policy("none", json!({"podSelector": {}}));
    client.await_failure(server.at(80), "ETIMEDOUT");
}

#[test]
fn a_condition_that_another_plugin_left_is_cleared() {
    let _test = Test::exclusive();
    let node = &nodes()[1].name;
    let left = json!({"status": {"conditions": [{"type": "NetworkUnavailable", "status": "True", "reason": "CalicoIsDown"}]}});
    kubectl(&["patch", "node", node, "--subresource", "status", "--patch", &left.to_string()]);
    kubectl(&["wait", "node", node, "--for", "condition=NetworkUnavailable=False"]);
}

/// As cri-dockerd calls it, and with the namespace where `netns_mounts_under_state_dir` has it.
#[test]
fn a_pod_is_found_by_its_name_and_its_namespace_wherever_that_is() {
    let test = Test::exclusive();
    let [server] = test.pods([pod("server").serving(80)]);
    let identity = test.pod_without_sandbox(1);
    let names = Vec::from_iter(identity.split(';').filter(|it| !it.starts_with("K8S_POD_UID"))).join(";");
    let netns = "/run/containerd/elsewhere";
    let cni = |verb| {
        let call = format!(
            "CNI_COMMAND={verb} CNI_CONTAINERID=c CNI_IFNAME=eth0 CNI_NETNS={netns} CNI_ARGS='{names}'"
        );
        let entry = r#"jq '.plugins[0] + {cniVersion, name}' /etc/cni/net.d/10-hostlane.conflist"#;
        on_second(&format!("{entry} | {call} /opt/cni/bin/hostlane"))
    };
    on_second(&format!("touch {netns}; unshare --net={netns} true"));
    let _remove = Undo::by(|| drop((cni("DEL"), on_second(&format!("umount {netns}; rm {netns}")))));
    cni("ADD");
    restart_router();
    let dial = format!(
        "nsenter --net={netns} timeout 2 bash -c ': >/dev/tcp/{}/80' && echo yes || :",
        server.address()
    );
    eventually("a connection", || check(on_second(&dial) == "yes\n", "there is none"));
    let others = json!({"matchExpressions": [{"key": "pod", "operator": "NotIn", "values": ["server"]}]});
    test.policy("none", json!({"podSelector": others, "policyTypes": ["Egress"]}));
    eventually("the pod's policy to hold", || check(on_second(&dial).is_empty(), "it connects"));
}

#[test]
fn check_works_without_an_install_and_names_the_values_to_set() {
    let test = Test::exclusive();
    let elsewhere = format!("--hostlane-namespace {}", test.name);
    assert!(test.hostlane(&format!("check {elsewhere}")).success().contains("pass --image"));
    let listing = test.ask(&format!("{PREFLIGHT} {elsewhere}"));
    let checks = api::items(&listing["items"]);
    assert!(checks.len() > 20 && checks.iter().all(|it| it["outcome"] == "pass"), "{listing:#}");
    assert!(api::list(&test.path("pods")).is_empty());

    let _k3s = change_node(
        r#"mkdir -p /var/lib/rancher/k3s/agent/etc/containerd; cd /var/lib/rancher/k3s/agent/etc/containerd
        printf '[plugins."io.containerd.cri.v1.runtime".cni]\nbin_dirs = ["/k3s/cni"]' >config.toml"#,
        "rm -r /var/lib/rancher",
    );
    assert_foreseen(&test, "paths", "warn", "--set paths.cniBin=/k3s/cni");
    let output = test
        .hostlane(&format!("check --image hostlane.test/Wrong --hostlane-namespace {}", system_namespace()));
    assert!(output.status == 1 && output.stderr.contains("did not start"), "{output:?}");
}
