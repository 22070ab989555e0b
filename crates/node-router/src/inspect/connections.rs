//! Pods' TCP connections on both paths, and their flows on the shortcut, as the kernel lists them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::net::{IpAddr, SocketAddr};

use futures::{StreamExt, stream};
use hostlane_ebpf::guard::{self, LaneSocket, records};
use hostlane_kernel::diag::{SocketDiag, TcpConnection};
use hostlane_kernel::{host, netns};
use hostlane_model::report::{Connection, Filter, Path, Role, ShortcutFlow};
use hostlane_model::sandbox::PodRef;
use hostlane_model::service::ServicePort;
use tokio::runtime::Handle;

use super::router::{Router, selected};
use crate::shortcut::Flow;
use crate::snapshot::Snapshot;

const CONCURRENT_LOOKUPS: usize = 32;

pub fn list(router: &Router, filter: &Filter) -> io::Result<Vec<Connection>> {
    let snapshot = &*router.snapshot();
    let mut connections = from_kernel(snapshot, filter)?;
    let names = names_of(router, snapshot, connections.iter().map(|it| it.peer.ip()).collect());
    let dialed =
        connections.iter().filter_map(|it| Some((snapshot.sandbox_at(it.local.ip())?.id(), it.peer)));
    let services = &router.with_services(dialed).view.services;
    for connection in &mut connections {
        connection.peer_pod = names[&connection.peer.ip()].clone();
        connection.service =
            connection.service.take().or(services.get(&connection.peer).and_then(ServicePort::known_name));
    }
    Ok(connections)
}

pub fn on_shortcut(router: &Router, filter: &Filter) -> Vec<ShortcutFlow> {
    let (snapshot, mut flows) = (&*router.snapshot(), router.network.shortcut.flows());
    let pods: BTreeMap<_, _> = selected(snapshot, filter).map(|(it, pod)| (it.id(), pod)).collect();
    flows.retain(|flow, _| pods.contains_key(&flow.sandbox));
    let names = names_of(router, snapshot, flows.keys().map(|flow| flow.peer.ip()).collect());
    let describe = |(Flow { sandbox, protocol, local, peer }, usage)| {
        let PodRef { namespace, name: pod, .. } = pods[&sandbox].clone();
        let (node, peer_pod) = (snapshot.node_name.clone(), names[&peer.ip()].clone());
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

fn names_of(
    router: &Router,
    snapshot: &Snapshot,
    peers: BTreeSet<IpAddr>,
) -> HashMap<IpAddr, Option<String>> {
    let lookups = stream::iter(peers).map(async |peer| (peer, name_of(router, snapshot, peer).await));
    Handle::current().block_on(lookups.buffer_unordered(CONCURRENT_LOOKUPS).collect())
}

async fn name_of(router: &Router, snapshot: &Snapshot, address: IpAddr) -> Option<String> {
    match snapshot.sandbox_at(address) {
        Some(sandbox) => sandbox.pod.as_ref().map(ToString::to_string),
        None => router.inputs.controller.name_of(snapshot.locate(address).map(|_| address)?).await,
    }
}

fn from_kernel(snapshot: &Snapshot, filter: &Filter) -> io::Result<Vec<Connection>> {
    let pods: BTreeMap<_, _> = selected(snapshot, filter).map(|(it, pod)| (it.id().0, (it, pod))).collect();
    let lane = lane_connections()?;
    let on_lane = |socket: &LaneSocket| Some(lane_end(snapshot, pods.get(&socket.tag.sandbox)?.1, socket));
    let mut connections: Vec<_> = lane.iter().filter_map(on_lane).collect();
    for (sandbox, pod) in pods.values() {
        // A pod that is being deleted has no namespace any more.
        let Ok(own) = netns::run_in(&sandbox.netns, || SocketDiag::open()?.connections()) else { continue };
        let leaves_pod = |it: &TcpConnection| !it.peer.ip().is_loopback() && it.peer.ip() != it.local.ip();
        connections.extend(own?.into_iter().filter(leaves_pod).map(|it| overlay_end(snapshot, pod, it)));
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
        service: snapshot.view.services.get(&connection.peer).and_then(ServicePort::known_name),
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
