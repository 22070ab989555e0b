//! The sessions with the nodes that this node's pods dial, and their leases.
//!
//! The guard honours a grant only while its session's lease runs. The lease is renewed only after the
//! peer has answered and its lane ports have passed a probe, so whatever goes wrong between two nodes
//! sends new connections to the overlay within one lease.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hostlane_api::peer::Request;
use hostlane_ebpf::guard::Guard;
use hostlane_model::address::NodeIp;
use hostlane_model::reason::Reason;
use tokio::sync::mpsc;

use super::grants::Link;
use crate::lane::random::random_id;

const LEASE: Duration = Duration::from_secs(2);
pub const RENEW_INTERVAL: Duration = Duration::from_millis(500);
/// A session with no grants is kept, unrenewed, to spare the next dial a TLS handshake.
const IDLE: Duration = Duration::from_secs(300);
/// A session that has failed is opened again for this long after the last dial.
const RETRY_WINDOW: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    Untested,
    LeasedUntil(Duration),
    Failed(Reason),
}

/// A new session's other half, for a task that connects it.
pub struct Opened {
    pub link: Link,
    pub requests: mpsc::UnboundedReceiver<Request>,
    /// Asks for each renewal, and closes when the session does.
    pub renewals: mpsc::Receiver<()>,
}

pub struct Session {
    pub link: Arc<Link>,
    pub health: Health,
    /// Probes that have failed since the one that decided it.
    pub misses: u8,
    last_dial: Duration,
    renewals: mpsc::Sender<()>,
}

pub struct Sessions {
    guard: Arc<Guard>,
    opened: mpsc::UnboundedSender<Opened>,
    pub by_node: BTreeMap<String, Session>,
}

impl Session {
    /// Whether the lease will last until the next renewal.
    pub fn is_leased(&self, now: Duration) -> bool {
        matches!(self.health, Health::LeasedUntil(end) if end > now + RENEW_INTERVAL)
    }

    pub fn failure(&self) -> Option<Reason> {
        if let Health::Failed(reason) = self.health { Some(reason) } else { None }
    }
}

impl Sessions {
    pub fn new(guard: Arc<Guard>, opened: mpsc::UnboundedSender<Opened>) -> Self {
        Self { guard, opened, by_node: BTreeMap::new() }
    }

    /// `None` once the link's session has closed.
    pub fn of(&mut self, link: &Link) -> Option<&mut Session> {
        self.by_node.get_mut(&link.node).filter(|session| session.link.lease == link.lease)
    }

    pub fn for_dial(
        &mut self,
        node: &str,
        ends: (NodeIp, NodeIp),
        now: Duration,
    ) -> Result<Arc<Link>, Reason> {
        let session = self.keep(node, ends, now);
        if !session.is_leased(now) {
            let _ = session.renewals.try_send(());
        }
        session.failure().map_or(Ok(session.link.clone()), Err)
    }

    /// Opens the session, or keeps it from closing.
    pub fn keep(&mut self, node: &str, ends: (NodeIp, NodeIp), now: Duration) -> &mut Session {
        let known = self.by_node.remove(node);
        let session = known.unwrap_or_else(|| self.open(node, ends, Health::Untested, now));
        self.by_node.entry(node.into()).or_insert(Session { last_dial: now, ..session })
    }

    /// After a renewal that began at `began`. Returns the health that the session had.
    pub fn extend(&mut self, link: &Link, began: Duration) -> Option<Health> {
        let (guard, end) = (self.guard.clone(), began + LEASE);
        let session = self.of(link)?;
        guard.leases.insert(&link.lease, &(end.as_nanos() as u64)).ok()?;
        Some(std::mem::replace(&mut session.health, Health::LeasedUntil(end)))
    }

    pub fn fail(&mut self, link: &Link, reason: Reason) {
        self.guard.leases.remove(&link.lease);
        self.of(link).into_iter().for_each(|session| session.health = Health::Failed(reason));
    }

    /// For a session whose connection has ended.
    pub fn reopen(&mut self, link: &Link, now: Duration) {
        let Some(&mut Session { health, last_dial, .. }) = self.of(link) else { return };
        self.by_node.remove(&link.node);
        if now < last_dial + RETRY_WINDOW {
            // It starts out failed, so that no connect waits for a router that may stay away.
            self.by_node.insert(link.node.clone(), self.open(&link.node, link.ends, health, last_dial));
        }
    }

    /// Asks for a renewal of the sessions that are in use or have failed, and closes those long idle.
    pub fn renew(&mut self, now: Duration) {
        self.by_node.retain(|_, session| {
            // Each held ticket and each dial has a reference to its link.
            let is_used = Arc::strong_count(&session.link) > 1;
            if is_used || session.failure().is_some() {
                let _ = session.renewals.try_send(());
            }
            let stays = is_used || now < session.last_dial + IDLE;
            if !stays {
                self.guard.leases.remove(&session.link.lease);
            }
            stays
        });
    }

    fn open(&self, node: &str, ends: (NodeIp, NodeIp), health: Health, last_dial: Duration) -> Session {
        let ((requests, unsent), (renewals, asked)) = (mpsc::unbounded_channel(), mpsc::channel(1));
        let link = Link { node: node.into(), lease: random_id(), ends, requests };
        let _ = renewals.try_send(());
        let _ = self.opened.send(Opened { link: link.clone(), requests: unsent, renewals: asked });
        Session { link: Arc::new(link), health, misses: 0, last_dial, renewals }
    }
}
