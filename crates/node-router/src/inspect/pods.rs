//! Each pod's path, limits and usage.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::{fs, io};

use hostlane_kernel::netns;
use hostlane_model::reason::Reason;
use hostlane_model::report::{Filter, LaneUsage, PacketBytes, Path, PodStatus};
use hostlane_model::sandbox::{Sandbox, SandboxId};

use super::connections::lane_connections;
use super::programs;
use super::router::{Router, selected};

/// From memory, and so without the bytes of connections that are still open.
pub fn statuses(router: &Router, filter: &Filter) -> BTreeMap<SandboxId, PodStatus> {
    let mut reports = router.lane_report().pods;
    let (snapshot, shortcuts) = (router.snapshot(), router.network.shortcut.usages());
    let statuses = selected(&snapshot, filter).map(|(sandbox, pod)| {
        let known = snapshot.pod_of(sandbox);
        let mut status = PodStatus {
            namespace: pod.namespace.clone(),
            name: pod.name.clone(),
            node: snapshot.node_name.clone(),
            addresses: sandbox.addresses.iter().map(|own| own.0).collect(),
            path: Path::Overlay,
            reason: known.and_then(|pod| pod.ineligible).or(Some(Reason::NodeNotReady)),
            containers: BTreeMap::new(),
            advice: None,
            listeners: Vec::new(),
            policies: known.iter().flat_map(|pod| &pod.policies).map(ToString::to_string).collect(),
            limits: known.map(|pod| pod.limits).unwrap_or_default(),
            lane: LaneUsage::default(),
            shortcut: shortcuts.get(&sandbox.id()).copied().unwrap_or_default(),
            overlay: PacketBytes::default(),
            rdma: None,
        };
        if let Some(report) = reports.remove(&sandbox.id()) {
            (status.path, status.reason) = (Path::unless(report.ineligible), report.ineligible);
            (status.containers, status.listeners) = (report.facts.injected, report.listeners);
            status.limits.max_connections = Some(report.max_connections);
            status.lane = LaneUsage {
                open: report.usage.connections(),
                dialed: report.usage.dialed,
                accepted: report.usage.accepted,
                bytes_sent: report.usage.bytes_sent,
                bytes_received: report.usage.bytes_received,
            };
        }
        (sandbox.id(), status)
    });
    statuses.collect()
}

/// Blocks while the kernel lists sockets. A connection that closes meanwhile is missed, never counted twice.
pub fn with_live_bytes(router: &Router, filter: &Filter) -> io::Result<BTreeMap<SandboxId, PodStatus>> {
    let (mut pods, devices) = (statuses(router, filter), router.rdma.state.borrow().devices.clone());
    for (id, device) in devices {
        pods.entry(id).and_modify(|pod| pod.rdma = device.usage());
    }
    if pods.values().any(|pod| pod.lane.open > 0) {
        for socket in lane_connections()? {
            if let Some(pod) = pods.get_mut(&SandboxId(socket.tag.sandbox)) {
                pod.lane.bytes_sent += socket.bytes_sent;
                pod.lane.bytes_received += socket.bytes_received;
            }
        }
    }
    Ok(pods)
}

/// Also blocks while it looks at the pods' interfaces, and the programs that they run.
pub fn with_advice(router: &Router, filter: &Filter) -> io::Result<BTreeMap<SandboxId, PodStatus>> {
    let mut pods = with_live_bytes(router, filter)?;
    let reports = router.lane_report().pods;
    let candidates: Vec<_> = {
        let snapshot = router.snapshot();
        let candidate = |(sandbox, _): (&Arc<Sandbox>, _)| {
            let report = reports.get(&sandbox.id()).filter(|report| report.ineligible.is_none())?;
            let pod = snapshot.pod_of(sandbox)?;
            let remedy = match (&report.facts.launch_failure, pod.seccomp) {
                (Some(failure), _) => failure,
                _ if report.filters > 0 => return None,
                (None, true) => "restart the pod, on containerd 2.2 or later",
                // Over the shortcut it is nearly as fast, and connects sooner.
                (None, false) if router.has_shortcut() && !pod.limits.has_total_bandwidth() => return None,
                (None, false) => "annotate the pod hostlane.io/intercept=seccomp, and restart it",
            };
            Some((sandbox.clone(), format!("a Go or static program is on the overlay: {remedy}")))
        };
        selected(&snapshot, filter).filter_map(candidate).collect()
    };
    let mut bypassing = programs::running_in(candidates.iter().map(|(sandbox, _)| &**sandbox));
    bypassing.retain(|(_, program)| program.holds_a_socket && program.bypasses_libc());
    for (sandbox, advice) in candidates {
        let applies = bypassing.iter().any(|(id, _)| *id == sandbox.id());
        pods.entry(sandbox.id()).and_modify(|pod| pod.advice = applies.then_some(advice));
    }
    let snapshot = router.snapshot();
    for (id, pod) in &mut pods {
        pod.overlay = snapshot.sandboxes.get(id).and_then(|it| interface_bytes(it)).unwrap_or_default();
        if let (Some(_), open @ 1..) = (pod.reason, pod.lane.open) {
            pod.advice =
                Some(format!("{open} connection(s) are still on the lane, until they end or are drained"));
        }
    }
    Ok(pods)
}

pub fn interface_bytes(sandbox: &Sandbox) -> Option<PacketBytes> {
    let table =
        netns::run_in(&sandbox.netns, || fs::read_to_string("/proc/thread-self/net/dev")).flatten().ok()?;
    let row = table
        .lines()
        .find_map(|row| row.trim_start().strip_prefix(&*sandbox.interface)?.strip_prefix(':'))?;
    let cell = |index| row.split_whitespace().nth(index)?.parse().ok();
    Some(PacketBytes { bytes_received: cell(0)?, bytes_sent: cell(8)? })
}
