//! The HTTP endpoint of each daemon: /healthz, /readyz and /metrics.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::registry::Registry;
use subtle::ConstantTimeEq;
use tokio::sync::Mutex;

use crate::listener::Listener;

/// Anyone who reaches the node can connect, so no connection may cost much or stay long.
const MAX_CONNECTIONS: usize = 256;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const DEADLINE: Duration = Duration::from_secs(10);
/// Callers without the token share one reading for this long, however often they ask.
const SHARED_FOR: Duration = Duration::from_secs(1);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The kubelet probes over loopback, which has a queue of its own that no pod can reach.
pub struct Endpoint {
    network: Listener,
    loopback: Listener,
}

#[derive(Default)]
pub struct Metrics {
    pub public: Registry,
    /// Series that name pods: for the node itself, and for callers that bear the token.
    pub private: Registry,
    pub token_file: Option<PathBuf>,
}

struct Scraper {
    metrics: Metrics,
    shared: Mutex<Option<(Instant, String)>>,
}

impl Endpoint {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let network = Listener::open(address, MAX_CONNECTIONS, true)?;
        let loopback = (Ipv4Addr::LOCALHOST, network.address()?.port()).into();
        Ok(Self { network, loopback: Listener::open(loopback, MAX_CONNECTIONS, true)? })
    }

    /// Serves for ever. `readiness` says why the daemon is not ready, if it is not.
    pub async fn serve(
        self,
        metrics: Metrics,
        readiness: impl Fn() -> Result<(), String> + Clone + Send + Sync + 'static,
    ) {
        let ready = move || async move {
            readiness().map(|()| "ok\n").map_err(|cause| (StatusCode::SERVICE_UNAVAILABLE, cause + "\n"))
        };
        let routes = Router::new()
            .route("/healthz", get("ok\n"))
            .route("/readyz", get(ready))
            .route("/metrics", get(scrape))
            .fallback((StatusCode::NOT_FOUND, "try /healthz, /readyz or /metrics\n"))
            .with_state(Arc::new(Scraper { metrics, shared: Mutex::default() }));
        tokio::join!(answer(self.loopback, &routes), answer(self.network, &routes));
    }
}

async fn answer(mut listener: Listener, routes: &Router) {
    loop {
        let connection = listener.accept().await;
        let service = TowerToHyperService::new(routes.clone().layer(Extension(connection.peer)));
        let served = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(connection), service);
        tokio::spawn(tokio::time::timeout(DEADLINE, served));
    }
}

async fn scrape(
    State(scraper): State<Arc<Scraper>>,
    Extension(caller): Extension<IpAddr>,
    headers: HeaderMap,
) -> Response {
    let body = if caller.is_loopback() || scraper.has_token(&headers).await {
        scraper.read(true).await
    } else {
        let mut shared = scraper.shared.lock().await;
        if shared.as_ref().is_none_or(|(taken, _)| taken.elapsed() >= SHARED_FOR) {
            *shared = scraper.read(false).await.map(|body| (Instant::now(), body));
        }
        shared.as_ref().map(|(_, body)| body.clone())
    };
    let failure = (StatusCode::INTERNAL_SERVER_ERROR, "a metric could not be collected\n");
    body.map(|body| ([(header::CONTENT_TYPE, OPEN_METRICS)], body)).ok_or(failure).into_response()
}

impl Scraper {
    /// The file is read each time, so that a new token needs no restart.
    async fn has_token(&self, headers: &HeaderMap) -> bool {
        let offered = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let offered = offered.and_then(|value| value.strip_prefix("Bearer "));
        let Some((offered, file)) = offered.zip(self.metrics.token_file.as_ref()) else { return false };
        let token = tokio::fs::read_to_string(file).await.unwrap_or_default();
        !token.trim().is_empty() && bool::from(token.trim().as_bytes().ct_eq(offered.trim().as_bytes()))
    }

    async fn read(self: &Arc<Self>, private: bool) -> Option<String> {
        let scraper = self.clone();
        // Collectors may take locks and ask the kernel.
        let encoded = tokio::task::spawn_blocking(move || {
            let mut body = String::new();
            encode_registry(&mut body, &scraper.metrics.public)?;
            if private {
                encode_registry(&mut body, &scraper.metrics.private)?;
            }
            encode_eof(&mut body).map(|()| body)
        });
        encoded.await.ok()?.ok()
    }
}
