//! What works under a stock plugin, with plain routes and plain masquerade, works on the overlay.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use hostlane_model::address::{Family, NodeIp};
use hostlane_model::policy::Protocol::{Tcp, Udp};
use hostlane_model::policy::{Action, Direction, Group, GroupId, Member, Peer, Port, Rule, Tier};
use rustix::net::{self, AddressFamily, SocketType};

use crate::cluster::{Cluster, FAMILIES, OUTSIDE, node_entry, underlay};
use crate::namespace::{TIMEOUT, eventually};
use crate::overlay::two_pods;
use crate::policy::{allow, govern, isolate};
use crate::probe::{Probe, Servers};

#[test]
fn a_pod_can_add_routes_through_its_gateway() {
    let cluster = Cluster::new(1);
    let (pod, _listener) = (cluster.nodes[0].pod("a"), cluster.outside.listen(80));
    for family in FAMILIES {
        let (server, gateway) = (underlay(OUTSIDE, family), family.pod_gateway());
        let flag = if family == Family::V4 { "-4" } else { "-6" };
        pod.host.sh(&format!("ip route add {server} via {gateway} dev eth0; ip {flag} route del default"));
        pod.host.connect((server, 80)).unwrap();
    }
}

#[test]
fn masquerade_keeps_reserved_ports_and_fixed_udp_ports_but_not_the_tunnels() {
    let cluster = Cluster::new(1);
    let (pod, listener) = (cluster.nodes[0].pod("a"), cluster.outside.listen(80));
    for family in FAMILIES {
        let (own, server) = (pod.address(family), SocketAddr::new(underlay(OUTSIDE, family), 80));
        let inbox = cluster.outside.enter(|| UdpSocket::bind(server).unwrap());
        inbox.set_read_timeout(Some(TIMEOUT)).unwrap();
        for port in [500, 700, 4500, 4789, 5060, 51820, 61000] {
            pod.host.enter(|| UdpSocket::bind((own, port)).unwrap().send_to(b"?", server).unwrap());
            assert_eq!(inbox.recv_from(&mut [0]).unwrap().1.port() == port, port != 4789, "{port}");
        }
        let domain = if family == Family::V4 { AddressFamily::INET } else { AddressFamily::INET6 };
        let client = pod.host.enter(|| net::socket(domain, SocketType::STREAM, None).unwrap());
        net::bind(&client, &SocketAddr::new(own, 700)).and_then(|()| net::connect(&client, &server)).unwrap();
        assert_eq!(listener.accept().unwrap().1.port(), 700);
    }
}

#[test]
fn egress_policy_holds_for_a_node_local_cache_whose_packets_skip_conntrack() {
    let cluster = Cluster::new(1);
    let (node, mut servers) = (&cluster.nodes[0], Servers::default());
    let [by_block, by_port, by_tier] = ["by-block", "by-port", "by-tier"].map(|name| node.pod(name));
    let caches: [IpAddr; 4] =
        ["169.254.20.10", "fd00::a", "169.254.20.11", "fd00::b"].map(|it| it.parse().unwrap());
    caches.iter().for_each(|cache| drop(node.host.sh(&format!("ip addr add {cache} dev lo nodad"))));
    node.host.sh("nft 'table inet cache {
        chain asked { type filter hook prerouting priority raw; meta l4proto { tcp, udp } notrack; }
        chain answered { type filter hook output priority raw; meta l4proto { tcp, udp } notrack; }; }'");
    servers.add(&node.host, &caches, &[53, 54]);
    let blocks = caches[..2].iter().map(|cache| Peer::Block { cidr: (*cache).into(), except: Vec::new() });
    let rules = blocks.flat_map(|block| [Tcp, Udp].map(|protocol| allow(block.clone(), protocol, 53)));
    isolate(&cluster, &by_block, Direction::Egress, rules.collect());
    // Enough ports to make a set of them.
    isolate(
        &cluster,
        &by_port,
        Direction::Egress,
        vec![Rule::accept(
            vec![Peer::Any],
            (53..100).step_by(2).map(|port| Port::Range(Udp, port..=port)).collect(),
        )],
    );
    // Port 54 passes on to the Baseline tier, which denies UDP. The last two caches stand for nodes.
    let members = caches[2..].iter().map(|&address| Member { address, port: 0 }).collect();
    cluster.change(|state| drop(state.view.groups.insert(GroupId(1), Group::clone(&members))));
    let acting = |action, rule| Rule { action, ..rule };
    let admin = [
        acting(Action::Pass, allow(Peer::Any, Udp, 54)),
        acting(Action::Deny, Rule::accept(vec![Peer::Pods(GroupId(1))], vec![Port::Any])),
    ];
    govern(&cluster, &by_tier, Tier::Admin(0), Direction::Egress, admin.into());
    govern(
        &cluster,
        &by_tier,
        Tier::Baseline(0),
        Direction::Egress,
        vec![acting(Action::Deny, allow(Peer::Any, Udp, 54))],
    );
    let mut probes = Vec::new();
    for (index, cache) in caches.into_iter().enumerate() {
        for (protocol, port) in [(Tcp, 53), (Udp, 53), (Tcp, 54), (Udp, 54)] {
            probes.push(Probe::new(&by_block.host, protocol, (cache, port), index < 2 && port == 53));
            probes.push(Probe::new(
                &by_tier.host,
                protocol,
                (cache, port),
                index < 2 && (protocol, port) != (Udp, 54),
            ));
            probes.push(Probe::new(&by_port.host, protocol, (cache, port), (protocol, port) == (Udp, 53)));
        }
    }
    servers.expect(&probes);
}

#[test]
fn a_pod_whose_ingress_is_closed_can_still_send_between_the_ports_of_a_forbidden_flow() {
    let cluster = Cluster::new(2);
    let [a, b] = two_pods(&cluster);
    let flows = FAMILIES.map(|family| {
        let ends =
            [&a, &b].map(|pod| pod.host.enter(|| UdpSocket::bind((pod.address(family), 7001)).unwrap()));
        for (own, other) in [(1, 0), (0, 1)] {
            ends[other].set_read_timeout(Some(Duration::from_millis(100))).unwrap();
            ends[own].connect(ends[other].local_addr().unwrap()).and(ends[own].send(b"?")).unwrap();
            eventually("it arrives", || ends[other].recv(&mut [0]).is_ok());
        }
        ends
    });
    isolate(&cluster, &a, Direction::Ingress, Vec::new());
    for [near, far] in flows {
        eventually("a datagram arrives", || near.send(b"?").and(far.recv(&mut [0])).is_ok());
    }
}

#[test]
fn a_virtual_kubelets_node_changes_nothing_and_its_pod_is_no_node() {
    let cluster = Cluster::new(2);
    let [a, b] = two_pods(&cluster);
    for provider in [&a, &b, &a] {
        let (name, mut entry) = node_entry(7, Family::V4);
        entry.addresses = vec![NodeIp(provider.address(Family::V4))];
        cluster.change(|state| drop(state.view.nodes.insert(name.clone(), entry.clone())));
        for node in &cluster.nodes {
            assert_eq!(node.conflist()["plugins"][0]["mtu"], 1450);
            assert!(!node.host.sh("nft list set inet hostlane nodes4").contains("10.244."));
        }
    }
}

#[test]
fn a_packet_that_skips_conntrack_does_not_pass_an_ingress_deny() {
    let (cluster, mut servers) = (Cluster::new(1), Servers::default());
    let [client, guarded, open] = ["client", "guarded", "open"].map(|name| cluster.nodes[0].pod(name));
    cluster.nodes[0].host.sh("nft 'table inet skip { chain c { type filter hook prerouting priority raw; meta l4proto udp notrack; }; }'");
    let from_client = Peer::Block { cidr: client.address(Family::V4).into(), except: Vec::new() };
    govern(
        &cluster,
        &guarded,
        Tier::Admin(0),
        Direction::Ingress,
        vec![Rule { action: Action::Deny, ..allow(from_client, Udp, 53) }],
    );
    let probes = [(&guarded, false), (&open, true)].map(|(server, passes)| {
        servers.add(&server.host, &[server.address(Family::V4)], &[53]);
        Probe::new(&client.host, Udp, (server.address(Family::V4), 53), passes)
    });
    servers.expect(&probes);
}
