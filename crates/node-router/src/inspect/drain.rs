//! One round of a drain. The CLI sets the pace, so a drain stops when the CLI does.

use std::collections::HashMap;
use std::io;

use hostlane_model::report::{Draining, Filter};
use hostlane_model::sandbox::SandboxId;

use super::connections::lane_connections;
use super::router::{Router, selected};
use crate::enforce::lane_sockets::Cause;

pub fn round(router: &Router, pods: &Filter, mut most: usize) -> io::Result<Vec<Draining>> {
    let (snapshot, mut counts) = (router.snapshot(), HashMap::<_, usize>::new());
    lane_connections()?.iter().for_each(|it| *counts.entry(SandboxId(it.tag.sandbox)).or_default() += 1);
    let pods = selected(&snapshot, pods).map(|(sandbox, pod)| {
        let drained = snapshot.pod_of(sandbox).is_none_or(|pod| pod.ineligible.is_some());
        let open = counts.get(&sandbox.id()).copied().unwrap_or(0);
        let closed = if drained { open.min(most) } else { 0 };
        if closed > 0 {
            most -= closed;
            router.inputs.revoker.wake(Cause::Drain(sandbox.id(), open - closed));
        }
        Draining { namespace: pod.namespace.clone(), pod: pod.name.clone(), drained, open }
    });
    Ok(pods.collect())
}
