//! Tells the owner of a pod that should be on the lane, and is not, what to do about it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use hostlane_model::reason::Reason;

use super::router::Router;

const INTERVAL: Duration = Duration::from_secs(5);
const ADVICE: &str = "The pod may take the lane, but its containers started without the shim: \
    restart the pod to move it off the overlay";

/// Raises an Event each time that a pod comes to need a restart.
pub async fn advise(router: Arc<Router>) {
    let mut advised = BTreeSet::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        let mut pods = tokio::task::block_in_place(|| router.lane_report().pods);
        // A pod with no container yet has missed nothing.
        pods.retain(|_, pod| pod.ineligible == Some(Reason::NotInjected) && !pod.facts.injected.is_empty());
        let stranded: BTreeSet<_> = pods.into_keys().collect();
        let snapshot = router.snapshot();
        for pod in stranded.difference(&advised).filter_map(|id| snapshot.sandboxes.get(id)?.pod.as_ref()) {
            router.inputs.controller.event(pod, true, "RestartNeeded", ADVICE.into());
        }
        advised = stranded;
    }
}
