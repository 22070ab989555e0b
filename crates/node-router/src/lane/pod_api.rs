//! The gRPC service on a pod's own socket. Which socket a call arrives on is all that says who is calling.

use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hostlane_api::pod::pod_server::{Pod, PodServer};
use hostlane_api::pod::{
    DialReply, DialRequest, InterceptReply, InterceptRequest, ListenReply, ListenRequest,
};
use hostlane_keeper::control::{Command, FilterName};
use hostlane_kernel::host;
use hostlane_kernel::passing;
use hostlane_kernel::seccomp::Filter;
use hostlane_model::budget::Budget;
use hostlane_model::sandbox::Sandbox;
use hostlane_wire::ROUTER_SOCKET;
use rustix::net::SocketType;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::AbortHandle;
use tonic::transport::Server;
use tonic::{Request, Response, Status};

use super::handle::Lane;
use super::listener::{NotOpened, open_companion};
use super::pod_stream::{Descriptors, PodStream};
use super::random::random_id;
use crate::controller_client::Controller;
use crate::platform;
use crate::snapshot::Snapshots;

/// Past either limit, a pod's further connections wait in its socket's backlog until the shim gives up.
const MAX_CONNECTIONS: usize = 64;
const CALL_BURST: u32 = 2000;
const CALL_INTERVAL: Duration = Duration::from_millis(2);
/// For a Service's backends, when no pod of the node has used it yet.
const FETCH_TIMEOUT: Duration = Duration::from_millis(150);
const MAX_MESSAGE: usize = 256;

/// Serves `calls` at the router socket in `directory`, within the limits of one pod.
pub fn serve(calls: impl Pod, directory: &Path) -> io::Result<AbortHandle> {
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

#[derive(Clone)]
pub(super) struct PodApi {
    pub lane: Lane,
    pub controller: Controller,
    pub snapshots: Snapshots,
    /// With the cookie of its network namespace.
    pub pod: (Arc<Sandbox>, u64),
}

impl PodApi {
    /// Blocks until the keeper answers a launcher's filter.
    fn supervise(&self, filter: &OwnedFd) -> Result<()> {
        if let Some(obstacle) = platform::seccomp(host::ROOT.as_ref()) {
            anyhow::bail!(obstacle);
        }
        let name = FilterName { sandbox: self.pod.0.id().0, id: random_id() };
        // Checked here, since closing any other kind of descriptor could stall the thread that gets it.
        let filter = Arc::new(Filter::adopt(filter.try_clone()?)?.as_fd().try_clone_to_owned()?);
        let reply = self
            .lane
            .blocking_call(move |state| state.parts.keeper.ask(Command::Supervise(name), Some(filter)));
        reply.blocking_recv()?.map(drop)
    }
}

#[tonic::async_trait]
impl Pod for PodApi {
    async fn dial(&self, request: Request<DialRequest>) -> Result<Response<DialReply>, Status> {
        let DialRequest { address_high, address_low, port } = request.into_inner();
        let address = Ipv6Addr::from(u128::from(address_high) << 64 | u128::from(address_low)).to_canonical();
        let port = port.try_into().map_err(|_| Status::invalid_argument("the port is above 65535"))?;
        let (dialed, (waiter, answer)) =
            ((self.pod.0.id(), SocketAddr::new(address, port)), oneshot::channel());
        self.controller.fetch_service(self.snapshots.clone(), dialed, FETCH_TIMEOUT).await;
        self.lane.tell(move |state| state.client.dial(&state.facts, dialed, waiter));
        Ok(Response::new(DialReply { granted: answer.await == Ok(true) }))
    }

    async fn listen(&self, request: Request<ListenRequest>) -> Result<Response<ListenReply>, Status> {
        let descriptors = descriptors(&request)?;
        let (api, foreign) = (self.clone(), request.get_ref().foreign_option);
        // The socket closes before the reply leaves: the program may close and bind again right after it.
        let opened =
            descriptors.consume(move |socket| open_companion(&api.lane, &api.pod, socket, foreign)).await;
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
        let (api, id) = (self.clone(), self.pod.0.id());
        let offered = descriptors(&request)?.consume(move |filter| api.supervise(filter)).await;
        let failure = || Err(io::Error::from_raw_os_error(request.get_ref().errno));
        let outcome =
            offered.unwrap_or_else(|| failure().context("the launcher could not install its filter"));
        if let (Err(error), Some(pod)) = (&outcome, &self.pod.0.pod) {
            let cause = format!("{error:#}");
            self.controller.event(
                pod,
                true,
                "InterceptFailed",
                format!("Go and static programs stay on the overlay: {cause}"),
            );
            self.lane.tell(move |state| state.update_pod(id, |pod| pod.launch_failure = Some(cause)));
        }
        Ok(Response::new(InterceptReply { supervised: outcome.is_ok() }))
    }
}

fn descriptors<T>(request: &Request<T>) -> Result<&Descriptors, Status> {
    request.extensions().get().ok_or_else(|| Status::internal("no connection"))
}
