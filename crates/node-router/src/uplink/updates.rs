//! Follows the stream of one replica, and moves to another when it ends.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use hostlane_api::controller::{Assembler, Subscription};
use hostlane_model::view::Update;
use tokio::sync::mpsc;

use super::{Retry, Shared, replace_if_changed};

pub(super) async fn follow(shared: Arc<Shared>, updates: mpsc::Sender<Update>) {
    let mut retry = Retry::default();
    while let Err(error) = stream(&shared, &updates).await {
        if shared.client.send_replace(None).is_some() {
            retry = Retry::default();
        }
        retry.after("watch", error).await;
    }
}

/// Returns `Ok` once nobody wants updates any more.
async fn stream(shared: &Shared, updates: &mpsc::Sender<Update>) -> anyhow::Result<()> {
    let address = shared.next_address();
    let mut client = shared.connect_as_node(address).await?;
    let mut chunks = client.watch(Subscription {}).await?.into_inner();
    let mut assembler = Assembler::default();
    loop {
        let chunk = chunks.message().await?.context("the controller ended the stream")?;
        let Some((update, end)) = assembler.push(chunk)? else { continue };
        if update.snapshot {
            tracing::info!(%address, generation = update.generation, "synchronised with the controller");
            shared.client.send_replace(Some(client.clone()));
        } else {
            ensure!(shared.client.borrow().is_some(), "the stream did not begin with a snapshot");
            let observed = SystemTime::UNIX_EPOCH + Duration::from_micros(end.observed_at);
            shared.lag.observe(observed.elapsed().unwrap_or_default().as_secs_f64());
        }
        replace_if_changed(&shared.replicas, end.replica_addresses()?);
        let news = update.snapshot || !update.changes.is_empty();
        if news && updates.send(update).await.is_err() {
            return Ok(());
        }
    }
}
