//! The gRPC service that other routers call, and this one too for pods on the same node.

use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::BoxStream;
use hostlane_api::address::{self, Malformed};
use hostlane_api::listener::Listener;
use hostlane_api::peer::peer_server::{Peer, PeerServer};
use hostlane_api::peer::{self, Admit, Admitted, Notice, Refused, Welcome, notice, request};
use hostlane_api::tls;
use hostlane_model::budget::Budget;
use hostlane_model::reason::Reason;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Server;
use tonic::{Request, Response, Status, Streaming};

use super::Lane;
use super::admission::{Application, Caller};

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
pub async fn serve(lane: Arc<Lane>, mut listener: Listener) {
    let mut credentials = lane.uplink.credentials();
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

struct PeerApi(Arc<Lane>);

#[tonic::async_trait]
impl Peer for PeerApi {
    type SessionStream = BoxStream<'static, Result<Notice, Status>>;

    async fn session(
        &self,
        call: Request<Streaming<peer::Request>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        let (notices, unread) = mpsc::channel(MAX_UNREAD_NOTICES);
        let lane = self.0.clone();
        let caller = lane.welcome(tls::caller_node(&call)?, notices)?;
        let mut requests = call.into_inner();
        tokio::spawn(async move {
            let mut budget = Budget::new(REQUEST_BURST, REQUEST_INTERVAL);
            while let Ok(Some(request)) = requests.message().await {
                while !budget.spend(Instant::now()) {
                    tokio::time::sleep(REQUEST_INTERVAL).await;
                }
                // A request of a later version is one that the caller can do without.
                if let Some(kind) = request.kind {
                    lane.answer(&caller, kind);
                }
            }
            lane.ledger.lock().tickets.remove_holder(caller.holder);
        });
        Ok(Response::new(ReceiverStream::new(unread).map(Ok).boxed()))
    }
}

impl Lane {
    fn welcome(&self, node: String, notices: mpsc::Sender<Notice>) -> Result<Caller, Status> {
        let state = self.state.read();
        let ends =
            state.view.nodes.get(&node).zip(state.own_node()).and_then(|(caller, own)| caller.lane_to(own));
        let (address, _) =
            ends.ok_or_else(|| Status::unavailable("this router does not know the caller's node"))?;

        let tickets = &mut self.ledger.lock().tickets;
        let holder = tickets.add_holder(notices);
        let probe_ticket =
            tickets.issue(holder, self.probe_door.ticket_for(address.0)).map_err(|reason| {
                tickets.remove_holder(holder);
                Status::resource_exhausted(reason.explanation())
            })?;
        let welcome = Welcome { probe_port: self.probe_door.lane_port.into(), probe_ticket };
        tickets.notify(holder, notice::Kind::Welcome(welcome));
        Ok(Caller { node, address, holder })
    }

    /// Answers under the ledger's lock, so that no withdrawal overtakes the ticket that it names.
    fn answer(&self, caller: &Caller, request: request::Kind) {
        let state = self.state.read();
        let ledger = &mut *self.ledger.lock();
        let notice = match request {
            request::Kind::Release(release) => return ledger.tickets.release(caller.holder, release.ticket),
            request::Kind::Renew(renew) => notice::Kind::Renewed(renew),
            request::Kind::Admit(admit) => {
                let serial = admit.serial;
                let application = application(admit).map_err(|_| Reason::NotAPod);
                match application.and_then(|application| self.admit(&state, ledger, caller, application)) {
                    Ok((ticket, port)) => {
                        notice::Kind::Admitted(Admitted { serial, ticket, lane_port: port.into() })
                    }
                    Err(reason) => notice::Kind::Refused(Refused { serial, reason: reason.label().into() }),
                }
            }
        };
        ledger.tickets.notify(caller.holder, notice);
    }
}

fn application(admit: Admit) -> Result<Application, Malformed> {
    let port = admit.server_port.try_into().map_err(|_| Malformed("port"))?;
    Ok(Application {
        client: address::decode(&admit.client_address)?,
        client_name: admit.client_name,
        server: SocketAddr::new(address::decode(&admit.server_address)?, port),
    })
}
