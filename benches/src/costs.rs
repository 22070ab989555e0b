//! What hostlane costs a node, and what a large cluster costs a connection.

use std::time::{Duration, Instant};

use hostlane_e2e::*;

use crate::measure::{Bound, Figure, Placement, compare, quantile};
use crate::stage::{Network, Stage, on_the_lab, ptp};
use crate::workloads::{CONNECT, PING_PONG};

pub fn cni_add(_rounds: u16) -> Vec<Figure> {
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
    let [ours, stock] =
        [0, 1].map(|plugin| quantile(&turns.iter().map(|turn| turn[plugin]).collect::<Vec<_>>(), 0.5));
    eprintln!("  hostlane {:.1} ms, ptp {:.1} ms", ours * 1e3, stock * 1e3);
    vec![Figure::new("CNI ADD, against ptp with host-local", ours / stock, "x", Bound::AtMost(1.0))]
}

pub fn policies_and_services(rounds: u16) -> Vec<Figure> {
    let test = Test::start();
    let stage = Stage::set(&test, TOOLBOX, &[Network::Lane], &[Placement::Across]);
    let [client, server] = stage.casts[&Network::Lane].across();
    let measure = || {
        await_quiet(&stage);
        // A machine's speed drifts between the two halves. Round trips, which no rule touches, gauge that.
        let rate = |workload| compare(&stage, workload, Placement::Across, 1).series[&Network::Lane].median();
        quantile(&(0..rounds).map(|_| rate(&CONNECT) / rate(&PING_PONG)).collect::<Vec<_>>(), 0.5)
    };
    let before = measure();

    let selector = json!({"matchLabels": {"pod": server.name}});
    let allow = |port: u16| json!({"podSelector": selector, "ingress": [{"ports": [{"port": port}]}]});
    test.policy("benchmark", allow(CONNECT.server.0));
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
    vec![Figure::new(title, after / before, "x", Bound::AtLeast(0.95))]
}

/// Waits until kube-proxy and the controllers have caught up.
fn await_quiet(stage: &Stage) {
    within(3 * PATIENCE, "the nodes to be quiet", || {
        let before = stage.cpu_seconds();
        std::thread::sleep(Duration::from_secs(1));
        let busy = stage.cpu_seconds() - before;
        check(busy < 0.5, format_args!("{busy:.2} cores are busy"))
    });
}

pub fn idle(_rounds: u16) -> Vec<Figure> {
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
