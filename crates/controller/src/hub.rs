//! The cluster and its subscribers. What many routers need is encoded once, and shared by their queues.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hostlane_api::controller::{self as api, Chunk, End, Part};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::cluster::input::Key;
use crate::cluster::{Cluster, Commit, Report, Topic};
use crate::freshness::Freshness;

/// A router that is this many updates behind is cut off, and starts again from a snapshot.
pub const QUEUE_LENGTH: usize = 1024;

/// A replica that has not heard from the API server for this long sends its routers elsewhere.
pub const MAX_AGE: Duration = Duration::from_secs(30);

/// Never held across an await.
pub type SharedHub = Arc<Mutex<Hub>>;

/// One router's updates, each as its chunks.
pub type Feed = mpsc::Receiver<Vec<Chunk>>;

/// Tells a node's current stream from an earlier one that has yet to notice its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamId(u64);

#[derive(Debug)]
pub struct Hub {
    cluster: Cluster,
    freshness: Freshness,
    /// When [`Hub::tick`] last ran. The view's age is judged as of then.
    ticked: Instant,
    generation: u64,
    feeds: HashMap<String, (StreamId, mpsc::Sender<Vec<Chunk>>)>,
    reporters: HashMap<String, StreamId>,
    last_stream: u64,
    encoded: HashMap<Topic, Vec<Part>>,
    /// The controller's own Service, and the port of its replicas.
    service: (Key, u16),
    replicas: BTreeSet<SocketAddr>,
    overruns: u64,
}

impl Hub {
    pub fn new(cluster: Cluster, service: Key, port: u16) -> Self {
        Self {
            cluster,
            freshness: Freshness::default(),
            ticked: Instant::now(),
            generation: 0,
            feeds: HashMap::new(),
            reporters: HashMap::new(),
            last_stream: 0,
            encoded: HashMap::new(),
            service: (service, port),
            replicas: BTreeSet::new(),
            overruns: 0,
        }
    }

    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// Changes the cluster, and sends routers the effect as one step.
    pub fn change<T>(&mut self, change: impl FnOnce(&mut Cluster) -> T) -> T {
        let observed_at = SystemTime::now();
        let outcome = change(&mut self.cluster);
        let commit = self.cluster.commit();
        self.deliver(commit, observed_at);
        outcome
    }

    pub fn freshness(&self) -> &Freshness {
        &self.freshness
    }

    /// Tells every router how old its view is, or lets them all go if it is too old.
    pub fn tick(&mut self, now: Instant) {
        self.ticked = now;
        if let Err(cause) = self.readiness() {
            for (node, _) in std::mem::take(&mut self.feeds) {
                tracing::warn!(node, cause, "a router must find another replica");
                self.cluster.unsubscribe(&node);
            }
        }
        self.cluster.announce_keys(|node| self.reporters.contains_key(node));
        let mut commit = self.cluster.commit();
        self.include_everyone(&mut commit);
        self.deliver(commit, SystemTime::now());
    }

    /// A view that is old, or lacks any kind of object, would open up what policy closes.
    pub fn readiness(&self) -> Result<(), String> {
        let as_of = self.freshness.as_of();
        let as_of = as_of.map_err(|kind| format!("the controller has not yet listed every {kind:?}"))?;
        match self.ticked.saturating_duration_since(as_of) {
            age if age > MAX_AGE => {
                Err(format!("the controller has not heard from the API server for {} s", age.as_secs()))
            }
            _ => Ok(()),
        }
    }

    /// Ends the node's earlier feed, if it has one.
    pub fn subscribe(&mut self, node: &str) -> Result<(StreamId, Feed), String> {
        self.readiness()?;
        let (id, (sender, feed)) = (self.next_stream(), mpsc::channel(QUEUE_LENGTH));
        self.feeds.insert(node.into(), (id, sender));
        self.change(|cluster| cluster.subscribe(node));
        Ok((id, feed))
    }

    pub fn unsubscribe(&mut self, node: &str, id: StreamId) {
        if self.feeds.get(node).is_some_and(|(current, _)| *current == id) {
            self.feeds.remove(node);
            self.cluster.unsubscribe(node);
        }
    }

    /// From now on, only this stream speaks for the node.
    pub fn open_reports(&mut self, node: &str) -> StreamId {
        let id = self.next_stream();
        self.reporters.insert(node.into(), id);
        id
    }

    /// Takes a report, or with `None` the end of the stream. False if the stream was superseded.
    pub fn report(&mut self, node: &str, id: StreamId, report: Option<Report>) -> bool {
        if self.reporters.get(node) != Some(&id) {
            return false;
        }
        if report.is_none() {
            self.reporters.remove(node);
        }
        self.change(|cluster| cluster.set_report(node, report));
        true
    }

    pub fn hears_from(&self, node: &str) -> bool {
        self.reporters.contains_key(node)
    }

    pub fn subscribers(&self) -> usize {
        self.feeds.len()
    }

    /// How often a router has been cut off for falling behind.
    pub fn overruns(&self) -> u64 {
        self.overruns
    }

    fn next_stream(&mut self) -> StreamId {
        self.last_stream += 1;
        StreamId(self.last_stream)
    }

    fn include_everyone(&self, commit: &mut Commit) {
        for node in self.feeds.keys() {
            commit.deliveries.entry(node.as_str().into()).or_default();
        }
    }

    fn deliver(&mut self, mut commit: Commit, observed_at: SystemTime) {
        for topic in commit.news.iter().map(|(topic, _)| topic).chain(&commit.abandoned) {
            self.encoded.remove(topic);
        }
        let replicas = self.cluster.endpoints_of(&self.service.0, self.service.1);
        if replicas != self.replicas {
            self.replicas = replicas;
            self.include_everyone(&mut commit);
        }
        if commit.deliveries.is_empty() {
            return;
        }
        self.generation += 1;
        let since_1970 = observed_at.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let end = End {
            generation: self.generation,
            snapshot: false,
            observed_at: since_1970.as_micros() as u64,
            replicas: self.replicas.iter().map(|&replica| replica.into()).collect(),
            age_millis: self.freshness.as_of().map_or(0, |as_of| as_of.elapsed().as_millis() as u64),
        };
        let mut news = vec![None; commit.news.len()];
        for (node, delivery) in commit.deliveries {
            let mut parts = api::parts(&delivery.own);
            for topic in delivery.whole {
                let encode = |topic: &Topic| api::parts(&self.cluster.contents(topic));
                parts.extend_from_slice(self.encoded.entry(topic).or_insert_with_key(encode));
            }
            for index in delivery.news {
                parts.extend_from_slice(news[index].get_or_insert_with(|| api::parts(&commit.news[index].1)));
            }
            self.send(&node, api::chunks(parts, End { snapshot: delivery.snapshot, ..end.clone() }));
        }
    }

    fn send(&mut self, node: &str, update: Vec<Chunk>) {
        let Some((id, feed)) = self.feeds.get(node) else { return };
        let Err(error) = feed.try_send(update) else { return };
        if matches!(error, mpsc::error::TrySendError::Full(_)) {
            tracing::warn!(node, "a router fell behind, and must start again from a snapshot");
            self.overruns += 1;
        }
        self.unsubscribe(node, *id);
    }
}
