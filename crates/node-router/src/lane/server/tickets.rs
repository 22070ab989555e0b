//! The tickets that this node has issued, and the routers that hold them.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use hostlane_api::peer::notice::Kind;
use hostlane_api::peer::{Notice, Recheck, Release, Retry, Withdraw};
use hostlane_ebpf::guard::Guard;
use hostlane_ebpf::guard::records::Ticket;
use hostlane_model::budget::Pool;
use hostlane_model::reason::Reason;
use tokio::sync::mpsc;

use crate::lane::random::random_id;
use crate::lane::rules::{Action, Facts};

/// A ticket that is no longer used still admits for as long as a SYN sent under it may be repeated.
const RETIREMENT: Duration = Duration::from_secs(130);
/// The guard's room, which the nodes share. Retired tickets count.
const CAPACITY: usize = 131_072;
const MAX_PER_NODE: usize = 32_768;

pub struct Tickets {
    guard: Arc<Guard>,
    issued: BTreeMap<u64, (Ticket, TicketState)>,
    per_node: HashMap<IpAddr, usize>,
    peers: BTreeMap<u64, Peer>,
}

#[derive(Clone, Copy, PartialEq)]
enum TicketState {
    HeldBy(u64),
    /// Since the last call of [`Tickets::expire`].
    Released,
    RetiredUntil(Duration),
}

/// The far end of a session.
struct Peer {
    notices: mpsc::Sender<Notice>,
    was_refused: bool,
    /// Tickets whose connections it is to end, each after this node has swept that revision. Any sooner, the
    /// sweep could not log the connections that the peer had already reset.
    forbidden: Vec<(u64, u64)>,
}

impl Tickets {
    /// The previous router's tickets lost their sessions with it.
    pub fn new(guard: Arc<Guard>) -> Self {
        let (issued, per_node, peers) = Default::default();
        let mut tickets = Self { guard: guard.clone(), issued, per_node, peers };
        guard
            .tickets
            .entries()
            .for_each(|(ticket, record)| tickets.record(ticket, record, TicketState::Released));
        tickets
    }

    pub fn any_held(&self) -> bool {
        !self.peers.is_empty()
    }

    pub fn add_peer(&mut self, notices: mpsc::Sender<Notice>) -> u64 {
        let peer = random_id();
        self.peers.insert(peer, Peer { notices, was_refused: false, forbidden: Vec::new() });
        peer
    }

    /// Ends the peer's session.
    pub fn remove_peer(&mut self, peer: u64) {
        self.peers.remove(&peer);
        let held = self.issued.values_mut().filter(|(_, state)| *state == TicketState::HeldBy(peer));
        held.for_each(|(_, state)| *state = TicketState::Released);
    }

    /// A peer that does not keep up loses its session, and with it everything that it would be told.
    pub fn notify(&mut self, peer: u64, kind: Kind) {
        let was_refusal = matches!(kind, Kind::Refused(_));
        match self.peers.get_mut(&peer) {
            Some(it) if it.notices.try_send(Notice { kind: Some(kind) }).is_ok() => {
                it.was_refused |= was_refusal
            }
            Some(_) => self.remove_peer(peer),
            None => {}
        }
    }

    /// Tells those that were refused that they might now be admitted.
    pub fn invite_peers(&mut self) {
        let refused = |(id, peer): (&u64, &mut Peer)| std::mem::take(&mut peer.was_refused).then_some(*id);
        for peer in Vec::from_iter(self.peers.iter_mut().filter_map(refused)) {
            self.notify(peer, Kind::Retry(Retry {}));
        }
    }

    /// Has every peer probe its pairs with this node's pods again.
    pub fn ask_for_probes(&mut self) {
        Vec::from_iter(self.peers.keys().copied())
            .into_iter()
            .for_each(|peer| self.notify(peer, Kind::Recheck(Recheck {})));
    }

    /// The revoker has swept this revision. A peer that misses the notice still gets the sweep's resets.
    pub fn swept(&mut self, revision: u64) {
        for peer in self.peers.values_mut() {
            for (ticket, _) in peer.forbidden.extract_if(.., |(_, since)| *since <= revision) {
                let _ = peer
                    .notices
                    .try_send(Notice { kind: Some(Kind::Withdraw(Withdraw { ticket, forbidden: true })) });
            }
        }
    }

    pub fn issue(&mut self, facts: &Facts, peer: u64, record: Ticket) -> Result<u64, Reason> {
        let (ticket, pool) =
            (random_id(), Pool { capacity: CAPACITY, owners: facts.snapshot.view.nodes.len() });
        let own = self.per_node.get(&record.client_node.ip()).unwrap_or(&0) + 1;
        let within_limit = own <= MAX_PER_NODE && pool.allows(own, self.issued.len() + 1);
        if !within_limit
            || !self.peers.contains_key(&peer)
            || self.guard.tickets.insert(&ticket, &record).is_err()
        {
            return Err(Reason::Quota);
        }
        self.record(ticket, record, TicketState::HeldBy(peer));
        Ok(ticket)
    }

    pub fn release(&mut self, peer: u64, Release { ticket, unused }: Release) {
        match self.issued.get_mut(&ticket).filter(|(_, state)| *state == TicketState::HeldBy(peer)) {
            Some(_) if unused => self.remove(ticket),
            Some((_, state)) => *state = TicketState::Released,
            None => {}
        }
    }

    pub fn expire(&mut self, now: Duration) {
        let mut expired = Vec::new();
        for (ticket, (_, state)) in &mut self.issued {
            match *state {
                TicketState::Released => *state = TicketState::RetiredUntil(now + RETIREMENT),
                TicketState::RetiredUntil(end) if now > end => expired.push(*ticket),
                _ => {}
            }
        }
        expired.into_iter().for_each(|ticket| self.remove(ticket));
    }

    pub fn review(&mut self, facts: &Facts, action_for: impl Fn(&Ticket) -> Action) {
        let actions =
            self.issued.iter().map(|(ticket, (record, state))| (*ticket, *state, action_for(record)));
        for (ticket, state, action) in Vec::from_iter(actions.filter(|(.., action)| *action != Action::Keep))
        {
            if action != Action::Retire {
                self.remove(ticket);
            }
            if let TicketState::HeldBy(peer) = state {
                self.release(peer, Release { ticket, unused: false });
                self.notify(peer, Kind::Withdraw(Withdraw { ticket, forbidden: false }));
                if let (Action::Forbid, Some(peer)) = (action, self.peers.get_mut(&peer)) {
                    peer.forbidden.push((ticket, facts.snapshot.revision));
                }
            }
        }
    }

    fn record(&mut self, ticket: u64, record: Ticket, state: TicketState) {
        *self.per_node.entry(record.client_node.ip()).or_default() += 1;
        self.issued.insert(ticket, (record, state));
    }

    fn remove(&mut self, ticket: u64) {
        self.guard.tickets.remove(&ticket);
        let Some(node) = self.issued.remove(&ticket).map(|(record, _)| record.client_node.ip()) else {
            return;
        };
        match self.per_node.get_mut(&node) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.per_node.remove(&node)),
        }
    }
}
