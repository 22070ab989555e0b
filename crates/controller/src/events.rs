//! Raises Kubernetes Events, from a bounded queue and one at a time.

use std::hash::{DefaultHasher, Hash, Hasher};

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::sync::mpsc;

use crate::cluster::{Complaint, Subject};

const QUEUE_LENGTH: usize = 4096;
/// The API server's limits, in bytes.
const MAX_NOTE: usize = 1024;
const MAX_FIELD: usize = 128;

#[derive(Clone)]
pub struct Recorder(mpsc::Sender<Event>);

impl Recorder {
    /// What is recorded comes out of the receiver, for [`deliver`].
    pub fn new() -> (Self, mpsc::Receiver<Event>) {
        let (queue, queued) = mpsc::channel(QUEUE_LENGTH);
        (Self(queue), queued)
    }

    /// Every replica makes the same complaint under the same name, so that one Event results.
    pub fn complain(&self, complaint: Complaint) {
        let mut hasher = DefaultHasher::new();
        complaint.hash(&mut hasher);
        let mut event = event(complaint.subject, "controller", true, "InvalidAnnotation", &complaint.message);
        event.metadata.name = Some(format!("hostlane.{:016x}", hasher.finish()));
        self.push(event);
    }

    pub fn relay(&self, node: &str, subject: Subject, warning: bool, reason: &str, message: &str) {
        let mut event = event(subject, node, warning, reason, message);
        event.metadata.generate_name = Some("hostlane-".into());
        self.push(event);
    }

    fn push(&self, event: Event) {
        if self.0.try_send(event).is_err() {
            tracing::debug!("dropped an Event: the queue is full");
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
pub(crate) fn is_conflict(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.code == 409)
}

fn event(subject: Subject, instance: &str, warning: bool, reason: &str, message: &str) -> Event {
    let (kind, namespace, name, uid) = match subject {
        Subject::Pod { key, uid } => ("Pod", key.namespace, key.name, uid),
        // Filed inside the namespace, where its users look.
        Subject::Namespace { name, uid } => ("Namespace", name.clone(), name, uid),
    };
    let clip = |text: &str, limit| Some(text[..text.floor_char_boundary(limit)].to_owned());
    Event {
        metadata: ObjectMeta { namespace: Some(namespace.clone()), ..ObjectMeta::default() },
        regarding: Some(ObjectReference {
            api_version: Some("v1".into()),
            kind: Some(kind.into()),
            namespace: Some(namespace),
            name: Some(name),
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
