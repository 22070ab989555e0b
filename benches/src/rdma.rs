//! Soft-RoCE between two pods, against Soft-RoCE on their nodes' own links.

use std::time::Duration;

use hostlane_e2e::rdma::{Exchange, RDMA_IMAGE, RDMA_NAMESPACE, perftest_column, rdma_pod};
use hostlane_e2e::{Namespace, Test, Undo, json, node_shell};

use crate::measure::take_turns;
use crate::ratio::{Ratio, quantile};

const TIME: Duration = Duration::from_secs(60);
const NODES_DEVICE: &str = "uplink";
/// Each with its command, and the column that holds its result.
const ROWS: [(&str, &str, usize); 2] = [
    ("Writes of 16 KiB, MiB/s", "ib_write_bw --size 16384 --tx-depth 4 --cq-mod 1 --iters 200", 3),
    ("Send of 64 bytes, median µs one way", "ib_send_lat --size 64 --iters 200 --events", 4),
];

pub fn run() {
    let (test, namespace) = (Test::exclusive(), Namespace::named(RDMA_NAMESPACE));
    let shell = |node| node_shell(node).container(json!({"image": RDMA_IMAGE}));
    let _devices = test.pods([0, 1].map(shell)).map(|pod| {
        let link = format!("$(ip -o address show to {} | cut -d ' ' -f 2)", pod.address());
        pod.sh(&format!("rdma link add {NODES_DEVICE} type rxe netdev {link}"));
        Undo::by(move || drop(pod.sh(&format!("rdma link delete {NODES_DEVICE}"))))
    });
    // A privileged container has the device files that existed when it started.
    let other = Namespace::create();
    let pairs = [
        (other.pods([0, 1].map(shell)), format!("--ib-dev {NODES_DEVICE}")),
        (namespace.pods([rdma_pod("client"), rdma_pod("server").on(1)]), String::new()),
    ];
    println!("| Emulated | Nodes' links | Pods | Ratio |\n|---|---|---|---|");
    for (title, command, column) in ROWS {
        let results = take_turns(pairs.len(), TIME, |contestant, round| {
            let (([client, server], device), port) = (&pairs[contestant], 18000 + round);
            let command = format!("{command} {device} --gid-index 1 --CPU-freq --port {port}");
            perftest_column(&Exchange::start(client, server, port, &command).finish(), column)
        });
        let [nodes, pods] = [0, 1].map(|contestant| quantile(&results[contestant], 0.5));
        println!("| {title} | {nodes:.1} | {pods:.1} | {} |", Ratio::of(&results[1], &results[0]));
    }
}
