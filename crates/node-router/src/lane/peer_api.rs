//! The gRPC service that other routers call, and this one too for pods on the same node.

use std::io;
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::BoxStream;
use hostlane_api::listener::Listener;
use hostlane_api::peer::peer_server::{Peer, PeerServer};
use hostlane_api::peer::{self, Notice};
use hostlane_api::tls::{self, Credentials};
use hostlane_model::budget::Budget;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Server;
use tonic::{Request, Response, Status, Streaming};

use super::handle::Lane;

/// Twice the nodes of the largest cluster.
const MAX_CONNECTIONS: usize = 10_000;
const MAX_MESSAGE: usize = 1024;
const MAX_UNREAD_NOTICES: usize = 65_536;
/// Past this rate, a session's requests are read more slowly.
const REQUEST_BURST: u32 = 20_000;
const REQUEST_INTERVAL: Duration = Duration::from_micros(100);
const KEEPALIVE: Duration = Duration::from_secs(30);

pub fn listen(port: u16) -> io::Result<Listener> {
    Listener::bind((Ipv6Addr::UNSPECIFIED, port).into(), MAX_CONNECTIONS)
}

/// Each certificate gets a server of its own. Sessions outlive the server that accepted them.
pub async fn serve(
    lane: Lane,
    mut listener: Listener,
    mut credentials: watch::Receiver<Option<Arc<Credentials>>>,
) {
    loop {
        let current = credentials.borrow_and_update().clone();
        let serving = async {
            let Some(current) = current else { return Ok(()) };
            let server = Server::builder().tls_config(current.server_config())?;
            let server = server.http2_keepalive_interval(Some(KEEPALIVE)).max_concurrent_streams(1);
            let service = PeerServer::new(PeerApi(lane.clone())).max_decoding_message_size(MAX_MESSAGE);
            anyhow::Ok(server.serve_with_incoming(service, listener.incoming()).await?)
        };
        tokio::select! {
            Err(error) = serving => tracing::error!("other nodes cannot reach this one's lane: {error:#}"),
            Ok(()) = credentials.changed() => continue,
            else => return,
        }
        if credentials.changed().await.is_err() {
            return;
        }
    }
}

struct PeerApi(Lane);

#[tonic::async_trait]
impl Peer for PeerApi {
    type SessionStream = BoxStream<'static, Result<Notice, Status>>;

    async fn session(
        &self,
        call: Request<Streaming<peer::Request>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        let (notices, unread) = mpsc::channel(MAX_UNREAD_NOTICES);
        let (lane, node) = (self.0.clone(), tls::caller_node(&call)?);
        let mut requests = call.into_inner();
        tokio::spawn(async move {
            // Unless it is welcome, the peer's stream ends before its first notice.
            let welcomed = lane.call(|state| state.server.welcome(&state.facts, node, notices)).await;
            let Ok(peer) = welcomed.map(Arc::new) else { return };
            let mut budget = Budget::new(REQUEST_BURST, REQUEST_INTERVAL);
            while let Ok(Some(request)) = requests.message().await {
                while !budget.spend(Instant::now()) {
                    tokio::time::sleep(REQUEST_INTERVAL).await;
                }
                // A request of a later version is one that the caller can do without.
                if let (Some(kind), peer) = (request.kind, peer.clone()) {
                    lane.call(move |state| state.server.answer(&state.facts, &peer, kind)).await;
                }
            }
            lane.tell(move |state| state.server.tickets.remove_peer(peer.id));
        });
        Ok(Response::new(ReceiverStream::new(unread).map(Ok).boxed()))
    }
}
