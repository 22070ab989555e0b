//! The node's own state.

use std::collections::BTreeMap;

use hostlane_model::report::{Filter, NodeStatus, Path, Tunnel};
use hostlane_model::view::Encryption;

use super::pods;
use super::router::Router;
use crate::lane::report::Report;
use crate::runtime::nri;

pub fn status(router: &Router) -> NodeStatus {
    let pods = pods::statuses(router, &Filter::default());
    let (Report { fault, peers, .. }, snapshot) = (router.lane_report(), router.snapshot());
    let unsynced =
        || snapshot.generation.is_none().then(|| "the router has not heard from the controller".into());
    let lane_fault = fault.or_else(unsynced).or_else(|| runtime_fault(router));
    NodeStatus {
        node: snapshot.node_name.clone(),
        version: env!("CARGO_PKG_VERSION").into(),
        addon: snapshot.is_addon,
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
        tunnels: router.tunnels.borrow().clone(),
        encryption: snapshot.encrypts.then(|| router.network.encryption.borrow().status.clone()),
    }
}

pub fn runtime_fault(router: &Router) -> Option<String> {
    let cause = match nri::awaited_pod(&router.snapshot()) {
        Some(pod) => format!("the router cannot register with the container runtime until {pod} has stopped"),
        None => "the container runtime's NRI socket does not answer".into(),
    };
    (!*router.has_nri.borrow()).then(|| format!("{cause}, so new containers get no shim"))
}

/// What the node is meant to do, and whether it does. Those that a change of some value must interrupt bear it in their name.
pub fn abilities(router: &Router) -> BTreeMap<String, bool> {
    let (status, config, snapshot) = (status(router), &router.inputs.config, router.snapshot());
    let (has_neighbours, failsafe) = (!snapshot.neighbours().is_empty(), router.network.failsafe_fault());
    // A neighbour that has yet to encrypt says nothing about WireGuard's port.
    let has_key = |node: &str| {
        snapshot.encrypts
            && snapshot.view.nodes.get(node).is_some_and(|it| matches!(it.encryption, Encryption::On(_)))
    };
    let needs_key = status.tunnels.keys().any(|node| has_key(node));
    let has_tunnel =
        status.tunnels.iter().any(|(node, it)| *it == Tunnel::Works && has_key(node) == needs_key);
    let has_peer = status.peers.iter().any(|(node, failure)| *node != status.node && failure.is_none());
    let assumed = if config.assume_unencrypted { ", over a base that is assumed not to encrypt" } else { "" };
    let all = [
        (true, "the lane".into(), status.lane_fault.is_none()),
        (true, "the failsafe".into(), failsafe.is_none()),
        (config.wants_shortcut(), "the shortcut".into(), status.shortcut_ready),
        (has_neighbours && !status.addon, format!("the tunnel on port {}", config.vxlan_port), has_tunnel),
        (
            has_neighbours,
            format!("the lane to other routers on port {}{assumed}", config.peer_port),
            has_peer,
        ),
    ];
    all.into_iter().filter_map(|(is_meant, name, works)| is_meant.then_some((name, works))).collect()
}

/// In the family that has the fewest.
pub fn free_addresses(router: &Router) -> Option<u64> {
    let snapshot = router.snapshot();
    let free = snapshot.own_ranges().iter().map(|range| {
        let size = 1u64.checked_shl((range.max_prefix_len() - range.prefix_len()).into()).unwrap_or(u64::MAX);
        let taken =
            snapshot.sandboxes.values().filter(|it| it.addresses.iter().any(|own| range.contains(&own.0)));
        // The node has one address, and the range's first or last is nobody's.
        size.saturating_sub(2 + taken.count() as u64)
    });
    free.min()
}
