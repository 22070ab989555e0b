//! The task that keeps firewalls between the nodes from forgetting idle lane connections.
//!
//! TCP's own keepalive would show in a socket's options, and would end a connection in a partition that the overlay
//! survives. So each client is sent a stray SYN-ACK instead, which Linux answers with an ACK to the real peer (RFC 5961).

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use hostlane_ebpf::guard::Guard;
use hostlane_ebpf::guard::records::Role;
use hostlane_kernel::diag::SocketDiag;
use hostlane_kernel::socket::set_option;
use hostlane_kernel::{host, netns};
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, ipproto};
use tokio::task::block_in_place;

use super::syn;

pub async fn run(guard: Arc<Guard>, period: Duration) {
    let mut clock = tokio::time::interval(period);
    clock.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        clock.tick().await;
        let in_lane =
            || netns::within(host::lane_netns()?.ok_or(io::ErrorKind::NotFound)?, || nudge_all(&guard))?;
        if let Err(error) = block_in_place(in_lane) {
            tracing::warn!(%error, "idle lane connections got no keepalive");
        }
    }
}

fn nudge_all(guard: &Guard) -> io::Result<()> {
    let sockets = guard.sockets(&mut SocketDiag::open()?)?;
    let clients = sockets.iter().filter(|socket| socket.tag.role == Role::CLIENT && !socket.connecting);
    let mut by_node = BTreeMap::<_, Vec<_>>::new();
    for [own, peer] in clients.map(|socket| socket.ends()).filter(|[own, peer]| own.ip() != peer.ip()) {
        by_node.entry(peer.ip()).or_default().push([own, peer]);
    }
    for (node, connections) in by_node {
        let sender = sender_at(SocketAddr::new(node, 0))?;
        for [own, peer] in connections {
            net::sendto(&sender, &syn::stray(peer, own), SendFlags::empty(), &SocketAddr::new(own.ip(), 0))?;
        }
    }
    Ok(())
}

fn sender_at(address: SocketAddr) -> io::Result<OwnedFd> {
    let (family, level, transparent) = match address {
        SocketAddr::V4(_) => (AddressFamily::INET, libc::IPPROTO_IP, libc::IP_TRANSPARENT),
        SocketAddr::V6(_) => (AddressFamily::INET6, libc::IPPROTO_IPV6, libc::IPV6_TRANSPARENT),
    };
    let sender = net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, Some(ipproto::TCP))?;
    set_option(&sender, level, transparent, 1)?;
    net::bind(&sender, &address)?;
    Ok(sender)
}
