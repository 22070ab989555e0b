//! The tunnel, NAT and the fixed firewall.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::thread;

use hostlane_model::address::{Family, NodeIp, tunnel_address};
use hostlane_model::policy::Protocol::{Tcp, Udp};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, ipproto, sockopt};
use serde_json::json;

use crate::cluster::{Cluster, FAMILIES, Node, OUTSIDE, Pod, node_entry, underlay};
use crate::namespace::{Namespace, TIMEOUT, eventually};
use crate::probe::{Probe, Servers};
use crate::router::CNI_FOLDER;

pub fn two_pods(cluster: &Cluster) -> [Pod; 2] {
    [cluster.nodes[0].pod("a"), cluster.nodes[1].pod("b")]
}

fn accepted_from(listener: &TcpListener) -> SocketAddr {
    let client = listener.accept().unwrap().1;
    SocketAddr::new(client.ip().to_canonical(), client.port())
}

/// Sends a megabyte in each family, which takes packets of the full MTU.
#[track_caller]
fn assert_talks(client: &Pod, server: &Pod) {
    let listener = server.host.listen(0);
    for family in FAMILIES {
        let mut stream =
            client.host.connect((server.address(family), listener.local_addr().unwrap().port())).unwrap();
        let (mut accepted, from) = listener.accept().unwrap();
        assert_eq!(from.ip().to_canonical(), client.address(family));
        let sent: Vec<u8> = (0..1 << 20).map(|index| (index % 251) as u8).collect();
        let mut received = Vec::new();
        thread::scope(|scope| {
            let sent = &sent;
            scope.spawn(move || accepted.write_all(sent));
            stream.read_to_end(&mut received).unwrap();
        });
        assert!(received == sent);
    }
}

/// All that the overlay keeps in the kernel, without what changes by itself.
fn wiring(node: &Node) -> String {
    node.host.sh(
        "{ ip -br addr show scope global; ip route; ip -6 route | grep -v ^fe80; ip neigh show nud permanent
                    bridge fdb | grep dst || true; nft list tables; nft -s list ruleset | xargs -n 1000 | tr ', ' '\n' | sort | cksum; } | sort",
    )
}

#[test]
fn pods_of_both_families_talk_over_either_node_family() {
    for (tunnel, mtu) in [(Family::V4, 1450), (Family::V6, 1430)] {
        let cluster = Cluster::with(2, tunnel, &[]);
        let ([a, b], neighbour) = (two_pods(&cluster), cluster.nodes[0].pod("neighbour"));
        assert_eq!(cluster.nodes[0].config["mtu"], mtu);
        assert_talks(&a, &b);
        assert_talks(&a, &neighbour);

        let listener = b.host.listen(80);
        for (index, node) in cluster.nodes.iter().enumerate() {
            for range in node_entry(index, tunnel).1.pod_cidrs {
                node.host.connect((b.address(Family::of(range.addr())), 80)).unwrap();
                assert_eq!(accepted_from(&listener).ip(), tunnel_address(range));
            }
        }
    }
}

#[test]
fn leaving_the_cluster_takes_the_nodes_address_but_never_a_lane_port() {
    for masquerade in [true, false] {
        let cluster = Cluster::with(2, Family::V4, &["--masquerade", &masquerade.to_string()]);
        let pod = cluster.nodes[0].pod("a");
        pod.host.sh("echo 61000 61100 >/proc/sys/net/ipv4/ip_local_port_range");
        for (host, index, translated) in
            [(&*cluster.outside, OUTSIDE, masquerade), (&cluster.nodes[1].host, 1, true)]
        {
            let listener = host.listen(80);
            for family in FAMILIES {
                pod.host.connect((underlay(index, family), 80)).unwrap();
                let seen = accepted_from(&listener);
                assert_eq!(seen.ip(), if translated { underlay(0, family) } else { pod.address(family) });
                assert_eq!(seen.port() < 61000, translated);
            }
        }
    }
}

#[test]
fn a_node_reaches_a_remote_pod_from_its_own_address_under_a_strict_rp_filter() {
    let cluster = Cluster::new(2);
    let [_, pod] = two_pods(&cluster);
    cluster.nodes.iter().for_each(|node| drop(node.host.sh("echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter")));
    let _listener = pod.host.listen(80);
    for family in FAMILIES {
        let (own, far) = (underlay(0, family), pod.address(family));
        cluster.nodes[0].host.sh(&format!(
            "python3 -c 'import socket; socket.create_connection((\"{far}\", 80), 10, (\"{own}\", 0))'"
        ));
    }
}

#[test]
fn the_conflist_offers_the_latest_version_only_while_every_plugin_speaks_it() {
    let cluster = Cluster::new(1);
    let node = &cluster.nodes[0];
    for (index, (answer, offered)) in [
        (r#"{"supportedVersions": ["0.4.0", "1.1.0"]}"#, json!(["0.4.0", "1.1.0"])),
        (r#"{"supportedVersions": ["0.4.0"]}"#, json!(["0.4.0"])),
        ("7", json!(["0.4.0"])),
    ]
    .into_iter()
    .enumerate()
    {
        let portmap = format!("{CNI_FOLDER}/portmap");
        node.host.sh(&format!("cat >{portmap} <<'END'\n#!/bin/sh\necho '{answer}'\nEND\nchmod +x {portmap}"));
        node.pod(&format!("pod{index}"));
        assert_eq!(node.conflist()["cniVersions"], offered);
    }
}

#[test]
fn only_a_registered_pod_sends_and_only_from_its_own_address() {
    let cluster = Cluster::new(2);
    let ([a, b], unregistered) = (two_pods(&cluster), cluster.nodes[0].pod("unregistered"));
    cluster.nodes[0].change(|state| drop(state.sandboxes.remove(&unregistered.id())));
    // Without this the kernel might do the firewall's work.
    cluster.nodes.iter().for_each(|node| {
        drop(node.host.sh("for f in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 0 >$f; done"))
    });
    let inbox = b.host.enter(|| UdpSocket::bind("[::]:53").unwrap());
    for family in FAMILIES {
        let send = |host: &Namespace, source: IpAddr, text: &str| {
            host.sh(&format!("ip addr replace {source} dev lo nodad"));
            host.enter(|| {
                UdpSocket::bind((source, 0))
                    .unwrap()
                    .send_to(text.as_bytes(), (b.address(family), 53))
                    .unwrap()
            });
        };
        send(&a.host, unregistered.address(family), "as another pod");
        send(&a.host, underlay(0, family), "as the node");
        send(&unregistered.host, unregistered.address(family), "unregistered");
        send(&cluster.outside, a.address(family), "from outside, as a pod");
        send(&a.host, a.address(family), "honest");
        let mut text = [0; 32];
        let length = inbox.recv(&mut text).unwrap();
        assert_eq!(str::from_utf8(&text[..length]), Ok("honest"));
    }
}

#[test]
fn no_pod_gets_a_syn_with_the_lanes_option_to_a_node() {
    let cluster = Cluster::new(2);
    let pod = cluster.nodes[0].pod("a");
    let open = || rustix::net::socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::TCP)).unwrap();
    for (index, node) in cluster.nodes.iter().enumerate() {
        let (inbox, sender, target) =
            (node.host.enter(open), pod.host.enter(open), underlay(index, Family::V4));
        sockopt::set_socket_timeout(&inbox, sockopt::Timeout::Recv, Some(TIMEOUT)).unwrap();
        // Conntrack would otherwise drop both for their checksum.
        cluster.nodes[0].host.sh("echo 0 >/proc/sys/net/netfilter/nf_conntrack_checksum");
        for kind in [254, 253] {
            let syn = [
                &[0x80, kind, 0xf0, 0xb0][..],
                &[0; 8],
                &[6 << 4, 2, 0xff, 0xff, 0, 0, 0, 0],
                &[kind, 4, 0x68, 0x6c],
            ];
            rustix::net::sendto(&sender, &syn.concat(), SendFlags::empty(), &SocketAddr::new(target, 0))
                .unwrap();
        }
        let mut first = [0; 44];
        rustix::net::recv(&inbox, &mut first, RecvFlags::empty()).unwrap();
        assert_eq!(first[40], 253);
    }
}

#[test]
fn only_nodes_reach_the_peer_and_tunnel_ports() {
    let cluster = Cluster::new(2);
    let (pod, mut servers) = (cluster.nodes[0].pod("a"), Servers::default());
    let mut probes = Vec::new();
    for (index, node) in cluster.nodes.iter().enumerate() {
        let tunnel = node_entry(index, Family::V4).1.pod_cidrs.into_iter().map(tunnel_address);
        let addresses: Vec<_> = tunnel.chain(FAMILIES.map(|family| underlay(index, family))).collect();
        servers.add(&node.host, &addresses, &[9641, 60999, 61000, 64999, 65000]);
        for address in addresses {
            let ports = [(9641, false), (60999, true), (61000, true), (64999, true), (65000, true)];
            probes.extend(ports.map(|(port, passes)| Probe::new(&pod.host, Tcp, (address, port), passes)));
        }
    }
    // The tunnel runs over IPv4, which leaves its port free for a server that shows what arrives by IPv6.
    let target = underlay(1, Family::V6);
    let inbox = cluster.nodes[1].host.enter(|| UdpSocket::bind((target, 4789)).unwrap());
    probes.push(Probe::new(&cluster.nodes[0].host, Tcp, (target, 61000), true));
    servers.expect(&probes);
    for (host, text) in [(&pod.host, 1), (&*cluster.outside, 2), (&cluster.nodes[0].host, 3)] {
        servers.expect(&[Probe::new(host, Udp, (target, 65000), true)]);
        host.enter(|| UdpSocket::bind("[::]:0").unwrap().send_to(&[text], (target, 4789)).unwrap());
    }
    let mut first = [0];
    inbox.recv(&mut first).unwrap();
    assert_eq!(first, [3]);
}

#[test]
fn routes_follow_nodes_that_leave_move_and_are_renamed() {
    let cluster = Cluster::new(2);
    let [a, b] = two_pods(&cluster);
    let (name, mut entry) = node_entry(1, Family::V4);
    cluster.nodes[0].change(|state| drop(state.view.nodes.remove(&name)));
    let alone = wiring(&cluster.nodes[0]);
    assert!(!["10.244.1.", "fd00:244:1:", "192.0.2.2"].iter().any(|trace| alone.contains(trace)), "{alone}");

    cluster.nodes[1].host.sh("ip addr del 192.0.2.2/24 dev uplink; ip addr add 192.0.2.77/24 dev uplink");
    entry.addresses[0] = NodeIp([192, 0, 2, 77].into());
    cluster.change(|state| drop(state.view.nodes.insert(name.clone(), entry.clone())));
    assert_talks(&a, &b);

    // The tunnel's MAC follows the name.
    cluster.change(|state| {
        state.view.nodes.remove(&name);
        state.view.nodes.insert("renamed".into(), entry.clone());
        state.node_name = state.node_name.replace(&name, "renamed");
    });
    assert_talks(&b, &a);
    assert_eq!(cluster.nodes[0].host.sh("bridge fdb show dev hostlane.vx | wc -l"), "1");
}

#[test]
fn the_mtu_follows_the_link_to_the_peers_and_not_the_default_route() {
    let cluster = Cluster::new(2);
    let node = &cluster.nodes[0];
    node.host.sh("ip link add wan mtu 9000 type veth peer name isp; ip link set isp up; ip link set wan up
                  ip route add default dev wan; ip link set uplink mtu 1400");
    eventually("the MTU is lowered", || node.conflist()["plugins"][0]["mtu"] == 1350);
    assert!(node.host.sh("ip link show hostlane.vx").contains("mtu 1350"));

    node.host.sh(&format!("touch {CNI_FOLDER}/portmap; ip link set uplink mtu 1500"));
    eventually("portmap is chained", || node.conflist()["plugins"][1]["type"] == "portmap");
}

#[test]
fn whatever_is_flushed_comes_back_unasked() {
    let cluster = Cluster::new(2);
    let ([a, b], node) = (two_pods(&cluster), &cluster.nodes[0]);
    let intact = wiring(node);
    for damage in [
        "nft flush ruleset",
        "nft flush chain inet hostlane from_pod",
        "nft flush map inet hostlane egress",
        "nft flush set inet hostlane sources4",
        "nft add element inet hostlane nodes4 { 198.51.100.1 }",
        "nft 'add table inet hostlane { flags dormant; }'",
        "nft 'add chain inet hostlane forward { policy drop; }'",
        "ip route flush proto 104; ip -6 route flush proto 104",
        "ip neigh flush dev hostlane.vx nud permanent",
        "ip addr flush dev hostlane.vx",
        "ip link set hostlane.vx down",
        "ip link del hostlane.vx",
    ] {
        node.host.sh(damage);
        eventually(&format!("`{damage}` is repaired"), || wiring(node) == intact);
        assert_talks(&a, &b);
    }
}

#[test]
fn with_the_table_gone_and_no_router_nothing_passes_to_or_from_a_pod() {
    for damage in ["flush ruleset", "delete table inet hostlane", "flush table inet hostlane"] {
        let mut cluster = Cluster::new(2);
        let ([a, b], neighbour) = (two_pods(&cluster), cluster.nodes[0].pod("neighbour"));
        let outside = cluster.outside.clone();
        let addresses = |pod: &Pod| FAMILIES.map(|family| pod.address(family));
        let hosts = [
            (&a.host, addresses(&a)),
            (&b.host, addresses(&b)),
            (&neighbour.host, addresses(&neighbour)),
            (&*outside, FAMILIES.map(|family| underlay(OUTSIDE, family))),
        ];
        let mut servers = Servers::default();
        hosts.iter().for_each(|(host, addresses)| servers.add(host, addresses, &[80]));
        let own_node = FAMILIES.map(|family| underlay(0, family));
        servers.add(&cluster.nodes[0].host, &own_node, &[80]);
        let assert_passes = |passes| {
            let from_a = hosts[1..].iter().flat_map(|host| host.1).chain(own_node).map(|to| (&a.host, to));
            let to_a = hosts[1..].iter().flat_map(|host| addresses(&a).map(|to| (host.0, to)));
            let probes = from_a
                .chain(to_a)
                .flat_map(|(from, to)| [Tcp, Udp].map(|it| Probe::new(from, it, (to, 80), passes)));
            assert_eq!(servers.surprises(&probes.collect::<Vec<_>>()), [""; 0], "{damage}: {passes}");
        };
        assert_passes(true);

        let node = &mut cluster.nodes[0];
        node.router = None;
        node.host.sh(&format!("nft {damage}"));
        // Not even one way.
        let inboxes = hosts.map(|(host, _)| host.enter(|| UdpSocket::bind(("::", 81)).unwrap()));
        for (from, to) in (1..4).flat_map(|other| [(0, other), (other, 0)]) {
            hosts[to].1.iter().for_each(|address| _ = inboxes[from].send_to(b"?", (*address, 81)).unwrap());
        }
        let node_inbox = node.host.enter(|| UdpSocket::bind(("0.0.0.0", 81)).unwrap());
        inboxes[0].send_to(b"?", (own_node[0], 81)).unwrap();
        assert_passes(false);
        for inbox in inboxes.into_iter().chain([node_inbox]) {
            inbox.set_nonblocking(true).unwrap();
            assert!(inbox.recv(&mut [0]).is_err(), "a datagram got through after `{damage}`");
        }
        node.start_router(&[]);
        node.sync();
        assert_passes(true);
    }
}

#[test]
fn other_plugins_stay_in_the_conflist_whatever_becomes_of_hostlanes_entry_or_the_file() {
    let cluster = Cluster::new(1);
    let (node, file) = (&cluster.nodes[0], format!("{CNI_FOLDER}/10-hostlane.conflist"));
    let mut chained = node.conflist();
    chained["plugins"].as_array_mut().unwrap().push(json!({"type": "mesh", "level": 3}));
    (chained["disableCheck"], chained["cniVersions"]) = (true.into(), json!(["0.4.0"]));
    let mut pods = 0;
    let mut add_a_pod = || {
        pods += 1;
        node.pod(&format!("pod{pods}"))
    };
    node.host.sh(&format!("echo '{chained}' >{file}"));
    add_a_pod();
    assert_eq!(node.host.sh(&format!("cat {file}")), chained.to_string(), "the file was written again");
    for damage in [
        "sed -i s/1450/9/",
        r#"sed -i 's/"type": "hostlane"/&, "stray": 1/'"#,
        r"sed -i '1s/^/\xef\xbb\xbf/'",
        "truncate -s 30",
        "rm",
    ] {
        node.host.sh(&format!("{damage} {file}"));
        add_a_pod();
        assert_eq!(node.conflist(), chained, "after {damage}");
    }
}

#[test]
fn a_restarted_router_touches_nothing_before_its_first_snapshot() {
    let mut cluster = Cluster::new(2);
    let [a, b] = two_pods(&cluster);
    let node = &mut cluster.nodes[0];
    let intact = wiring(node);
    node.router = None;
    let view = node.state.read().view.clone();
    node.state.edit(|it| (it.view, it.generation) = Default::default());
    node.start_router(&[]);
    assert!(node.router.as_ref().unwrap().sync().unwrap_err().contains("controller"));
    assert_talks(&a, &b);
    node.change(|state| (state.generation, state.view) = (Some(1), view));
    assert_eq!(wiring(node), intact);
}

#[test]
fn a_forward_policy_of_drop_lets_pods_through_and_uninstall_leaves_no_trace() {
    let mut cluster = Cluster::new(2);
    let ([a, b], node) = (two_pods(&cluster), &mut cluster.nodes[0]);
    node.host.sh("iptables-nft -P FORWARD DROP; ip6tables-nft -P FORWARD DROP");
    let accepts = |node: &Node| {
        node.host.sh("{ iptables-nft -S; ip6tables-nft -S; } | grep -c 'hostlane pod traffic' || true")
    };
    eventually("both chains are open", || accepts(node) == "8");
    assert_talks(&a, &b);

    node.host.sh("iptables-nft-save >/run/saved; iptables-nft-restore </run/saved");
    node.start_router(&[]);
    node.sync();
    assert_eq!(accepts(node), "8");

    let router = node.router.take().unwrap();
    node.host.enter(|| router.uninstall());
    let left = node.host.sh(&format!("ip link; ip route; ip -6 route; nft list ruleset; ls {CNI_FOLDER}"));
    assert!(!["hostlane", "hlv", "244"].iter().any(|trace| left.contains(trace)), "{left}");
}

#[test]
fn a_pods_dscp_is_set_on_its_packets_in_both_families() {
    let cluster = Cluster::new(2);
    let [a, b] = two_pods(&cluster);
    cluster.nodes[0].change(|it| it.view.pods.values_mut().for_each(|pod| pod.limits.dscp = Some(8)));
    let count = |host: &Namespace, rules: &str| {
        host.sh(&format!(
            "nft 'table inet seen {{ chain marks {{ type filter hook input priority -300; {rules} }}; }}'"
        ))
    };
    count(&b.host, "ip dscp 8 counter; ip6 dscp 8 counter;");
    count(&cluster.nodes[1].host, "udp dport 4789 ip dscp 8 counter;");
    assert_talks(&a, &b);
    for host in [&b.host, &cluster.nodes[1].host] {
        let seen = host.sh("nft list table inet seen");
        assert!(seen.contains("packets") && !seen.contains("packets 0 "), "{seen}");
    }
}
