//! What would become of a new connection, judged as a dial would be but without making one.

use std::net::{IpAddr, SocketAddr};

use anyhow::Context;
use hostlane_model::address::Family;
use hostlane_model::policy::{self, Attempt, Direction, Protocol, Verdict};
use hostlane_model::reason::Reason;
use hostlane_model::report::{Arrival, Explanation, Filter, Path, PodStatus, Route, Ruling};
use hostlane_model::sandbox::Sandbox;

use super::{node, pods, selected};
use crate::daemon::Router;
use crate::state::State;

pub fn departure(
    router: &Router,
    pod: &Filter,
    destination: SocketAddr,
    protocol: Protocol,
) -> anyhow::Result<Explanation> {
    let (statuses, peers) = (pods::statuses(router, pod), node::status(router).peers);
    let state = router.state.read();
    let (sandbox, _) = selected(&state, pod).next().context("the pod has no network on this node")?;
    let source =
        sandbox.address(Family::of(destination.ip())).context("the pod has no address of that family")?.0;
    let service = state.view.services.iter().filter(|(frontend, _)| frontend.ip() == destination.ip());
    let (name, backends) = match service.max_by_key(|(frontend, _)| **frontend == destination) {
        None => (None, Ok(vec![destination])),
        Some((_, port)) if protocol != Protocol::Tcp => (Some(&port.name), Err(Reason::NotTcp)),
        Some((frontend, port)) if *frontend != destination => (Some(&port.name), Err(Reason::NoEndpoints)),
        Some((_, port)) => (Some(&port.name), port.backends.clone()),
    };
    let includes_self = backends.iter().flatten().any(|backend| backend.ip() == source);
    let rests = router.lane().is_some_and(|lane| lane.grant_is_resting(sandbox.id(), destination));
    let own_obstacle = (protocol != Protocol::Tcp)
        .then_some(Reason::NotTcp)
        .or(statuses.get(&sandbox.id()).and_then(|status| status.reason.or(over_quota(status))))
        .or(includes_self.then_some(Reason::OwnPod))
        .or(rests.then_some(Reason::ShortConnections));

    let route = |&server: &SocketAddr| {
        let node = state.view.node_of(server.ip());
        let node_obstacle = node.map_or(Some(Reason::NotAPod), |(name, node)| {
            let ends = state.own_node().and_then(|own| own.lane_to(node));
            let usable = ends.is_some_and(|(own, _)| server.is_ipv6() || own.family() == Family::V4);
            if usable { peers.get(name).copied().flatten() } else { Some(Reason::AddressFamily) }
        });
        let reason = own_obstacle.or(node_obstacle);
        Route {
            server,
            pod: None,
            node: node.map(|(name, _)| name.into()),
            egress: rule(&state, sandbox, Direction::Egress, server.ip(), protocol, server.port()),
            ingress: None,
            allowed: false,
            path: Path::unless(reason),
            reason,
        }
    };
    let routes = backends.iter().flatten().map(route).collect();
    Ok(Explanation { source, destination, service: name.cloned(), reason: backends.err(), routes })
}

pub fn arrival(router: &Router, client: IpAddr, server: SocketAddr, protocol: Protocol) -> Option<Arrival> {
    let statuses = pods::statuses(router, &Filter::default());
    let state = router.state.read();
    let sandbox = state.sandbox_at(server.ip())?;
    let reaches = |listener: &SocketAddr| {
        let bound = listener.ip().to_canonical();
        let covers =
            bound == server.ip() || (bound.is_unspecified() && (bound.is_ipv6() || server.is_ipv4()));
        covers && listener.port() == server.port()
    };
    let reason = match statuses.get(&sandbox.id()).filter(|status| status.reason.is_none()) {
        Some(status) => {
            let obstacle = router.lane().and_then(|lane| lane.listener_obstacle(sandbox.id(), server));
            let unreached = (!status.listeners.iter().any(reaches)).then_some(Reason::NoListener);
            over_quota(status).or(obstacle).or(unreached)
        }
        None => Some(Reason::PeerHeldBack),
    };
    let ingress = rule(&state, sandbox, Direction::Ingress, client, protocol, server.port());
    Some(Arrival { pod: sandbox.pod.as_ref().map(ToString::to_string), ingress, reason })
}

fn over_quota(pod: &PodStatus) -> Option<Reason> {
    pod.limits.max_connections.is_some_and(|quota| pod.lane.open >= quota.into()).then_some(Reason::Quota)
}

fn rule(
    state: &State,
    sandbox: &Sandbox,
    direction: Direction,
    peer: IpAddr,
    protocol: Protocol,
    port: u16,
) -> Ruling {
    if sandbox.addresses.iter().any(|own| own.0 == peer) {
        return Ruling::Open;
    }
    match state.judge(sandbox, Attempt { direction, peer, protocol: Some(protocol), port }) {
        Verdict::Open => Ruling::Open,
        Verdict::Allowed(policy) => Ruling::Allowed { policy: policy.into() },
        Verdict::Denied => {
            let isolating = state
                .pod_of(sandbox)
                .into_iter()
                .flat_map(|pod| policy::isolating(&state.view, pod, direction));
            Ruling::Denied { policies: isolating.map(|(name, _)| name.into()).collect() }
        }
    }
}
