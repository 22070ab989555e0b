//! The gRPC server that routers call. A caller's node is the one in its certificate, never one it names.

mod tokens;

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use hostlane_api::address;
use hostlane_api::controller::controller_server::{Controller, ControllerServer};
use hostlane_api::controller::{
    Addresses, Answer, Certificate, Chunk, Done, EnrolRequest, Event, Identities, Identity, MAX_IDENTIFIED,
    MAX_USED_SERVICES, Pair, Question, Sandboxes, Subscription, endpoint, wireguard,
};
use hostlane_api::listener::Listener;
use hostlane_api::tls::{CONTROLLER_NAME, caller_node};
use hostlane_model::budget::Budget;
use hostlane_model::report;
use hostlane_model::view::Encryption;
pub use tokens::Reviewer;
use tonic::{Request, Response, Status, Streaming};

use crate::api::relay::Relay;
use crate::authority::Authority;
use crate::budgets::Budgets;
use crate::cluster::Report;
use crate::cluster::input::Key;
use crate::events::Recorder;
use crate::hub::{SharedHub, StreamId};

/// Room for the report of a node with 4,000 dual-stack pods, which use as many Services as it may.
const MAX_MESSAGE_BYTES: usize = 768 << 10;
const MAX_ANSWER_BYTES: usize = 64 << 20;
const MAX_TOKEN_BYTES: usize = 16 << 10;
const MAX_STREAMS_PER_CONNECTION: u32 = 128;
const KEEPALIVE: Duration = Duration::from_secs(10);

/// Anyone may try to enrol, and each try costs the API server a TokenReview.
const ENROLMENTS_PER_ADDRESS: Budget = Budget::new(20, Duration::from_secs(1));
const SNAPSHOTS_PER_NODE: Budget = Budget::new(20, Duration::from_secs(1));
const EVENTS_PER_NODE: Budget = Budget::new(200, Duration::from_millis(200));
const LOOKUPS_PER_NODE: Budget = Budget::new(500, Duration::from_millis(5));
const SEVERINGS_PER_NODE: Budget = Budget::new(200, Duration::from_millis(50));
const REPORTS_PER_NODE: Budget = Budget::new(500, REPORT_INTERVAL);
const REPORT_INTERVAL: Duration = Duration::from_millis(10);

pub struct Server {
    pub hub: SharedHub,
    pub authority: Arc<Authority>,
    pub reviewer: Box<dyn Reviewer>,
    /// The user name of the routers' ServiceAccount.
    pub router_user: String,
    pub recorder: Recorder,
    pub relay: Relay,
}

impl Server {
    pub async fn serve(self, listener: &mut Listener) -> anyhow::Result<()> {
        let tls = self.authority.certify_server(CONTROLLER_NAME)?.server_config().client_auth_optional(true);
        let service = ControllerServer::new(Service { server: self, budgets: Budgets::default() });
        tonic::transport::Server::builder()
            .tls_config(tls)?
            .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION)
            .http2_keepalive_interval(Some(KEEPALIVE))
            .http2_keepalive_timeout(Some(KEEPALIVE))
            .add_service(service.max_decoding_message_size(MAX_MESSAGE_BYTES))
            .serve_with_incoming(listener.incoming())
            .await?;
        Ok(())
    }
}

struct Service {
    server: Server,
    /// By call and caller.
    budgets: Budgets<(&'static str, String)>,
}

impl Service {
    fn spend(&self, call: &'static str, caller: &str, budget: Budget) -> Result<(), Status> {
        let affordable = self.budgets.spend((call, caller.into()), budget);
        affordable.then_some(()).ok_or_else(|| Status::resource_exhausted(format!("too many {call}")))
    }
}

/// Runs when a stream ends, however it does.
struct OnEnd {
    hub: SharedHub,
    node: String,
    id: StreamId,
    end: fn(&Self),
}

impl Drop for OnEnd {
    fn drop(&mut self) {
        (self.end)(self);
    }
}

#[tonic::async_trait]
impl Controller for Service {
    type WatchStream = BoxStream<'static, Result<Chunk, Status>>;
    type AskStream = BoxStream<'static, Result<Question, Status>>;

    async fn enrol(&self, request: Request<EnrolRequest>) -> Result<Response<Certificate>, Status> {
        let caller = request.remote_addr().map(|caller| caller.ip().to_string()).unwrap_or_default();
        self.spend("enrolments", &caller, ENROLMENTS_PER_ADDRESS)?;
        let EnrolRequest { token, public_key } = request.into_inner();
        if token.is_empty() || token.len() > MAX_TOKEN_BYTES {
            return Err(Status::invalid_argument("the token is empty or oversized"));
        }
        let node = tokens::node_of(self.server.reviewer.review(token).await?, &self.server.router_user)
            .inspect_err(|status| {
                tracing::warn!(caller, cause = status.message(), "refused to enrol a caller")
            })?;
        let pem = self.server.authority.certify_node(&node, &public_key);
        let pem = pem.map_err(|error| Status::invalid_argument(format!("unusable public key: {error}")))?;
        tracing::info!(node, "enrolled a router");
        Ok(Response::new(Certificate { pem }))
    }

    async fn watch(&self, request: Request<Subscription>) -> Result<Response<Self::WatchStream>, Status> {
        let (hub, node) = (self.server.hub.clone(), caller_node(&request)?);
        hub.lock().readiness().map_err(Status::unavailable)?;
        self.spend("snapshots", &node, SNAPSHOTS_PER_NODE)?;
        // The router may come from a better replica, and must not be set back to an older policy.
        let freshness = hub.lock().freshness().clone();
        if !freshness.renew().await {
            return Err(Status::unavailable("the controller cannot reach the API server"));
        }
        if !hub.lock().cluster().has_node(&node) {
            return Err(Status::failed_precondition(format!("the cluster has no node {node}")));
        }
        let (id, feed) = hub.lock().subscribe(&node).map_err(Status::unavailable)?;
        let on_end = OnEnd { hub, node, id, end: |it| it.hub.lock().unsubscribe(&it.node, it.id) };
        let updates = stream::try_unfold((feed, on_end), |(mut feed, on_end)| async move {
            // What is still queued when the hub lets go is out of date.
            match feed.recv().await.filter(|_| !feed.is_closed()) {
                Some(chunks) => Ok(Some((stream::iter(chunks).map(Ok), (feed, on_end)))),
                None => Err(match on_end.hub.lock().readiness() {
                    Ok(()) => Status::aborted("the stream fell behind, or the node opened another"),
                    Err(cause) => Status::unavailable(cause),
                }),
            }
        });
        Ok(Response::new(updates.try_flatten().boxed()))
    }

    async fn report(&self, request: Request<Streaming<Sandboxes>>) -> Result<Response<Done>, Status> {
        let (hub, node) = (self.server.hub.clone(), caller_node(&request)?);
        let id = hub.lock().open_reports(&node);
        let stream = OnEnd { hub, node, id, end: |it| _ = it.hub.lock().report(&it.node, it.id, None) };
        let mut reports = request.into_inner();
        while let Some(sandboxes) = reports.message().await? {
            if !stream.hub.lock().report(&stream.node, id, Some(decode_report(sandboxes)?)) {
                return Err(Status::aborted("the node opened another stream"));
            }
            // A report must not be lost, so a hasty node is slowed down rather than refused.
            while self.spend("reports", &stream.node, REPORTS_PER_NODE).is_err() {
                tokio::time::sleep(REPORT_INTERVAL).await;
            }
        }
        Ok(Response::new(Done {}))
    }

    async fn raise(&self, request: Request<Event>) -> Result<Response<Done>, Status> {
        let (node, event) = (caller_node(&request)?, request.into_inner());
        self.spend("events", &node, EVENTS_PER_NODE)?;
        let pod = self.server.hub.lock().cluster().pod_on(&node, &event.pod_uid);
        let pod = pod.ok_or_else(|| Status::not_found(format!("no such pod runs on {node}")))?;
        self.server.recorder.relay(&node, pod, event.warning, &event.reason, &event.message);
        Ok(Response::new(Done {}))
    }

    async fn identify_all(&self, request: Request<Addresses>) -> Result<Response<Identities>, Status> {
        self.spend("lookups", &caller_node(&request)?, LOOKUPS_PER_NODE)?;
        let hub = self.server.hub.lock();
        let identities = request.get_ref().addresses.iter().take(MAX_IDENTIFIED).map(|bytes| {
            let (address, cluster) = (address::decode(bytes)?, hub.cluster());
            let pod = cluster.pod_at(address).map(|(key, workload)| (key, Some(workload)));
            let found = pod.or_else(|| Some((cluster.service_with(address)?, None)));
            let identity = |(key, workload): (&Key, _)| Identity {
                namespace: key.namespace.clone(),
                name: key.name.clone(),
                workload,
            };
            Ok(found.map(identity).unwrap_or_default())
        });
        Ok(Response::new(Identities { identities: identities.collect::<Result<_, Status>>()? }))
    }

    async fn ask(&self, request: Request<Subscription>) -> Result<Response<Self::AskStream>, Status> {
        let mut questions = self.server.relay.connect(caller_node(&request)?);
        Ok(Response::new(stream::poll_fn(move |context| questions.poll_recv(context)).map(Ok).boxed()))
    }

    async fn reply(&self, request: Request<Streaming<Answer>>) -> Result<Response<Done>, Status> {
        let (node, mut parts) = (caller_node(&request)?, request.into_inner());
        let Answer { id, has_failed, part: mut text } = parts.message().await?.unwrap_or_default();
        let reply =
            self.server.relay.claim(&node, id).ok_or_else(|| Status::not_found("nobody waits for it"))?;
        while let Some(Answer { part, .. }) =
            parts.message().await?.filter(|_| text.len() <= MAX_ANSWER_BYTES)
        {
            text.extend(part);
        }
        let _ = reply.send(match has_failed {
            _ if text.len() > MAX_ANSWER_BYTES => {
                Err("the answer is over 64 MiB; ask about fewer pods".into())
            }
            true => Err(String::from_utf8_lossy(&text).into()),
            false => Ok(text),
        });
        Ok(Response::new(Done {}))
    }

    async fn sever(&self, request: Request<Pair>) -> Result<Response<Done>, Status> {
        let (caller, Pair { own, peer }) = (caller_node(&request)?, request.into_inner());
        self.spend("severings", &caller, SEVERINGS_PER_NODE)?;
        let (from, pod) = (address::decode(&own)?, address::decode(&peer)?);
        let node_at = |address| self.server.hub.lock().cluster().node_at(address).map(String::from);
        if node_at(from).is_none_or(|node| node != caller) {
            return Err(Status::permission_denied(format!("no pod of {caller} has the address {from}")));
        }
        if let Some(node) = node_at(pod) {
            let question = serde_json::json!(report::Question::Sever { pod, from }).to_string();
            let answer = self.server.relay.ask(&node, question, None).await;
            answer.map_err(|failure| Status::unavailable(format!("node {node}: {failure}")))?;
        }
        Ok(Response::new(Done {}))
    }
}

fn decode_report(report: Sandboxes) -> Result<Report, Status> {
    /// Two families, and two sandboxes while one replaces the other; twice that, for good measure.
    const MAX_ADDRESSES: usize = 8;
    let sandboxes = report.sandboxes.into_iter().map(|sandbox| {
        let addresses = sandbox.addresses.iter().take(MAX_ADDRESSES).map(|own| address::decode(own));
        Ok((sandbox.pod_uid, addresses.collect::<Result<_, _>>()?))
    });
    let used_services = report.used_services.into_iter().take(MAX_USED_SERVICES).map(endpoint);
    Ok(Report {
        sandboxes: sandboxes.collect::<Result<_, Status>>()?,
        used_services: used_services.collect::<Result<_, _>>()?,
        enforces_tiers: report.enforces_tiers,
        encryption: match report.wireguard {
            Some(it) => Encryption::On(wireguard(it)?),
            None if report.encrypts => Encryption::Keyless,
            None => Encryption::Off,
        },
    })
}
