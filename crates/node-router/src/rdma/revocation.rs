//! Makes forbidden queue pairs fail. The firewall has already stopped their packets, but they would retry for ever.

use std::collections::BTreeSet;
use std::net::IpAddr;

use hostlane_kernel::netns;
use hostlane_kernel::verbs::Context;
use hostlane_model::address::Family;
use hostlane_model::policy::{Attempt, Direction, Protocol};
use hostlane_model::sandbox::Sandbox;

use super::devices::{Device, Given};
use crate::controller_client::Controller;
use crate::snapshot::Snapshots;

/// RoCE v2's UDP port. An answer goes to it too, so it is a flow of its own.
pub const PORT: u16 = 4791;

pub fn attempt(direction: Direction, peer: IpAddr) -> Attempt {
    Attempt { direction, peer, protocol: Some(Protocol::Udp), port: PORT }
}

pub fn sweep(snapshots: &Snapshots, given: &Given, controller: &Controller) {
    let snapshot = snapshots.borrow().clone();
    let busy = given.iter().filter(|(_, device)| device.queue_pairs() > Some(0));
    let busy = Vec::from_iter(busy.filter_map(|(id, device)| Some((&**snapshot.sandboxes.get(id)?, device))));
    // By the newest snapshot, or it would end what has only just been allowed.
    let is_forbidden = |sandbox: &Sandbox, peer| {
        let snapshot = snapshots.borrow();
        snapshot.generation.is_some()
            && sandbox.addresses.iter().all(|own| own.0 != peer)
            && [Direction::Egress, Direction::Ingress]
                .iter()
                .any(|way| snapshot.forbids(sandbox, attempt(*way, peer)))
    };
    for (sandbox, peers) in end(&busy, is_forbidden) {
        for peer in peers {
            // The peer's node may see nothing wrong with its end.
            sandbox.address(Family::of(peer)).inspect(|own| controller.sever(own.0, peer));
            let message =
                format!("Policy denies UDP {PORT} to or from {peer}, so the queue pairs to it were ended.");
            sandbox.pod.iter().for_each(|pod| controller.event(pod, true, "RdmaRevoked", message.clone()));
        }
    }
}

/// Returns the peers to which each pod has lost a queue pair.
pub fn end<'a>(
    pods: &[(&'a Sandbox, &Device)],
    must_end: impl Fn(&Sandbox, IpAddr) -> bool,
) -> Vec<(&'a Sandbox, BTreeSet<IpAddr>)> {
    let mut ended = Vec::from_iter(pods.iter().map(|(sandbox, _)| (*sandbox, BTreeSet::new())));
    if pods.is_empty() {
        return ended;
    }
    for (index, pid) in netns::processes(pods.iter().map(|(sandbox, _)| &*sandbox.netns).enumerate()) {
        let (sandbox, device) = pods[index];
        // A process may end, or destroy a queue pair, at any moment.
        for context in Context::all_of(pid, device.verbs.number).unwrap_or_default() {
            for pair in context.queue_pairs().unwrap_or_default() {
                if !pair.has_failed && must_end(sandbox, pair.peer) && context.fail(&pair).is_ok() {
                    ended[index].1.insert(pair.peer);
                }
            }
        }
    }
    ended
}
