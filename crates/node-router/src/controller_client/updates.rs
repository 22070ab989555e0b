//! Follows the stream of one replica, and moves to another when it ends.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, ensure};
use hostlane_api::controller::{Assembler, Subscription};
use hostlane_model::view::Update;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::{Retry, Shared, replace_if_changed};

/// Long enough to move to another replica.
const SERVICES_TRUSTED_FOR: Duration = Duration::from_secs(2);
/// A replica speaks every few seconds. One that is stuck may still answer HTTP/2 pings.
const SILENCE: Duration = Duration::from_secs(30);

pub(super) async fn follow(shared: Arc<Shared>, updates: mpsc::Sender<Option<Update>>) {
    let (mut retry, mut lost_at) = (Retry::default(), None);
    while let Err(error) = stream(&shared, &updates).await {
        if shared.client.send_replace(None).is_some() {
            (retry, lost_at) = (Retry::default(), Some(Instant::now()));
        }
        if lost_at.take_if(|at| at.elapsed() > SERVICES_TRUSTED_FOR).is_some() {
            let _ = updates.send(None).await;
        }
        retry.after("watch", error).await;
    }
}

/// Returns `Ok` once nobody wants updates any more.
async fn stream(shared: &Shared, updates: &mpsc::Sender<Option<Update>>) -> anyhow::Result<()> {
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
        let news = update.snapshot || !update.changes.is_empty();
        if news && updates.send(Some(update)).await.is_err() {
            return Ok(());
        }
    }
}
