//! A pod's gRPC socket, with the router's own limits and transport in front of calls that do nothing.

use std::sync::LazyLock;

use hostlane_api::pod::pod_server::Pod;
use hostlane_api::pod::{
    DialReply, DialRequest, InterceptReply, InterceptRequest, ListenReply, ListenRequest,
};
use hostlane_router::lane::pod_api::serve;
use hostlane_wire::{ROUTER_SOCKET, grpc, pod};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::runtime::{Builder, Runtime};
use tonic::{Request, Response, Status};

/// Stands for a pod's staged directory.
pub static DIRECTORY: LazyLock<TempDir> = LazyLock::new(|| {
    let directory = tempfile::tempdir().unwrap();
    for file in ["libhostlane.so", "hostlane-launch"] {
        std::fs::write(directory.path().join(file), "").unwrap();
    }
    directory
});

thread_local! {
    static RUNTIME: Runtime = Builder::new_current_thread().enable_all().build().unwrap();
}

/// Enough for the server to read, answer and write whatever it can.
const TURNS: usize = 8;

struct Agreeable;

#[tonic::async_trait]
impl Pod for Agreeable {
    async fn dial(&self, _: Request<DialRequest>) -> Result<Response<DialReply>, Status> {
        Ok(Response::new(DialReply { granted: true }))
    }

    async fn listen(&self, _: Request<ListenRequest>) -> Result<Response<ListenReply>, Status> {
        Ok(Response::new(ListenReply { opened: false, retry: true }))
    }

    async fn intercept(&self, _: Request<InterceptRequest>) -> Result<Response<InterceptReply>, Status> {
        Ok(Response::new(InterceptReply { supervised: true }))
    }
}

/// Runs `client` against a new server, whose budget of calls is therefore whole.
fn with_server<T>(client: impl AsyncFnOnce(UnixStream) -> T) -> T {
    let directory = tempfile::tempdir().unwrap();
    let session = async {
        let server = serve(Agreeable, directory.path()).unwrap();
        let outcome = client(UnixStream::connect(directory.path().join(ROUTER_SOCKET)).await.unwrap()).await;
        assert!(!server.is_finished(), "the server has ended");
        server.abort();
        outcome
    };
    RUNTIME.with(|runtime| runtime.block_on(session))
}

/// Returns once the server has closed the connection.
async fn drain(mut stream: UnixStream) -> Vec<u8> {
    let mut reply = Vec::new();
    let _ = stream.read_to_end(&mut reply).await;
    reply
}

fn exchange(request: &[u8]) -> Vec<u8> {
    with_server(async |mut stream| {
        let _ = stream.write_all(request).await;
        for _ in 0..TURNS {
            tokio::task::yield_now().await;
        }
        let _ = stream.shutdown().await;
        drain(stream).await
    })
}

pub fn run(input: &[u8]) -> bool {
    crate::shim_reply(&exchange(input))
}

pub fn requests() -> Vec<Vec<u8>> {
    let requests = [
        grpc::Request::new(grpc::DIAL, &pod::DialRequest { address_high: 1, address_low: 2, port: 80 }),
        grpc::Request::new(grpc::LISTEN, &pod::ListenRequest::default()),
        grpc::Request::new(grpc::INTERCEPT, &pod::InterceptRequest { errno: 1 }),
    ];
    requests.iter().flatten().map(|request| request.as_bytes().into()).collect()
}

pub fn replies() -> Vec<Vec<u8>> {
    requests().iter().map(|request| exchange(request)).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Ten times a connection's lifetime, for a busy machine.
    const TIMEOUT: Duration = Duration::from_secs(10);

    #[test]
    fn a_request_that_stalls_is_dropped() {
        with_server(async |mut stream| {
            stream.write_all(&requests()[0][..40]).await.unwrap();
            assert!(!crate::shim_reply(&tokio::time::timeout(TIMEOUT, drain(stream)).await.unwrap()));
        });
    }

    #[test]
    fn a_request_is_not_read_past_its_limit() {
        let (request, ignored_frame) =
            (&requests()[0], [&[0, 4, 0, 0xee, 0, 0, 0, 0, 0][..], &[0; 1024]].concat());
        let (greeting, call) = request.split_at(33);
        let padded = |frames| [greeting, &ignored_frame.repeat(frames), call].concat();
        assert!(run(&padded(1)));
        assert!(!run(&padded(20)));
    }
}
