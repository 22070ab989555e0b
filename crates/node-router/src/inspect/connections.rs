//! Pods' TCP connections on both paths, as the kernel lists them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use futures::{StreamExt, stream};
use hostlane_kernel::diag::{LaneSocket, SocketDiag, TcpConnection};
use hostlane_kernel::guard::records;
use hostlane_kernel::netns;
use hostlane_model::report::{Connection, Filter, Path, Role};
use hostlane_model::sandbox::PodRef;

use super::selected;
use crate::daemon::Router;

const CONCURRENT_LOOKUPS: usize = 32;

pub async fn list(router: Arc<Router>, filter: Filter) -> anyhow::Result<Vec<Connection>> {
    let listing = router.clone();
    let mut connections = tokio::task::spawn_blocking(move || from_kernel(&listing, &filter)).await??;
    let peers: BTreeSet<_> = connections.iter().map(|connection| connection.peer.ip()).collect();
    let router = &*router;
    let lookups = stream::iter(peers).map(|peer| async move { (peer, name_of(router, peer).await) });
    let names: HashMap<_, _> = lookups.buffer_unordered(CONCURRENT_LOOKUPS).collect().await;
    connections.iter_mut().for_each(|connection| connection.peer_pod = names[&connection.peer.ip()].clone());
    Ok(connections)
}

async fn name_of(router: &Router, address: IpAddr) -> Option<String> {
    {
        let state = router.state.read();
        if let Some(sandbox) = state.sandbox_at(address) {
            return sandbox.pod.as_ref().map(ToString::to_string);
        }
        state.view.node_of(address)?;
    }
    router.uplink.name_of(address).await
}

fn from_kernel(router: &Router, filter: &Filter) -> io::Result<Vec<Connection>> {
    let pods: BTreeMap<_, _> = selected(&router.state.read(), filter)
        .map(|(it, pod)| (it.id().0, (it.clone(), pod.clone())))
        .collect();
    let lane = router.lane().map_or(Ok(Vec::new()), |lane| lane.connections())?;
    let on_lane = |socket: &LaneSocket| Some(lane_end(router, &pods.get(&socket.tag.sandbox)?.1, socket));
    let mut connections: Vec<_> = lane.iter().filter_map(on_lane).collect();
    for (sandbox, pod) in pods.values() {
        // A pod that is being deleted has no namespace any more.
        let Ok(own) = netns::run_in(&sandbox.netns, || SocketDiag::open()?.connections()) else { continue };
        let leaves_pod = |it: &TcpConnection| !it.peer.ip().is_loopback() && it.peer.ip() != it.local.ip();
        connections.extend(own?.into_iter().filter(leaves_pod).map(|it| overlay_end(router, pod, it)));
    }
    Ok(connections)
}

fn overlay_end(router: &Router, pod: &PodRef, connection: TcpConnection) -> Connection {
    let state = router.state.read();
    Connection {
        namespace: pod.namespace.clone(),
        pod: pod.name.clone(),
        node: state.node_name.clone(),
        role: if connection.accepted { Role::Server } else { Role::Client },
        local: connection.local,
        peer: connection.peer,
        peer_pod: None,
        service: state.view.services.get(&connection.peer).map(|port| port.name.clone()),
        path: Path::Overlay,
        bytes_sent: connection.bytes_sent,
        bytes_received: connection.bytes_received,
        round_trip_micros: connection.round_trip.as_micros() as u64,
    }
}

/// What the pod itself is shown of the socket, and what it is not: the path, and a Service's backend.
fn lane_end(router: &Router, pod: &PodRef, socket: &LaneSocket) -> Connection {
    let LaneSocket { tag, bytes_sent, bytes_received, round_trip, .. } = *socket;
    let shown = TcpConnection {
        local: tag.local.with_port(tag.local_port),
        peer: tag.peer.with_port(tag.peer_port),
        accepted: tag.role == records::Role::SERVER,
        bytes_sent,
        bytes_received,
        round_trip,
    };
    let peer: SocketAddr = tag.peer_pod.with_port(tag.peer_pod_port);
    Connection { path: Path::Lane, peer, ..overlay_end(router, pod, shown) }
}
