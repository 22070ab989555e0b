//! Bandwidth limits and DSCP, on both paths. How closely a limit is met is for the benchmark to say.

use std::thread;
use std::time::Duration;

use hostlane_e2e::*;

use crate::scene::replace;

const EGRESS: &str = "kubernetes.io/egress-bandwidth";
const INGRESS: &str = "kubernetes.io/ingress-bandwidth";
const PER_CONNECTION: &str = "hostlane.io/connection-bandwidth";
const DSCP: &str = "hostlane.io/dscp";

/// Megabits per second that the floods deliver together while `work` runs, over no less than two seconds.
fn rate_during(floods: &[Flood], work: impl FnOnce()) -> f64 {
    let before: Vec<_> = floods.iter().map(Flood::read).collect();
    work();
    thread::sleep(Duration::from_secs(2));
    floods.iter().zip(before).map(|(flood, before)| flood.read().rate_since(before)).sum::<f64>() / 1e6
}

#[track_caller]
pub fn await_rate(floods: &[Flood], megabits: f64) {
    eventually(&format!("a rate of {megabits} Mbit/s"), || {
        let rate = rate_during(floods, || {});
        check((0.8..1.06).contains(&(rate / megabits)), rate)
    });
}

/// Whatever shaping has put on a node.
fn traces(shell: &Pod) -> String {
    // Other qdiscs also hold the failsafe or the shortcut, so there only the shaper's filter counts.
    shell.sh("{ ip link; tc qdisc show dev lo; \
              for link in $(ls /sys/class/net); do tc filter show dev $link ingress; tc filter show dev $link egress; done; \
              ls -R /proc/1/root/sys/fs/bpf/hostlane; nft list chain inet hostlane mark_pods; } \
              | grep -E 'ifb|clsact|pref 2 |pace_new|dscp' || true")
}

#[test]
fn one_limit_holds_over_both_paths_and_on_one_node_through_a_restart_and_leaves_with_its_pod() {
    let test = Test::exclusive();
    let [limited, far, near, opted_out, shell] = test.pods([
        pod("limited").annotate(EGRESS, "40M"),
        pod("far").on(1),
        pod("near"),
        pod("opted-out").on(1).path(Path::Overlay),
        node_shell(0),
    ]);
    [&limited, &far, &near, &opted_out].iter().for_each(|pod| pod.serve(80));
    let peers = [(&far, Path::Lane, 8), (&near, Path::Lane, 8), (&opted_out, Path::Overlay, 16)];

    let floods = peers.map(|(peer, path, count)| Flood::start(&limited, peer, 80, path, count));
    await_rate(&floods, 40.0);
    limited.annotate(EGRESS, Some("20M"));
    await_rate(&floods, 20.0);
    let rate = rate_during(&floods, || replace(Component::Router));
    assert!(rate < 22.0, "{rate} Mbit/s while the router restarted");
    limited.annotate(EGRESS, Some("30M"));
    await_rate(&floods, 30.0);
    floods.into_iter().for_each(Flood::stop);

    limited.annotate(INGRESS, Some("25M"));
    let floods = peers.map(|(peer, path, count)| Flood::start(peer, &limited, 80, path, count));
    await_rate(&floods, 25.0);
    floods.into_iter().for_each(Flood::stop);

    // Its neighbour is not held up.
    let flood = [Flood::start(&near, &far, 80, Path::Lane, 1)];
    eventually("the neighbour to pass every limit", || check(rate_during(&flood, || {}) > 80.0, "slower"));
    flood.into_iter().for_each(Flood::stop);

    let metrics =
        shell.sh("curl -sS http://localhost:9642/metrics | grep '^hostlane_pod_limited_bytes_total'");
    assert!(metrics.lines().count() == 2 && metrics.lines().all(|line| !line.ends_with(" 0")), "{metrics}");
    assert_ne!(traces(&shell), "");
    limited.delete();
    eventually("shaping to be removed", || check(traces(&shell).is_empty(), traces(&shell)));
}

#[test]
fn each_lane_connection_keeps_to_its_own_limit_whatever_the_pod_asks_for() {
    let test = Test::exclusive();
    let [client, server] = test.pods([pod("client").annotate(PER_CONNECTION, "10M"), pod("server").on(1)]);
    server.serve(80);
    let flood = [Flood::start(&client, &server, 80, Path::Lane, 3)];
    await_rate(&flood, 30.0);
    client.annotate(PER_CONNECTION, Some("20M"));
    await_rate(&flood, 60.0);

    // A connection that was idle may run ahead by a tenth of a second, once.
    rate_during(&flood, || flood[0].lift_pacing());
    let rate = rate_during(&flood, || {});
    assert!(rate < 72.0, "{rate} Mbit/s without pacing");

    client.annotate(PER_CONNECTION, None);
    eventually("the limit to be lifted", || check(rate_during(&flood, || {}) > 120.0, "still limited"));
    flood.into_iter().for_each(Flood::stop);
}

#[test]
fn a_pod_whose_limit_cannot_be_enforced_on_the_lane_is_limited_on_the_overlay() {
    let test = Test::exclusive();
    let [client, neighbour, server, shell] =
        test.pods([pod("client"), pod("neighbour"), pod("server").on(1), node_shell(0)]);
    server.serve(80);
    let [unlimited, spared] =
        [&client, &neighbour].map(|from| Held::open(from, &server, server.at(80), Path::Lane));
    // It takes the place of the qdisc that the filters need.
    shell.sh("tc qdisc del dev eth0 clsact; tc qdisc add dev eth0 ingress");
    let obstacle = Undo::by(|| drop(shell.sh("tc qdisc del dev eth0 ingress")));
    client.annotate(EGRESS, Some("20M"));
    unlimited.assert_cut();
    spared.assert_alive();
    test.await_event("client", &["bandwidth limit"]);
    assert!(test.await_check(0, "limits", "warn").contains("eth0"));
    assert!(test.await_check(0, "shortcut", "warn").contains("eth0"));
    let flood = [Flood::start(&client, &server, 80, Path::Overlay, 2)];
    await_rate(&flood, 20.0);
    flood.into_iter().for_each(Flood::stop);

    assert_eq!(test.ask("pods client")["items"][0]["reason"], "limit");
    client.annotate(EGRESS, None);
    client.await_path(server.at(80), Path::Lane);
    client.annotate(EGRESS, Some("20M"));
    client.await_path(server.at(80), Path::Overlay);

    drop(obstacle);
    client.annotate(EGRESS, Some("30M"));
    client.await_path(server.at(80), Path::Lane);
}

#[test]
fn a_limit_that_holds_on_neither_path_fails_the_check() {
    let test = Test::exclusive();
    let [client, shell] = test.pods([pod("client"), node_shell(0)]);
    client.annotate(EGRESS, Some("10M"));
    eventually("the limit", || {
        check(shell.scrape(Component::Router).contains("limited_bytes_total{"), "none")
    });
    // This qdisc takes no HTB classes.
    shell.sh("tc qdisc replace dev hostlane.ifb root handle 1: pfifo");
    client.annotate(EGRESS, Some("20M"));
    test.await_check(0, "limits", "fail");
    assert_eq!(shell.gauge(Component::Router, "hostlane_limits_enforced"), Some(0));
    shell.sh("ip link delete hostlane.ifb");
    test.await_check(0, "limits", "pass");
}

#[test]
fn the_api_server_refuses_a_mistyped_limit_and_the_controller_reads_every_one_that_it_accepts() {
    let test = Test::start();
    let [limited] = test.pods([pod("limited").annotate(EGRESS, "2M")]);
    let annotate = |path: &str, key: &str, value: &str| {
        let change = json!({"metadata": {"annotations": {key: value}}}).to_string();
        api::request("PATCH", path, "application/merge-patch+json", &change)
    };
    let bandwidths = ["2Mbit", "2 M", "2m", "2K", "999", "2P", "-1M", "1e99", "1e999999999", "1.2.3", ""];
    let (quota, status) = ("hostlane.io/max-connections", limited.api_path() + "/status");
    let mistakes =
        [EGRESS, INGRESS, PER_CONNECTION].into_iter().flat_map(|key| bandwidths.map(|value| (key, value)));
    for (key, value) in mistakes.chain([(DSCP, "64"), (DSCP, "AF51"), (quota, "1k"), (quota, "1000001")]) {
        for path in [&test.own_path(), &limited.api_path(), &status] {
            let (code, answer) = annotate(path, key, value);
            assert!(
                code == 422 && answer.contains(&format!("{key} must be")),
                "{key}={value}: {code} {answer}"
            );
        }
    }
    let mistyped = pod("mistyped").annotate(INGRESS, "2Mbit").0.to_string();
    assert_eq!(api::request("POST", &test.path("pods"), "application/json", &mistyped).0, 422);

    for (key, value, field, expected) in [
        (PER_CONNECTION, " 1.5M\n", "connectionBandwidth", 1_500_000_u64),
        (PER_CONNECTION, "+.5Gi", "connectionBandwidth", 1 << 29),
        (PER_CONNECTION, "1E3", "connectionBandwidth", 1000),
        (PER_CONNECTION, "1P", "connectionBandwidth", 10_u64.pow(15)),
        (DSCP, "cs1", "dscp", 8),
        (DSCP, "01", "dscp", 1),
        (quota, " +0100 ", "maxConnections", 100),
    ] {
        limited.annotate(key, Some(value));
        eventually(&format!("{key}={value} to be in force"), || {
            let limits = &test.ask("pods")["items"][0]["limits"];
            check(limits[field] == expected && limits["egressBandwidth"] == 2_000_000, limits)
        });
    }
}

#[test]
fn the_link_between_nodes_shows_the_dscp_on_both_paths_and_only_where_allowed() {
    let test = Test::exclusive();
    let [marked, plain, server, opted_out, shell] = test.pods([
        pod("marked").annotate(DSCP, "CS1"),
        pod("plain").annotate(DSCP, "EF"),
        pod("server").on(1),
        pod("opted-out").on(1).path(Path::Overlay),
        node_shell(1),
    ]);
    assert_eq!(test.await_event("plain", &[DSCP, "EF"])["type"], "Warning");
    let capture = |filter: &str| {
        shell.sh(&format!("timeout 30 tcpdump -i eth0 -Q in -nvc 5 'greater 1000 and {filter}'"))
    };
    // Each packet in the tunnel shows two headers.
    let paths = [
        (&server, Path::Lane, "tcp portrange 61000-64999", 5),
        (&opted_out, Path::Overlay, "udp port 4789", 10),
    ];
    for (peer, path, filter, headers) in paths {
        peer.serve(80);
        for (client, expected) in [(&marked, headers), (&plain, 0)] {
            let flood = Flood::start(client, peer, 80, path, 1);
            let seen = capture(filter);
            flood.stop();
            let marks = |value| -> usize {
                ["tos", "class"].map(|field| seen.matches(&format!("{field} {value},")).count()).iter().sum()
            };
            assert_eq!(
                (marks("0x20"), marks("0xb8")),
                (expected, 0),
                "{} on the {path:?}: {seen}",
                client.name
            );
        }
    }
}

#[test]
fn a_ceiling_holds_against_the_pod_and_against_an_owner_who_may_edit_the_namespace() {
    const CEILINGS: [(&str, &str); 2] =
        [("hostlane.io/max-egress-bandwidth", "8M"), ("hostlane.io/allow-lane", "false")];
    let test = Test::start();
    let greedy = pod("greedy").annotate(EGRESS, "1G").annotate(MODE, "lane").annotate(CEILINGS[1].0, "true");
    let [greedy, server] = test.pods([greedy.annotate(CEILINGS[0].0, "1G"), pod("server").on(1)]);
    server.serve(80);
    greedy.await_path(server.at(80), Path::Lane);
    CEILINGS.iter().for_each(|(key, value)| test.annotate(key, Some(value)));
    greedy.await_path(server.at(80), Path::Overlay);
    assert_eq!(test.ask("pods")["items"][0]["reason"], "forbidden");
    let floods = [Flood::start(&greedy, &server, 80, Path::Overlay, 4)];
    await_rate(&floods, 8.0);
    floods.into_iter().for_each(Flood::stop);

    kubectl(&[
        "create",
        "rolebinding",
        "owner",
        "-n",
        &test.name,
        "--clusterrole=cluster-admin",
        "--user=owner",
    ]);
    let annotate = |change: &str| {
        shell(&format!("kubectl --as owner annotate --overwrite namespace {} {change}", test.name))
    };
    annotate(&format!("{EGRESS}=1G")).success();
    for change in [format!("{}=1G", CEILINGS[0].0), format!("{}-", CEILINGS[1].0)] {
        assert!(annotate(&change).stderr.contains("only those who may edit every namespace"), "{change}");
    }
}
