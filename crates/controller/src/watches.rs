//! Keeps the cluster in step with the API server.

use std::collections::HashMap;
use std::fmt::Debug;
use std::pin::pin;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use tokio::task::JoinSet;

use crate::cluster::Cluster;
use crate::cluster::input::Key;
use crate::events::Recorder;
use crate::hub::{Hub, SharedHub};
use crate::objects::{Allowances, Object};

/// Events that are already waiting go into one commit, up to this many. None is ever waited for.
const BATCH: usize = 256;
/// Policy is stale for as long as a watch is down, so retries stay frequent.
const RETRY_PAUSE: std::time::Duration = std::time::Duration::from_secs(1);

#[derive(Clone)]
pub struct Watches {
    pub client: Client,
    pub hub: SharedHub,
    pub allowances: Allowances,
    pub recorder: Recorder,
}

impl Watches {
    /// The tasks never end, unless by a bug.
    pub fn spawn(self, tasks: &mut JoinSet<()>) {
        tasks.spawn(self.clone().watch::<Node>());
        tasks.spawn(self.clone().watch::<Namespace>());
        tasks.spawn(self.clone().watch::<Pod>());
        tasks.spawn(self.clone().watch::<NetworkPolicy>());
        tasks.spawn(self.clone().watch::<Service>());
        tasks.spawn(self.watch::<EndpointSlice>());
    }

    async fn watch<K>(self)
    where
        K: Object + Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let events = watcher::watcher(Api::<K>::all(self.client), watcher::Config::default());
        let paced = events.filter_map(|event| async move {
            if let Err(error) = &event {
                tracing::warn!(kind = K::KIND, %error, "a watch failed; the last known state holds");
                tokio::time::sleep(RETRY_PAUSE).await;
            }
            event.ok()
        });
        let mut batches = pin!(paced.ready_chunks(BATCH));
        let mut intake = Intake::<K>::new(self.allowances);
        while let Some(batch) = batches.next().await {
            let mut hub = self.hub.lock();
            intake.take(batch, &mut hub);
            for complaint in hub.change(Cluster::take_complaints) {
                self.recorder.complain(complaint);
            }
        }
    }
}

/// Applies the events of one watch. A list takes effect only when it is whole, in one step.
pub struct Intake<K: Object> {
    allowances: Allowances,
    listed: HashMap<Key, K::Input>,
}

impl<K: Object> Intake<K> {
    pub fn new(allowances: Allowances) -> Self {
        Self { allowances, listed: HashMap::new() }
    }

    pub fn take(&mut self, events: impl IntoIterator<Item = Event<K>>, hub: &mut Hub) {
        let mut synced = false;
        hub.change(|cluster| {
            for event in events {
                match event {
                    Event::Apply(object) => object.apply(&self.allowances, cluster),
                    Event::Delete(object) => K::STORE(cluster, object.key(), None),
                    Event::Init => self.listed.clear(),
                    Event::InitApply(object) => {
                        let key = object.key();
                        self.listed.extend(object.reduce(&self.allowances).map(|input| (key, input)));
                    }
                    Event::InitDone => {
                        self.replace_all(cluster);
                        synced = true;
                    }
                }
            }
        });
        if synced {
            hub.mark_synced(K::WATCHED_AS);
        }
    }

    fn replace_all(&mut self, cluster: &mut Cluster) {
        tracing::info!(kind = K::KIND, count = self.listed.len(), "listed");
        for key in cluster.keys(K::WATCHED_AS) {
            if !self.listed.contains_key(&key) {
                K::STORE(cluster, key, None);
            }
        }
        for (key, input) in std::mem::take(&mut self.listed) {
            K::STORE(cluster, key, Some(input));
        }
    }
}
