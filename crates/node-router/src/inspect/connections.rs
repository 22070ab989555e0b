//! Pods' TCP connections on both paths, and their flows on the shortcut, as the kernel lists them.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use hostlane_ebpf::guard::{self, LaneSocket, records};
use hostlane_kernel::diag::{SocketDiag, TcpConnection};
use hostlane_kernel::{host, netns};
use hostlane_model::report::{Connection, Filter, Path, Role, ShortcutFlow};
use hostlane_model::sandbox::{PodRef, Sandbox};

use super::router::{Router, selected};
use crate::controller_client::Name;
use crate::shortcut::Flow;
use crate::snapshot::Snapshot;

/// `scope` is the only namespace whose pods may be named, as it is in all that follow.
pub fn list(router: &Router, filter: &Filter, scope: Option<&str>) -> io::Result<Vec<Connection>> {
    let snapshot = router.snapshot();
    let connections = from_kernel(&snapshot, filter)?;
    let names = router.identify(connections.iter().flat_map(|(_, shown, it)| [shown.ip(), it.peer.ip()]));
    let complete = |(_, shown, it): (_, SocketAddr, Connection)| {
        let peer_pod = pod_name(&names, it.peer, scope);
        let service = names.get(&shown.ip()).and_then(Name::service).map(ToString::to_string);
        let service = service.or_else(|| snapshot.view.services.get(&shown)?.known_name());
        match peer_pod.is_none() && scope.is_some() {
            true => Connection { peer: shown, node_peer: None, service, ..it },
            false => Connection { peer_pod, service, ..it },
        }
    };
    Ok(connections.into_iter().map(complete).collect())
}

pub fn on_shortcut(router: &Router, filter: &Filter, scope: Option<&str>) -> Vec<ShortcutFlow> {
    let (snapshot, mut flows) = (&*router.snapshot(), router.network.shortcut.flows());
    let pods: BTreeMap<_, _> = selected(snapshot, filter).map(|(it, pod)| (it.id(), pod)).collect();
    flows.retain(|flow, _| pods.contains_key(&flow.sandbox));
    let names = router.identify(flows.keys().map(|flow| flow.peer.ip()));
    let describe = |(Flow { sandbox, protocol, local, peer }, usage)| {
        let PodRef { namespace, name: pod, .. } = pods[&sandbox].clone();
        let (node, peer_pod) = (snapshot.node_name.clone(), pod_name(&names, peer, scope));
        ShortcutFlow { namespace, pod, node, protocol, local, peer, peer_pod, usage }
    };
    flows.into_iter().map(describe).collect()
}

pub fn lane_connections() -> io::Result<Vec<LaneSocket>> {
    let Some(mut diag) = SocketDiag::of_lane()? else { return Ok(Vec::new()) };
    let mut sockets = guard::lane_sockets(&host::pins(), &mut diag)?;
    sockets.retain(|it| [records::Role::CLIENT, records::Role::SERVER].contains(&it.tag.role));
    Ok(sockets)
}

fn pod_name(names: &HashMap<IpAddr, Name>, at: SocketAddr, scope: Option<&str>) -> Option<String> {
    let pod = names.get(&at.ip())?.pod().filter(|pod| scope.is_none_or(|scope| pod.namespace == scope))?;
    Some(pod.full_name())
}

/// With its pod, and the peer that the pod is shown.
type Found<'a> = (&'a Arc<Sandbox>, SocketAddr, Connection);

pub fn from_kernel<'a>(snapshot: &'a Snapshot, filter: &Filter) -> io::Result<Vec<Found<'a>>> {
    let pods: BTreeMap<_, _> = selected(snapshot, filter).map(|(it, pod)| (it.id().0, (it, pod))).collect();
    let lane = lane_connections()?;
    let on_lane = |socket @ LaneSocket { tag, .. }: &LaneSocket| {
        let (sandbox, pod) = pods.get(&tag.sandbox)?;
        Some((*sandbox, tag.peer.with_port(tag.peer_port), lane_end(snapshot, pod, socket)))
    };
    let mut connections: Vec<_> = lane.iter().filter_map(on_lane).collect();
    for (sandbox, pod) in pods.values() {
        // A pod that is being deleted has no namespace any more.
        let Ok(own) = netns::run_in(&sandbox.netns, || SocketDiag::open()?.connections()) else { continue };
        let leaves_pod = |it: &TcpConnection| !it.peer.ip().is_loopback() && it.peer.ip() != it.local.ip();
        connections.extend(
            own?.into_iter().filter(leaves_pod).map(|it| (*sandbox, it.peer, overlay_end(snapshot, pod, it))),
        );
    }
    Ok(connections)
}

fn overlay_end(snapshot: &Snapshot, pod: &PodRef, connection: TcpConnection) -> Connection {
    Connection {
        namespace: pod.namespace.clone(),
        pod: pod.name.clone(),
        node: snapshot.node_name.clone(),
        role: if connection.accepted { Role::Server } else { Role::Client },
        local: connection.local,
        peer: connection.peer,
        peer_pod: None,
        service: None,
        path: Path::Overlay,
        bytes_sent: connection.bytes_sent,
        bytes_received: connection.bytes_received,
        round_trip_micros: connection.round_trip.as_micros() as u64,
        retransmissions: connection.retransmissions,
        node_local: None,
        node_peer: None,
    }
}

/// What the pod itself is shown of the socket, and what it is not: the path, and a Service's backend.
fn lane_end(snapshot: &Snapshot, pod: &PodRef, socket: &LaneSocket) -> Connection {
    let LaneSocket { tag, bytes_sent, bytes_received, round_trip, retransmissions, .. } = *socket;
    let shown = TcpConnection {
        local: tag.local.with_port(tag.local_port),
        peer: tag.peer.with_port(tag.peer_port),
        accepted: tag.role == records::Role::SERVER,
        bytes_sent,
        bytes_received,
        round_trip,
        retransmissions,
    };
    let peer: SocketAddr = tag.peer_pod.with_port(tag.peer_pod_port);
    let [node_local, node_peer] = socket.ends().map(Some);
    Connection { path: Path::Lane, peer, node_local, node_peer, ..overlay_end(snapshot, pod, shown) }
}
