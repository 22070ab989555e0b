//! The API `hostlane.io/v1`, through which the CLI asks routers.
//!
//! Only the API server may call it, and has by then checked the user's right to the URL. So all that is left to check
//! is that a question asks for no more than its URL says.

pub mod registration;
pub mod relay;

use std::sync::Arc;

use axum::extract::{Path, Query, Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get};
use axum::{Json, Router};
use hostlane_api::listener::Listener;
use hostlane_api::tls;
use hostlane_model::report::{API, Question, Resource};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::watch;

use self::registration::FrontProxy;
use self::relay::{Failure, Relay};
use crate::authority::secret::Held;

#[derive(Deserialize)]
struct Target {
    namespace: Option<String>,
    resource: String,
    node: String,
}

#[derive(Deserialize)]
struct Asked {
    question: String,
}

/// Each authority, and each front proxy's, gets a server of its own. Never returns.
pub async fn serve(
    mut listener: Listener,
    service_name: String,
    relay: Relay,
    mut authorities: watch::Receiver<Held>,
    mut proxies: watch::Receiver<Option<Arc<FrontProxy>>>,
) {
    loop {
        let current = authorities.borrow_and_update().clone().zip(proxies.borrow_and_update().clone());
        let serving = async {
            let Some((authority, proxy)) = current else { return Ok(()) };
            let own = tls::Credentials {
                authority: proxy.authority.clone(),
                ..authority.certify_server(&service_name)?
            };
            let routes = routes(relay.clone()).layer(middleware::from_fn_with_state(proxy, admit));
            let server =
                tonic::transport::Server::builder().accept_http1(true).tls_config(own.server_config())?;
            anyhow::Ok(server.serve_with_incoming(routes, listener.incoming()).await?)
        };
        let failing = async {
            serving.await.unwrap_or_else(|error| tracing::error!("the CLI's API is not served: {error:#}"));
            std::future::pending().await
        };
        tokio::select! {
            () = failing => {}
            Ok(()) = authorities.changed() => {}
            Ok(()) = proxies.changed() => {}
        }
    }
}

pub fn routes(relay: Relay) -> Router {
    let resources = Resource::ALL.map(|it| {
        let verb = if it.acts() { "create" } else { "get" };
        json!({"name": it.name(), "singularName": "", "kind": format!("{it:?}"), "namespaced": it != Resource::Router, "verbs": [verb]})
    });
    let discovery =
        json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": API, "resources": resources});
    Router::new()
        .route(&format!("/apis/{API}"), get(Json(discovery)))
        .route(&format!("/apis/{API}/{{resource}}/{{node}}"), any(ask))
        .route(&format!("/apis/{API}/namespaces/{{namespace}}/{{resource}}/{{node}}"), any(ask))
        .fallback(async || refusal(StatusCode::NOT_FOUND, "use `kubectl hostlane`"))
        .with_state(relay)
}

/// The handshake has verified the certificate.
async fn admit(State(proxy): State<Arc<FrontProxy>>, request: Request, next: Next) -> Response {
    match tls::caller_name(request.extensions()) {
        Some(name) if proxy.names.is_empty() || proxy.names.contains(&name) => next.run(request).await,
        _ => refusal(StatusCode::UNAUTHORIZED, "only the API server may call"),
    }
}

async fn ask(
    State(relay): State<Relay>,
    method: Method,
    Path(target): Path<Target>,
    Query(asked): Query<Asked>,
) -> Response {
    let Ok(question) = serde_json::from_str::<Question>(&asked.question) else {
        return refusal(StatusCode::BAD_REQUEST, "the controller does not understand the question");
    };
    let resource = question.resource();
    let is_within = target.namespace.as_deref().is_none_or(|namespace| question.is_within(namespace));
    if !is_within
        || resource.name() != target.resource
        || method != if resource.acts() { Method::POST } else { Method::GET }
    {
        return refusal(StatusCode::FORBIDDEN, "the question asks for more than its URL says");
    }
    // As it was read here, so that the router cannot read it otherwise.
    match relay.ask(&target.node, json!(question).to_string(), target.namespace).await {
        Ok(answer) => ([(header::CONTENT_TYPE, "application/json")], answer).into_response(),
        Err(failure) => {
            let code = match failure {
                Failure::Absent => StatusCode::SERVICE_UNAVAILABLE,
                Failure::Busy => StatusCode::TOO_MANY_REQUESTS,
                Failure::Late => StatusCode::GATEWAY_TIMEOUT,
                Failure::Refused(_) => StatusCode::UNPROCESSABLE_ENTITY,
            };
            refusal(code, &failure.to_string())
        }
    }
}

fn refusal(code: StatusCode, message: &str) -> Response {
    let status = json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code.as_u16(), "message": message});
    (code, Json(status)).into_response()
}
