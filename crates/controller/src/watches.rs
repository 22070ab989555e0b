//! Keeps the cluster in step with the API server.
//!
//! kube's own watcher does not say when a quiet watch was last known to work, which [`Freshness`] needs,
//! and it gives up a whole list for one object that it cannot decode.

use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::Context;
use futures::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, Stream, StreamExt, stream};
use kube::Client;
use kube::api::{ListParams, Request, WatchParams};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout, timeout_at};

use crate::cluster::Cluster;
use crate::events::Recorder;
use crate::freshness::Freshness;
use crate::hub::SharedHub;
use crate::objects::{
    Allowances, ClusterNetworkPolicy, EndpointSlice, Namespace, NetworkPolicy, Node, Object, Pod, Reading,
    Service,
};

/// Events that are already waiting go into one commit, up to this many. None is ever waited for.
const BATCH: usize = 256;
const PAGE: u32 = 500;
/// The API server ends each watch after this time. One that outlasts it by [`ANSWER_TIMEOUT`] is dead.
const WATCH_TIME: Duration = Duration::from_secs(15);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(4);
/// A new watch first brings what was missed, or says that it cannot. It has done so once it is this quiet.
const CATCH_UP_PAUSE: Duration = Duration::from_millis(50);
/// One that is never quiet counts as caught up after this long.
const CATCH_UP_TIME: Duration = Duration::from_millis(500);
/// Policy is stale for as long as a watch is down, so retries stay frequent.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Watches {
    pub client: Client,
    pub hub: SharedHub,
    pub allowances: Allowances,
    pub recorder: Recorder,
    /// Custom kinds of policy are then the base's to enforce.
    pub is_addon: bool,
}

#[derive(Deserialize)]
struct Page {
    metadata: PageMetadata,
    items: Option<Vec<Box<RawValue>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PageMetadata {
    resource_version: String,
    r#continue: Option<String>,
}

#[derive(Deserialize)]
struct Event {
    r#type: String,
    object: Box<RawValue>,
}

/// The API server cannot resume from a watch's version, so only a new list can catch up.
#[derive(Debug, thiserror::Error)]
#[error("the watch cannot be resumed: {0}")]
struct Expired(String);

impl Watches {
    /// The tasks never end, unless by a bug.
    pub fn spawn(self, tasks: &mut JoinSet<()>) {
        tasks.spawn(self.clone().follow::<Node>());
        tasks.spawn(self.clone().follow::<Namespace>());
        tasks.spawn(self.clone().follow::<Pod>());
        tasks.spawn(self.clone().follow::<NetworkPolicy>());
        tasks.spawn(self.clone().follow::<ClusterNetworkPolicy>());
        tasks.spawn(self.clone().follow::<Service>());
        tasks.spawn(self.clone().follow::<EndpointSlice>());
        tasks.spawn(async move {
            loop {
                sleep(TICK).await;
                self.hub.lock().tick(Instant::now());
            }
        });
    }

    async fn follow<K: Object>(self) {
        let (freshness, mut version) = (self.hub.lock().freshness().clone(), None);
        loop {
            let outcome = match &mut version {
                None => self.begin::<K>(&freshness).await.map(|listed| version = listed),
                Some(version) => self.watch::<K>(version, &freshness).await,
            };
            if let Err(error) = outcome {
                let (kind, cause) = (K::KIND, format!("{error:#}"));
                tracing::warn!(?kind, cause, "a watch failed; the last known state holds");
                version.take_if(|_| error.is::<Expired>());
                sleep(RETRY_PAUSE).await;
            }
        }
    }

    /// The version to watch from. If the cluster lacks the kind, there is none, and it is soon time to look again.
    async fn begin<K: Object>(&self, freshness: &Freshness) -> anyhow::Result<Option<String>> {
        let (mut demands, began) = (freshness.demands(), Instant::now());
        if !(K::IS_CUSTOM && self.is_addon) {
            // An API server that has yet to load its CRDs answers 503, never 404.
            let is_absent = |it: &kube::Error| matches!(it, kube::Error::Api(status) if status.code == 404);
            match self.list::<K>().await {
                Err(error) if K::IS_CUSTOM && error.downcast_ref().is_some_and(is_absent) => {}
                listed => return listed.map(Some),
            }
        }
        self.commit(|cluster| Reading::<K>::replace_all(Vec::new(), cluster));
        freshness.confirm(K::KIND, began);
        let _ = timeout(RETRY_PAUSE, demands.changed()).await;
        Ok(None)
    }

    /// A list takes effect only when it is whole, in one step. Returns its version.
    async fn list<K: Object>(&self) -> anyhow::Result<String> {
        let (mut listed, mut params) = (Vec::new(), ListParams::default().limit(PAGE));
        loop {
            let mut body = Vec::new();
            let response = self.client.request_stream(Request::new(K::PATH).list(&params)?).await?;
            pin!(response).read_to_end(&mut body).await?;
            let Page { metadata, items } = serde_json::from_str(&String::from_utf8_lossy(&body))?;
            for item in items.iter().flatten() {
                listed.push(Reading::<K>::of(item.get(), &self.allowances)?);
            }
            params.continue_token = metadata.r#continue.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                tracing::info!(kind = ?K::KIND, count = listed.len(), "listed");
                self.commit(|cluster| Reading::replace_all(listed, cluster));
                return Ok(metadata.resource_version);
            }
        }
    }

    /// Follows one watch until it ends, or until a router asks for proof that it works.
    async fn watch<K: Object>(&self, version: &mut String, freshness: &Freshness) -> anyhow::Result<()> {
        let (mut demands, began) = (freshness.demands(), Instant::now());
        let params = WatchParams::default().timeout(WATCH_TIME.as_secs() as u32);
        let request = self.client.request_stream(Request::new(K::PATH).watch(&params, version)?);
        let response = match timeout(ANSWER_TIMEOUT, request).await.context("no answer")? {
            Err(kube::Error::Api(status)) if [404, 410, 504].contains(&status.code) => {
                return Err(Expired(status.message).into());
            }
            response => response?,
        };
        let mut batches = pin!(events(response).ready_chunks(BATCH));
        let (answered, deadline) = (Instant::now(), began + WATCH_TIME + ANSWER_TIMEOUT);
        let mut caught_up = false;
        loop {
            tokio::select! {
                biased;
                _ = demands.changed(), if caught_up => return Ok(()),
                batch = timeout_at(deadline.into(), batches.next()) => {
                    let Some(batch) = batch.context("the API server fell silent")? else {
                        anyhow::ensure!(caught_up, "the API server ended it at once");
                        return Ok(());
                    };
                    self.take::<K>(batch, version)?;
                    if caught_up || answered.elapsed() < CATCH_UP_TIME {
                        continue;
                    }
                }
                () = sleep(CATCH_UP_PAUSE), if !caught_up => {}
            }
            caught_up = true;
            freshness.confirm(K::KIND, began);
        }
    }

    /// All or nothing: after an error, the next watch brings the whole batch again.
    fn take<K: Object>(&self, batch: Vec<anyhow::Result<Event>>, version: &mut String) -> anyhow::Result<()> {
        let (mut readings, mut reached) = (Vec::new(), version.clone());
        for event in batch {
            let Event { r#type, object } = event?;
            let reading = match r#type.as_str() {
                "ADDED" | "MODIFIED" => Reading::<K>::of(object.get(), &self.allowances)?,
                "DELETED" | "BOOKMARK" => Reading::deletion(object.get())?,
                _ => return Err(Expired(object.to_string()).into()),
            };
            reached.clone_from(&reading.identity.resource_version);
            readings.extend((r#type != "BOOKMARK").then_some(reading));
        }
        self.commit(|cluster| readings.into_iter().for_each(|reading| reading.apply(cluster)));
        *version = reached;
        Ok(())
    }

    fn commit(&self, change: impl FnOnce(&mut Cluster)) {
        let mut hub = self.hub.lock();
        hub.change(change);
        hub.change(Cluster::take_warnings).into_iter().for_each(|it| self.recorder.warn(it));
    }
}

/// One to a line. A field that the API server passes through, such as `managedFields`, may not be UTF-8.
fn events(response: impl AsyncBufRead) -> impl Stream<Item = anyhow::Result<Event>> {
    stream::try_unfold(Box::pin(response), |mut response| async move {
        let mut line = Vec::new();
        if response.read_until(b'\n', &mut line).await? == 0 {
            return Ok(None);
        }
        Ok(Some((serde_json::from_str(&String::from_utf8_lossy(&line))?, response)))
    })
}
