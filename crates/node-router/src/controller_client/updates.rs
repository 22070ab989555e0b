//! Follows the stream of one replica, and moves to another when it ends.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, ensure};
use hostlane_api::controller::{Assembler, Subscription};
use hostlane_model::reason::Reason;
use hostlane_model::service::ServicePort;
use hostlane_model::view::{Change, Update};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::{Retry, Shared, replace_if_changed};

/// Long enough to move to another replica.
const SERVICES_TRUSTED_FOR: Duration = Duration::from_secs(2);
/// A replica speaks every few seconds. One that is stuck may still answer HTTP/2 pings.
const SILENCE: Duration = Duration::from_secs(30);

pub(super) async fn follow(shared: Arc<Shared>, updates: mpsc::Sender<Update>) {
    let (mut retry, mut services, mut lost_at) = (Retry::default(), Services::default(), Instant::now());
    while let Err(error) = stream(&shared, &updates, &mut services).await {
        if shared.client.send_replace(None).is_some() {
            (retry, lost_at) = (Retry::default(), Instant::now());
        }
        if lost_at.elapsed() > SERVICES_TRUSTED_FOR
            && let Some(update) = services.give_up()
            && updates.send(update).await.is_err()
        {
            return;
        }
        retry.after("watch", error).await;
    }
}

/// Returns `Ok` once nobody wants updates any more.
async fn stream(
    shared: &Shared,
    updates: &mpsc::Sender<Update>,
    services: &mut Services,
) -> anyhow::Result<()> {
    let address = shared.next_address();
    let mut client = shared.connect_as_node(address).await?;
    let mut chunks = timeout(SILENCE, client.watch(Subscription {})).await??.into_inner();
    let mut assembler = Assembler::default();
    loop {
        let chunk = timeout(SILENCE, chunks.message()).await.context("the controller fell silent")?;
        let chunk = chunk?.context("the controller ended the stream")?;
        let Some((update, end)) = assembler.push(chunk)? else { continue };
        if update.snapshot {
            tracing::info!(%address, generation = update.generation, "synchronised with the controller");
            shared.client.send_replace(Some(client.clone()));
        } else if !update.changes.is_empty() {
            let observed = SystemTime::UNIX_EPOCH + Duration::from_micros(end.observed_at);
            shared.lag.observe(observed.elapsed().unwrap_or_default().as_secs_f64());
        }
        ensure!(shared.client.borrow().is_some(), "the stream did not begin with a snapshot");
        *shared.age.lock() = Some((Duration::from_millis(end.age_millis), Instant::now()));
        replace_if_changed(&shared.replicas, end.replica_addresses()?);
        services.note(&update);
        let news = update.snapshot || !update.changes.is_empty();
        if news && updates.send(update).await.is_err() {
            return Ok(());
        }
    }
}

/// The Services in the router's view. Stale policy is safe, but a stale backend may be gone.
#[derive(Default)]
struct Services {
    generation: u64,
    names: HashMap<SocketAddr, String>,
}

impl Services {
    fn note(&mut self, update: &Update) {
        self.generation = update.generation;
        if update.snapshot {
            self.names.clear();
        }
        for change in &update.changes {
            match change {
                Change::Service(address, Some(port)) => drop(self.names.insert(*address, port.name.clone())),
                Change::Service(address, None) => drop(self.names.remove(address)),
                _ => {}
            }
        }
    }

    /// Leaves every Service to kube-proxy, until the next snapshot.
    fn give_up(&mut self) -> Option<Update> {
        let held_back = |(address, name)| {
            Change::Service(address, Some(ServicePort { name, backends: Err(Reason::ControllerAway) }))
        };
        let changes: Vec<_> = self.names.drain().map(held_back).collect();
        (!changes.is_empty()).then_some(Update { generation: self.generation, snapshot: false, changes })
    }
}
