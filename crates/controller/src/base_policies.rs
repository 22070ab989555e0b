//! In add-on mode, watches the base plugin's own kinds of policy. Only that one has changed matters, not how.

use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::TryStreamExt;
use futures::future::join_all;
use kube::api::{DynamicObject, ListParams, WatchEvent, WatchParams};
use kube::{Api, Client, discovery};

use crate::cluster::Cluster;
use crate::hub::SharedHub;

/// Most kinds belong to plugins that the cluster does not run, but one may be installed at any time.
const RETRY_PAUSE: Duration = Duration::from_secs(5);
const WATCH_SECONDS: u32 = 15;

/// Each kind is `PLURAL.GROUP`. Never returns.
pub async fn watch(client: Client, hub: SharedHub, kinds: Vec<String>) {
    let keep = async |kind: &String| {
        let mut last_cause = String::new();
        loop {
            if let Err(error) = follow(&client, &hub, kind).await
                && std::mem::replace(&mut last_cause, format!("{error:#}")) != last_cause
            {
                tracing::warn!(kind, cause = last_cause, "only the regular probes will notice its changes");
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    };
    join_all(kinds.iter().map(keep)).await;
    std::future::pending().await
}

/// Returns at once if the cluster has no such kind.
async fn follow(client: &Client, hub: &SharedHub, kind: &str) -> anyhow::Result<()> {
    let (plural, group) = kind.split_once('.').context("it is not PLURAL.GROUP")?;
    let resources = match discovery::group(client, group).await {
        Err(kube::Error::Discovery(_)) => return Ok(()),
        found => found?.resources_by_stability(),
    };
    let Some((resource, _)) = resources.iter().find(|(it, _)| it.plural == plural) else { return Ok(()) };
    let api = Api::<DynamicObject>::all_with(client.clone(), resource);
    let listed = api.list_metadata(&ListParams::default().limit(1)).await?;
    let mut version = listed.metadata.resource_version.unwrap_or_default();
    hub.lock().change(Cluster::doubt_base);
    loop {
        let mut events =
            pin!(api.watch_metadata(&WatchParams::default().timeout(WATCH_SECONDS), &version).await?);
        while let Some(event) = events.try_next().await? {
            version = match event {
                WatchEvent::Added(it) | WatchEvent::Modified(it) | WatchEvent::Deleted(it) => {
                    hub.lock().change(Cluster::doubt_base);
                    it.metadata.resource_version.unwrap_or_default()
                }
                WatchEvent::Bookmark(it) => it.metadata.resource_version,
                WatchEvent::Error(status) => bail!("the watch ended: {}", status.message),
            };
        }
    }
}
