//! Kubernetes Events, which the controller raises on the router's behalf.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hostlane_api::controller::Event;
use hostlane_model::budget::Budget;
use hostlane_model::sandbox::PodRef;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::{CALL_TIMEOUT, Shared, present};

/// For each pod and reason, so that a noisy pod cannot drown the others.
const BUDGET: Budget = Budget::new(5, Duration::from_secs(30));
/// How many wait while the controller is away.
const QUEUE_LENGTH: usize = 256;

pub(super) struct Outbox {
    queue: mpsc::Sender<Event>,
    budgets: Mutex<HashMap<(String, String), Budget>>,
}

impl Outbox {
    pub fn new() -> (Self, mpsc::Receiver<Event>) {
        let (queue, queued) = mpsc::channel(QUEUE_LENGTH);
        (Self { queue, budgets: Mutex::default() }, queued)
    }

    pub fn push(&self, pod: &PodRef, warning: bool, reason: &str, message: String) {
        let now = Instant::now();
        let mut budgets = self.budgets.lock();
        budgets.retain(|_, budget| !budget.is_full(now));
        let event = Event { pod_uid: pod.uid.clone(), warning, reason: reason.into(), message };
        let allowed = budgets.entry((pod.uid.clone(), reason.into())).or_insert(BUDGET).spend(now);
        if !allowed || self.queue.try_send(event).is_err() {
            tracing::debug!(%pod, reason, "dropped an Event: too many");
        }
    }
}

pub(super) async fn deliver(shared: Arc<Shared>, mut queued: mpsc::Receiver<Event>) {
    while let Some(event) = queued.recv().await {
        let mut request = tonic::Request::new(event);
        request.set_timeout(CALL_TIMEOUT);
        if let Err(status) = present(&shared.client).await.raise(request).await {
            tracing::debug!(%status, "the controller did not raise an Event");
        }
    }
}
