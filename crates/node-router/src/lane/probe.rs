//! Probes: real lane connections of no pod, to another node's lane ports or, as a self-test, to this one's.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hostlane_api::peer::Welcome;
use hostlane_ebpf::guard::records::{self, Grant, GrantKey, PROBE_SANDBOX, Route, RouteKey, Slot, Usage};
use hostlane_ebpf::guard::sockets::CompanionSpec;
use hostlane_ebpf::guard::{self, Guard};
use hostlane_keeper::control::Command;
use hostlane_kernel::diag::SocketDiag;
use hostlane_kernel::host;
use hostlane_model::address::NodeIp;
use rustix::io::Errno;
use rustix::net::{self, sockopt};
use tokio::io::Interest;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use super::client::sessions::RENEW_INTERVAL;
use super::handle::Lane;
use super::keeper_client::{Keeper, socket_in};
use super::random::random_id;
use super::server::{PROBE_CLIENT, PROBE_SERVER, ProbePort};

/// The ID of the probes' grant, and of its lease, which never ends.
const GRANT: u64 = 1;
const BACKLOG: u32 = 1024;
const SELF_TEST_TIMEOUT: Duration = Duration::from_secs(5);
const SHOWN_PORT: u16 = 9;

/// Opens the port that other routers probe, and returns its companion.
pub async fn open(guard: &Guard, keeper: &Keeper, port: ProbePort) -> Result<TcpListener> {
    guard
        .pods
        .insert(&PROBE_SANDBOX, &records::Pod { max_connections: u32::MAX, ..records::Pod::default() })?;
    guard.usages.insert(&PROBE_SANDBOX, &Usage::default())?;
    guard.leases.insert(&GRANT, &u64::MAX)?;
    guard.lane_ports.insert(
        &port.number.into(),
        &records::LanePort { id: port.id, slots: 1, ..records::LanePort::default() },
    )?;

    let slot = Slot::new(port.number, 0);
    let open = |ipv6| {
        let bound = SocketAddr::new(unspecified(ipv6), SHOWN_PORT);
        let spec = CompanionSpec { sandbox: PROBE_SANDBOX, port_id: port.id, slot, bound, backlog: BACKLOG };
        socket_in(keeper.ask(Command::OpenCompanion(spec), None))
    };
    let companion = if let Ok(companion) = open(true).await { companion } else { open(false).await? };
    // It stands in for a pod's listener too.
    guard.listeners.insert(&slot, &(companion.as_raw_fd() as u64))?;
    Ok(TcpListener::from_std(companion.into())?)
}

/// Proves that the guard admits and translates, and that connections can be revoked.
pub async fn self_test(
    guard: &Guard,
    keeper: &Keeper,
    port: ProbePort,
    companion: &TcpListener,
) -> Result<()> {
    let (loopback, probe_ticket) = (NodeIp(Ipv4Addr::LOCALHOST.into()), random_id());
    guard.tickets.insert(&probe_ticket, &port.ticket_for(loopback))?;
    let welcome = Welcome { probe_port: port.number.into(), probe_ticket };
    let client = begin(guard, spare(keeper, false).await?, (loopback, loopback), welcome)?;
    let accepted = timeout(SELF_TEST_TIMEOUT, companion.accept()).await;
    guard.tickets.remove(&probe_ticket);
    let (_server, shown) = accepted.context("a lane connection to this node did not arrive")??;
    ensure!(shown.ip().to_canonical() == PROBE_CLIENT, "a lane connection showed the address {shown}");

    let cookie = sockopt::socket_cookie(&client)?;
    let mut diag = SocketDiag::of_lane()?.context("the lane's namespace has gone")?;
    let listed =
        guard::lane_sockets(&host::pins(), &mut diag)?.into_iter().find(|socket| socket.cookie() == cookie);
    let listed = listed.context("the kernel does not list lane sockets")?;
    diag.destroy(&listed).context("SOCK_DESTROY needs CONFIG_INET_DIAG_DESTROY")?;
    ensure!(client.take_error()?.is_some(), "SOCK_DESTROY left a connection alive");
    Ok(())
}

/// `None` if this node could not send one.
pub async fn run(
    lane: &Lane,
    keeper: &Keeper,
    ends: (NodeIp, NodeIp),
    welcome: Welcome,
) -> Option<Result<()>> {
    let socket = spare(keeper, ends.1.0.is_ipv6()).await.ok()?;
    // On the lane's task, so that no two probes share the grant.
    let probe = lane.call(move |state| begin(&state.parts.guard, socket, ends, welcome)).await;
    let connected = async {
        let probe = probe?;
        timeout(RENEW_INTERVAL, probe.ready(Interest::WRITABLE)).await.context("no answer")??;
        probe.take_error()?.map_or(Ok(()), |error| Err(error.into()))
    };
    Some(connected.await)
}

pub async fn answer(companion: TcpListener) {
    loop {
        if companion.accept().await.is_err() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

/// Sends the SYN.
fn begin(
    guard: &Guard,
    socket: OwnedFd,
    (own, peer): (NodeIp, NodeIp),
    welcome: Welcome,
) -> Result<TcpStream> {
    rustix::io::ioctl_fionbio(&socket, true)?;
    // A reset leaves nothing in TIME_WAIT.
    sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;

    let server: IpAddr =
        if peer.0.is_ipv6() { PROBE_SERVER.to_ipv6_mapped().into() } else { PROBE_SERVER.into() };
    let server = SocketAddr::new(server, SHOWN_PORT);
    let route = Route {
        lease: GRANT,
        ticket: welcome.probe_ticket,
        own_node: own.0.into(),
        node: peer.0.into(),
        lane_port: welcome.probe_port.try_into()?,
        ..Route::default()
    };
    guard.routes.insert(&RouteKey { grant: GRANT, index: 0 }, &route)?;
    guard
        .grants
        .insert(&GrantKey::new(PROBE_SANDBOX, server), &Grant { id: GRANT, routes: 1, ..Grant::default() })?;
    match net::connect(&socket, &server) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(TcpStream::from_std(socket.into())?),
        Err(error) => Err(error.into()),
    }
}

async fn spare(keeper: &Keeper, ipv6: bool) -> Result<OwnedFd> {
    let spare = socket_in(keeper.ask(Command::Spare { sandbox: PROBE_SANDBOX, ipv6 }, None)).await?;
    // Were the guard not watching this socket, the probe would dial its made-up address for real.
    let is_guarded = net::bind(&spare, &SocketAddr::new(unspecified(ipv6), 0)) == Err(Errno::INVAL);
    ensure!(is_guarded, "the guard does not see the keeper's sockets");
    Ok(spare)
}

fn unspecified(ipv6: bool) -> IpAddr {
    if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() }
}
