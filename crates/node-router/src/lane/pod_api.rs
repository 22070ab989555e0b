//! The gRPC service on a pod's own socket. Which socket a call arrives on is all that says who is calling.

use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hostlane_api::pod::pod_server::{Pod, PodServer};
use hostlane_api::pod::{
    DialReply, DialRequest, InterceptReply, InterceptRequest, ListenReply, ListenRequest,
};
use hostlane_kernel::passing;
use hostlane_model::budget::Budget;
use hostlane_model::sandbox::SandboxId;
use hostlane_wire::ROUTER_SOCKET;
use rustix::net::SocketType;
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;
use tonic::transport::Server;
use tonic::{Request, Response, Status};

use super::Lane;
use super::listener::NotOpened;
use super::pod_stream::{Descriptors, PodStream};

/// Past either limit, a pod's further connections wait in its socket's backlog until the shim gives up.
const MAX_CONNECTIONS: usize = 64;
const CALL_BURST: u32 = 2000;
const CALL_INTERVAL: Duration = Duration::from_millis(2);
const MAX_MESSAGE: usize = 256;

pub(super) fn serve(lane: Arc<Lane>, sandbox: SandboxId, directory: &Path) -> io::Result<AbortHandle> {
    serve_calls(PodApi { lane, sandbox }, directory)
}

/// Serves `calls` at the router socket in `directory`, within the limits of one pod.
pub fn serve_calls(calls: impl Pod, directory: &Path) -> io::Result<AbortHandle> {
    let socket =
        UnixListener::from(passing::listen(&directory.join(ROUTER_SOCKET), SocketType::STREAM, 0o666)?);
    let gate = Gate {
        socket: tokio::net::UnixListener::from_std(socket)?,
        slots: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
        budget: Budget::new(CALL_BURST, CALL_INTERVAL),
    };
    let incoming =
        futures::stream::unfold(gate, async |mut gate| Some((Ok::<_, io::Error>(gate.next().await), gate)));
    let service = PodServer::new(calls).max_decoding_message_size(MAX_MESSAGE);
    let server = Server::builder().max_concurrent_streams(1).serve_with_incoming(service, incoming);
    Ok(tokio::spawn(server).abort_handle())
}

struct Gate {
    socket: tokio::net::UnixListener,
    slots: Arc<Semaphore>,
    budget: Budget,
}

impl Gate {
    async fn next(&mut self) -> PodStream {
        loop {
            if self.budget.spend(Instant::now())
                && let Ok(stream) = self.accept().await
            {
                return stream;
            }
            tokio::time::sleep(CALL_INTERVAL).await;
        }
    }

    async fn accept(&self) -> io::Result<PodStream> {
        let slot = self.slots.clone().acquire_owned().await.map_err(io::Error::other)?;
        Ok(PodStream::new(self.socket.accept().await?.0, slot))
    }
}

struct PodApi {
    lane: Arc<Lane>,
    sandbox: SandboxId,
}

#[tonic::async_trait]
impl Pod for PodApi {
    async fn dial(&self, request: Request<DialRequest>) -> Result<Response<DialReply>, Status> {
        let DialRequest { address_high, address_low, port } = request.into_inner();
        let address = Ipv6Addr::from(u128::from(address_high) << 64 | u128::from(address_low)).to_canonical();
        let port = port.try_into().map_err(|_| Status::invalid_argument("the port is above 65535"))?;
        let granted = self.lane.dial(self.sandbox, SocketAddr::new(address, port)).await.is_ok();
        Ok(Response::new(DialReply { granted }))
    }

    async fn listen(&self, request: Request<ListenRequest>) -> Result<Response<ListenReply>, Status> {
        let descriptors = descriptors(&request)?;
        let (lane, sandbox, foreign) = (self.lane.clone(), self.sandbox, request.get_ref().foreign_option);
        // The socket closes before the reply leaves: the program may close and bind again right after it.
        let opened = descriptors.consume(move |socket| lane.open_companion(sandbox, socket, foreign)).await;
        let reply = match opened.unwrap_or(Err(NotOpened::Unreachable)) {
            Ok(companion) => {
                descriptors.send(companion);
                ListenReply { opened: true, retry: false }
            }
            Err(refusal) => ListenReply { opened: false, retry: refusal == NotOpened::NotNow },
        };
        Ok(Response::new(reply))
    }

    async fn intercept(
        &self,
        request: Request<InterceptRequest>,
    ) -> Result<Response<InterceptReply>, Status> {
        let (lane, sandbox) = (self.lane.clone(), self.sandbox);
        let offered = descriptors(&request)?.consume(move |filter| lane.intercept(sandbox, Ok(filter))).await;
        let failure = || io::Error::from_raw_os_error(request.get_ref().errno);
        let supervised = offered.unwrap_or_else(|| self.lane.intercept(sandbox, Err(failure())));
        Ok(Response::new(InterceptReply { supervised }))
    }
}

fn descriptors<T>(request: &Request<T>) -> Result<&Descriptors, Status> {
    request.extensions().get().ok_or_else(|| Status::internal("no connection"))
}
