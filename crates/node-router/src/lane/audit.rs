//! The task that counts what each pod holds of the lane, from the kernel's list of host sockets.

use std::collections::BTreeMap;
use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hostlane_ebpf::guard::records::{PROBE_SANDBOX, Role};
use hostlane_ebpf::guard::{self, Guard};
use hostlane_kernel::diag::SocketDiag;
use hostlane_kernel::host;
use hostlane_model::sandbox::SandboxId;
use tokio::task::block_in_place;

use super::handle::Lane;
use super::rules::{Fault, Holdings};
use crate::enforce::lane_sockets::is_stray;

/// Within these bounds, it takes a hundredth of a core.
const PAUSE: RangeInclusive<Duration> = Duration::from_secs(2)..=Duration::from_secs(5);

pub async fn run(lane: Lane, guard: Arc<Guard>) {
    let mut dialed = 0;
    loop {
        let began = Instant::now();
        let usages =
            Vec::from_iter(guard.usages.entries().filter(|(id, _)| *id != PROBE_SANDBOX).map(|(_, it)| it));
        let before = std::mem::replace(&mut dialed, usages.iter().map(|usage| usage.dialed).sum::<u64>());
        // Listing takes milliseconds, which a node that is not using the lane is spared.
        let is_idle = before == dialed && usages.iter().all(|usage| usage.connections() == 0);
        let counted = if is_idle { Ok(BTreeMap::new()) } else { block_in_place(count) };
        lane.tell(|state| {
            let failure = counted.map(|holdings| state.set_holdings(holdings)).err();
            state.set_fault(
                Fault::Audit,
                failure.map(|error| format!("host sockets cannot be counted: {error}")),
            );
        });
        tokio::time::sleep((100 * began.elapsed()).clamp(*PAUSE.start(), *PAUSE.end())).await;
    }
}

fn count() -> io::Result<BTreeMap<SandboxId, Holdings>> {
    let (mut diag, mut pods) =
        (SocketDiag::of_lane()?.ok_or(io::ErrorKind::NotFound)?, BTreeMap::<_, Holdings>::new());
    for socket in guard::lane_sockets(&host::pins(), &mut diag)? {
        let (pod, tag) = (pods.entry(SandboxId(socket.tag.sandbox)).or_default(), socket.tag);
        if is_stray(&socket) {
            pod.has_strays = true;
        } else if tag.role == Role::CLIENT {
            // What a pod accepts is charged to its own cgroup.
            pod.buffered += socket.buffered;
            pod.servers.insert(tag.peer_pod.with_port(tag.peer_pod_port));
        }
    }
    Ok(pods)
}
