//! The node's own state, and whether its kernel and runtime can run the lane.

use std::fs;
use std::ops::RangeInclusive;

use hostlane_model::report::{Check, Filter, NodeStatus, Outcome, Path};

use super::pods;
use super::router::Router;
use crate::lane::report::Report;
use crate::runtime::nri;
use crate::shaping::ShapingFault;
use crate::sysctl;

pub fn status(router: &Router) -> NodeStatus {
    let pods = pods::statuses(router, &Filter::default());
    let (Report { fault, peers, .. }, snapshot) = (router.lane_report(), router.snapshot());
    let unsynced =
        || snapshot.generation.is_none().then(|| "the router has not heard from the controller".into());
    let lane_fault = fault.or_else(unsynced).or_else(|| runtime_fault(router));
    NodeStatus {
        node: snapshot.node_name.clone(),
        version: env!("CARGO_PKG_VERSION").into(),
        overlay_ready: router.network.is_ready(),
        lane_fault,
        shortcut_ready: router.has_shortcut(),
        lsm: false,
        controller_connected: router.inputs.controller.connected(),
        generation: snapshot.generation,
        policy_age_seconds: router.inputs.controller.view_age().map(|age| age.as_secs()),
        policies: snapshot.view.policies.len(),
        pods: pods.len(),
        lane_pods: pods.values().filter(|pod| pod.path == Path::Lane).count(),
        peers,
    }
}

fn runtime_fault(router: &Router) -> Option<String> {
    let cause = match nri::awaited_pod(&router.snapshot()) {
        Some(pod) => format!("the router cannot register with the container runtime until {pod} has stopped"),
        None => "the container runtime's NRI socket does not answer".into(),
    };
    (!*router.has_nri.borrow()).then(|| format!("{cause}, so new containers get no shim"))
}

pub fn checks(router: &Router) -> Vec<Check> {
    let (status, lane) = (status(router), router.lane_report());
    let check = |name: &str, good: &str, severity, trouble: Option<&str>| Check {
        node: status.node.clone(),
        name: name.into(),
        outcome: if trouble.is_some() { severity } else { Outcome::Pass },
        detail: trouble.unwrap_or(good).into(),
    };
    let unless = |holds: bool, trouble| (!holds).then_some(trouble);
    let kernel =
        format!("Linux {}", fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default().trim());
    let no_btf = format!("{kernel} has no /sys/kernel/btf/vmlinux, which the guard needs");
    let has_btf = fs::exists("/sys/kernel/btf/vmlinux").unwrap_or(false);
    let clash = ephemeral_clash(&router.inputs.config.lane_ports);

    let mut checks = vec![
        check("kernel", &kernel, Outcome::Fail, unless(has_btf, &*no_btf)),
        check("guard", "loaded, and passed its self-test", Outcome::Fail, lane.fault.as_deref()),
    ];
    // Without a guard, none of these is tried.
    if router.lane().is_some() {
        let failure = lane.pods.values().find_map(|pod| pod.facts.setup_failure.as_ref());
        let unjoined = failure.map(|cause| format!("the lane is not set up for some pods: {cause}"));
        let obstacles =
            Vec::from_iter(lane.uplinks.iter().take(5).map(|(node, cause)| format!("{node}: {cause}")));
        let obstacles = (!obstacles.is_empty()).then(|| {
            format!("the overlay is used to {} node(s); {}", lane.uplinks.len(), obstacles.join("; "))
        });
        checks.extend([
            check("uplinks", "the lane has a way to every node", Outcome::Warn, obstacles.as_deref()),
            check("runtime", "registered as an NRI plugin", Outcome::Fail, runtime_fault(router).as_deref()),
            check("pods", "the lane is set up for every pod", Outcome::Warn, unjoined.as_deref()),
        ]);
    }
    let no_overlay = "the tunnel, routes or firewall could not be set up; the router's log says why";
    let age = status.policy_age_seconds.map_or("of unknown age".into(), |age| format!("up to {age} s old"));
    let no_controller = format!("not connected: the last policy holds, {age}, and new pods cannot start");
    let lost = router.lost.borrow().join(", ");
    let lost =
        (!lost.is_empty()).then(|| format!("these have lost their network, and must be deleted: {lost}"));
    let no_failsafe = router.network.failsafe_fault().map(|cause| {
        format!("pods would be unfiltered if the firewall were flushed, since the failsafe is off: {cause}")
    });
    let (limits_severity, unlimited) = match &*router.inputs.shaping.borrow() {
        Some(ShapingFault { cause, on_overlay: true }) => {
            (Outcome::Fail, Some(format!("bandwidth limits do not hold: {cause}")))
        }
        fault => (
            Outcome::Warn,
            fault.as_ref().map(|it| format!("limited pods stay on the overlay: {}", it.cause)),
        ),
    };
    let shortcut = match router.inputs.config.shortcut {
        true => "the overlay's established flows skip the node's network stack",
        false => "turned off",
    };
    let no_shortcut = router.network.shortcut.fault().map(|cause| format!("the overlay is slower: {cause}"));
    checks.extend([
        check("ports", "the lane's ports are clear of ephemeral ports", Outcome::Warn, clash.as_deref()),
        check(
            "overlay",
            "the tunnel, routes and firewall are set up",
            Outcome::Fail,
            unless(status.overlay_ready, no_overlay),
        ),
        check("shortcut", shortcut, Outcome::Warn, no_shortcut.as_deref()),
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

fn ephemeral_clash(lane_ports: &RangeInclusive<u16>) -> Option<String> {
    let (first, last) = sysctl::ephemeral_ports()?.into_inner();
    (first <= *lane_ports.end() && *lane_ports.start() <= last)
        .then(|| format!("net.ipv4.ip_local_port_range ({first}-{last}) overlaps the lane's ports"))
}
