//! What flow records cost: in the rate of connections, and in the router's memory under a flood of denials.

use std::cell::Cell;
use std::time::Duration;

use hostlane_e2e::*;

use crate::measure::{Bound, Figure, Placement, take_turns};
use crate::ratio::Ratio;
use crate::shortcut::Filters;
use crate::stage::{Network, Stage};
use crate::workloads::{self, Turn};

/// The keeper's cgroup and the program that records the lane, by bpftool's listing.
const FIND_PROGRAM: &str = r#"bpftool -j cgroup tree | jq -r '.[] | "\(.cgroup) sock_ops id \(.programs[] | select(.name == "record_lane") | .id)"'"#;

/// The same pods take turns with the flow table's programs on both nodes, and with none, which leaves the routers nothing to record.
pub fn against_none(time: Duration) -> Vec<Figure> {
    let test = Test::start();
    let stage = Stage::set(&test, workloads::APPS, &[Network::Overlay, Network::Lane], &[Placement::Across]);
    let filters = Filters::find(&stage.shells, "pref 1 handle 0x686d");
    // The router's link cannot be attached again, so a plain attachment takes its place.
    let programs = [0, 1].map(|node| {
        let program = on_node(node, FIND_PROGRAM).success().trim().to_owned();
        let id = program.rsplit(' ').next().expect("the lane is recorded");
        let link = format!("$(bpftool -j link | jq '.[] | select(.prog_id == {id}) | .id')");
        on_node(node, &format!("bpftool link detach id {link} && bpftool cgroup attach {program} multi"))
            .success();
        (node, program)
    });
    let is_on = Cell::new(true);
    let switch = |on: bool| {
        filters.switch(on);
        if is_on.replace(on) != on {
            let (verb, flag) = if on { ("attach", "multi") } else { ("detach", "") };
            in_parallel(&programs, |(node, program)| {
                on_node(*node, &format!("bpftool cgroup {verb} {program} {flag}")).success()
            });
        }
    };
    let measure = |(name, network): (&str, Network)| {
        let workload = workloads::ALL.iter().find(|it| it.name == name).expect("it is a workload");
        let (cast, (port, script)) = (&stage.casts[&network], workload.server);
        stage.serve(port, script);
        let rates = take_turns(2, time, |index, round| {
            switch(index == 1);
            let (client, server) = (&cast.clients[&Placement::Across], &cast.server);
            (workload.turn)(&Turn { client, server, address: cast.at(port), round }).rate
        });
        let title = format!("With flow records against without: {}, {}", workload.title, network.name());
        Figure::of_ratio(&title, Ratio::of(&rates[1], &rates[0]), Bound::AtLeast(0.97))
    };
    let rows = ["connect-serial", "connect-64"]
        .into_iter()
        .flat_map(|it| [(it, Network::Lane), (it, Network::Overlay)]);
    let figures = rows.chain([("udp-ping-pong", Network::Overlay)]).map(measure).collect();
    switch(true);
    figures
}

/// Each datagram is a new flow to a new address, and is denied.
pub fn under_denials(_: Duration) -> Vec<Figure> {
    const FLOOD: &str = "import socket, sys, time
end, sent = time.monotonic() + int(sys.argv[1]), 0
while time.monotonic() < end:
    with socket.socket(type=socket.SOCK_DGRAM) as out: out.sendto(b'?', (f'198.18.{sent >> 8 & 255}.{sent & 255}', 1 + sent % 60000))
    sent += 1";
    let test = Test::start();
    let [shell] = test.pods([node_shell(0)]);
    let pods = test.many_pods((0..20).map(|it| pod(&format!("denied-{it}"))));
    test.policy("deny", json!({"podSelector": {}, "policyTypes": ["Egress"]}));
    pods[0].await_failure(shell.at(9), "ETIMEDOUT");
    // The first is long enough to fill the history.
    let [full, later] = ["100", "100"].map(|seconds| {
        in_parallel(&pods, |pod| {
            pod.start(&["python3", "-S", "-c", FLOOD, seconds]).finish(3 * TIMEOUT).success()
        });
        shell.usage("hostlane-router").memory as f64
    });
    eprintln!("the router had {full} bytes, and then {later}");
    vec![Figure::new(
        "The router's memory after 200 s of denials, against after 100 s",
        later / full,
        "x",
        Bound::AtMost(1.05),
    )]
}
