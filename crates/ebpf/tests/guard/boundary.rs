//! What crosses between the lane's namespace and the wire: `lane - node - router - far`, with plain sockets
//! standing for the other node's.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::path::Path;
use std::process::Command;

use hostlane_ebpf::guard::boundary::{self, Way};
use hostlane_ebpf::guard::records::{Namespace, Peer};
use hostlane_kernel::netns;
use hostlane_kernel::socket::{attach_filter, option, set_option};
use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SocketType, sockopt};

use crate::calls::WIDTHS;
use crate::rig::*;

const LINK: u32 = 100;
const UPLINK: u32 = 101;
const NETNS_ID: u32 = 7;
/// The priority that picks the HTB class 1:1.
const CLASS: i32 = 0x1_0001;

/// The first addresses of the near and of the far network, and their prefix length.
const FAMILIES: [(&str, &str, u8); 2] = [("192.0.2.", "198.51.100.", 24), ("fd00:a::", "fd00:b::", 64)];

struct Wire {
    far: IpAddr,
    router: IpAddr,
    /// At the lane port, on the far node.
    listener: TcpListener,
    rig: Rig,
}

fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn on<T>(machine: &str, work: impl FnOnce() -> T) -> T {
    netns::within(std::fs::File::open(Path::new("/run/netns").join(machine)).unwrap(), work).unwrap()
}

impl Wire {
    fn lay((near, far, length): (&str, &str, u8)) -> Self {
        let rig = match length {
            24 => Rig::of("10.244.1.2", "10.244.2.2:80", &format!("{near}2")),
            _ => Rig::of("fd00:1::2", "[fd00:2::2]:80", &format!("{near}2")),
        };
        sh(&format!(
            "mount -t tmpfs none /run;
            for it in node router far; do ip netns add $it; ip netns exec $it sysctl -qw net.ipv6.conf.default.accept_dad=0; done
            ip netns attach lane $$; ip -n node netns set lane {NETNS_ID}
            ip -n node link add lane index {LINK} up type veth peer name lane netns lane
            ip -n node link add uplink index {UPLINK} up type veth peer name near netns router
            ip -n router link add far mtu 1300 up type veth peer name uplink netns far
            ip netns exec router sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
            address() {{ ip -n $1 link set $2 up; ip -n $1 address add $3/{length} dev $2 nodad 2>/dev/null; }}
            address node uplink {near}2; address router near {near}1; address router far {far}1; address far uplink {far}2
            ip -n node route add default via {near}1; ip -n far route add default via {far}1; ip -n node link set lo up
            ip link set lane address 02:68:6c:00:00:01 arp off up; ip address add {near}2 dev lane nodad 2>/dev/null
            ip route add {far}0/{length} dev lane; sysctl -qw net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.lane.rp_filter=0"
        ));
        let [far, router] = [format!("{far}2"), format!("{near}1")].map(|it| it.parse::<IpAddr>().unwrap());
        let namespace = Namespace { id: NETNS_ID, link: LINK, ..rig.guard.namespace.get(&0).unwrap() };
        rig.guard.namespace.insert(&0, &namespace).unwrap();
        rig.guard
            .peers
            .insert(&far.into(), &Peer { own_node: rig.node.into(), next_hop: router.into(), uplink: UPLINK })
            .unwrap();
        rig.set_route(|route| route.node = far.into());
        // The second time replaces the first.
        for (way, link) in [(Way::Out, LINK), (Way::In, UPLINK), (Way::In, UPLINK)] {
            on("node", || boundary::attach(&rig.paths.pins, way, link)).unwrap();
        }
        Self { far, router, listener: on("far", || TcpListener::bind((far, LANE_PORT)).unwrap()), rig }
    }

    fn connection(&self) -> (TcpStream, TcpStream) {
        let (client, (server, _)) = (self.rig.dial().unwrap(), self.listener.accept().unwrap());
        server.set_read_timeout(Some(PATIENTLY)).unwrap();
        (client, server)
    }

    /// Counts the packets that leave the node and match each rule.
    fn count(&self, rules: &[&str]) -> impl Fn() -> Vec<u64> + use<> {
        let rules = String::from_iter(rules.iter().map(|rule| format!("{rule} counter; ")));
        on("router", || {
            sh(&format!(
                "nft 'table netdev t {{ chain c {{ type filter hook ingress device near priority 0; {rules} }}; }}'"
            ))
        });
        || {
            let listed = on("router", || sh("nft list table netdev t"));
            listed
                .split("packets ")
                .skip(1)
                .map(|rest| rest.split(' ').next().unwrap().parse().unwrap())
                .collect()
        }
    }
}

/// Neither reaches the wire, and no nftables hook of the node sees a redirected packet.
fn watch_marks_and_priorities() -> impl Fn() -> [bool; 2] {
    sh(
        "tc qdisc add dev uplink root handle 1: htb; tc class add dev uplink parent 1: classid 1:1 htb rate 1mbit",
    );
    let all = Protocol::from_raw(u32::from((libc::ETH_P_ALL as u16).to_be()).try_into().unwrap());
    let tap = net::socket(AddressFamily::PACKET, SocketType::RAW, Some(all)).unwrap();
    let step = |code: u32, k: i32| libc::sock_filter { code: code as u16, jt: 0, jf: 0, k: k as u32 };
    // It captures as many bytes as the mark says.
    let mark = step(libc::BPF_LD | libc::BPF_ABS, libc::SKF_AD_OFF + libc::SKF_AD_MARK);
    attach_filter(&tap, &[mark, step(libc::BPF_RET | libc::BPF_A, 0)]).unwrap();
    // The kernel keeps something else in the mark of its own multicast reports.
    let next =
        move |mut frame: [u8; 1]| net::recv(&tap, &mut frame, RecvFlags::DONTWAIT).ok().map(|_| frame[0]);
    let has_packet = move || std::iter::from_fn(|| next([0])).any(|first| first & 1 == 0);
    while has_packet() {}
    move || [has_packet(), !on("node", || sh("tc -s class show dev uplink")).contains("Sent 0 bytes")]
}

#[test]
fn no_option_puts_a_mark_a_priority_or_a_header_on_the_nodes_packets() {
    for family in FAMILIES {
        let wire = Wire::lay(family);
        let seen_on_the_node = on("node", watch_marks_and_priorities);
        let counts = wire.count(&[
            "ip dscp != 0",
            "meta l4proto tcp ip6 dscp != 0",
            "ip hdrlength != 5",
            "ip frag-off & 0x4000 == 0",
            "ip6 nexthdr 60",
            "tcp flags & psh != 0",
        ]);
        for &width in WIDTHS {
            let (mut client, mut server) = wire.connection();
            let numbers = [
                (SOL_SOCKET, libc::SO_MARK, 1),
                (IPPROTO_IP, libc::IP_TOS, 0xb8),
                (SOL_SOCKET, libc::SO_PRIORITY, CLASS),
            ];
            let more = [(IPPROTO_IPV6, libc::IPV6_TCLASS, 0xb8), (IPPROTO_IP, libc::IP_MTU_DISCOVER, 0_i32)];
            for (level, name, value) in numbers.into_iter().chain(more) {
                let _ = width.set_option(&client, level, name, &value.to_ne_bytes());
            }
            assert_eq!(sockopt::ip_tos(&client), Ok(0xb8), "it reads back as set");
            client.write_all(b"x").unwrap();
            server.read_exact(&mut [0]).unwrap();

            let _ = width.set_option(&client, IPPROTO_IP, libc::IP_OPTIONS, &[libc::IPOPT_NOP; 4]);
            let _ = width.set_option(&client, IPPROTO_IPV6, libc::IPV6_DSTOPTS, &[0, 0, 1, 4, 0, 0, 0, 0]);
            client.write_all(b"y").unwrap();
            server.set_read_timeout(Some(BRIEFLY)).unwrap();
            assert_eq!(
                server.read_exact(&mut [0]).is_ok(),
                width == WIDTHS[0],
                "only the hook ignores these"
            );
        }
        assert!(matches!(counts()[..], [0, 0, 0, 0, 0, (2..)]), "{:?}", counts());
        assert_eq!(seen_on_the_node(), [false; 2], "a mark, and a priority");

        let own = on("node", || UdpSocket::bind((wire.rig.node, 0)).unwrap());
        [libc::SO_MARK, libc::SO_PRIORITY]
            .iter()
            .for_each(|name| set_option(&own, SOL_SOCKET, *name, CLASS).unwrap());
        own.send_to(b"x", (wire.far, 9)).unwrap();
        assert_eq!(seen_on_the_node(), [true; 2]);
    }
}

#[test]
fn nothing_but_the_lanes_own_tcp_leaves_the_namespace() {
    for family in FAMILIES {
        let wire = Wire::lay(family);
        let counts = wire.count(&["meta l4proto { tcp, udp }"]);
        // Sockets that the guard does not see can send whatever a host socket could be made to.
        let (lane_port, other) =
            (SocketAddr::new(wire.far, LANE_PORT), format!("{}1", family.1).parse::<IpAddr>().unwrap());
        UdpSocket::bind((wire.rig.node, 0)).unwrap().send_to(b"x", lane_port).unwrap();
        assert_eq!(TcpStream::connect_timeout(&lane_port, BRIEFLY).unwrap_err().kind(), ErrorKind::TimedOut);
        wire.rig.set_route(|route| route.node = other.into());
        let spare = wire.rig.spare();
        sockopt::set_socket_timeout(&spare, sockopt::Timeout::Send, Some(BRIEFLY)).unwrap();
        assert_eq!(
            net::connect(spare, &wire.rig.server),
            Err(rustix::io::Errno::INPROGRESS),
            "it is no node"
        );
        assert_eq!(counts(), [0]);
        wire.rig.set_route(|route| route.node = wire.far.into());
        wire.connection();
        assert_ne!(counts(), [0]);
    }
}

#[test]
fn the_node_keeps_a_port_that_the_lane_uses_too() {
    for family in FAMILIES {
        let wire = Wire::lay(family);
        let (address, (mut client, mut server)) =
            (SocketAddr::new(wire.rig.node, LANE_PORT), wire.connection());
        let broker = on("node", || TcpListener::bind(address).unwrap());
        let mut inbound = on("far", || TcpStream::connect_timeout(&address, PATIENTLY).unwrap());
        let mut outbound =
            on("node", || TcpStream::connect_timeout(&(wire.far, LANE_PORT).into(), PATIENTLY).unwrap());
        let [mut served, mut far] = [&broker, &wire.listener].map(|it| it.accept().unwrap().0);
        for (from, to) in [(&mut inbound, &mut served), (&mut far, &mut outbound), (&mut server, &mut client)]
        {
            to.set_read_timeout(Some(PATIENTLY)).unwrap();
            from.write_all(b"x").unwrap();
            to.read_exact(&mut [0]).unwrap();
        }
    }
}

#[test]
fn a_narrow_path_is_discovered() {
    for (family, (level, name)) in
        FAMILIES.into_iter().zip([(IPPROTO_IP, libc::IP_MTU), (IPPROTO_IPV6, libc::IPV6_MTU)])
    {
        let wire = Wire::lay(family);
        let (mut client, mut server) = wire.connection();
        client.write_all(&[0; 1400]).unwrap();
        server.read_exact(&mut [0; 1400]).unwrap();
        assert_eq!(option::<i32>(&client, level, name).unwrap(), 1300);
    }
}

#[test]
fn an_error_names_no_router() {
    for family in FAMILIES {
        let wire = Wire::lay(family);
        let (level, names) = match wire.far {
            IpAddr::V4(_) => (IPPROTO_IP, [libc::IP_RECVERR, libc::IP_TTL]),
            IpAddr::V6(_) => (IPPROTO_IPV6, [libc::IPV6_RECVERR, libc::IPV6_UNICAST_HOPS]),
        };
        for &width in WIDTHS {
            let spare = wire.rig.spare();
            names
                .iter()
                .for_each(|name| width.set_option(&spare, level, *name, &1_i32.to_ne_bytes()).unwrap());
            assert_eq!(width.connect(&spare, wire.rig.server), Err(rustix::io::Errno::HOSTUNREACH));
            let (mut control, descriptor) = (vec![0; 256], std::os::fd::AsRawFd::as_raw_fd(&spare));
            let error =
                recvmsg::<()>(descriptor, &mut [], Some(&mut control), MsgFlags::MSG_ERRQUEUE).unwrap();
            let offender = error.cmsgs().unwrap().find_map(|message| match message {
                ControlMessageOwned::Ipv4RecvErr(_, from) => {
                    Some(IpAddr::from(from?.sin_addr.s_addr.to_ne_bytes()))
                }
                ControlMessageOwned::Ipv6RecvErr(_, from) => Some(IpAddr::from(from?.sin6_addr.s6_addr)),
                _ => None,
            });
            assert_eq!(offender, Some(wire.far), "it came from {}", wire.router);
        }
    }
}

#[test]
fn a_socket_shows_no_address_of_the_node_but_the_lanes() {
    let wire = Wire::lay(FAMILIES[0]);
    on("node", || sh("ip address add 203.0.113.7/32 dev uplink"));
    on("node", || {
        sh("nft 'table ip t { chain c { type filter hook prerouting priority 0; ct state new; }; }'")
    });
    let (client, _server) = wire.connection();
    for &width in WIDTHS {
        assert_eq!(width.interface_addresses(&client), [[127, 0, 0, 1], [192, 0, 2, 2]]);
        width.option(&client, IPPROTO_IP, libc::SO_ORIGINAL_DST).unwrap_err();
    }
}
