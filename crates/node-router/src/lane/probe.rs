//! Probes: real lane connections of no pod, to another node's lane ports or, as a self-test, to this one's.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use hostlane_api::peer::Welcome;
use hostlane_kernel::control::{Command, CompanionSpec};
use hostlane_kernel::diag::SocketDiag;
use hostlane_kernel::guard::Guard;
use hostlane_kernel::guard::records::{self, Grant, GrantKey, Route, RouteKey, Seat, Ticket, Usage};
use hostlane_model::address::NodeIp;
use rustix::io::Errno;
use rustix::net::{self, sockopt};
use tokio::io::Interest;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use super::doors::{self, Doors};
use super::keeper::Keeper;
use super::{Lane, random_id};

/// Stands for "no pod" in the guard's maps.
pub const SANDBOX: u64 = 0;
/// The ID of the probes' grant, and of its lease, which never ends.
const GRANT: u64 = 1;
const BACKLOG: u32 = 1024;
const SELF_TEST_PATIENCE: Duration = Duration::from_secs(5);
/// What a probe's two ends believe that they are. No packet carries either address.
const SHOWN_PORT: u16 = 9;
const SHOWN_CLIENT: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const SHOWN_SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

pub struct ProbeDoor {
    pub id: u64,
    pub lane_port: u16,
    companion: TcpListener,
}

impl ProbeDoor {
    pub fn open(guard: &Guard, doors: &mut Doors, keeper: &mut Keeper) -> anyhow::Result<Self> {
        for (lane_port, _) in guard.doors.entries().filter(|(_, door)| door.sandbox == SANDBOX) {
            doors::clear_seat(guard, Seat::new(lane_port as u16, 0));
            guard.doors.remove(&lane_port);
        }
        guard
            .pods
            .insert(&SANDBOX, &records::Pod { max_connections: u32::MAX, ..records::Pod::default() })?;
        guard.usages.insert(&SANDBOX, &Usage::default())?;
        guard.leases.insert(&GRANT, &u64::MAX)?;

        let (id, lane_port) = (random_id(), doors.free_port()?);
        let seat = Seat::new(lane_port, 0);
        let mut open = |any: IpAddr| {
            let bound = SocketAddr::new(any, SHOWN_PORT);
            let spec = CompanionSpec { sandbox: SANDBOX, door: id, seat, bound, backlog: BACKLOG };
            keeper.fetch(&Command::OpenCompanion(spec), None)
        };
        let companion = open(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| open(Ipv4Addr::UNSPECIFIED.into()))?;
        // It stands in for a pod's listener too.
        guard.listeners.insert(&seat, &(companion.as_raw_fd() as u64))?;
        guard.doors.insert(&lane_port.into(), &records::Door { id, seats: 1, ..records::Door::default() })?;
        Ok(Self { id, lane_port, companion: TcpListener::from_std(companion.into())? })
    }

    pub fn ticket_for(&self, node: IpAddr) -> Ticket {
        let [client, server] = [SHOWN_CLIENT, SHOWN_SERVER].map(|address| IpAddr::V4(address).into());
        Ticket { door: self.id, client_node: node.into(), client, server }
    }

    /// Proves that the guard admits and translates, and that connections can be revoked. Returns whether
    /// its LSM programs are in force as well: a kernel can load them and never call them.
    pub async fn self_test(&self, guard: &Guard, keeper: &mut Keeper) -> anyhow::Result<bool> {
        let (loopback, ticket) = (NodeIp(Ipv4Addr::LOCALHOST.into()), random_id());
        guard.tickets.insert(&ticket, &self.ticket_for(loopback.0))?;
        let client = begin(guard, keeper, (loopback, loopback), self.lane_port, ticket)?;
        let accepted = timeout(SELF_TEST_PATIENCE, self.companion.accept()).await;
        guard.tickets.remove(&ticket);
        let (_server, shown) = accepted.context("a lane connection to this node did not arrive")??;
        ensure!(shown.ip().to_canonical() == SHOWN_CLIENT, "a lane connection showed the address {shown}");

        let mut diag = SocketDiag::open()?;
        let cookie = sockopt::socket_cookie(&client)?;
        let listed = diag.lane_sockets(&guard.tags)?.into_iter().find(|socket| socket.cookie() == cookie);
        let listed = listed.context("the kernel does not list lane sockets")?;
        diag.destroy(&listed).context("SOCK_DESTROY needs CONFIG_INET_DIAG_DESTROY")?;
        ensure!(client.take_error()?.is_some(), "SOCK_DESTROY left a connection alive");

        Ok(net::listen(spare(keeper, false)?, 1).is_err())
    }
}

impl Lane {
    pub(super) async fn probe(&self, ends: (NodeIp, NodeIp), welcome: &Welcome) -> anyhow::Result<()> {
        let lane_port = welcome.probe_port.try_into()?;
        let probe = {
            let keeper = &mut self.ledger.lock().keeper;
            // With no keeper there are no new lane connections to protect, and it is not the peer's fault.
            match begin(&self.guard, keeper, ends, lane_port, welcome.probe_ticket) {
                Err(_) if !keeper.is_connected() => return Ok(()),
                begun => begun?,
            }
        };
        probe.ready(Interest::WRITABLE).await?;
        probe.take_error()?.map_or(Ok(()), |error| Err(error.into()))
    }

    pub(super) async fn answer_probes(self: Arc<Self>) {
        loop {
            if self.probe_door.companion.accept().await.is_err() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

/// Sends the SYN. Holding the keeper keeps two probes from sharing the grant.
fn begin(
    guard: &Guard,
    keeper: &mut Keeper,
    (own, peer): (NodeIp, NodeIp),
    lane_port: u16,
    ticket: u64,
) -> anyhow::Result<TcpStream> {
    let socket = spare(keeper, peer.0.is_ipv6())?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    // A reset leaves nothing in TIME_WAIT.
    sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;

    let server: IpAddr =
        if peer.0.is_ipv6() { SHOWN_SERVER.to_ipv6_mapped().into() } else { SHOWN_SERVER.into() };
    let server = SocketAddr::new(server, SHOWN_PORT);
    let route = Route {
        lease: GRANT,
        ticket,
        own_node: own.0.into(),
        node: peer.0.into(),
        lane_port,
        ..Route::default()
    };
    guard.routes.insert(&RouteKey { grant: GRANT, index: 0 }, &route)?;
    guard
        .grants
        .insert(&GrantKey::new(SANDBOX, server), &Grant { id: GRANT, routes: 1, ..Grant::default() })?;
    match net::connect(&socket, &server) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(TcpStream::from_std(socket.into())?),
        Err(error) => Err(error.into()),
    }
}

fn spare(keeper: &mut Keeper, ipv6: bool) -> anyhow::Result<OwnedFd> {
    let spare = keeper.fetch(&Command::Spare { sandbox: SANDBOX, ipv6 }, None)?;
    // Were the guard not watching this socket, the probe would dial its made-up address for real.
    let unspecified: IpAddr = if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    ensure!(
        net::bind(&spare, &SocketAddr::new(unspecified, 0)).is_err(),
        "the guard does not see the keeper's sockets"
    );
    Ok(spare)
}
