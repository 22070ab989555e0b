//! Raises Kubernetes Events, from a bounded queue and one at a time.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use hostlane_model::budget::Budget;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::sync::mpsc;

use crate::budgets::Budgets;
use crate::cluster::{Kind, Subject, Warning};

const QUEUE_LENGTH: usize = 4096;
/// So that one namespace cannot fill the queue.
const EVENTS_PER_NAMESPACE: Budget = Budget::new(200, Duration::from_millis(200));
/// The API server's limits, in bytes.
const MAX_NOTE: usize = 1024;
const MAX_FIELD: usize = 128;

#[derive(Clone)]
pub struct Recorder {
    queue: mpsc::Sender<Event>,
    budgets: Arc<Budgets<Option<String>>>,
}

impl Recorder {
    /// What is recorded comes out of the receiver, for [`deliver`].
    pub fn new() -> (Self, mpsc::Receiver<Event>) {
        let (queue, queued) = mpsc::channel(QUEUE_LENGTH);
        (Self { queue, budgets: Arc::default() }, queued)
    }

    /// Every replica makes the same warning under the same name, so that one Event results.
    pub fn warn(&self, warning: Warning) {
        let mut hasher = DefaultHasher::new();
        warning.hash(&mut hasher);
        let mut event = event(warning.subject, "controller", true, warning.reason, &warning.message);
        event.metadata.name = Some(format!("hostlane.{:016x}", hasher.finish()));
        self.push(event);
    }

    pub fn relay(&self, node: &str, subject: Subject, warning: bool, reason: &str, message: &str) {
        let mut event = event(subject, node, warning, reason, message);
        event.metadata.generate_name = Some("hostlane-".into());
        self.push(event);
    }

    fn push(&self, event: Event) {
        let allowed = self.budgets.spend(event.metadata.namespace.clone(), EVENTS_PER_NAMESPACE);
        if !allowed || self.queue.try_send(event).is_err() {
            tracing::debug!("dropped an Event: too many");
        }
    }
}

pub async fn deliver(client: Client, mut queued: mpsc::Receiver<Event>) {
    while let Some(event) = queued.recv().await {
        let events = Api::namespaced(client.clone(), event.metadata.namespace.as_deref().unwrap_or_default());
        match events.create(&PostParams::default(), &event).await {
            Err(error) if !is_conflict(&error) => tracing::warn!(%error, "could not raise an Event"),
            _ => {}
        }
    }
}

/// Whether a write lost to another replica's.
fn is_conflict(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == 409)
}

fn event(subject: Subject, instance: &str, warning: bool, reason: &str, message: &str) -> Event {
    let Subject { kind, key, uid } = subject;
    let namespace = match kind {
        Kind::Node | Kind::ClusterNetworkPolicy => None,
        // Filed inside the namespace, where its users look.
        Kind::Namespace => Some(key.name.clone()),
        _ => Some(key.namespace),
    };
    let clip = |text: &str, limit| Some(text[..text.floor_char_boundary(limit)].to_owned());
    Event {
        metadata: ObjectMeta {
            namespace: namespace.clone().or(Some("default".into())),
            ..ObjectMeta::default()
        },
        regarding: Some(ObjectReference {
            api_version: Some(kind.api_version().into()),
            kind: Some(format!("{kind:?}")),
            namespace,
            name: Some(key.name),
            uid: Some(uid),
            ..ObjectReference::default()
        }),
        event_time: Some(MicroTime(Timestamp::now())),
        type_: Some(if warning { "Warning" } else { "Normal" }.into()),
        action: Some("Networking".into()),
        reason: clip(reason, MAX_FIELD),
        note: clip(message, MAX_NOTE),
        reporting_controller: Some("hostlane.io/hostlane".into()),
        reporting_instance: clip(instance, MAX_FIELD),
        ..Event::default()
    }
}
