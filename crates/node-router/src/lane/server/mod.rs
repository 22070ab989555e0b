//! The server's side of a dial: judging ingress, and issuing the ticket that the guard will ask for.

pub mod ports;
pub mod tickets;

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use hostlane_api::address;
use hostlane_api::peer::{Admit, Admitted, Notice, Refused, Watch, Welcome, notice, request};
use hostlane_ebpf::guard::records::Ticket;
use hostlane_model::address::NodeIp;
use hostlane_model::policy::{Attempt, Direction};
use hostlane_model::reason::Reason;
use hostlane_model::report::Path;
use hostlane_model::sandbox::Sandbox;
use tokio::sync::mpsc;

use self::ports::Ports;
use self::tickets::Tickets;
use super::rules::{self, Action, Facts, LanePort};
use crate::flows::Flows;

/// What a probe's two ends believe that they are. No packet carries either address.
pub const PROBE_CLIENT: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub const PROBE_SERVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

pub struct Server {
    pub ports: Ports,
    pub tickets: Tickets,
    pub probe_port: ProbePort,
    pub flows: Flows,
    pub watches: mpsc::UnboundedSender<WatchOrder>,
}

/// A SYN for a task to watch for, on a peer's behalf.
pub struct WatchOrder {
    pub peer: u64,
    pub serial: u64,
    /// `None` if no pod has the server's address.
    pub sandbox: Option<Arc<Sandbox>>,
    pub client: SocketAddr,
    pub server: SocketAddr,
}

/// The lane port that other routers probe.
#[derive(Clone, Copy, Default)]
pub struct ProbePort {
    pub id: u64,
    pub number: u16,
}

/// The router at the far end of a session.
pub struct Peer {
    pub id: u64,
    node: String,
    address: NodeIp,
}

impl ProbePort {
    pub fn ticket_for(self, node: NodeIp) -> Ticket {
        let [client, server] = [PROBE_CLIENT, PROBE_SERVER].map(|address| IpAddr::V4(address).into());
        Ticket { port_id: self.id, client_node: node.0.into(), client, server }
    }
}

impl Server {
    pub fn welcome(
        &mut self,
        facts: &Facts,
        node: String,
        notices: mpsc::Sender<Notice>,
    ) -> Result<Peer, Reason> {
        let (_, address) = rules::lane_ends(&facts.snapshot, &node).ok_or(Reason::NodeNotReady)?;
        facts.uplinks.get(&address).ok_or(Reason::NodeNotReady)?;
        let id = self.tickets.add_peer(notices);
        let issued = self.tickets.issue(facts, id, self.probe_port.ticket_for(address));
        let probe_ticket = issued.inspect_err(|_| self.tickets.remove_peer(id))?;
        self.tickets.notify(
            id,
            notice::Kind::Welcome(Welcome { probe_port: self.probe_port.number.into(), probe_ticket }),
        );
        Ok(Peer { id, node, address })
    }

    /// Answers and withdrawals share one queue, so that none overtakes the ticket that it names.
    pub fn answer(&mut self, facts: &Facts, peer: &Peer, request: request::Kind) {
        let notice = match request {
            request::Kind::Release(release) => return self.tickets.release(peer.id, release),
            request::Kind::Watch(watch) => return self.watch(facts, peer, &watch).unwrap_or(()),
            request::Kind::Renew(renew) => notice::Kind::Renewed(renew),
            request::Kind::Admit(admit @ Admit { serial, .. }) => match self.issue(facts, peer, admit) {
                Ok((ticket, port)) => {
                    notice::Kind::Admitted(Admitted { serial, ticket, lane_port: port.into() })
                }
                Err(reason) => notice::Kind::Refused(Refused { serial, reason: reason.label().into() }),
            },
        };
        self.tickets.notify(peer.id, notice);
    }

    pub fn admit(&self, facts: &Facts, client: IpAddr, server: SocketAddr) -> Result<&LanePort, Reason> {
        let sandbox = facts.snapshot.sandbox_at(server.ip()).ok_or(Reason::NotAPod)?;
        rules::admit(facts, sandbox, self.ports.of(sandbox.id()), (client, server))
    }

    fn watch(&self, facts: &Facts, peer: &Peer, request: &Watch) -> Option<()> {
        let end = |ip, port: u32| Some(SocketAddr::new(address::decode(ip).ok()?, port.try_into().ok()?));
        let client = end(&request.client_address, request.client_port)?;
        let server = end(&request.server_address, request.server_port)?;
        (rules::speaks_for(&facts.snapshot, &peer.node, client.ip()) && client.is_ipv4() == server.is_ipv4())
            .then_some(())?;
        let (serial, sandbox) = (request.serial, facts.snapshot.sandbox_at(server.ip()).cloned());
        self.watches.send(WatchOrder { peer: peer.id, serial, sandbox, client, server }).ok()
    }

    fn issue(&mut self, facts: &Facts, peer: &Peer, request: Admit) -> Result<(u64, u16), Reason> {
        let decode = |bytes| address::decode(bytes).map_err(|_| Reason::NotAPod);
        let (client, port) = (decode(&request.client_address)?, request.server_port.try_into());
        let server = SocketAddr::new(decode(&request.server_address)?, port.map_err(|_| Reason::NotAPod)?);
        if !rules::speaks_for(&facts.snapshot, &peer.node, client) {
            return Err(Reason::NotAPod);
        }
        let admitted = self.admit(facts, client, server).copied();
        if let (Err(Reason::Denied), Some(sandbox)) = (admitted, facts.snapshot.sandbox_at(server.ip()))
            && !facts.snapshot.is_addon
        {
            let attempt = Attempt::tcp(Direction::Ingress, client, server.port());
            self.flows.denied(Path::Lane, sandbox.clone(), attempt, 0, Some(request.client_name));
        }
        let (port, [client_node, client, server]) =
            (admitted?, [peer.address.0, client, server.ip()].map(Into::into));
        Ok((
            self.tickets.issue(facts, peer.id, Ticket { port_id: port.id, client_node, client, server })?,
            port.number,
        ))
    }

    /// Takes back every ticket that would not be issued now, and invites the peers that were refused.
    pub fn reconcile(&mut self, facts: &Facts) {
        let ports: HashMap<_, _> = self.ports.all().map(|port| (port.id, port)).collect();
        self.tickets.review(facts, |ticket| {
            let port = ports.get(&ticket.port_id);
            match port.zip(port.and_then(|port| facts.snapshot.sandboxes.get(&port.sandbox))) {
                _ if ticket.port_id == self.probe_port.id => Action::Keep,
                None => Action::Remove,
                // Until the controller is heard from, the previous router's verdict stands.
                Some(_) if facts.snapshot.generation.is_none() => Action::Keep,
                Some((port, sandbox)) => {
                    let ends = (ticket.client.ip(), ticket.server.with_port(port.bind.address.port()));
                    rules::review(
                        facts,
                        port,
                        rules::admit(facts, sandbox, self.ports.of(port.sandbox), ends),
                    )
                }
            }
        });
        self.tickets.invite_peers();
    }
}
