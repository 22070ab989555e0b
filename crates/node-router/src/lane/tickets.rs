//! The tickets that this node has issued, and the routers that hold them.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hostlane_api::peer::notice::Kind;
use hostlane_api::peer::{Notice, Reconsider, Withdraw};
use hostlane_kernel::guard::Guard;
use hostlane_kernel::guard::records::Ticket;
use hostlane_model::reason::Reason;
use tokio::sync::mpsc;

use super::random_id;

/// A ticket that is no longer used still admits for as long as a SYN sent under it may be repeated.
const RETIREMENT: Duration = Duration::from_secs(130);
/// Of the 131,072 that the guard has room for, retired ones included.
const MAX_PER_NODE: usize = 32_768;

pub struct Tickets {
    guard: Arc<Guard>,
    issued: HashMap<u64, Issued>,
    per_node: HashMap<IpAddr, usize>,
    holders: HashMap<u64, Holder>,
    bans: Vec<Ban>,
}

/// Tells a holder to end its own side of a ticket's connections. It waits for this node's sweep, which
/// could not log the connections that the holder had already reset.
pub struct Ban {
    notices: mpsc::Sender<Notice>,
    ticket: u64,
}

impl Ban {
    pub fn announce(self) {
        let withdraw = Withdraw { ticket: self.ticket, forbidden: true };
        // A holder that misses this still gets the sweep's resets.
        let _ = self.notices.try_send(Notice { kind: Some(Kind::Withdraw(withdraw)) });
    }
}

pub struct Issued {
    pub record: Ticket,
    standing: Standing,
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    HeldBy(u64),
    RetiredAt(Instant),
}

/// The far end of a session.
struct Holder {
    notices: mpsc::Sender<Notice>,
    was_refused: bool,
}

/// What becomes of a ticket when things change.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Stands,
    /// New connections take the overlay. Those under way complete.
    Retired,
    /// Its door is gone.
    Void,
    Forbidden,
}

impl Tickets {
    /// The previous router's tickets lost their sessions with it.
    pub fn new(guard: Arc<Guard>) -> Self {
        let (issued, per_node, holders, bans) = Default::default();
        let mut tickets = Self { guard: guard.clone(), issued, per_node, holders, bans };
        for (ticket, record) in guard.tickets.entries() {
            tickets.record(ticket, record, Standing::RetiredAt(Instant::now()));
        }
        tickets
    }

    pub fn any_held(&self) -> bool {
        !self.holders.is_empty()
    }

    pub fn add_holder(&mut self, notices: mpsc::Sender<Notice>) -> u64 {
        let holder = random_id();
        self.holders.insert(holder, Holder { notices, was_refused: false });
        holder
    }

    /// Ends the holder's session.
    pub fn remove_holder(&mut self, holder: u64) {
        self.holders.remove(&holder);
        let held = self.issued.values_mut().filter(|issued| issued.standing == Standing::HeldBy(holder));
        held.for_each(|issued| issued.standing = Standing::RetiredAt(Instant::now()));
    }

    /// A holder that does not keep up loses its session, and with it everything that it would be told.
    pub fn notify(&mut self, holder: u64, kind: Kind) {
        let was_refusal = matches!(kind, Kind::Refused(_));
        match self.holders.get_mut(&holder) {
            Some(it) if it.notices.try_send(Notice { kind: Some(kind) }).is_ok() => {
                it.was_refused |= was_refusal
            }
            Some(_) => self.remove_holder(holder),
            None => {}
        }
    }

    pub fn invite_reconsideration(&mut self) {
        let refused =
            |(id, holder): (&u64, &mut Holder)| std::mem::take(&mut holder.was_refused).then_some(*id);
        for holder in self.holders.iter_mut().filter_map(refused).collect::<Vec<_>>() {
            self.notify(holder, Kind::Reconsider(Reconsider {}));
        }
    }

    pub fn issue(&mut self, holder: u64, record: Ticket) -> Result<u64, Reason> {
        let ticket = random_id();
        let within_limit =
            self.per_node.get(&record.client_node.ip()).is_none_or(|count| *count < MAX_PER_NODE);
        if !within_limit
            || !self.holders.contains_key(&holder)
            || self.guard.tickets.insert(&ticket, &record).is_err()
        {
            return Err(Reason::Quota);
        }
        self.record(ticket, record, Standing::HeldBy(holder));
        Ok(ticket)
    }

    pub fn release(&mut self, holder: u64, ticket: u64) {
        if let Some(issued) =
            self.issued.get_mut(&ticket).filter(|it| it.standing == Standing::HeldBy(holder))
        {
            issued.standing = Standing::RetiredAt(Instant::now());
        }
    }

    pub fn close_door(&mut self, door: u64) {
        self.review(|issued| if issued.record.door == door { Fate::Void } else { Fate::Stands });
    }

    pub fn expire(&mut self, now: Instant) {
        self.review(|issued| match issued.standing {
            Standing::RetiredAt(since) if now > since + RETIREMENT => Fate::Void,
            _ => Fate::Stands,
        });
    }

    pub fn review(&mut self, mut fate_of: impl FnMut(&Issued) -> Fate) {
        let fates = self.issued.iter().map(|(ticket, issued)| (*ticket, issued.standing, fate_of(issued)));
        for (ticket, standing, fate) in fates.filter(|(.., fate)| *fate != Fate::Stands).collect::<Vec<_>>() {
            if fate != Fate::Retired {
                self.remove(ticket);
            }
            if let Standing::HeldBy(holder) = standing {
                self.release(holder, ticket);
                self.notify(holder, Kind::Withdraw(Withdraw { ticket, forbidden: false }));
                if let (Fate::Forbidden, Some(Holder { notices, .. })) = (fate, self.holders.get(&holder)) {
                    self.bans.push(Ban { notices: notices.clone(), ticket });
                }
            }
        }
    }

    pub fn take_bans(&mut self) -> Vec<Ban> {
        std::mem::take(&mut self.bans)
    }

    fn record(&mut self, ticket: u64, record: Ticket, standing: Standing) {
        *self.per_node.entry(record.client_node.ip()).or_default() += 1;
        self.issued.insert(ticket, Issued { record, standing });
    }

    fn remove(&mut self, ticket: u64) {
        self.guard.tickets.remove(&ticket);
        let Some(node) = self.issued.remove(&ticket).map(|issued| issued.record.client_node.ip()) else {
            return;
        };
        match self.per_node.get_mut(&node) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(self.per_node.remove(&node)),
        }
    }
}
