//! The lane never goes where the base would not.

use std::thread::sleep;
use std::time::{Duration, Instant};

use hostlane_e2e::*;

/// By then the probes that follow a change to labels or policy are over.
const QUIET: Duration = Duration::from_secs(7);

/// Changes to iptables-legacy are not announced, so only a probe finds this.
fn drop_quietly<'a>(shell: &'a Pod, client: &Pod) -> Undo<'a> {
    let rule = format!("FORWARD -s {} -j DROP", client.address());
    shell.sh(&format!("iptables-legacy -I {rule}"));
    Undo::by(move || drop(shell.sh(&format!("iptables-legacy -D {rule}"))))
}

#[track_caller]
fn assert_shut_out_within(seconds: u64, held: &Held, client: &Pod, server: &Pod) {
    let began = Instant::now();
    let is_shut_out = || client.try_connect(Target::hasty(server.at(80))).is_err();
    eventually("new connections to fail", || check(is_shut_out(), "one succeeded"));
    held.assert_cut();
    eprintln!("the connection ended after {:.1?}", began.elapsed());
    assert!(began.elapsed() < Duration::from_secs(seconds), "it took {:?}", began.elapsed());
    // Past the time for which a router remembers the pair.
    while began.elapsed() < Duration::from_secs(seconds + 15) {
        assert!(is_shut_out());
    }
}

#[test]
fn a_denial_in_a_kind_that_is_only_watched_ends_connections_within_ten_seconds() {
    let test = Test::exclusive();
    let (group, plural) = ("crd.projectcalico.org", "globalnetworkpolicies");
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
    let names = json!({"plural": plural, "kind": "GlobalNetworkPolicy"});
    let definition = api::apply(&json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {"group": group, "scope": "Cluster", "names": names, "versions": [version]},
    }));
    let _undefine = Undo::by(|| api::delete(&api::path_of(&definition)));
    let [client, neighbour, server, shell] =
        test.pods([pod("client"), pod("neighbour"), pod("server").on(1), node_shell(1)]);
    server.serve(80);
    let [held, spared] =
        [&client, &neighbour].map(|from| Held::open(from, &server, server.at(80), Path::Lane));
    // The controller looks for the kind every five seconds.
    sleep(QUIET + Duration::from_secs(5));

    let rule = drop_quietly(&shell, &client);
    held.assert_alive();
    api::apply(
        &json!({"apiVersion": format!("{group}/v1"), "kind": "GlobalNetworkPolicy", "metadata": {"name": "deny"}}),
    );
    assert_shut_out_within(10, &held, &client, &server);
    spared.assert_alive();
    drop(rule);
    client.await_path(server.at(80), Path::Lane);
}

#[test]
fn a_bare_drop_rule_ends_connections_within_forty_five_seconds() {
    let test = Test::exclusive();
    let [client, server, shell] = test.pods([pod("client"), pod("server").on(1), node_shell(1)]);
    server.serve(80);
    let held = Held::open(&client, &server, server.at(80), Path::Lane);
    sleep(QUIET);
    let _rule = drop_quietly(&shell, &client);
    assert_shut_out_within(45, &held, &client, &server);
}

#[test]
fn an_enforced_policy_ends_connections_within_ten_seconds() {
    let test = Test::exclusive();
    let [client, server] = test.pair();
    for direction in ["Ingress", "Egress"] {
        test.delete_policies();
        let held = Held::open(&client, &server, server.at(80), Path::Lane);
        test.policy("deny", json!({"podSelector": {}, "policyTypes": [direction]}));
        assert_shut_out_within(10, &held, &client, &server);
    }
}

#[test]
fn an_unenforced_policy_withholds_the_lane_and_cuts_nothing() {
    let test = Test::start();
    let [client, server] = test.pair();
    let held = Held::open(&client, &server, server.at(80), Path::Lane);
    test.policy("deny", json!({"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}));
    client.await_path(server.at(80), Path::Overlay);
    assert!(test.ask("explain client server:80")["notes"].to_string().contains("only withholds the lane"));
    sleep(QUIET);
    held.assert_alive();
}

#[test]
fn a_server_that_the_base_puts_a_proxy_before_never_gets_a_lane_connection() {
    let test = Test::start();
    let [client, neighbour, server, proxy, shell] =
        test.pods([pod("client"), pod("neighbour"), pod("server").on(1), pod("proxy").on(1), node_shell(0)]);
    in_parallel([&server, &proxy], |pod| pod.serve(80));
    neighbour.await_path(server.at(80), Path::Lane);
    let rule = format!(
        "PREROUTING -s {} -d {} -j DNAT --to {}",
        client.address(),
        server.address(),
        proxy.address()
    );
    shell.sh(&format!("iptables -t nat -I {rule}"));
    let _remove = Undo::by(|| drop(shell.sh(&format!("iptables -t nat -D {rule}"))));
    for _ in 0..30 {
        assert_eq!(client.connect(server.at(80)).server.pod, "proxy");
        sleep(Duration::from_millis(100));
    }
}

#[test]
fn a_sign_of_encryption_takes_the_lane_from_between_nodes_and_is_named() {
    let test = Test::exclusive();
    let [client, near, far, shell] = test.pods([pod("client"), pod("near"), pod("far").on(1), node_shell(0)]);
    in_parallel([&near, &far], |pod| pod.serve(80));
    let policy = "src 192.0.2.1 dst 192.0.2.2 dir out";
    let conflist = "/proc/1/root/etc/cni/net.d/00-other.conflist";
    for (add, remove, sign) in [
        // The lab's kernel may have no WireGuard, so only the name is Flannel's.
        ("ip link add flannel-wg type ifb".into(), "ip link delete flannel-wg".into(), "flannel-wg"),
        (
            format!("ip xfrm policy add {policy} tmpl proto esp"),
            format!("ip xfrm policy delete {policy}"),
            "IPsec",
        ),
        (
            "ip link add far type vxlan id 9 dstport 9 local 192.0.2.1".into(),
            "ip link delete far".into(),
            "VPN",
        ),
        (
            format!(r#"echo '{{"plugins": [{{"type": "weave-net"}}]}}' >{conflist}"#),
            format!("rm {conflist}"),
            "weave-net",
        ),
    ] {
        let held = Held::open(&client, &far, far.at(80), Path::Lane);
        // A file is read again when a link changes, as one does for each new pod.
        let change =
            |script| shell.sh(&format!("{script}; ip link add other type ifb; ip link delete other"));
        change(&add);
        let _remove = Undo::by(|| drop(change(&remove)));
        held.assert_cut();
        client.assert_transfer(far.at(80), Path::Overlay);
        client.await_path(near.at(80), Path::Lane);
        far.assert_transfer(near.at(80), Path::Overlay);
        assert!(test.await_check(0, "uplinks", "warn").contains(sign));
        assert_eq!(test.ask("explain client far:80")["routes"][0]["reason"], "encrypted");
        if sign == "VPN" {
            let _declared = Release::change("addon.assumeUnencrypted=true");
            client.await_path(far.at(80), Path::Lane);
        }
    }
}

#[test]
fn annotations_seccomp_and_the_tools_work_and_what_needs_the_overlay_says_so() {
    let test = Test::exclusive();
    let [client, limited, meshed, server, shell] = test.pods([
        pod("client").annotate(INTERCEPT, "seccomp"),
        pod("limited").annotate("kubernetes.io/egress-bandwidth", "10M"),
        pod("meshed"),
        pod("server").on(1),
        node_shell(0),
    ]);
    server.serve_by(80, Accept::Blocking);
    client.trapped().await_path(server.at(80), Path::Lane);
    client.annotate(MODE, Some("overlay"));
    client.await_path(server.at(80), Path::Overlay);
    client.annotate(MODE, None);
    let held = Held::open(&client, &server, server.at(80), Path::Lane);
    assert_eq!(test.ask("connections client")["items"][0]["path"], "lane");
    eventually("the metrics", || {
        let metrics = shell.scrape(Component::Router);
        check(metrics.contains(r#"probe="lane"} 1"#) && metrics.contains("hostlane_lane_ready 1"), metrics)
    });
    assert!(test.hostlane("status").success().contains("base"));
    test.hostlane("check").success();
    helm(&["test", "hostlane", "--namespace", cluster::system_namespace()]);
    held.assert_alive();

    meshed.await_path(server.at(80), Path::Lane);
    shell
        .in_network_of(&meshed)
        .sh("iptables -t nat -A OUTPUT -p tcp --dport 81 -j REDIRECT --to-ports 15001");
    meshed.await_path(server.at(80), Path::Overlay);
    limited.assert_transfer(server.at(80), Path::Overlay);
    test.await_event("limited", &["enforces no bandwidth limit"]);
    for (setting, words) in
        [("policy.denyAction=reject", "own overlay"), ("mode=standalone", "uninstall it first")]
    {
        assert!(Release::find().helm("upgrade", setting).stderr.contains(words), "{setting}");
    }
}
