//! `connect`: put a host socket in the place of the program's.
//!
//! Every check here can be raced, so none of them confines the socket. Its pin to one link does, which only
//! the host's root can change, and its explicit port, without which a later `bind` could move the pin.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};

use hostlane_kernel::socket::{self, Borrowed, TcpInfo};
use hostlane_supervisor::connect::Dial;
use hostlane_supervisor::process::{self, Registration, Uses};
use hostlane_supervisor::sockets::{self, is_tcp};
use hostlane_supervisor::{Outcome, Trap};
use hostlane_wire::address::Endpoint;
use hostlane_wire::options::Options;
use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix, sockopt};

use super::Network;
use super::routes::Route;
use crate::report::{Direction, Reason};

/// Above the host's ephemeral ports, which a bound socket would take from every other program.
const PORTS: RangeInclusive<u16> = 61_000..=65_535;
const PORTS_TRIED: usize = 16;

/// A socket's port tells whether the peers file chose its destination, so that its names need no table.
pub fn is_to_peer(port: u16) -> bool {
    PORTS.contains(&port) && port % 2 == 1
}

/// `None` is the container's ordinary network.
pub fn serve(network: &Network, trap: &Trap) -> Option<Outcome> {
    let mut dial = Dial::read(trap).filter(|dial| is_tcp(&dial.own))?;
    TcpInfo::of(&dial.own).ok().filter(TcpInfo::is_closed)?;
    let asked = canonical(dial.destination);
    if network.is_hosts(&dial.own) {
        // An address of no use to TCP brings out the error of an earlier attempt, and starts no new one.
        match net::connect(&dial.own, &SocketAddrUnix::new("/not/an/internet/address").ok()?) {
            Err(Errno::AFNOSUPPORT | Errno::INVAL) => {}
            earlier => return Some(dial.conclude(earlier)),
        }
        if let Err(failure) = dial.return_to(network) {
            return Some(failure);
        }
    }
    let peer = network.peers.read().hosts.get(&asked).copied().filter(|_| network.is_own(&dial.own));
    let swapped = swap(network, trap, &dial, peer);
    network.note(Direction::Out, asked, swapped.err());
    match (swapped, peer) {
        (Ok(()), _) => Some(dial.conclude(Err(Errno::INPROGRESS))),
        // The ordinary network knows nothing of the peers file.
        (Err(_), Some(host)) => Some(dial.conclude(dial.begin(&dial.own, like(dial.destination, host)))),
        (Err(_), None) => None,
    }
}

fn swap(network: &Network, trap: &Trap, dial: &Dial, peer: Option<SocketAddr>) -> Result<(), Reason> {
    require(network.is_own(&dial.own), Reason::Nested)?;
    let destination = peer.unwrap_or(canonical(dial.destination));
    let route = match peer {
        Some(host) => network.routes.to_machine(host.ip()),
        None => network.routes.outbound(destination.ip()),
    }?;
    let options = dial.options(network).ok_or(Reason::Bound)?;
    require(
        options.suit_a_client(Borrowed(dial.own.as_fd()), dial.destination) && !dial.raises_signals(),
        Reason::Option,
    )?;
    let registration = sole_registration(trap, dial)?;

    let open = |_| {
        let port = next_port(peer.is_some());
        let host = confined(dial, options, route, port).filter(|_| !network.published.has_host_port(port))?;
        matches!(dial.begin(&host, like(dial.destination, destination)), Ok(()) | Err(Errno::INPROGRESS))
            .then_some(host)
    };
    let host = (0..PORTS_TRIED).find_map(open).ok_or(Reason::NoSocket)?;
    if let Some(Registration { epoll, events, data }) = registration {
        let set = trap.process.copy_of(epoll).ok_or(Reason::Shared)?;
        socket::watch_as(trap.descriptor(), host.as_fd(), set.as_fd(), events, data)
            .map_err(|_| Reason::Shared)?;
    }
    dial.swap(&host).ok_or(Reason::NoSocket)
}

/// A swap changes one descriptor, and can repeat one epoll registration, as nginx makes before it connects.
fn sole_registration(trap: &Trap, dial: &Dial) -> Result<Option<Registration>, Reason> {
    // Go's runtime shares a socket with nothing until it has connected.
    if trap.process.is_go {
        return Ok(None);
    }
    let uses = process::inode(&dial.own)
        .and_then(|it| trap.process.uses_of(trap.call.thread, trap.descriptor(), it));
    let Uses { is_shared, registrations } = uses.ok_or(Reason::ManyDescriptors)?;
    let is_one_shot = |it: &Registration| it.events & libc::EPOLLONESHOT as u32 != 0;
    require(
        !is_shared && registrations.len() <= 1 && !registrations.iter().any(is_one_shot),
        Reason::Shared,
    )?;
    Ok(registrations.first().copied())
}

fn confined(dial: &Dial, options: Options, route: Route, port: u16) -> Option<OwnedFd> {
    let host = sockets::tcp(dial.destination.ipv6).ok()?;
    options.copy(Borrowed(dial.own.as_fd()), Borrowed(host.as_fd()))?;
    pin(&host, route)?;
    sockopt::set_socket_reuseaddr(&host, true).ok()?;
    net::bind(&host, &SocketAddr::from(like(dial.destination, (route.source, port).into()))).ok()?;
    sockopt::set_socket_reuseaddr(&host, sockopt::socket_reuseaddr(&dial.own).ok()?).ok()?;
    Some(host)
}

pub fn pin(socket: &OwnedFd, route: Route) -> Option<()> {
    socket::set_option(socket, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, route.link).ok()
}

/// In turn, so that a port rests as long as it can; from a random start, since other agents do the same.
fn next_port(is_to_peer: bool) -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(..).into());
    PORTS.start()
        + NEXT.fetch_add(1, Ordering::Relaxed) % (PORTS.len() as u16 / 2) * 2
        + u16::from(is_to_peer)
}

/// As its packets have it.
pub fn canonical(endpoint: Endpoint) -> SocketAddr {
    (IpAddr::V6(endpoint.address).to_canonical(), endpoint.port).into()
}

/// For a socket of the same family as `other`.
pub fn like(other: Endpoint, address: SocketAddr) -> Endpoint {
    Endpoint { ipv6: other.ipv6, ..address.into() }
}

fn require(holds: bool, otherwise: Reason) -> Result<(), Reason> {
    holds.then_some(()).ok_or(otherwise)
}
