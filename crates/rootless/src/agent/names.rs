//! `getsockname` and `getpeername`: a host socket shows the container's addresses. They follow from the socket's
//! own, so a new agent gives the same answers.

use std::net::SocketAddr;

use hostlane_kernel::seccomp::Verdict;
use hostlane_supervisor::sockets::{is_tcp, name_of};
use hostlane_supervisor::{Outcome, Trap};
use hostlane_wire::address::Endpoint;
use rustix::net;

use super::Network;
use super::connect::{canonical, is_to_peer, like};

pub fn serve(network: &Network, trap: &Trap) -> Option<Outcome> {
    let socket = trap.socket().filter(|it| network.is_hosts(it) && is_tcp(it))?;
    let own = name_of(&socket)?;
    let peer = net::getpeername(&socket)
        .ok()
        .flatten()
        .and_then(|it| SocketAddr::try_from(it).ok())
        .map(Endpoint::from);
    let name = match (network.published.listener_behind(canonical(own)), trap.call.number) {
        (Some(listener), libc::SYS_getsockname) => listener,
        (Some(listener), _) => like(listener, canonical(peer?)),
        (None, libc::SYS_getsockname) => {
            like(own, (network.routes.own_address(!own.travels_as_ipv4())?, own.port).into())
        }
        (None, _) => like(
            own,
            *network.peers.read().containers.get(&canonical(peer.filter(|_| is_to_peer(own.port))?))?,
        ),
    };
    Some(Outcome::Answer(trap.write_address(name).map_or_else(Verdict::Fail, |()| Verdict::Return(0))))
}
