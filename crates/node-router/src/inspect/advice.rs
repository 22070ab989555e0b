//! Tells the owner of a pod that should be on the lane, and is not, what to do about it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use hostlane_model::reason::Reason;

use crate::daemon::Router;

const INTERVAL: Duration = Duration::from_secs(2);
const ADVICE: &str = "The pod may take the lane, but its containers started without the shim: \
    restart the pod to move it off the overlay";

/// Raises an Event each time that a pod comes to need a restart.
pub async fn advise(router: Arc<Router>) {
    let mut advised = BTreeSet::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        let mut pods = router.lane().map(|lane| lane.pods()).unwrap_or_default();
        // A pod with no container yet has missed nothing.
        pods.retain(|_, pod| pod.held_back == Some(Reason::NotInjected) && !pod.injected.is_empty());
        let stranded: BTreeSet<_> = pods.into_keys().collect();
        let state = router.state.read();
        for pod in stranded.difference(&advised).filter_map(|id| state.sandboxes.get(id)?.pod.as_ref()) {
            router.uplink.event(pod, true, "RestartNeeded", ADVICE.into());
        }
        advised = stranded;
    }
}
