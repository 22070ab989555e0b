//! What would become of a new connection, by the rules that a dial follows but without making one.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::Context;
use hostlane_kernel::diag::SocketDiag;
use hostlane_kernel::netns;
use hostlane_model::address::Family;
use hostlane_model::limits::Limits;
use hostlane_model::policy::{Attempt, Direction, Protocol};
use hostlane_model::reason::Reason;
use hostlane_model::report::{Explanation, Filter, Path, PodStatus, Route, ServerSide, Verdict};
use hostlane_model::sandbox::Sandbox;

use super::router::{Router, selected};
use super::{pods, programs};
use crate::controller_client::Name;
use crate::rdma;

const PROGRAMS_NAMED: usize = 5;
const BASE_DECIDES: &str =
    "in add-on mode the base plugin enforces policy, or none: a denial here only withholds the lane";

pub fn client_side(
    router: &Router,
    pod: &Filter,
    destination: SocketAddr,
    protocol: Protocol,
    scope: Option<&str>,
) -> anyhow::Result<Explanation> {
    let (statuses, snapshot) = (pods::statuses(router, pod), router.snapshot());
    let (sandbox, _) = selected(&snapshot, pod).next().context("the pod has no network on this node")?;
    let source =
        sandbox.address(Family::of(destination.ip())).context("the pod has no address of that family")?.0;
    let frontends = snapshot.view.services.keys().filter(|frontend| frontend.ip() == destination.ip());
    let frontend = frontends.max_by_key(|frontend| **frontend == destination).copied();
    let snapshot = frontend.map_or(snapshot.clone(), |frontend| router.with_service(sandbox.id(), frontend));
    let (name, backends) = match frontend.and_then(|frontend| snapshot.view.services.get_key_value(&frontend))
    {
        None => (None, Ok(vec![destination])),
        Some((_, port)) if protocol != Protocol::Tcp => (port.known_name(), Err(Reason::NotTcp)),
        Some((frontend, port)) if *frontend != destination => (port.known_name(), Err(Reason::NoEndpoints)),
        Some((_, port)) => (port.known_name(), port.backends.clone()),
    };
    // These keep a connect from ever coming to a dial.
    let own_obstacle = (protocol != Protocol::Tcp)
        .then_some(Reason::NotTcp)
        .or(statuses.get(&sandbox.id()).and_then(|status| status.reason.or(over_quota(status))));
    let (program_obstacle, mut notes) =
        if own_obstacle.is_none() { survey(router, sandbox) } else { Default::default() };
    let (own_obstacle, limits) =
        (own_obstacle.or(program_obstacle), snapshot.pod_of(sandbox).map(|pod| pod.limits));
    notes.extend(limits.into_iter().flat_map(|limits| limit_notes("client", limits)));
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
            hidden: false,
            egress: snapshot.explain(sandbox, attempt),
            ingress: None,
            allowed: false,
            path: Path::unless(reason),
            reason,
            notes: Vec::new(),
        }
    };
    let mut routes = Vec::from_iter(backends.iter().flatten().map(route));
    notes.extend(routes.iter().find_map(|it| {
        rdma_note(router, sandbox, (protocol, it.server), Direction::Ingress, it.server.ip())
    }));
    if let Some(scope) = scope {
        let names = router.identify(routes.iter().map(|route| route.server.ip()));
        let is_own = |route: &Route| {
            names.get(&route.server.ip()).and_then(Name::pod).is_some_and(|it| it.namespace == scope)
        };
        for route in routes.iter_mut().filter(|route| route.node.is_some() && !is_own(route)) {
            (route.server, route.node, route.hidden) = (destination, None, true);
        }
        // Not even their number is told.
        let mut seen = Vec::new();
        routes.retain(|route| {
            !route.hidden
                || !seen.contains(&route.egress) && {
                    seen.push(route.egress.clone());
                    true
                }
        });
    }
    notes.extend(snapshot.is_addon.then(|| BASE_DECIDES.into()));
    Ok(Explanation { source, destination, service: name, reason: backends.err(), routes, notes })
}

pub fn server_side(
    router: &Router,
    client: IpAddr,
    server: SocketAddr,
    protocol: Protocol,
    scope: Option<&str>,
) -> Option<ServerSide> {
    let (statuses, snapshot) = (pods::statuses(router, &Filter::default()), router.snapshot());
    let is_seen = |it: &&Arc<Sandbox>| {
        scope.is_none_or(|scope| it.pod.as_ref().is_some_and(|pod| pod.namespace == scope))
    };
    let sandbox = snapshot.sandbox_at(server.ip()).filter(is_seen)?;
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
    let mut notes =
        Vec::from_iter((protocol == Protocol::Tcp).then(|| listener_note(sandbox, server)).flatten());
    notes.extend(snapshot.pod_of(sandbox).into_iter().flat_map(|pod| limit_notes("server", pod.limits)));
    notes.extend(rdma_note(router, sandbox, (protocol, server), Direction::Egress, client));
    Some(ServerSide {
        pod: sandbox.pod.as_ref().map(ToString::to_string),
        ingress: snapshot.explain(sandbox, attempt),
        reason,
        notes,
    })
}

/// Whether every program that may be the client lacks the shim, and a note on each that does.
fn survey(router: &Router, sandbox: &Sandbox) -> (Option<Reason>, Vec<String>) {
    if router.lane_report().pods.get(&sandbox.id()).is_some_and(|pod| pod.filters > 0) {
        return Default::default();
    }
    let mut programs = programs::running_in([sandbox].into_iter());
    if programs.iter().any(|(_, it)| it.holds_a_socket) {
        programs.retain(|(_, it)| it.holds_a_socket);
    }
    let without = Vec::from_iter(programs.iter().filter_map(|(_, it)| Some((&it.name, it.obstacle()?))));
    let obstacle = (!without.is_empty() && without.len() == programs.len()).then_some(Reason::NoShim);
    let notes = BTreeSet::from_iter(without).into_iter().take(PROGRAMS_NAMED);
    (
        obstacle,
        notes.map(|(name, cause)| format!("{name:?} {cause}, so its connections take the overlay")).collect(),
    )
}

fn listener_note(sandbox: &Sandbox, server: SocketAddr) -> Option<String> {
    let mut all = netns::run_in(&sandbox.netns, || SocketDiag::open()?.listeners()).flatten().ok()?;
    let (port, ports) = (server.port(), BTreeSet::from_iter(all.iter().map(|it| it.port)));
    all.retain(|it| it.port == port);
    let Some(first) = all.first().map(|it| it.address) else {
        let others = Vec::from_iter(ports.into_iter().take(10));
        return Some(format!("nothing listens at port {port}; the pod's listening ports are {others:?}"));
    };
    all.retain(|it| match it.address.to_canonical() {
        address if address.is_unspecified() => address.is_ipv6() || server.is_ipv4(),
        address => address == server.ip(),
    });
    if all.is_empty() {
        return Some(format!("the server listens only on {first}"));
    }
    all.iter()
        .any(|it| it.is_full)
        .then(|| "the listener's queue is full: its program does not accept in time".into())
}

/// If the question is about RoCE, and this pod's policy stops the way back.
fn rdma_note(
    router: &Router,
    sandbox: &Sandbox,
    (protocol, server): (Protocol, SocketAddr),
    way: Direction,
    peer: IpAddr,
) -> Option<String> {
    if (protocol, server.port()) != (Protocol::Udp, rdma::PORT) {
        return None;
    }
    let Verdict::Denied { policies, .. } = router.snapshot().explain(sandbox, rdma::attempt(way, peer))
    else {
        return None;
    };
    let missing = match way {
        Direction::Ingress => "the client's ingress from the server",
        Direction::Egress => "the server's egress to the client",
    };
    Some(format!(
        "RDMA needs UDP {} both ways, and {missing} is denied by {}",
        rdma::PORT,
        policies.join(", ")
    ))
}

fn limit_notes(side: &str, limits: Limits) -> impl Iterator<Item = String> {
    let all = [
        ("send", limits.egress_bandwidth),
        ("receive", limits.ingress_bandwidth),
        ("send on each connection", limits.connection_bandwidth),
    ];
    all.into_iter()
        .filter_map(move |(verb, bits)| Some(format!("the {side} may {verb} {} Mbit/s", bits? as f64 / 1e6)))
}

fn over_quota(pod: &PodStatus) -> Option<Reason> {
    pod.limits.max_connections.is_some_and(|quota| pod.lane.open >= quota.into()).then_some(Reason::Quota)
}
