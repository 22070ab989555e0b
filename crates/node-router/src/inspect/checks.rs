//! Whether the node can run the lane, and whether traffic flows between it and its neighbours.

use std::fs;
use std::ops::RangeInclusive;

use hostlane_kernel::host;
use hostlane_model::reason::Reason;
use hostlane_model::report::{Check, NodeStatus, Outcome, Tunnel};

use super::node::{free_addresses, runtime_fault, status};
use super::router::Router;
use crate::config::Config;
use crate::shaping::ShapingFault;
use crate::{platform, sysctl};

/// Kubernetes' default. No API tells of another.
const NODE_PORTS: RangeInclusive<u16> = 30_000..=32_767;
const NODES_NAMED: usize = 5;
const OF_THE_OVERLAY: [&str; 8] =
    ["overlay", "tunnel", "forwarding", "addresses", "shortcut", "links", "failsafe", "limits"];

pub fn all(router: &Router) -> Vec<Check> {
    let (status, lane) = (status(router), router.lane_report());
    let check = |name: &str, good: &str, severity, trouble: Option<&str>| {
        Check::new(&status.node, name, good, severity, trouble)
    };
    let unless = |holds: bool, trouble| (!holds).then_some(trouble);
    let kernel =
        format!("Linux {}", fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default().trim());
    let config = &router.inputs.config;
    let (clash_severity, clash) =
        port_clash(&config.lane_ports).map_or((Outcome::Pass, None), |it| (it.0, Some(it.1)));

    let mut checks = vec![
        check("kernel", &kernel, Outcome::Fail, platform::kernel(host::ROOT.as_ref()).as_deref()),
        check("guard", "loaded, and passed its self-test", Outcome::Fail, lane.fault.as_deref()),
    ];
    // Without a guard, none of these is tried.
    if router.lane().is_some() {
        let failure = lane.pods.values().find_map(|pod| pod.facts.setup_failure.as_ref());
        let unjoined = failure.map(|cause| format!("the lane is not set up for some pods: {cause}"));
        let obstacles = Vec::from_iter(
            lane.uplinks.iter().take(NODES_NAMED).map(|(node, cause)| format!("{node}: {cause}")),
        );
        let obstacles = (!obstacles.is_empty()).then(|| {
            format!("the overlay is used to {} node(s); {}", lane.uplinks.len(), obstacles.join("; "))
        });
        checks.extend([
            check("uplinks", "the lane has a way to every node", Outcome::Warn, obstacles.as_deref()),
            check(
                "peers",
                "the lane's probes of other nodes pass",
                Outcome::Fail,
                peer_fault(&status, config).as_deref(),
            ),
            check("runtime", "registered as an NRI plugin", Outcome::Fail, runtime_fault(router).as_deref()),
            check("pods", "the lane is set up for every pod", Outcome::Warn, unjoined.as_deref()),
        ]);
    }
    let age = status.policy_age_seconds.map_or("of unknown age".into(), |age| format!("up to {age} s old"));
    let new_pods = if status.addon { "get no shim" } else { "cannot start" };
    let no_controller = format!("not connected: the last policy holds, {age}, and new pods {new_pods}");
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
        check(
            "ports",
            "the lane's ports are clear of NodePorts and ephemeral ports",
            clash_severity,
            clash.as_deref(),
        ),
        check(
            "overlay",
            "the tunnel, routes and firewall are set up",
            Outcome::Fail,
            router.network.fault().as_deref(),
        ),
        check(
            "tunnel",
            "the node's neighbours answer through it, at the full MTU",
            Outcome::Fail,
            tunnel_fault(&status, router).as_deref(),
        ),
        check(
            "forwarding",
            "iptables-legacy drops no pod's packets",
            Outcome::Fail,
            forwarding_fault(router).as_deref(),
        ),
        check(
            "addresses",
            "the podCIDR has room for another pod",
            Outcome::Fail,
            unless(free_addresses(router) != Some(0), "the podCIDR is used up"),
        ),
        check(
            "rollout",
            "all that worked before this revision still does",
            Outcome::Fail,
            router.halt().as_deref(),
        ),
        check("shortcut", shortcut, Outcome::Warn, no_shortcut.as_deref()),
        check("controller", "connected", Outcome::Fail, unless(status.controller_connected, &no_controller)),
        check(
            "links",
            "every pod has its link, and an address in the podCIDR",
            Outcome::Fail,
            lost.as_deref(),
        ),
        check(
            "failsafe",
            "pods are cut off if the firewall is flushed",
            Outcome::Fail,
            no_failsafe.as_deref(),
        ),
        check("limits", "every limit holds on both paths", limits_severity, unlimited.as_deref()),
    ]);
    if let Some(encryption) = &status.encryption {
        let named = |nodes: &[String], trouble| {
            let names = listed(nodes.iter().cloned())?;
            Some(format!("{trouble} {} node(s): {names}", nodes.len()))
        };
        let dropped = encryption.public_key.is_none().then(|| "the node has no WireGuard device".into());
        let dropped =
            dropped.or_else(|| named(&encryption.without_key, "packets are dropped, for want of a key, to"));
        let severity = if dropped.is_some() { Outcome::Fail } else { Outcome::Warn };
        let trouble = dropped.or_else(|| named(&encryption.in_clear, "packets go in clear to"));
        checks.push(check(
            "encryption",
            "pods' traffic to every node goes through WireGuard",
            severity,
            trouble.as_deref(),
        ));
    }
    checks.extend(rdma(router, &status.node));
    if status.addon {
        checks.retain(|it| !OF_THE_OVERLAY.contains(&&*it.name));
        let limited = lane.pods.values().filter(|pod| pod.ineligible == Some(Reason::Limit)).count();
        let limited =
            (limited > 0).then(|| format!("{limited} pod(s) have a limit, which only the base can enforce"));
        checks.push(check(
            "base",
            "another plugin provides addresses, routes and policy",
            Outcome::Warn,
            limited.as_deref(),
        ));
    }
    checks
}

fn rdma(router: &Router, node: &str) -> Option<Check> {
    let (state, snapshot) = (router.rdma.state.borrow().clone(), router.snapshot());
    let refused = listed(state.refused.iter().filter_map(|(id, cause)| {
        Some(format!("{} has no device: {cause}", snapshot.sandboxes.get(id)?.pod.as_ref()?))
    }));
    let severity = if state.fault.is_some() { Outcome::Fail } else { Outcome::Warn };
    let trouble = state.fault.or(refused);
    (trouble.is_some() || !router.inputs.config.rdma_namespaces.is_empty())
        .then(|| Check::new(node, "rdma", "every pod that asks has a device", severity, trouble.as_deref()))
}

pub fn forwarding_fault(router: &Router) -> Option<String> {
    let snapshot = router.snapshot();
    let mut families = snapshot.own_ranges().iter().map(|range| range.addr().is_ipv6());
    families.find_map(platform::legacy_forwarding)
}

fn tunnel_fault(status: &NodeStatus, router: &Router) -> Option<String> {
    let (config, snapshot) = (&router.inputs.config, router.snapshot());
    let port = |node| if snapshot.encrypts_to(node) { config.wireguard_port } else { config.vxlan_port };
    listed(status.tunnels.iter().filter_map(|(node, outcome)| match outcome {
        Tunnel::Works => None,
        Tunnel::OnlySmallPackets => Some(format!("{node} answers only small packets: lower overlay.mtu")),
        Tunnel::NoAnswer => Some(format!("{node} does not answer: open UDP {} both ways", port(node))),
    }))
}

fn peer_fault(status: &NodeStatus, config: &Config) -> Option<String> {
    let (first, last) = config.lane_ports.clone().into_inner();
    listed(status.peers.iter().filter_map(|(node, failure)| {
        Some(match (*failure)? {
            Reason::ProbeFailed => {
                format!("{node} does not answer at its lane ports: open TCP {first}-{last}")
            }
            Reason::PeerUnreachable => {
                format!("the router of {node} does not answer at TCP {}", config.peer_port)
            }
            other => format!("{node}: {}", other.explanation()),
        })
    }))
}

fn listed(faults: impl Iterator<Item = String>) -> Option<String> {
    Some(Vec::from_iter(faults.take(NODES_NAMED)).join("; ")).filter(|text| !text.is_empty())
}

fn port_clash(lane_ports: &RangeInclusive<u16>) -> Option<(Outcome, String)> {
    let others = [
        (Outcome::Fail, "the range of NodePorts", Some(NODE_PORTS)),
        (Outcome::Warn, "net.ipv4.ip_local_port_range", sysctl::ephemeral_ports()),
    ];
    others.into_iter().find_map(|(severity, name, ports)| {
        let (first, last) = ports?.into_inner();
        (first <= *lane_ports.end() && *lane_ports.start() <= last)
            .then(|| (severity, format!("{name} ({first}-{last}) overlaps the lane's ports")))
    })
}
