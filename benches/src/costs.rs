//! What hostlane costs a node, and what a large cluster costs a connection.

use std::time::{Duration, Instant};

use hostlane_e2e::*;

use crate::measure::{Bound, Figure, Placement, take_turns};
use crate::ratio::{Ratio, quantile};
use crate::shortcut::Filters;
use crate::stage::{LOAD, Network, Stage, on_the_lab, pinned, ptp};
use crate::workloads::{CONNECT, load};

pub fn cni_add(_: Duration) -> Vec<Figure> {
    if !on_the_lab() {
        eprintln!("  not measured: it needs the lab's nodes");
        return Vec::new();
    }
    let test = Test::start();
    let identity = test.pod_without_sandbox(0);
    let output =
        lab("node", &[&nodes()[0].name, "python3", "-c", include_str!("cni_add.py"), &ptp(0), &identity])
            .success();
    let turns: Vec<[f64; 2]> = serde_json::from_str(&output).expect("pairs of times");
    let [ours, stock] = [0, 1].map(|plugin| turns.iter().map(|turn| turn[plugin]).collect::<Vec<_>>());
    eprintln!("  hostlane {:.1} ms, ptp {:.1} ms", quantile(&ours, 0.5) * 1e3, quantile(&stock, 0.5) * 1e3);
    vec![Figure::of_ratio(
        "CNI ADD's time, against ptp with host-local",
        Ratio::of(&ours, &stock),
        Bound::AtMost(1.0),
    )]
}

/// What the firewall adds to each packet. The entry that allows the client is the last.
pub fn large_policies(time: Duration) -> Vec<Figure> {
    const PORT: u16 = 30_000;
    let test = Test::start();
    let names = ["open", "ports", "ranges", "blocks"];
    let [client] = test.pods([pod("client").path(Path::Overlay)]).map(|pod| pinned(&pod, ""));
    let servers =
        test.pods(names.map(|name| pod(name).on(1).path(Path::Overlay))).map(|pod| pinned(&pod, ""));
    let ports = |width: u16| -> Vec<_> {
        let range = |start: u16| json!({"port": start, "endPort": start + width});
        (0..5000).rev().map(|index| range(PORT - 4 * index)).collect()
    };
    let blocks = (0..4999_u32).map(|index| std::net::Ipv4Addr::from(0xc612_0000 + 2 * index).into());
    let blocks = blocks.chain([client.address()]).map(|address| {
        json!({"ipBlock": {"cidr": format!("{address}/{}", if address.is_ipv4() { 32 } else { 128 })}})
    });
    let rules =
        [json!({"ports": ports(0)}), json!({"ports": ports(1)}), json!({"from": blocks.collect::<Vec<_>>()})];
    for server in &servers {
        server.start(&[LOAD, "load", "serve", &server.at(PORT).to_string()]);
        server.await_listener(PORT);
    }
    for (server, rule) in servers[1..].iter().zip(rules) {
        let selector = json!({"matchLabels": {"pod": server.name}});
        test.policy(&server.name, json!({"podSelector": selector}));
        client.await_failure(server.at(PORT), "ETIMEDOUT");
        test.policy(&server.name, json!({"podSelector": selector, "ingress": [rule]}));
        eventually("the large policy to apply", || {
            let attempt =
                client.run(&["timeout", "1", LOAD, "load", "sweep", &server.at(PORT).to_string(), "1"]);
            check(attempt.status == 0, attempt)
        });
    }
    // The shortcut would hide the firewall's cost.
    let shells = test.pods([node_shell(0), node_shell(1)]);
    let filters = Filters::find(&shells, crate::shortcut::SHORTCUT);
    let rates = take_turns(servers.len(), time, |index, _| {
        filters.switch(false);
        load(&client, &format!("exchange {} 1000", servers[index].at(PORT))).rate
    });
    let figure = |index: usize| {
        let title = format!("A slow-path round trip under a policy of 5,000 {}, against none", names[index]);
        Figure::of_ratio(&title, Ratio::of(&rates[0], &rates[index]), Bound::AtMost(1.05))
    };
    (1..servers.len()).map(figure).collect()
}

pub fn policies_and_services(time: Duration) -> Vec<Figure> {
    let test = Test::start();
    let stage = Stage::set(&test, TOOLBOX, &[Network::Lane], &[Placement::Across]);
    let [client, server] = stage.casts[&Network::Lane].across();
    let (port, script) = CONNECT.server;
    stage.serve(port, script);
    let measure = || {
        stage.await_quiet();
        // A machine's speed drifts between the two halves. Round trips, which no rule touches, gauge that.
        let turn = |index: usize, _| {
            load(client, &format!("exchange {} {}", server.at(port), ["1000", "150 --reconnect"][index])).rate
        };
        let rates = take_turns(2, time, turn);
        Ratio::of(&rates[1], &rates[0])
    };
    let before = measure();

    let selector = json!({"matchLabels": {"pod": server.name}});
    let allow = |port: u16| json!({"podSelector": selector, "ingress": [{"ports": [{"port": port}]}]});
    test.policy("benchmark", allow(port));
    in_parallel(0..4, |part| {
        for port in (20_000 + part..21_000).step_by(4) {
            test.policy(&format!("policy-{port}"), allow(port));
            test.service(
                &format!("service-{port}"),
                json!({"selector": {"pod": server.name}, "ports": [{"port": port}]}),
            );
        }
    });
    server.serve(20_999);
    client.await_path(server.at(20_999), Path::Lane);
    let after = measure();

    let title = "Connection rate with 1,000 policies and 1,000 Services, against none";
    let ratio = Ratio { value: after.value / before.value, margin: after.margin.hypot(before.margin) };
    vec![Figure::of_ratio(title, ratio, Bound::AtLeast(0.95))]
}

pub fn idle(_: Duration) -> Vec<Figure> {
    let test = Test::start();
    let [node] = test.pods([node_shell(0)]);
    test.many_pods((0..110).map(|number| pod(&format!("idle-{number}"))));
    let usage = || ["hostlane-router", "hostlane-keeper"].map(|program| node.usage(program));
    // The kubelet is still reporting the last pods.
    std::thread::sleep(Duration::from_secs(15));
    let (before, began) = (usage(), Instant::now());
    // Whole periods of the router's slowest chore, which comes every 30 s.
    std::thread::sleep(Duration::from_secs(60));
    let after = usage();
    let seconds: f64 = after.iter().zip(before).map(|(after, before)| after.seconds - before.seconds).sum();
    let memory = after.iter().map(|usage| usage.memory).sum::<u64>() as f64 / f64::from(1 << 20);
    let share = 100.0 * seconds / began.elapsed().as_secs_f64();
    vec![
        Figure::new("Router and keeper, idle with 110 pods: memory", memory, "MiB", Bound::AtMost(40.0)),
        Figure::new("Router and keeper, idle with 110 pods: CPU", share, "% of a core", Bound::AtMost(0.5)),
    ]
}
