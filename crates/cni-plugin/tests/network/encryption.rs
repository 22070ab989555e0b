//! What the switch sees between nodes that encrypt, over a tunnel of either family.

use std::net::{SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;
use std::thread;
use std::time::Duration;

use hostlane_model::address::Family;
use hostlane_model::view::Encryption;
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SocketType};

use crate::cluster::{Cluster, FAMILIES, OUTSIDE, Pod, underlay};
use crate::namespace::{Namespace, eventually};
use crate::overlay::two_pods;
use crate::shortcut::{Flow, LAPSE, assert_on_shortcut, at};

const MARKER: &[u8] = b"for nobody but the two pods";

/// Datagrams with the marker, from a pod to one address.
struct Whisper {
    ends: [UdpSocket; 2],
    to: SocketAddr,
}

impl Whisper {
    /// To a pod and to its node, in both families.
    fn all(cluster: &Cluster, client: &Pod, server: &Pod, node: usize) -> Vec<Self> {
        let one = |host: &Namespace, address| {
            let receiver = host.enter(|| UdpSocket::bind((address, 0)).unwrap());
            let sender =
                client.host.enter(|| UdpSocket::bind((client.address(Family::of(address)), 0)).unwrap());
            Self { to: receiver.local_addr().unwrap(), ends: [sender, receiver] }
        };
        let both =
            |it| [one(&server.host, server.address(it)), one(&cluster.nodes[node].host, underlay(node, it))];
        FAMILIES.into_iter().flat_map(both).collect()
    }

    /// Whether one arrives, and its echo too.
    fn passes(&self) -> bool {
        let ([sender, receiver], mut data) = (&self.ends, [0; 64]);
        self.ends.iter().for_each(|end| end.set_read_timeout(Some(Duration::from_millis(200))).unwrap());
        self.ends.iter().for_each(|end| while net::recv(end, &mut data, RecvFlags::DONTWAIT).is_ok() {});
        let heard = sender.send_to(MARKER, self.to).and_then(|_| receiver.recv_from(&mut data));
        heard
            .and_then(|(_, from)| receiver.send_to(MARKER, from))
            .and_then(|_| sender.recv(&mut data))
            .is_ok()
    }
}

/// Of the switch.
struct Tap(OwnedFd);

impl Tap {
    fn open(cluster: &Cluster) -> Self {
        let all = Protocol::from_raw(u32::from(3u16.to_be()).try_into().unwrap());
        let socket =
            cluster.outside.enter(|| net::socket(AddressFamily::PACKET, SocketType::RAW, Some(all)).unwrap());
        net::sockopt::set_socket_recv_buffer_size_force(&socket, 64 << 20).unwrap();
        Self(socket)
    }

    fn has_seen_marker(&self) -> bool {
        let (mut frame, mut seen) = ([0; 512], false);
        while let Ok((length, _)) = net::recv(&self.0, &mut frame, RecvFlags::DONTWAIT) {
            seen |= frame[..length].windows(MARKER.len()).any(|it| it == MARKER);
        }
        seen
    }
}

/// With a default route and a strict rp_filter, as most nodes have.
fn ordinary(size: usize, tunnel: Family) -> Cluster {
    let cluster = Cluster::with(size, tunnel, &[]);
    let [v4, v6] = FAMILIES.map(|family| underlay(OUTSIDE, family));
    for node in &cluster.nodes {
        node.host.sh(&format!(
            "ip route add default via {v4}; ip route add default via {v6}; echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter"
        ));
    }
    cluster.change(|it| it.view.nodes.values_mut().for_each(|node| node.encryption = Encryption::Off));
    cluster
}

/// Restarts a node's router, and passes its word on as the controller would.
fn set(cluster: &mut Cluster, index: usize, encrypts: bool) {
    let node = &mut cluster.nodes[index];
    node.router = None;
    node.state.edit(|it| it.encrypts = encrypts);
    node.start_router(&["--encryption", &encrypts.to_string()]);
    node.sync();
    let word = node.router.as_ref().unwrap().key().map_or(Encryption::Off, Encryption::On);
    cluster.change(|it| it.view.nodes.get_mut(&format!("node{index}")).unwrap().encryption = word);
}

#[track_caller]
fn await_all(whispers: &[Whisper]) {
    whispers.iter().for_each(|it| eventually(&format!("{} answers", it.to), || it.passes()));
}

#[test]
#[ignore = "not every kernel has WireGuard; `make test-kernel` runs it"]
fn nodes_encrypt_pair_by_pair_with_the_shortcut_and_leave_nothing_behind() {
    for tunnel in FAMILIES {
        let mut cluster = ordinary(3, tunnel);
        let ([a, b], c) = (two_pods(&cluster), cluster.nodes[2].pod("c"));
        let [to_b, to_c] = [(&b, 1), (&c, 2)].map(|(server, node)| Whisper::all(&cluster, &a, server, node));
        let traces = "ip -br link | cut -d @ -f 1 | cut -d ' ' -f 1; ip rule; ip -6 rule";
        let (before, open) = (cluster.nodes[0].host.sh(traces), Flow::tcp(&a, &b, at(&b, tunnel)));
        let tap = Tap::open(&cluster);
        let are_in_clear = |whispers: &[Whisper]| {
            await_all(whispers);
            tap.has_seen_marker();
            Vec::from_iter(
                whispers.iter().map(|it| (await_all(std::slice::from_ref(it)), tap.has_seen_marker()).1),
            )
        };

        set(&mut cluster, 0, true);
        assert_eq!(are_in_clear(&to_b), [true; 4]);
        set(&mut cluster, 1, true);
        assert_eq!([are_in_clear(&to_b), are_in_clear(&to_c)], [[false; 4], [true; 4]]);
        // These pods were given a larger MTU than the tunnel now has.
        open.exchange(1, 1 << 20);
        let mtu = if tunnel == Family::V4 { 1390 } else { 1350 };
        assert_eq!(cluster.nodes[0].conflist()["plugins"][0]["mtu"], mtu);
        for flow in [open, Flow::udp(&a, &b, at(&b, tunnel))] {
            assert_on_shortcut(&cluster, &flow, "through WireGuard");
        }
        assert_eq!(cluster.nodes[0].host.sh("nstat -as | grep -i 'Frag[OC]' || true"), "");

        set(&mut cluster, 0, false);
        assert_eq!(are_in_clear(&to_b), [true; 4]);
        assert_eq!(cluster.nodes[0].host.sh(traces), before);
        let node = &mut cluster.nodes[1];
        let router = node.router.take().unwrap();
        node.host.enter(|| router.uninstall());
        assert_eq!(node.host.sh("(ip link; ip rule; ip -6 rule) | grep 'hostlane\\|2673' || true"), "");
    }
}

#[test]
#[ignore = "not every kernel has WireGuard; `make test-kernel` runs it"]
fn whatever_is_removed_while_the_router_is_away_nothing_goes_in_clear() {
    for tunnel in FAMILIES {
        let mut cluster = ordinary(2, tunnel);
        (0..2).for_each(|index| set(&mut cluster, index, true));
        let [a, b] = two_pods(&cluster);
        let whispers = [Whisper::all(&cluster, &a, &b, 1), Whisper::all(&cluster, &b, &a, 0)];
        let (whispers, tap) = (Vec::from_iter(whispers.into_iter().flatten()), Tap::open(&cluster));
        for damage in [
            "ip link delete hostlane.wg",
            "ip link delete hostlane.wg.eth",
            "ip link delete hostlane.vx",
            "tc qdisc del dev hostlane.wg clsact; tc qdisc del dev hostlane.wg.end clsact",
            "for it in 4 6; do for rule in 104 105; do ip -$it rule del pref $rule || :; done; done",
            "ip route flush table all proto 104; ip -6 route flush table all proto 104",
            "nft flush ruleset",
        ] {
            await_all(&whispers);
            cluster.nodes[0].router = None;
            cluster.nodes[0].host.sh(damage);
            for pause in [Duration::ZERO, LAPSE] {
                thread::sleep(pause);
                whispers.iter().for_each(|it| _ = it.ends[0].send_to(MARKER, it.to));
            }
            set(&mut cluster, 0, true);
            await_all(&whispers);
            assert!(!tap.has_seen_marker(), "over {tunnel:?}, after {damage}");
        }
    }
}

#[test]
#[ignore = "not every kernel has WireGuard; `make test-kernel` runs it"]
fn a_node_with_no_key_gets_nothing_and_one_that_sends_in_clear_is_not_heard() {
    let mut cluster = ordinary(2, Family::V4);
    let [a, b] = two_pods(&cluster);
    let (to_b, to_a) = (Whisper::all(&cluster, &a, &b, 1), Whisper::all(&cluster, &b, &a, 0));
    let forget_key = |cluster: &Cluster| {
        cluster.nodes[0]
            .change(|it| it.view.nodes.get_mut("node1").unwrap().encryption = Encryption::Keyless);
    };
    set(&mut cluster, 0, true);
    forget_key(&cluster);
    let tap = Tap::open(&cluster);
    assert!(!to_b.iter().any(Whisper::passes) && !tap.has_seen_marker());
    assert!(!to_a[0].passes() && tap.has_seen_marker());
    assert!(net::recv(&to_a[0].ends[1], &mut [0], RecvFlags::DONTWAIT).is_err());

    // As when the controller restarts while that node's router is away.
    set(&mut cluster, 1, true);
    forget_key(&cluster);
    await_all(&to_b);
    assert!(!tap.has_seen_marker());
}
