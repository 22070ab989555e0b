//! The lane obeys filters that it does not know, and outlasts what is no filter.

use std::thread::sleep;
use std::time::{Duration, Instant};

use hostlane_e2e::*;

/// Longer than a run of missed probes.
const SETTLED: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub enum Place {
    ClientNode,
    ServerNode,
    ClientPod,
    ServerPod,
}

/// A script that adds a block, and one that removes it. In them, `$client` and `$server` are the two addresses,
/// `$other` is that of the pod which is not nearby, and `$link` is the nearby pod's link.
pub type Block = (&'static str, &'static str);

const NFT_FORWARD: Block = ("chain forward \"ip saddr $client drop\"", "nft delete table ip $name");
const NFT_RESET: Block =
    ("chain forward \"ip daddr $server tcp dport 80 reject with tcp reset\"", NFT_FORWARD.1);
const NFT_REPLIES: Block = ("chain forward \"ip saddr $server drop\"", NFT_FORWARD.1);
const NFT_INPUT: Block = ("chain input \"ip saddr $other drop\"", NFT_FORWARD.1);
/// A classic BPF program whose only instruction returns TC_ACT_SHOT.
const TC: Block = (
    "tc qdisc replace dev $link clsact; tc filter add dev $link egress pref 9 bpf da bytecode '1,6 0 0 2'",
    "tc filter del dev $link egress pref 9",
);
const ROUTE: Block = ("ip route add blackhole $other", "ip route del blackhole $other");

pub fn assert_obeyed(test: &Test, shells: &[Pod; 2], index: usize, place: Place, (add, remove): Block) {
    let [client, server] =
        test.pods([pod(&format!("client-{index}")), pod(&format!("server-{index}")).on(1)]);
    assert!(client.address().is_ipv4(), "this test needs a cluster with IPv4 pods");
    server.serve(80);
    let (node, near, other) = match place {
        Place::ClientNode | Place::ClientPod => (&shells[0], &client, &server),
        Place::ServerNode | Place::ServerPod => (&shells[1], &server, &client),
    };
    let shell = if matches!(place, Place::ClientPod | Place::ServerPod) {
        node.in_network_of(near)
    } else {
        node.under(&[])
    };
    let run = |script| {
        let [client, server, near, other] = [&client, &server, near, other].map(Pod::address);
        shell.sh(&format!(
            r#"client={client} server={server} other={other} name={}-{index}
            link=$(ip route get {near} | sed -n 's/.* dev \(hlv[^ ]*\).*/\1/p'); link=${{link:-eth0}}
            chain() {{ nft "table ip $name {{ chain rules {{ type filter hook $1 priority 0; $2; }}; }}"; }}
            {script}"#,
            test.name
        ))
    };
    let held = Held::open(&client, &server, server.at(80), Path::Lane);
    // By then the pair has had its first watched probe.
    sleep(Duration::from_millis(1500));
    run(add);
    let (began, undo) = (Instant::now(), Undo::by(|| drop(run(remove))));
    eventually("new connections to fail", || {
        check(client.try_connect(Target::hasty(server.at(80))).is_err(), add)
    });
    let stopped = began.elapsed();
    held.assert_cut();
    eprintln!(
        "{place:?}, {add}: new connections stopped after {stopped:.1?}, open ones after {:.1?}",
        began.elapsed()
    );
    test.await_event(&client.name, &["begun to drop"]);
    drop(undo);
    client.await_path(server.at(80), Path::Lane);
}

#[test]
fn a_block_on_either_node_or_in_either_pod_stops_new_and_open_connections() {
    let test = Test::start();
    let shells = test.pods([node_shell(0), node_shell(1)]);
    let everywhere = [Place::ClientNode, Place::ServerNode]
        .into_iter()
        .flat_map(|node| [(node, NFT_FORWARD), (node, TC), (node, ROUTE)]);
    let in_pods = [Place::ClientPod, Place::ServerPod]
        .into_iter()
        .flat_map(|pod| [(pod, NFT_INPUT), (pod, TC), (pod, ROUTE)]);
    let all =
        everywhere.chain(in_pods).chain([(Place::ServerNode, NFT_RESET), (Place::ClientNode, NFT_REPLIES)]);
    in_parallel(all.enumerate(), |(index, (place, block))| {
        assert_obeyed(&test, &shells, index, place, block)
    });
}

#[test]
fn a_pod_that_is_blocked_from_the_start_gets_no_connection_and_a_reason() {
    let test = Test::start();
    let [client, neighbour, server, shell] =
        test.pods([pod("client"), pod("neighbour"), pod("server").on(1), node_shell(0)]);
    server.serve(80);
    neighbour.await_path(server.at(80), Path::Lane);
    let rule = format!("FORWARD -s {} -j DROP", client.address());
    let tables = if client.address().is_ipv4() { "iptables" } else { "ip6tables" };
    shell.sh(&format!("{tables} -I {rule}"));
    let _remove = Undo::by(|| drop(shell.sh(&format!("{tables} -D {rule}"))));
    assert!((0..4).all(|_| client.try_connect(Target::hasty(server.at(80))).is_err()));
    assert_eq!(test.ask("explain client server:80")["routes"][0]["reason"], "filtered");
    neighbour.assert_transfer(server.at(80), Path::Lane);
}

#[test]
fn neither_brief_loss_nor_a_full_queue_nor_a_closed_or_deaf_listener_ends_a_connection() {
    let test = Test::start();
    let [lossy, client, server, shell] =
        test.pods([pod("lossy"), pod("client"), pod("server").on(1), node_shell(0)]);
    [80, 81, 82].into_iter().for_each(|port| server.serve(port));
    let held = [(&lossy, 80), (&client, 81), (&client, 82)]
        .map(|(from, port)| Held::open(from, &server, server.at(port), Path::Lane));
    // Its queue takes three seconds to drain.
    let [limited] = test.pods([pod("limited").annotate("kubernetes.io/egress-bandwidth", "500k")]);
    let behind = Held::open(&limited, &server, server.at(80), Path::Lane);
    let flood = Flood::start(&limited, &server, 80, Path::Lane, 16);
    [81, 82].into_iter().for_each(|port| server.stop_serving(port));
    let deaf = format!(
        "import socket, time; address = ('{}', 82); family = socket.getaddrinfo(*address)[0][0]
listener = socket.create_server(address, family=family, backlog=0); queued = socket.create_connection(address); time.sleep(99)",
        server.address()
    );
    server.start(&["env", "--unset=LD_PRELOAD", "python3", "-S", "-c", &deaf]);
    client.await_failure(server.at(82), "ETIMEDOUT");

    let route = format!("blackhole {}", lossy.address());
    shell.sh(&format!("ip route prepend {route} metric 0; sleep 2; ip route del {route}"));
    sleep(SETTLED);
    flood.stop();
    held.iter().chain([&behind]).for_each(Held::assert_alive);
    lossy.await_path(server.at(80), Path::Lane);
}
