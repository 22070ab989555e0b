//! The server's side of a dial: judging ingress, and issuing the ticket that the guard will ask for.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use hostlane_kernel::guard::records::Ticket;
use hostlane_model::address::NodeIp;
use hostlane_model::policy::{Attempt, Direction, Protocol};
use hostlane_model::reason::Reason;

use super::doors::Door;
use super::pods::LanePod;
use super::tickets::Fate;
use super::{Lane, Ledger};
use crate::audit::Path;
use crate::state::State;

/// The router at the far end of a session.
pub struct Caller {
    pub node: String,
    pub address: NodeIp,
    pub holder: u64,
}

pub struct Application {
    pub client: IpAddr,
    pub client_name: String,
    pub server: SocketAddr,
}

pub fn tcp_attempt(direction: Direction, peer: IpAddr, server_port: u16) -> Attempt {
    Attempt { direction, peer, protocol: Some(Protocol::Tcp), port: server_port }
}

impl Lane {
    /// The ticket and the lane port.
    pub(super) fn admit(
        &self,
        state: &State,
        ledger: &mut Ledger,
        caller: &Caller,
        application: Application,
    ) -> Result<(u64, u16), Reason> {
        let Application { client, client_name, server } = application;
        // A router speaks only for its own pods.
        let is_callers_pod = state.view.nodes.get(&caller.node).is_some_and(|node| node.has_pod_at(client));
        if !is_callers_pod || client.is_ipv4() != server.is_ipv4() {
            return Err(Reason::NotAPod);
        }
        let sandbox = state.sandbox_at(server.ip()).ok_or(Reason::NotAPod)?;
        let attempt = tcp_attempt(Direction::Ingress, client, server.port());
        if !state.judge(sandbox, attempt).allows() {
            self.audit.denied(Path::Lane, sandbox.clone(), attempt, Some(client_name));
            return Err(Reason::Denied);
        }
        let pod = ledger.eligible(state, sandbox.id()).map_err(|_| Reason::PeerHeldBack)?;
        if self.is_at_quota(pod) {
            return Err(Reason::Quota);
        }
        if pod.foreign.holds(server.port()) {
            return Err(Reason::ListenerOption);
        }
        let door = ledger.doors.leading_to(sandbox.id(), server).ok_or(Reason::NoListener)?;
        if door.is_resting() {
            return Err(Reason::ShortConnections);
        }
        let record = Ticket {
            door: door.id,
            client_node: caller.address.0.into(),
            client: client.into(),
            server: server.ip().into(),
        };
        Ok((ledger.tickets.issue(caller.holder, record)?, door.lane_port))
    }

    /// Takes back every ticket that would not be issued now.
    pub(super) fn recheck_tickets(&self, state: &State, ledger: &mut Ledger) {
        if state.generation.is_none() {
            return;
        }
        let admits = |door: &Door| {
            let is_open =
                |pod: &LanePod| !self.is_at_quota(pod) && !pod.foreign.holds(door.place.bound.port());
            ledger.eligible(state, door.sandbox).is_ok_and(is_open) && !door.is_resting()
        };
        let open: HashMap<_, _> = ledger.doors.iter().map(|door| (door.id, (door, admits(door)))).collect();
        ledger.tickets.review(|issued| {
            let ticket = &issued.record;
            if ticket.door == self.probe_door.id {
                return Fate::Stands;
            }
            let Some(&(door, admits)) = open.get(&ticket.door) else { return Fate::Void };
            let Some(sandbox) = state.sandboxes.get(&door.sandbox) else { return Fate::Void };
            let server = ticket.server.with_port(door.place.bound.port());
            let leads_there =
                || ledger.doors.leading_to(door.sandbox, server).is_some_and(|it| it.id == door.id);
            if !state
                .judge(sandbox, tcp_attempt(Direction::Ingress, ticket.client.ip(), server.port()))
                .allows()
            {
                Fate::Forbidden
            } else if admits && leads_there() {
                Fate::Stands
            } else {
                Fate::Retired
            }
        });
    }
}
