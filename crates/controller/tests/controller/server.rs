//! The real server over TLS on a loopback port of its own. Only the API server is stood in for.

use std::sync::Arc;
use std::time::Instant;

use futures::StreamExt;
use hostlane_api::controller::controller_client::ControllerClient;
use hostlane_api::controller::{Addresses, Assembler, EnrolRequest, Event, Sandbox, Sandboxes, Subscription};
use hostlane_api::listener::Listener;
use hostlane_api::tls::{Credentials, enrolment_config};
use hostlane_controller::authority::Authority;
use hostlane_controller::cluster::Kind;
use hostlane_controller::events::Recorder;
use hostlane_controller::server::{Reviewer, Server};
use hostlane_model::view::{Change, NodeView};
use k8s_openapi::api::authentication::v1::TokenReviewStatus;
use k8s_openapi::api::events::v1 as events;
use parking_lot::Mutex;
use rcgen::{KeyPair, PublicKeyData};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};
use tonic::{Code, Status};

use crate::world::*;

/// A token here is the JSON of its own review.
struct Credulous;

#[tonic::async_trait]
impl Reviewer for Credulous {
    async fn review(&self, token: String) -> Result<TokenReviewStatus, Status> {
        Ok(serde_json::from_str(&token).unwrap())
    }
}

fn token(node: &str) -> Value {
    let user = json!({"username": "router", "extra": {"authentication.kubernetes.io/node-name": [node]}});
    json!({"authenticated": true, "audiences": ["hostlane"], "user": user})
}

struct Running {
    endpoint: Endpoint,
    authority: String,
    events: mpsc::Receiver<events::Event>,
    watches: JoinHandle<()>,
}

impl Running {
    async fn start() -> Self {
        let mut world = World::new();
        let admitting =
            policy("x/policy", json!({"ingress": [{"from": [{"namespaceSelector": matching("ns", "y")}]}]}));
        world.apply([pod("x/a", "10.0.0.1"), pod("y/b", "10.0.1.1").with("status", json!({})), admitting]);
        let (authority, (recorder, events)) = (Authority::generate().unwrap(), Recorder::new());
        let mut listener = Listener::bind(([127, 0, 0, 1], 0).into(), 1000).unwrap();
        let endpoint = Endpoint::from_shared(format!("https://{}", listener.address().unwrap())).unwrap();
        let freshness = world.hub.freshness().clone();
        let mut demands = freshness.demands();
        let watches = tokio::spawn(async move {
            while demands.changed().await.is_ok() {
                Kind::ALL.into_iter().for_each(|kind| freshness.confirm(kind, Instant::now()));
            }
        });
        let running = Self { endpoint, authority: authority.certificate().into(), events, watches };
        let (hub, authority) = (Arc::new(Mutex::new(world.hub)), Arc::new(authority));
        let server = Server {
            relay: Default::default(),
            hub,
            authority,
            reviewer: Box::new(Credulous),
            router_user: "router".into(),
            recorder,
        };
        tokio::spawn(async move { server.serve(&mut listener).await });
        running
    }

    fn client(&self, tls: ClientTlsConfig) -> ControllerClient<Channel> {
        ControllerClient::new(self.endpoint.clone().tls_config(tls).unwrap().connect_lazy())
    }

    async fn enrol(&self, token: Value) -> Result<Credentials, Status> {
        let key = KeyPair::generate().unwrap();
        let enrolment = EnrolRequest { token: token.to_string(), public_key: key.subject_public_key_info() };
        let certificate =
            self.client(enrolment_config(&self.authority)).enrol(enrolment).await?.into_inner().pem;
        Ok(Credentials { authority: self.authority.clone(), certificate, key: key.serialize_pem() })
    }

    async fn router(&self, node: &str) -> ControllerClient<Channel> {
        self.client(self.enrol(token(node)).await.unwrap().controller_config())
    }
}

#[tokio::test]
async fn a_router_gets_its_own_view_and_then_what_another_node_reports() {
    let running = Running::start().await;
    let mut router = running.router("n0").await;
    let mut chunks = router.watch(Subscription {}).await.unwrap().into_inner();
    let mut next =
        async || Assembler::default().push(chunks.message().await.unwrap().unwrap()).unwrap().unwrap().0;
    let mut view = NodeView::default();
    view.apply(next().await);
    assert_eq!(view.pods.keys().collect::<Vec<_>>(), ["x/a"]);

    let report = Sandboxes {
        sandboxes: vec![Sandbox { pod_uid: "y/b".into(), addresses: vec![vec![10, 0, 1, 7]] }],
        ..Sandboxes::default()
    };
    let mut other = running.router("n1").await;
    tokio::spawn(async move {
        other.report(futures::stream::iter([report]).chain(futures::stream::pending())).await
    });
    assert!(
        matches!(&next().await.changes[..], [Change::Members { added, .. }] if added[0].address == ip("10.0.1.7"))
    );
    let addresses = Addresses { addresses: vec![vec![10, 0, 1, 7], vec![10, 0, 1, 8]] };
    let found = router.identify_all(addresses).await.unwrap().into_inner().identities;
    let found = Vec::from_iter(found.iter().map(|it| (&*it.namespace, &*it.name, it.workload.as_deref())));
    assert_eq!(found, [("y", "b", Some("pod/b")), ("", "", None)]);
}

#[tokio::test]
async fn only_a_routers_token_that_names_a_node_enrols() {
    let running = Running::start().await;
    for (path, value, code) in [
        ("authenticated", json!(false), Code::Unauthenticated),
        ("audiences", json!(["https://kubernetes.default.svc"]), Code::Unauthenticated),
        ("audiences", json!(null), Code::Unauthenticated),
        ("user.username", json!("someone"), Code::PermissionDenied),
        ("user.extra", json!(null), Code::PermissionDenied),
        ("error", json!("x".repeat(20_000)), Code::InvalidArgument),
    ] {
        assert_eq!(running.enrol(token("n0").with(path, value)).await.unwrap_err().code(), code, "{path}");
    }
    let (node, expiry) = running.enrol(token("n0")).await.unwrap().subject().unwrap();
    let hours = expiry.duration_since(std::time::SystemTime::now()).unwrap().as_secs().div_ceil(3600);
    assert_eq!((node.as_str(), hours), ("n0", 24));
}

#[tokio::test]
async fn a_flood_of_enrolments_is_refused() {
    let running = Running::start().await;
    let outcomes = futures::future::join_all((0..60).map(|_| running.enrol(token("n0")))).await;
    assert!(
        outcomes.iter().any(|outcome| outcome.as_ref().is_err_and(|it| it.code() == Code::ResourceExhausted))
    );
}

#[tokio::test]
async fn nothing_is_told_without_a_certificate_from_this_authority() {
    let (running, elsewhere) = (Running::start().await, Running::start().await);
    let mut anonymous = running.client(enrolment_config(&running.authority));
    assert_eq!(anonymous.watch(Subscription {}).await.unwrap_err().code(), Code::Unauthenticated);
    assert_eq!(anonymous.identify_all(Addresses::default()).await.unwrap_err().code(), Code::Unauthenticated);
    let foreign =
        Credentials { authority: running.authority.clone(), ..elsewhere.enrol(token("n0")).await.unwrap() };
    assert!(running.client(foreign.controller_config()).watch(Subscription {}).await.is_err());
    let removed = running.router("gone").await.watch(Subscription {}).await;
    assert_eq!(removed.unwrap_err().code(), Code::FailedPrecondition);
}

#[tokio::test]
async fn the_controller_does_not_pass_for_a_node() {
    let running = Running::start().await;
    let credentials = running.enrol(token("n0")).await.unwrap();
    assert!(running.client(credentials.client_config("controller")).watch(Subscription {}).await.is_err());
}

#[tokio::test]
async fn a_router_raises_events_only_on_its_own_pods() {
    let mut running = Running::start().await;
    let event =
        Event { pod_uid: "x/a".into(), warning: true, reason: "Revoked".into(), message: "é".repeat(600) };
    assert_eq!(running.router("n1").await.raise(event.clone()).await.unwrap_err().code(), Code::NotFound);
    running.router("n0").await.raise(event).await.unwrap();
    let raised = running.events.try_recv().unwrap();
    assert_eq!(raised.regarding.unwrap().name.as_deref(), Some("a"));
    assert_eq!((raised.reporting_instance.as_deref(), raised.note.unwrap().len()), (Some("n0"), 1024));
    assert!(running.events.is_empty());
}

#[tokio::test]
async fn a_nodes_second_stream_ends_its_first() {
    let mut router = Running::start().await.router("n0").await;
    let mut first = router.watch(Subscription {}).await.unwrap().into_inner();
    first.message().await.unwrap();
    let _second = router.watch(Subscription {}).await.unwrap();
    assert_eq!(first.message().await.unwrap_err().code(), Code::Aborted);
}

#[tokio::test]
async fn a_replica_that_has_just_lost_the_api_server_sets_no_router_back_to_its_view() {
    let running = Running::start().await;
    let mut router = running.router("n0").await;
    running.watches.abort();
    assert_eq!(router.watch(Subscription {}).await.unwrap_err().code(), Code::Unavailable);
}

#[test]
fn a_key_that_is_not_the_certificates_is_no_authority() {
    let (authority, key) = (Authority::generate().unwrap(), KeyPair::generate().unwrap().serialize_pem());
    assert!(Authority::from_pem(authority.certificate(), &key).is_none());
}
