//! The task that pings the node's neighbours through the tunnel. Their kernels answer, with or without a router.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures::future::join_all;
use hostlane_kernel::socket::set_option;
use hostlane_model::address::{Family, tunnel_address};
use hostlane_model::report::Tunnel;
use hostlane_model::wiring::TUNNEL;
use nix::net::if_::if_nametoindex;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, ipproto, sockopt};
use tokio::net::UdpSocket;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::network;
use crate::snapshot::{Snapshot, Snapshots};

const INTERVAL: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(1);
const TRIES: usize = 3;
const ICMP_HEADER: usize = 8;
/// Small enough that the checksum needs no carry.
const IDENTIFIER: u16 = 0x686c;

pub type Tunnels = BTreeMap<String, Tunnel>;

pub async fn run(snapshots: Snapshots, network: network::Status, tunnels: watch::Sender<Tunnels>) {
    while !network.is_ready() {
        sleep(TIMEOUT / 10).await;
    }
    loop {
        let probes =
            targets(&snapshots.borrow()).into_iter().map(|(name, at)| async move { (name, probe(at).await) });
        let found = Tunnels::from_iter(join_all(probes).await);
        for (node, outcome) in &found {
            if tunnels.borrow().get(node).unwrap_or(&Tunnel::Works) != outcome {
                tracing::warn!(node, ?outcome, "a probe through the tunnel has a new outcome");
            }
        }
        let is_well = found.values().all(|it| *it == Tunnel::Works);
        tunnels.send_replace(found);
        sleep(if is_well { INTERVAL } else { TIMEOUT }).await;
    }
}

fn targets(snapshot: &Snapshot) -> Vec<(String, IpAddr)> {
    let own = || snapshot.own_node().into_iter().flat_map(|node| &node.pod_cidrs);
    let is_shared = |address: &IpAddr| own().any(|range| Family::of(range.addr()) == Family::of(*address));
    let neighbours = snapshot.neighbours().into_iter().filter_map(|(name, node)| {
        Some((name.clone(), node.pod_cidrs.iter().copied().map(tunnel_address).find(is_shared)?))
    });
    neighbours.collect()
}

async fn probe(target: IpAddr) -> Tunnel {
    let answers = async |fills_mtu| matches!(timeout(TIMEOUT, ping(target, fills_mtu)).await, Ok(Ok(())));
    let mut small_answers = 0;
    for _ in 0..TRIES {
        match tokio::join!(answers(true), answers(false)) {
            (true, _) => return Tunnel::Works,
            (_, small) => small_answers += usize::from(small),
        }
    }
    // One could be luck, as the tunnel comes or goes.
    if small_answers > 1 { Tunnel::OnlySmallPackets } else { Tunnel::NoAnswer }
}

async fn ping(target: IpAddr, fills_mtu: bool) -> io::Result<()> {
    // IPv6 fills in the checksum, and strips its header from a reply.
    let (family, protocol, request, reply, header, reply_at) = match target {
        IpAddr::V4(_) => (AddressFamily::INET, ipproto::ICMP, 8, 0, 20, 20),
        IpAddr::V6(_) => (AddressFamily::INET6, ipproto::ICMPV6, 128, 129, 40, 0),
    };
    let socket = net::socket_with(
        family,
        SocketType::RAW,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        Some(protocol),
    )?;
    set_option(&socket, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, if_nametoindex(TUNNEL)?)?;
    net::connect(&socket, &SocketAddr::new(target, 0))?;
    let mtu = if target.is_ipv4() { sockopt::ip_mtu(&socket) } else { sockopt::ipv6_mtu(&socket) }? as usize;
    let mut packet =
        [request << 8, !((request << 8) + IDENTIFIER), IDENTIFIER].map(u16::to_be_bytes).concat();
    packet.resize(if fills_mtu { mtu - header } else { ICMP_HEADER }, 0);
    let (socket, mut answer) = (UdpSocket::from_std(socket.into())?, vec![0; mtu]);
    socket.send(&packet).await?;
    while socket.recv(&mut answer).await? != reply_at + packet.len() || answer[reply_at] != reply {}
    Ok(())
}
