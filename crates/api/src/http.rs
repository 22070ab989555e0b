//! The HTTP endpoint of each daemon: /healthz, /readyz and /metrics.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

/// Anyone who reaches the node can connect, so no connection may cost much or stay long.
const MAX_CONNECTIONS: usize = 256;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const DEADLINE: Duration = Duration::from_secs(10);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Binds `address`. On a node without IPv6, `[::]` stands for `0.0.0.0`.
pub async fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    match TcpListener::bind(address).await {
        Err(error) if address.ip().is_unspecified() && error.kind() != io::ErrorKind::AddrInUse => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await
        }
        bound => bound,
    }
}

/// Serves for ever. `readiness` says why the daemon is not ready, if it is not.
pub async fn serve(
    listener: TcpListener,
    metrics: Registry,
    readiness: impl Fn() -> Result<(), String> + Send + Sync + 'static,
) {
    let shared = Arc::new((Arc::new(metrics), readiness));
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        let Ok(slot) = slots.clone().try_acquire_owned() else { continue };
        let shared = shared.clone();
        tokio::spawn(async move {
            let (metrics, readiness) = &*shared;
            let service = service_fn(|request: Request<_>| async move {
                Ok::<_, Infallible>(match request.uri().path() {
                    "/healthz" => text(StatusCode::OK, "ok"),
                    "/readyz" => match readiness() {
                        Ok(()) => text(StatusCode::OK, "ok"),
                        Err(cause) => text(StatusCode::SERVICE_UNAVAILABLE, &cause),
                    },
                    "/metrics" => scrape(metrics.clone()).await,
                    _ => text(StatusCode::NOT_FOUND, "try /healthz, /readyz or /metrics"),
                })
            });
            let connection = http1::Builder::new()
                .keep_alive(false)
                .max_buf_size(MAX_REQUEST_BYTES)
                .serve_connection(TokioIo::new(stream), service);
            // A client that hangs up or dawdles harms only itself.
            let _ = tokio::time::timeout(DEADLINE, connection).await;
            drop(slot);
        });
    }
}

async fn scrape(metrics: Arc<Registry>) -> Response<String> {
    // Collectors may take locks and ask the kernel.
    let encoded = tokio::task::spawn_blocking(move || {
        let mut body = String::new();
        prometheus_client::encoding::text::encode(&mut body, &metrics).map(|()| body)
    });
    let Ok(Ok(body)) = encoded.await else {
        return text(StatusCode::INTERNAL_SERVER_ERROR, "a metric could not be collected");
    };
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(OPEN_METRICS));
    response
}

fn text(status: StatusCode, line: &str) -> Response<String> {
    let mut response = Response::new(format!("{line}\n"));
    *response.status_mut() = status;
    response
}
