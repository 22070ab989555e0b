//! The gRPC service on the node's root-only socket, for the CNI plugin and the CLI.

use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use hostlane_api::node::node_server::{Node, NodeServer};
use hostlane_api::node::{Answer, Call, Question, Recorded, Registered, SandboxRef, Unregistered};
use hostlane_kernel::passing;
use hostlane_model::paths::Paths;
use hostlane_model::sandbox::SandboxId;
use rustix::net::SocketType;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::Server;
use tonic::{Request, Response, Status};

use crate::inspect::{self, Router};
use crate::runtime::cni::Cni;
use crate::runtime::records;

pub fn serve(cni: Cni, router: Arc<Router>) -> std::io::Result<impl Future<Output = ()>> {
    let socket =
        UnixListener::from(passing::listen(&Paths::default().node_socket(), SocketType::STREAM, 0o600)?);
    let incoming = UnixListenerStream::new(tokio::net::UnixListener::from_std(socket)?);
    let server = Server::builder().serve_with_incoming(NodeServer::new(NodeApi { cni, router }), incoming);
    Ok(async { server.await.unwrap_or_else(|error| tracing::error!(%error, "the node's socket has failed")) })
}

struct NodeApi {
    cni: Cni,
    router: Arc<Router>,
}

#[tonic::async_trait]
impl Node for NodeApi {
    async fn register(&self, request: Request<SandboxRef>) -> Result<Response<Registered>, Status> {
        let record = records::read(&Paths::default().record(SandboxId(request.get_ref().id)));
        let sandbox = record.map_err(|error| Status::failed_precondition(format!("{error:#}")))?;
        self.cni.register(sandbox).await.map_err(unavailable)?;
        Ok(Response::new(Registered {}))
    }

    async fn unregister(&self, request: Request<SandboxRef>) -> Result<Response<Unregistered>, Status> {
        self.cni.unregister(SandboxId(request.get_ref().id)).await.map_err(unavailable)?;
        Ok(Response::new(Unregistered {}))
    }

    async fn record(&self, request: Request<Call>) -> Result<Response<Recorded>, Status> {
        let Call { is_add, failed, micros } = request.into_inner();
        self.router.inputs.flows.cni_called(is_add, failed, Duration::from_micros(micros));
        Ok(Response::new(Recorded {}))
    }

    async fn inspect(&self, request: Request<Question>) -> Result<Response<Answer>, Status> {
        let json =
            inspect::answer(self.router.clone(), &request.get_ref().json, None).await.map_err(unavailable)?;
        Ok(Response::new(Answer { json }))
    }
}

fn unavailable(error: anyhow::Error) -> Status {
    Status::unavailable(format!("{error:#}"))
}
