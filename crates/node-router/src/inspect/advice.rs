//! Tells the owner of a pod that should be on the lane, and is not, what to do about it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use hostlane_model::reason::Reason;

use super::router::Router;
use crate::lane::report::PodReport;

const INTERVAL: Duration = Duration::from_secs(5);
const RESTART: &str = "The pod may take the lane, but its containers started without the shim: \
    restart the pod to move it off the overlay";
const DEBUGGED: &str = "New connections take the overlay for as long as a container with power over the pod's \
    network runs in it";
const LIMITED: &str = "In add-on mode hostlane enforces no bandwidth limit and sets no DSCP. The pod stays off the \
    lane, so that any limit of the base plugin's holds";

/// Raises an Event each time that a pod comes to need one.
pub async fn advise(router: Arc<Router>) {
    let mut advised = BTreeSet::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        let pods = tokio::task::block_in_place(|| router.lane_report().pods);
        let due = BTreeSet::from_iter(
            pods.iter().filter_map(|(id, pod)| Some((*id, event_for(pod, router.inputs.config.is_addon())?))),
        );
        let snapshot = router.snapshot();
        for (id, (reason, message)) in due.difference(&advised) {
            if let Some(pod) = snapshot.sandboxes.get(id).and_then(|it| it.pod.as_ref()) {
                router.inputs.controller.event(pod, true, reason, (*message).into());
            }
        }
        advised = due;
    }
}

fn event_for(pod: &PodReport, is_addon: bool) -> Option<(&'static str, &'static str)> {
    match pod.ineligible? {
        // A pod with no container yet has missed nothing.
        Reason::NotInjected if !pod.facts.injected.is_empty() => Some(("RestartNeeded", RESTART)),
        Reason::Privileged if pod.facts.injected.values().any(|it| *it) => Some(("LaneLeft", DEBUGGED)),
        Reason::Limit if is_addon => Some(("LimitNotEnforced", LIMITED)),
        _ => None,
    }
}
