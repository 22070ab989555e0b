//! What would become of a new connection, by the rules that a dial follows but without making one.

use std::net::{IpAddr, SocketAddr};

use anyhow::Context;
use hostlane_model::address::Family;
use hostlane_model::policy::{self, Attempt, Direction, Protocol};
use hostlane_model::reason::Reason;
use hostlane_model::report::{Explanation, Filter, Path, PodStatus, Route, ServerSide, Verdict};
use hostlane_model::sandbox::Sandbox;

use super::pods;
use super::router::{Router, selected};
use crate::snapshot::Snapshot;

pub fn client_side(
    router: &Router,
    pod: &Filter,
    destination: SocketAddr,
    protocol: Protocol,
) -> anyhow::Result<Explanation> {
    let (statuses, snapshot) = (pods::statuses(router, pod), router.snapshot());
    let (sandbox, _) = selected(&snapshot, pod).next().context("the pod has no network on this node")?;
    let source =
        sandbox.address(Family::of(destination.ip())).context("the pod has no address of that family")?.0;
    let service = snapshot.view.services.iter().filter(|(frontend, _)| frontend.ip() == destination.ip());
    let (name, backends) = match service.max_by_key(|(frontend, _)| **frontend == destination) {
        None => (None, Ok(vec![destination])),
        Some((_, port)) if protocol != Protocol::Tcp => (Some(&port.name), Err(Reason::NotTcp)),
        Some((frontend, port)) if *frontend != destination => (Some(&port.name), Err(Reason::NoEndpoints)),
        Some((_, port)) => (Some(&port.name), port.backends.clone()),
    };
    // These keep a connect from ever coming to a dial.
    let own_obstacle = (protocol != Protocol::Tcp)
        .then_some(Reason::NotTcp)
        .or(statuses.get(&sandbox.id()).and_then(|status| status.reason.or(over_quota(status))));
    let route = |&server: &SocketAddr| {
        let reason =
            own_obstacle.or_else(|| router.lane()?.client_obstacle(sandbox.id(), destination, server));
        let attempt = Attempt {
            direction: Direction::Egress,
            peer: server.ip(),
            protocol: Some(protocol),
            port: server.port(),
        };
        Route {
            server,
            pod: None,
            node: snapshot.locate(server.ip()).map(|(name, _)| name.into()),
            egress: judge(&snapshot, sandbox, attempt),
            ingress: None,
            allowed: false,
            path: Path::unless(reason),
            reason,
        }
    };
    let routes = backends.iter().flatten().map(route).collect();
    Ok(Explanation { source, destination, service: name.cloned(), reason: backends.err(), routes })
}

pub fn server_side(
    router: &Router,
    client: IpAddr,
    server: SocketAddr,
    protocol: Protocol,
) -> Option<ServerSide> {
    let (statuses, snapshot) = (pods::statuses(router, &Filter::default()), router.snapshot());
    let sandbox = snapshot.sandbox_at(server.ip())?;
    let reason = match statuses.get(&sandbox.id()).filter(|status| status.reason.is_none()) {
        Some(status) => over_quota(status).or_else(|| router.lane()?.server_obstacle(client, server)),
        None => Some(Reason::PeerIneligible),
    };
    let attempt = Attempt {
        direction: Direction::Ingress,
        peer: client,
        protocol: Some(protocol),
        port: server.port(),
    };
    Some(ServerSide {
        pod: sandbox.pod.as_ref().map(ToString::to_string),
        ingress: judge(&snapshot, sandbox, attempt),
        reason,
    })
}

fn over_quota(pod: &PodStatus) -> Option<Reason> {
    pod.limits.max_connections.is_some_and(|quota| pod.lane.open >= quota.into()).then_some(Reason::Quota)
}

fn judge(snapshot: &Snapshot, sandbox: &Sandbox, attempt: Attempt) -> Verdict {
    match snapshot.judge(sandbox, attempt) {
        _ if sandbox.addresses.iter().any(|own| own.0 == attempt.peer) => Verdict::Open,
        policy::Verdict::Open => Verdict::Open,
        policy::Verdict::Allowed(policy) => Verdict::Allowed { policy: policy.into() },
        policy::Verdict::Denied => {
            let pod = snapshot.pod_of(sandbox).into_iter();
            let isolating = pod.flat_map(|pod| policy::isolating(&snapshot.view, pod, attempt.direction));
            Verdict::Denied { policies: isolating.map(|(name, _)| name.into()).collect() }
        }
    }
}
