//! The node's own state, and whether its kernel and runtime can run the lane.

use std::fs;
use std::ops::RangeInclusive;

use hostlane_model::report::{Check, Filter, NodeStatus, Outcome, Path};

use super::pods;
use crate::daemon::Router;
use crate::lane::report::Health;
use crate::state::ShapingFault;

pub fn status(router: &Router) -> NodeStatus {
    let pods = pods::statuses(router, &Filter::default());
    let peers =
        router.lane().into_iter().flat_map(|lane| lane.peers()).filter_map(|(node, health)| match health {
            Health::Untested => None,
            Health::LeasedUntil(_) => Some((node, None)),
            Health::Failed(reason) => Some((node, Some(reason))),
        });
    let (peers, lane_fault) = (peers.collect(), lane_fault(router));
    let state = router.state.read();
    NodeStatus {
        node: state.node_name.clone(),
        version: env!("CARGO_PKG_VERSION").into(),
        overlay_ready: router.overlay.ready(),
        lane_fault,
        lsm: router.lane().is_some_and(|lane| lane.has_lsm()),
        controller_connected: router.uplink.connected(),
        generation: state.generation,
        policy_age_seconds: router.uplink.view_age().map(|age| age.as_secs()),
        policies: state.view.policies.len(),
        pods: pods.len(),
        lane_pods: pods.values().filter(|pod| pod.path == Path::Lane).count(),
        peers,
    }
}

fn guard_fault(router: &Router) -> Option<String> {
    router.lane().map_or_else(|| router.lane_failure.lock().clone(), |lane| lane.fault())
}

fn lane_fault(router: &Router) -> Option<String> {
    let unsynced = router.state.read().generation.is_none();
    guard_fault(router)
        .or_else(|| unsynced.then(|| "the router has not heard from the controller".into()))
        .or_else(|| runtime_fault(router))
}

fn runtime_fault(router: &Router) -> Option<String> {
    let cause = match crate::nri::awaited_pod(&router.state.read()) {
        Some(pod) => format!("the router cannot register with the container runtime until {pod} has stopped"),
        None => "the container runtime's NRI socket does not answer".into(),
    };
    (!router.has_nri()).then(|| format!("{cause}, so new containers get no shim"))
}

pub fn checks(router: &Router) -> Vec<Check> {
    let status = status(router);
    let check = |name: &str, good: &str, severity, trouble: Option<&str>| Check {
        node: status.node.clone(),
        name: name.into(),
        outcome: if trouble.is_some() { severity } else { Outcome::Pass },
        detail: trouble.unwrap_or(good).into(),
    };
    let unless = |holds: bool, trouble| (!holds).then_some(trouble);
    let kernel = format!("Linux {}", sysctl("kernel/osrelease"));
    let no_btf = format!("{kernel} has no /sys/kernel/btf/vmlinux, which the guard needs");
    let has_btf = fs::exists("/sys/kernel/btf/vmlinux").unwrap_or(false);
    let clash = ephemeral_clash(&sysctl("net/ipv4/ip_local_port_range"), &router.config.lane_ports);

    let mut checks = vec![
        check("kernel", &kernel, Outcome::Fail, unless(has_btf, &*no_btf)),
        check("guard", "loaded, and passed its self-test", Outcome::Fail, guard_fault(router).as_deref()),
    ];
    // Without a guard, none of these is tried.
    if let Some(lane) = router.lane() {
        let unjoined =
            lane.join_failure().map(|cause| format!("the lane is not set up for some pods: {cause}"));
        let no_lsm = "this kernel does not run BPF LSM programs, so pods can read the node's interfaces through a lane socket";
        checks.extend([
            check("lsm", "BPF LSM is in force", Outcome::Warn, unless(status.lsm, no_lsm)),
            check("runtime", "registered as an NRI plugin", Outcome::Fail, runtime_fault(router).as_deref()),
            check("pods", "the lane is set up for every pod", Outcome::Warn, unjoined.as_deref()),
        ]);
    }
    let no_overlay = "the tunnel, routes or firewall could not be set up; the router's log says why";
    let age = status.policy_age_seconds.map_or("of unknown age".into(), |age| format!("up to {age} s old"));
    let no_controller = format!("not connected: the last policy holds, {age}, and new pods cannot start");
    let lost = router.lost.lock().join(", ");
    let lost =
        (!lost.is_empty()).then(|| format!("these have lost their network, and must be deleted: {lost}"));
    let no_failsafe = router.overlay.failsafe_fault().map(|cause| {
        format!("pods would be unfiltered if the firewall were flushed, since the failsafe is off: {cause}")
    });
    let (limits_severity, unlimited) = match &router.state.read().shaping_fault {
        Some(ShapingFault { cause, on_overlay: true }) => {
            (Outcome::Fail, Some(format!("bandwidth limits do not hold: {cause}")))
        }
        fault => (
            Outcome::Warn,
            fault.as_ref().map(|it| format!("limited pods stay on the overlay: {}", it.cause)),
        ),
    };
    checks.extend([
        check("ports", "the lane's ports are clear of ephemeral ports", Outcome::Warn, clash.as_deref()),
        check(
            "overlay",
            "the tunnel, routes and firewall are set up",
            Outcome::Fail,
            unless(status.overlay_ready, no_overlay),
        ),
        check("controller", "connected", Outcome::Fail, unless(status.controller_connected, &no_controller)),
        check("links", "every pod has its link", Outcome::Fail, lost.as_deref()),
        check(
            "failsafe",
            "pods are cut off if the firewall is flushed",
            Outcome::Fail,
            no_failsafe.as_deref(),
        ),
        check("limits", "every limit holds on both paths", limits_severity, unlimited.as_deref()),
    ]);
    checks
}

fn sysctl(name: &str) -> String {
    fs::read_to_string(format!("/proc/sys/{name}")).unwrap_or_default().trim().into()
}

fn ephemeral_clash(range: &str, lane_ports: &RangeInclusive<u16>) -> Option<String> {
    let mut bounds = range.split_whitespace().map(|bound| bound.parse::<u16>().ok());
    let (first, last) = (bounds.next()??, bounds.next()??);
    (first <= *lane_ports.end() && *lane_ports.start() <= last)
        .then(|| format!("net.ipv4.ip_local_port_range ({first}-{last}) overlaps the lane's ports"))
}
