//! The shortcut does to a packet what the slow path would. A counter in each node's forward hook tells them apart.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicU16, Ordering};
use std::thread;
use std::time::Duration;

use hostlane_model::address::Family;
use hostlane_model::policy::Policy;
use rustix::net::{self, AddressFamily, RecvFlags, SocketType, ipproto, sockopt};

use crate::cluster::{Cluster, FAMILIES, OUTSIDE, Pod, underlay};
use crate::namespace::{Namespace, TIMEOUT, eventually};
use crate::overlay::two_pods;

const ROUND_TRIPS: u64 = 300;
/// How far a Service's port is above its backend's.
const SERVICE_PORTS: u16 = 10_000;
/// Longer than an entry of the cache lasts.
pub const LAPSE: Duration = Duration::from_millis(600);
const LENIENCY: &str =
    "cd /proc/sys/net/netfilter; cat nf_conntrack_tcp_be_liberal nf_conntrack_tcp_ignore_invalid_rst";

/// Both ends of a flow, which a round trip leaves with nothing to read.
pub enum Flow {
    Tcp([TcpStream; 2]),
    Udp([UdpSocket; 2]),
}

impl Flow {
    pub fn tcp(client: &Pod, server: &Pod, to: SocketAddr) -> Self {
        let listener = server.host.listen(to.port() % SERVICE_PORTS);
        let ends = [client.host.connect(to).unwrap(), listener.accept().unwrap().0];
        for end in &ends {
            end.set_read_timeout(Some(TIMEOUT)).and(end.set_write_timeout(Some(TIMEOUT))).unwrap();
            end.set_nodelay(true).unwrap();
        }
        Self::Tcp(ends)
    }

    pub fn udp(client: &Pod, server: &Pod, to: SocketAddr) -> Self {
        Self::Udp(datagrams(client, server, to))
    }

    pub fn exchange(&self, count: u64, length: usize) {
        for round in 0..count {
            let sent = Vec::from_iter((0..length).map(|index| (index as u64 * 7 + round) as u8));
            for (from, to) in [(0, 1), (1, 0)] {
                let mut received = vec![0; length];
                match self {
                    Self::Tcp(ends) => thread::scope(|scope| {
                        scope.spawn(|| (&ends[from]).write_all(&sent).unwrap());
                        (&ends[to]).read_exact(&mut received).unwrap();
                    }),
                    Self::Udp(ends) => _ = ends[from].send(&sent).and(ends[to].recv(&mut received)).unwrap(),
                }
                assert!(received == sent);
            }
        }
    }
}

fn datagrams(client: &Pod, server: &Pod, to: SocketAddr) -> [UdpSocket; 2] {
    let family = Family::of(to.ip());
    let ends = [(client, 0), (server, to.port() % SERVICE_PORTS)]
        .map(|(pod, port)| pod.host.enter(|| UdpSocket::bind((pod.address(family), port)).unwrap()));
    ends.iter().for_each(|end| end.set_read_timeout(Some(TIMEOUT)).unwrap());
    ends[0].connect(to).and(ends[0].send(b"?")).unwrap();
    ends[1].connect(ends[1].recv_from(&mut [0]).unwrap().1).unwrap();
    ends
}

/// At a new port, since a child process of another test can hold a closed socket for a moment.
pub fn at(server: &Pod, family: Family) -> SocketAddr {
    static PORT: AtomicU16 = AtomicU16::new(1000);
    (server.address(family), PORT.fetch_add(1, Ordering::Relaxed)).into()
}

/// As kube-proxy would, on the client's node.
fn service(cluster: &Cluster, server: &Pod, family: Family) -> SocketAddr {
    let (table, address) = if family == Family::V4 { ("ip", "10.96.0.1") } else { ("ip6", "fd00:96::1") };
    let backend = at(server, family);
    let rule = format!("{table} daddr {address} meta l4proto {{ tcp, udp }} dnat to {backend}");
    cluster.nodes[0].host.sh(&format!(
        "nft 'table {table} proxy; delete table {table} proxy
              table {table} proxy {{ chain services {{ type nat hook prerouting priority -100; {rule}; }}; }}'"
    ));
    (address.parse::<IpAddr>().unwrap(), SERVICE_PORTS + backend.port()).into()
}

fn add_rule(host: &Namespace, hook: &str, rule: &str) {
    host.sh(&format!(
        "nft 'table inet other {{ chain {hook} {{ type filter hook {hook} priority 10; {rule}; }}; }}'"
    ));
}

fn counted(host: &Namespace) -> u64 {
    host.sh("nft list table inet other | grep -o 'packets [0-9]*' | cut -c 9-").parse().unwrap()
}

fn received_packets(pod: &Pod) -> u64 {
    pod.host.sh("awk '/eth0/ { print $3 }' /proc/net/dev").parse().unwrap()
}

/// The most packets that any node's firewall saw meanwhile.
fn slow_packets(cluster: &Cluster, work: impl FnOnce()) -> u64 {
    for node in &cluster.nodes {
        node.host.sh("nft 'table inet other; delete table inet other'");
        add_rule(&node.host, "forward", "counter");
    }
    work();
    cluster.nodes.iter().map(|node| counted(&node.host)).max().unwrap()
}

#[track_caller]
pub fn assert_on_shortcut(cluster: &Cluster, flow: &Flow, what: &str) {
    let slow = slow_packets(cluster, || flow.exchange(ROUND_TRIPS, 1001));
    assert!(slow < ROUND_TRIPS / 3, "{what}: {slow} packets took the slow path");
}

/// Over namespaces, a packet that passes has arrived when `send` returns.
fn passes(from: &UdpSocket, to: &UdpSocket) -> bool {
    (0..20).for_each(|_| _ = from.send(b"?"));
    thread::sleep(Duration::from_millis(50));
    (0..20).filter(|_| net::recv(to, &mut [0], RecvFlags::DONTWAIT).is_ok()).count() > 0
}

/// Datagrams between two pods, which have just taken the shortcut.
fn running(client: &Pod, server: &Pod) -> [UdpSocket; 2] {
    let ends = datagrams(client, server, at(server, Family::V4));
    warm(&ends);
    ends
}

fn warm(ends: &[UdpSocket; 2]) {
    Flow::Udp(ends.each_ref().map(|end| end.try_clone().unwrap())).exchange(5, 1);
}

fn carry_every_kind_of_flow(tunnel: Family, families: &[Family]) {
    let cluster = Cluster::with(2, tunnel, &[]);
    let ([client, far], near) = (two_pods(&cluster), cluster.nodes[0].pod("near"));
    cluster.nodes[0].host.sh("ip route add default dev uplink; ip -6 route add default dev uplink");
    // Without offload, the checksums are really made, and really checked.
    for offload in ["on", "off"] {
        for pod in [&client, &far, &near] {
            pod.host.sh(&format!("ethtool -K eth0 tx {offload} rx {offload}"));
        }
        for node in &cluster.nodes {
            node.host.sh(&format!("ethtool -K uplink tx {offload} rx {offload}"));
        }
        for (server, &family) in
            [&far, &near].into_iter().flat_map(|it| families.iter().map(move |f| (it, f)))
        {
            for to in [at(server, family), service(&cluster, server, family)] {
                let (before, what) = (received_packets(server), format!("to {to}, offload {offload}"));
                assert_on_shortcut(&cluster, &Flow::udp(&client, server, to), &format!("UDP {what}"));
                let stream = Flow::tcp(&client, server, to);
                assert_on_shortcut(&cluster, &stream, &format!("TCP {what}"));
                stream.exchange(1, 1 << 20);
                assert!(received_packets(server) >= before + 2 * ROUND_TRIPS, "{what}");
            }
        }
    }
    for pod in [&client, &far, &near] {
        assert_eq!(pod.host.sh("nstat -as | grep -i 'csum\\|HdrErr' || true"), "");
    }
}

#[test]
fn flows_of_the_tunnels_family_take_it_on_every_kernel() {
    FAMILIES.into_iter().for_each(|family| carry_every_kind_of_flow(family, &[family]));
}

#[test]
fn flows_of_the_other_family_take_it_too() {
    carry_every_kind_of_flow(Family::V4, &[Family::V6]);
    carry_every_kind_of_flow(Family::V6, &[Family::V4]);
}

#[test]
fn a_node_with_it_talks_to_one_without_and_an_uninstall_restores_conntrack() {
    talk_to_a_node_without(FAMILIES.map(|family| (family, family)));
}

#[test]
fn a_node_with_it_talks_to_one_without_in_the_other_family() {
    talk_to_a_node_without([(Family::V4, Family::V6), (Family::V6, Family::V4)]);
}

fn talk_to_a_node_without(cases: [(Family, Family); 2]) {
    for (tunnel, family) in cases {
        let mut cluster = Cluster::with(2, tunnel, &["--shortcut", "false"]);
        let [a, b] = two_pods(&cluster);
        let flow = Flow::tcp(&a, &b, at(&b, family));
        let (plain, filters) = (&cluster.nodes[1].host, "tc filter show dev uplink ingress");
        assert_eq!([plain.sh(LENIENCY), plain.sh(filters)], ["0\n0", ""]);
        // The node without it checks the outer checksum.
        a.host.sh("ethtool -K eth0 tx off");
        plain.sh("ethtool -K uplink rx off");

        cluster.nodes[0].host.sh("echo 1 >/proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal");
        for (state, is_slow) in [("true", false), ("false", true), ("true", false)] {
            cluster.nodes[0].start_router(&["--shortcut", state]);
            cluster.nodes[0].sync();
            let slow = slow_packets(&cluster, || flow.exchange(ROUND_TRIPS, 1001));
            assert!(slow >= 2 * ROUND_TRIPS);
            assert_eq!(counted(&cluster.nodes[0].host) > ROUND_TRIPS / 2, is_slow);
        }
        let node = &mut cluster.nodes[0];
        let router = node.router.take().unwrap();
        node.host.enter(|| router.uninstall());
        assert_eq!([node.host.sh(LENIENCY), node.host.sh("tc qdisc show dev uplink ingress")], ["1\n0", ""]);
    }
}

#[test]
fn a_new_policy_stops_a_flow_as_soon_as_the_firewall_has_it() {
    let cluster = Cluster::new(2);
    let ([a, b], near) = (two_pods(&cluster), cluster.nodes[0].pod("near"));
    for server in [&b, &near] {
        let ends = running(&a, server);
        cluster.change(|state| {
            let closed = Policy { ingress: Some(Vec::new()), ..Policy::default() };
            state.view.policies.insert("test/closed".into(), closed.into());
            if let Some(pod) = state.view.pods.get_mut(&server.name) {
                pod.policies = vec!["test/closed".into()];
            }
        });
        assert_eq!([passes(&ends[0], &ends[1]), passes(&ends[1], &ends[0])], [false; 2], "{}", server.name);
    }
}

#[test]
fn with_no_router_it_carries_on_and_still_obeys_other_peoples_rules() {
    let mut cluster = Cluster::new(2);
    let [a, b] = two_pods(&cluster);
    cluster.nodes.iter_mut().for_each(|node| node.router = None);
    assert_on_shortcut(&cluster, &Flow::tcp(&a, &b, at(&b, Family::V4)), "a new flow");
    let ends = running(&a, &b);
    let obeys = |what: &str| {
        thread::sleep(LAPSE);
        assert!(!passes(&ends[0], &ends[1]), "{what}");
    };
    for (node, hook) in [(0, "prerouting"), (0, "forward"), (0, "output"), (1, "input"), (1, "postrouting")] {
        add_rule(&cluster.nodes[node].host, hook, "meta l4proto udp drop");
        obeys(hook);
        cluster.nodes[node].host.sh("nft delete table inet other");
        warm(&ends);
    }
    let blackhole = format!("blackhole {}", b.address(Family::V4));
    for (add, undo) in [
        (format!("ip route add {blackhole}"), format!("ip route del {blackhole}")),
        ("ip xfrm policy add dst 192.0.2.2 dir out tmpl proto esp".into(), "ip xfrm policy flush".into()),
    ] {
        cluster.nodes[0].host.sh(&add);
        obeys(&add);
        cluster.nodes[0].host.sh(&undo);
        warm(&ends);
    }
    cluster.nodes[0].host.sh("nft flush ruleset");
    obeys("the failsafe");
}

#[test]
fn nobody_else_can_send_as_part_of_a_flow() {
    let cluster = Cluster::new(2);
    let ([a, b], near) = (two_pods(&cluster), cluster.nodes[0].pod("near"));
    let ends = running(&a, &b);
    let [from, to] = ends.each_ref().map(|end| end.local_addr().unwrap());
    near.host.sh(&format!("ip addr add {} dev lo", from.ip()));
    let forger = near.host.enter(|| UdpSocket::bind(from).unwrap());
    forger.connect(to).unwrap();

    // One of the flow's own packets, as the tunnel carried it, comes again from a machine that is no node.
    let open = || net::socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::UDP)).unwrap();
    let (tap, mut packet) = (cluster.nodes[1].host.enter(open), [0; 200]);
    thread::sleep(LAPSE);
    ends[0].send(b"?").and(ends[1].recv(&mut [0])).unwrap();
    let (length, _) = net::recv(&tap, &mut packet, RecvFlags::empty()).unwrap();
    let stranger = cluster.outside.enter(|| UdpSocket::bind((underlay(OUTSIDE, Family::V4), 0)).unwrap());
    for _ in 0..5 {
        warm(&ends);
        stranger.send_to(&packet[28..length], (underlay(1, Family::V4), 4789)).unwrap();
        assert!(!passes(&forger, &ends[1]));
    }
}

#[test]
fn conntrack_remembers_an_idle_connection_and_sees_it_end() {
    let cluster = Cluster::new(2);
    let [a, b] = two_pods(&cluster);
    cluster.nodes[0].host.sh("ip route add default dev uplink");
    for resets in [false, true] {
        let flow = Flow::tcp(&a, &b, service(&cluster, &b, Family::V4));
        flow.exchange(3, 4 << 20);
        thread::sleep(LAPSE);
        assert_on_shortcut(&cluster, &flow, "after a pause");
        let Flow::Tcp([client, mut server]) = flow else { unreachable!() };
        let port = client.local_addr().unwrap().port();
        let timeouts = || {
            let entry = format!("awk '/sport={port} / {{ print $5 }}' /proc/net/nf_conntrack");
            Vec::from_iter(cluster.nodes.iter().map(|node| node.host.sh(&entry).parse::<u32>().unwrap_or(0)))
        };
        assert!(timeouts().iter().all(|seconds| *seconds > 400_000), "{:?}", timeouts());

        sockopt::set_socket_linger(&client, resets.then_some(Duration::ZERO)).unwrap();
        drop(client);
        let end = server.read(&mut [0]).map_err(|error| error.kind());
        assert_eq!(end, if resets { Err(ErrorKind::ConnectionReset) } else { Ok(0) });
        drop(server);
        let longest = if resets { 10 } else { 120 };
        eventually("conntrack has seen the end", || timeouts().iter().all(|seconds| *seconds <= longest));
    }
}

#[test]
fn a_packet_too_long_for_the_route_is_answered_with_its_mtu() {
    let cluster = Cluster::new(2);
    let [a, b] = two_pods(&cluster);
    let to = b.address(Family::V4);
    cluster.nodes[0].host.sh(&format!("ip route add {to} via 10.244.1.0 dev hostlane.vx onlink mtu 1100"));
    let ends = running(&a, &b);
    ends[0].send(&[0; 1200]).unwrap();
    assert_eq!(ends[0].recv(&mut [0]).unwrap_err().raw_os_error(), Some(nix::libc::EMSGSIZE));
    assert!(a.host.sh(&format!("ip route get {to}")).contains("mtu 1100"));
    Flow::Udp(ends).exchange(5, 3000);
}

#[test]
fn hops_dscp_and_congestion_marks_arrive_as_by_the_slow_path() {
    let cluster = Cluster::new(2);
    let [a, b] = two_pods(&cluster);
    cluster.nodes[0].change(|it| it.view.pods.values_mut().for_each(|pod| pod.limits.dscp = Some(8)));
    let ends = running(&a, &b);
    sockopt::set_ip_tos(&ends[0], 46 << 2 | 2).and(sockopt::set_ip_ttl(&ends[0], 9)).unwrap();
    let (flow, switch) = (Flow::Udp(ends), &cluster.outside);
    let on_wire = |rule: &str| {
        switch.sh(&format!(
            "nft 'table netdev wire {{ chain wire {{ type filter hook ingress device port0 priority 0; udp dport 4789 {rule}; }}; }}'"
        ))
    };
    on_wire("ip dscp != 8 drop; udp dport 4789 ip ecn != ect0 drop");
    add_rule(&b.host, "input", "ip ttl != 7 drop; ip dscp != 8 drop; ip ecn ce counter");
    assert_on_shortcut(&cluster, &flow, "a marked flow");
    assert_eq!(counted(&b.host), 0);
    on_wire("ip ecn set ce");
    flow.exchange(10, 1);
    assert_eq!(counted(&b.host), 10);
}

#[test]
fn a_batch_of_datagrams_arrives_whole_and_in_its_place() {
    let cluster = Cluster::new(2);
    let ([a, b], near) = (two_pods(&cluster), cluster.nodes[0].pod("near"));
    for server in [&b, &near] {
        let ends = running(&a, server);
        nix::sys::socket::setsockopt(&ends[0], nix::sys::socket::sockopt::UdpGsoSegment, &100).unwrap();
        for count in [1, 5, 1, 1, 9, 9, 1] {
            ends[0].send(&Vec::from_iter((0..count).flat_map(|number| [number; 100]))).unwrap();
            for number in 0..count {
                let mut datagram = [0; 200];
                assert_eq!((ends[1].recv(&mut datagram).unwrap(), datagram[99]), (100, number));
            }
        }
    }
}

#[test]
fn a_queue_on_a_pods_link_still_gets_every_packet() {
    let cluster = Cluster::new(2);
    let ([a, b], node) = (two_pods(&cluster), &cluster.nodes[1].host);
    let link = b.id().link();
    node.sh(&format!("tc qdisc add dev {link} root pfifo limit 1000"));
    assert_on_shortcut(&cluster, &Flow::udp(&a, &b, at(&b, Family::V4)), "a queued flow");
    let queued = node.sh(&format!("tc -s qdisc show dev {link} root | awk '/Sent/ {{ print $4 }}'"));
    assert!(queued.parse::<u64>().unwrap() >= ROUND_TRIPS, "{queued}");
}

#[test]
#[ignore = "not every kernel has ESP; `make test-kernel` runs it"]
fn a_flow_under_ipsec_is_neither_sent_nor_taken_in_clear() {
    for mode in ["transport", "tunnel"] {
        let cluster = Cluster::new(2);
        let ([a, b], between) = (two_pods(&cluster), "src 192.0.2.1 dst 192.0.2.2");
        for (node, direction) in cluster.nodes.iter().zip(["out", "in"]) {
            node.host.sh(&format!(
                "ip xfrm state add {between} proto esp spi 1 mode {mode} enc 'cbc(aes)' 0x{}
                 ip xfrm policy add {between} dir {direction} tmpl {between} proto esp mode {mode}",
                "1".repeat(32)
            ));
        }
        let ends = running(&a, &b);
        add_rule(&cluster.nodes[1].host, "prerouting", "meta l4proto esp counter");
        assert!(passes(&ends[0], &ends[1]));
        assert_eq!(counted(&cluster.nodes[1].host), 20, "{mode}");
        cluster.nodes[0].host.sh("ip xfrm policy flush");
        assert!(!passes(&ends[0], &ends[1]), "{mode}");
    }
}

/// Nothing would put conntrack's timeout right after the packets of the other direction.
#[test]
fn a_connection_that_another_filter_hides_in_one_direction_stays_on_the_slow_path() {
    let cluster = Cluster::new(2);
    let ([a, b], node) = (two_pods(&cluster), &cluster.nodes[0].host);
    node.sh("tc filter add dev uplink egress pref 9 bpf da bytecode '1,6 0 0 0'");
    let flow = Flow::tcp(&a, &b, at(&b, Family::V4));
    slow_packets(&cluster, || flow.exchange(ROUND_TRIPS, 1001));
    assert!(counted(node) >= 2 * ROUND_TRIPS && counted(&cluster.nodes[1].host) < ROUND_TRIPS);
}
