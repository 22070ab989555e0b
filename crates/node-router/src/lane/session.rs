//! This router's session with the router of a node that its pods dial.
//!
//! The guard honours a grant only while its session's lease runs. The lease is renewed only after the
//! peer has answered and its lane ports have passed a probe, so whatever goes wrong between two nodes
//! sends new connections to the overlay within one lease.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, bail};
use hostlane_api::address;
use hostlane_api::peer::peer_client::PeerClient;
use hostlane_api::peer::{Admit, Notice, Release, Renew, Request, Welcome, notice, request};
use hostlane_kernel::guard;
use hostlane_model::address::NodeIp;
use hostlane_model::reason::Reason;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::time::{Instant, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;
use tonic::transport::Endpoint;

use super::{Lane, random_id};

/// Shorter than the shim's own patience, so that the answer is posted before it gives up.
pub const DIAL_PATIENCE: Duration = Duration::from_millis(200);
const LEASE: Duration = Duration::from_secs(2);
const BEAT: Duration = Duration::from_millis(500);
/// A peer that is silent for this long loses the session.
const PATIENCE: Duration = Duration::from_secs(3);
/// A session with no grants is kept, unrenewed, to spare the next dial a TLS handshake.
const IDLE: Duration = Duration::from_secs(300);
/// A session that failed is tried again this often, for this long after the last dial.
const RETRY: Duration = Duration::from_millis(250);
const MOURNING: Duration = Duration::from_secs(30);

type Asker = oneshot::Sender<Result<Option<Permit>, Reason>>;

pub struct Session {
    pub lease: u64,
    /// This node's address, and the peer's.
    pub ends: (NodeIp, NodeIp),
    requests: mpsc::UnboundedSender<Request>,
    serial: AtomicU64,
    awaited: Mutex<HashMap<u64, Asker>>,
    /// Those that the peer has issued and not withdrawn, and this router has not released.
    tickets: Mutex<HashSet<u64>>,
    health: watch::Sender<Health>,
    last_asked: Mutex<Instant>,
    wanted: Notify,
    outdated: Notify,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    Untested,
    LeasedUntil(Instant),
    Failed(Reason),
}

/// The peer's leave for one pod to reach one listener. Dropping it releases the ticket.
pub struct Permit {
    pub session: Arc<Session>,
    pub ticket: u64,
    pub lane_port: u16,
}

impl Permit {
    pub fn stands(&self) -> bool {
        self.session.tickets.lock().contains(&self.ticket)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if self.session.tickets.lock().remove(&self.ticket) {
            self.session.send(request::Kind::Release(Release { ticket: self.ticket }));
        }
    }
}

impl Session {
    pub fn open(lane: Arc<Lane>, node: String, ends: (NodeIp, NodeIp), health: Health) -> Arc<Self> {
        let (requests, unsent) = mpsc::unbounded_channel();
        let session = Arc::new(Self {
            lease: random_id(),
            ends,
            requests,
            serial: AtomicU64::new(0),
            awaited: Mutex::default(),
            tickets: Mutex::default(),
            health: watch::Sender::new(health),
            last_asked: Mutex::new(Instant::now()),
            wanted: Notify::new(),
            outdated: Notify::new(),
        });
        tokio::spawn(session.clone().live(lane, node, unsent));
        session
    }

    pub fn health(&self) -> Health {
        *self.health.borrow()
    }

    /// Ends a session whose node has gone or moved.
    pub fn close(&self) {
        self.outdated.notify_one();
    }

    pub async fn ask(
        &self,
        client: IpAddr,
        client_name: String,
        server: SocketAddr,
    ) -> Result<Permit, Reason> {
        *self.last_asked.lock() = Instant::now();
        if let Health::Failed(reason) = self.health() {
            return Err(reason);
        }
        let admit = |serial| {
            let (client_address, server_address) = (address::encode(client), address::encode(server.ip()));
            let server_port = server.port().into();
            request::Kind::Admit(Admit { serial, client_address, client_name, server_address, server_port })
        };
        let answer =
            timeout(DIAL_PATIENCE, async { tokio::try_join!(self.call(admit), self.leased()) }).await;
        let (permit, ()) = answer.unwrap_or_else(|_| {
            // Spares further dials the same wait, until a lease proves the peer well.
            self.health.send_if_modified(|health| {
                let untested = *health == Health::Untested;
                *health = if untested { Health::Failed(Reason::PeerUnreachable) } else { *health };
                untested
            });
            Err(Reason::PeerUnreachable)
        })?;
        permit.ok_or(Reason::PeerUnreachable)
    }

    async fn leased(&self) -> Result<(), Reason> {
        let mut health = self.health.subscribe();
        loop {
            match *health.borrow_and_update() {
                Health::LeasedUntil(end) if end > Instant::now() + BEAT => return Ok(()),
                Health::Failed(reason) => return Err(reason),
                _ => self.wanted.notify_one(),
            }
            health.changed().await.map_err(|_| Reason::PeerUnreachable)?;
        }
    }

    async fn call(&self, request: impl FnOnce(u64) -> request::Kind) -> Result<Option<Permit>, Reason> {
        let serial = self.serial.fetch_add(1, Ordering::Relaxed);
        let (answer, answered) = oneshot::channel();
        self.awaited.lock().insert(serial, answer);
        self.send(request(serial));
        answered.await.unwrap_or(Err(Reason::PeerUnreachable))
    }

    fn send(&self, kind: request::Kind) {
        let _ = self.requests.send(Request { kind: Some(kind) });
    }

    async fn live(self: Arc<Self>, lane: Arc<Lane>, node: String, unsent: mpsc::UnboundedReceiver<Request>) {
        let running = async {
            let (welcome, notices) = timeout(PATIENCE, self.connect(&lane, &node, unsent)).await??;
            tokio::select! {
                ended = self.heed(&lane, notices) => ended,
                ended = self.keep_leased(&lane, &node, welcome) => ended,
            }
        };
        let outcome = tokio::select! {
            outcome = running => outcome,
            () = self.outdated.notified() => Ok(()),
        };
        self.fail(&lane, Reason::PeerUnreachable);
        self.awaited.lock().clear();
        if let Err(error) = &outcome {
            tracing::debug!(node, "a session ended: {error:#}");
            tokio::time::sleep(RETRY).await;
        }
        let mut ledger = lane.ledger.lock();
        if outcome.is_err() && self.last_asked.lock().elapsed() < MOURNING {
            // It starts out failed, so that no connect waits for a router that may stay away.
            let successor = Self::open(lane.clone(), node.clone(), self.ends, self.health());
            *successor.last_asked.lock() = *self.last_asked.lock();
            ledger.sessions.insert(node, successor);
        } else {
            ledger.sessions.remove(&node);
            ledger.forget_refusals();
        }
    }

    async fn connect(
        &self,
        lane: &Lane,
        node: &str,
        unsent: mpsc::UnboundedReceiver<Request>,
    ) -> anyhow::Result<(Welcome, Streaming<Notice>)> {
        let credentials =
            lane.uplink.credentials().borrow().clone().context("this router has no certificate yet")?;
        let address = SocketAddr::new(self.ends.1.0, lane.config.peer_port);
        let endpoint = Endpoint::from_shared(format!("https://{address}"))?
            .tls_config(credentials.client_config(node))?;
        let mut client = PeerClient::new(endpoint.connect().await?).max_decoding_message_size(1024);
        let mut notices = client.session(UnboundedReceiverStream::new(unsent)).await?.into_inner();
        match notices.message().await?.and_then(|notice| notice.kind) {
            Some(notice::Kind::Welcome(welcome)) => Ok((welcome, notices)),
            other => bail!("the peer began with {other:?}"),
        }
    }

    async fn heed(self: &Arc<Self>, lane: &Lane, mut notices: Streaming<Notice>) -> anyhow::Result<()> {
        loop {
            let (serial, answer) = match notices.message().await?.context("the peer closed it")?.kind {
                Some(notice::Kind::Renewed(renew)) => (renew.serial, Ok(None)),
                Some(notice::Kind::Refused(refused)) => {
                    (refused.serial, Err(Reason::from_label(&refused.reason)))
                }
                Some(notice::Kind::Admitted(admitted)) => {
                    let (ticket, lane_port) = (admitted.ticket, admitted.lane_port.try_into()?);
                    self.tickets.lock().insert(ticket);
                    (admitted.serial, Ok(Some(Permit { session: self.clone(), ticket, lane_port })))
                }
                Some(notice::Kind::Withdraw(withdraw)) => {
                    let mut ledger = lane.ledger.lock();
                    self.tickets.lock().remove(&withdraw.ticket);
                    ledger
                        .grants
                        .retain(|_, grant| grant.permits().all(|permit| permit.ticket != withdraw.ticket));
                    if withdraw.forbidden {
                        lane.revoker.forbid_ticket(self.ends.1, withdraw.ticket);
                    }
                    continue;
                }
                Some(notice::Kind::Reconsider(_)) => {
                    lane.ledger.lock().reconsider_refusals();
                    continue;
                }
                Some(notice::Kind::Welcome(_)) | None => continue,
            };
            let awaited = self.awaited.lock().remove(&serial);
            if let Some(awaited) = awaited {
                let _ = awaited.send(answer);
            }
        }
    }

    async fn keep_leased(&self, lane: &Lane, node: &str, welcome: Welcome) -> anyhow::Result<()> {
        loop {
            let (started, lease_start) = (Instant::now(), guard::now());
            let echo = timeout(PATIENCE, self.call(|serial| request::Kind::Renew(Renew { serial })));
            let (echo, probe) = tokio::join!(echo, timeout(BEAT, lane.probe(self.ends, &welcome)));
            echo.context("the peer did not renew the lease")?.ok();

            match (probe.context("no answer").flatten(), self.health()) {
                (Ok(()), before) => {
                    lane.guard.leases.insert(&self.lease, &((lease_start + LEASE).as_nanos() as u64))?;
                    self.health.send_replace(Health::LeasedUntil(started + LEASE));
                    if let Health::Failed(_) = before {
                        tracing::info!(node, "the lane to the node is back");
                        lane.ledger.lock().reconsider_refusals();
                    }
                }
                // One lost packet is no verdict.
                (Err(_), Health::LeasedUntil(end)) if end > Instant::now() + BEAT => {}
                (Err(_), Health::Failed(Reason::ProbeFailed)) => {}
                (Err(error), _) => {
                    tracing::warn!(
                        node,
                        "the node's lane ports failed a probe, so the overlay is used: {error:#}"
                    );
                    self.fail(lane, Reason::ProbeFailed);
                    lane.revoker.abandon_handshakes(self.ends.1);
                }
            }

            if !self.await_next_beat().await {
                return Ok(());
            }
        }
    }

    /// `false` once the session has been idle for too long.
    async fn await_next_beat(&self) -> bool {
        loop {
            let wanted = timeout(BEAT, self.wanted.notified()).await.is_ok();
            if wanted || !self.tickets.lock().is_empty() {
                return true;
            } else if self.last_asked.lock().elapsed() > IDLE {
                return false;
            } else if let Health::Failed(_) = self.health() {
                return true;
            }
        }
    }

    fn fail(&self, lane: &Lane, reason: Reason) {
        let mut ledger = lane.ledger.lock();
        lane.guard.leases.remove(&self.lease);
        self.health.send_replace(Health::Failed(reason));
        ledger.grants.retain(|_, grant| grant.permits().all(|permit| permit.session.lease != self.lease));
    }
}
