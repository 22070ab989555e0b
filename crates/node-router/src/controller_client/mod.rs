//! The router's link to the controller. It never gives up: while it is down, the last view holds.

mod enrolment;
mod events;
mod names;
mod questions;
mod reports;
mod services;
mod updates;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::Context;
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use hostlane_api::controller::controller_client::ControllerClient;
use hostlane_api::controller::{Pair, Sandbox, Sandboxes};
use hostlane_api::tls::Credentials;
use hostlane_model::paths::Paths;
use hostlane_model::sandbox::{PodRef, SandboxId};
use hostlane_model::service::ServicePort;
use hostlane_model::view::{Update, Wireguard};
use parking_lot::Mutex;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use tokio::sync::{mpsc, watch};
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};

pub use self::names::Name;
pub use self::questions::Asked;
use crate::config::Config;
use crate::snapshot::{Snapshot, Snapshots};
use crate::tasks::Tasks;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// A controller that went silent is noticed within the sum of these.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(3);
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(4);
/// Few, since a late one could end what policy has allowed again.
const SEVER_TRIES: usize = 5;
/// Chunks are far smaller, unless a single policy is huge.
const MAX_CHUNK_BYTES: usize = 32 << 20;

type Client = ControllerClient<Channel>;

#[derive(Clone)]
pub struct Controller(Arc<Shared>);

struct Shared {
    service: SocketAddr,
    replicas: watch::Sender<Vec<SocketAddr>>,
    credentials: watch::Sender<Option<Arc<Credentials>>>,
    /// The connection that delivered the current view, for as long as it lasts.
    client: watch::Sender<Option<Client>>,
    /// `None` until the router knows its sandboxes: an empty report would disown them all.
    sandboxes: watch::Sender<Option<Sandboxes>>,
    used: Mutex<services::Used>,
    /// How old the view was when the controller last said so, and when that was.
    age: Mutex<Option<(Duration, Instant)>>,
    attempts: AtomicUsize,
    events: events::Outbox,
    names: names::Cache,
    lag: Histogram,
}

impl Controller {
    /// Enrols, and sends each whole update to `updates`, beginning with a snapshot on every connection.
    /// `None` says that the controller has been away for too long to trust the Services. The CLI's questions go to `asked`.
    pub fn start(
        config: &Config,
        updates: mpsc::Sender<Option<Update>>,
        asked: mpsc::Sender<Asked>,
        tasks: &Tasks,
    ) -> Self {
        let (events, queued_events) = events::Outbox::new();
        let shared = Arc::new(Shared {
            service: SocketAddr::new(config.controller_host, config.controller_port),
            replicas: watch::Sender::default(),
            credentials: watch::Sender::default(),
            client: watch::Sender::default(),
            sandboxes: watch::Sender::default(),
            used: Mutex::default(),
            age: Mutex::default(),
            attempts: AtomicUsize::new(0),
            events,
            names: names::Cache::default(),
            lag: Histogram::new(exponential_buckets(0.001, 2.0, 14)),
        });
        let cache = Paths::default().run.join("credentials.json");
        tasks.spawn("enrolment", enrolment::keep_enrolled(shared.clone(), config.clone(), cache));
        tasks.spawn("updates", updates::follow(shared.clone(), updates));
        tasks.spawn("reports", reports::tell_every_replica(shared.clone(), asked));
        tasks.spawn("events", events::deliver(shared.clone(), queued_events));
        Self(shared)
    }

    /// This node's certificate, replaced well before it expires.
    pub fn credentials(&self) -> watch::Receiver<Option<Arc<Credentials>>> {
        self.0.credentials.subscribe()
    }

    /// Tells the controller the addresses of all the node's pods. A pod left out has none.
    pub fn report_sandboxes(&self, snapshot: &Snapshot) {
        let by_uid =
            snapshot.sandboxes.values().filter_map(|it| Some((it.pod.as_ref()?.uid.clone(), &it.addresses)));
        let sandboxes = by_uid.collect::<BTreeMap<_, _>>().into_iter().map(|(pod_uid, addresses)| Sandbox {
            pod_uid,
            addresses: addresses.iter().map(|own| hostlane_api::address::encode(own.0)).collect(),
        });
        let mut used = self.0.used.lock();
        used.forget_what_has_gone(snapshot);
        let report = Sandboxes {
            sandboxes: sandboxes.collect(),
            used_services: used.list(),
            enforces_tiers: true,
            encrypts: snapshot.encrypts,
            wireguard: self.0.sandboxes.borrow().as_ref().and_then(|it| it.wireguard.clone()),
        };
        replace_if_changed(&self.0.sandboxes, Some(report));
    }

    pub fn report_key(&self, own: Option<Wireguard>) {
        self.0
            .sandboxes
            .send_modify(|report| report.iter_mut().for_each(|it| it.wireguard = own.map(Into::into)));
    }

    /// Has the controller send this Service for as long as the pod runs, and waits if it is missing.
    /// An address that is no Service's is ignored.
    pub async fn fetch_service(
        &self,
        mut snapshots: Snapshots,
        (pod, at): (SandboxId, SocketAddr),
        patience: Duration,
    ) {
        let is_missing =
            |it: &Snapshot| it.view.services.get(&at).map(|port| *port == ServicePort::UNFETCHED);
        {
            let (is_missing, mut used) = (is_missing(&snapshots.borrow()), self.0.used.lock());
            if !is_missing.is_some_and(|is_missing| used.add(pod, at) && is_missing) {
                return;
            }
            self.0
                .sandboxes
                .send_modify(|report| report.iter_mut().for_each(|it| it.used_services = used.list()));
        }
        let _ = tokio::time::timeout(patience, snapshots.wait_for(|it| is_missing(it) != Some(true))).await;
    }

    /// Raises a Kubernetes Event on a pod, unless there have been too many. `reason` is in UpperCamelCase.
    pub fn event(&self, pod: &PodRef, warning: bool, reason: &str, message: String) {
        self.0.events.push(pod, warning, reason, message);
    }

    /// Has the peer's node end its queue pairs to one of this node's pods. It does not wait.
    pub fn sever(&self, own: IpAddr, peer: IpAddr) {
        let [own, peer] = [own, peer].map(hostlane_api::address::encode);
        let (shared, pair) = (self.0.clone(), Pair { own, peer });
        tokio::spawn(async move {
            for _ in 0..SEVER_TRIES {
                let client = shared.client.borrow().clone();
                if let Some(mut client) = client
                    && client.sever(pair.clone()).await.is_ok()
                {
                    return;
                }
                tokio::time::sleep(CONNECT_TIMEOUT).await;
            }
            tracing::warn!("the other end of a forbidden queue pair could not be ended");
        });
    }

    /// The pods and Services that had these addresses within the last seconds: for people, not verdicts.
    pub async fn identify(
        &self,
        snapshot: &Snapshot,
        addresses: impl IntoIterator<Item = IpAddr>,
    ) -> HashMap<IpAddr, Name> {
        let (mut remote, mut names) = (BTreeSet::from_iter(addresses), HashMap::new());
        for sandbox in snapshot.sandboxes.values() {
            let own = sandbox.addresses.iter().filter(|own| remote.remove(&own.0));
            names.extend(own.filter_map(|own| Some((own.0, Name::Pod(snapshot.party(sandbox)?)))));
        }
        let client = self.0.client.borrow().clone();
        names.extend(self.0.names.look_up(remote, client).await);
        names
    }

    pub fn connected(&self) -> bool {
        self.0.client.borrow().is_some()
    }

    /// The view holds every change that is older than this.
    pub fn view_age(&self) -> Option<Duration> {
        self.0.age.lock().map(|(age, told)| age + told.elapsed())
    }

    /// Seconds from the controller's learning of a change to its arrival here.
    pub fn lag(&self) -> Histogram {
        self.0.lag.clone()
    }
}

impl Shared {
    /// The Service and each replica in turn: kube-proxy may be slow to notice that a replica died.
    fn next_address(&self) -> SocketAddr {
        let replicas = self.replicas.borrow();
        let turn = self.attempts.fetch_add(1, Ordering::Relaxed) % (replicas.len() + 1);
        turn.checked_sub(1).map_or(self.service, |replica| replicas[replica])
    }

    async fn connect_as_node(&self, address: SocketAddr) -> anyhow::Result<Client> {
        let credentials = present(&self.credentials).await;
        connect(address, credentials.controller_config()).await
    }
}

async fn connect(address: SocketAddr, tls: ClientTlsConfig) -> anyhow::Result<Client> {
    let endpoint = Endpoint::from_shared(format!("https://{address}"))?
        .tls_config(tls)?
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(KEEPALIVE_INTERVAL)
        .keep_alive_timeout(KEEPALIVE_TIMEOUT);
    let channel = endpoint.connect().await.with_context(|| format!("connecting to {address}"))?;
    Ok(ControllerClient::new(channel).max_decoding_message_size(MAX_CHUNK_BYTES))
}

/// Waits until `slot` holds something.
async fn present<T: Clone>(slot: &watch::Sender<Option<T>>) -> T {
    let mut changes = slot.subscribe();
    loop {
        if let Some(value) = changes.borrow_and_update().clone() {
            return value;
        }
        // The sender is borrowed, so the channel stays open.
        let _ = changes.changed().await;
    }
}

fn replace_if_changed<T: PartialEq>(slot: &watch::Sender<T>, value: T) {
    slot.send_if_modified(|current| std::mem::replace(current, value) != *current);
}

/// Paces the retries of one task, and logs each new cause of failure once.
#[derive(Default)]
struct Retry {
    failures: u32,
    cause: String,
    pauses: Option<ExponentialBackoff>,
}

impl Retry {
    /// Jitter, of up to as much again, keeps a cluster's routers from returning all at once.
    const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(10))
        .with_max_delay(Duration::from_millis(500))
        .with_jitter()
        .without_max_times();
    /// Causes alternate as the addresses do, so past the first few only a sample is logged.
    const LOGGED_EVERY: u32 = 61;

    async fn after(&mut self, task: &str, error: anyhow::Error) {
        let cause = format!("{error:#}");
        if (self.failures < 4 && cause != self.cause) || self.failures.is_multiple_of(Self::LOGGED_EVERY) {
            tracing::warn!(task, cause, "no answer from the controller; retrying");
        }
        (self.cause, self.failures) = (cause, self.failures.wrapping_add(1));
        tokio::time::sleep(
            self.pauses.get_or_insert_with(|| Self::PAUSES.build()).next().unwrap_or_default(),
        )
        .await;
    }
}
