//! The API server has authorized only a request's URL and method, so the question may ask for no more.

use axum::body::Body;
use axum::http::{Request, StatusCode};
use hostlane_controller::api::relay::Relay;
use hostlane_controller::api::routes;
use serde_json::{Value, json};
use tonic::codegen::Service;

use crate::world::*;

async fn status(method: &str, path: &str, question: &Value) -> StatusCode {
    let query = String::from_iter(question.to_string().bytes().map(|byte| format!("%{byte:02x}")));
    let request =
        Request::builder().method(method).uri(format!("/apis/hostlane.io/v1/{path}?question={query}"));
    routes(Relay::default()).call(request.body(Body::empty()).unwrap()).await.unwrap().status()
}

#[tokio::test]
async fn a_question_passes_only_at_its_own_resource_verb_and_namespace() {
    let pods = json!({"namespace": "x"});
    let end = "10.0.0.1:80";
    for (question, own_method, own_resource, is_namespaced) in [
        (json!({"ask": "status"}), "GET", "routers", false),
        (json!({"ask": "keeperLog"}), "GET", "routers", false),
        (json!({"ask": "pods", "namespace": "x"}), "GET", "flows", true),
        (json!({"ask": "connections"}), "GET", "flows", false),
        (json!({"ask": "traffic", "name": "a"}), "GET", "flows", false),
        (json!({"ask": "flows", "pods": pods}), "GET", "flows", true),
        (
            json!({"ask": "departure", "pod": pods, "destination": end, "protocol": "TCP"}),
            "GET",
            "flows",
            true,
        ),
        (json!({"ask": "capture", "pod": pods, "ends": false}), "POST", "captures", true),
        (json!({"ask": "drain", "pods": pods, "most": 1}), "POST", "drains", true),
    ] {
        for method in ["GET", "POST", "HEAD"] {
            for resource in ["routers", "flows", "captures", "drains", "watch"] {
                for (scope, is_enough) in
                    [("", true), ("namespaces/x/", is_namespaced), ("namespaces/y/", false)]
                {
                    let passes = is_enough && (method, resource) == (own_method, own_resource);
                    // No router is connected.
                    let expected =
                        if passes { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::FORBIDDEN };
                    let path = format!("{scope}{resource}/n0");
                    assert_eq!(
                        status(method, &path, &question).await,
                        expected,
                        "{method} {path} {question}"
                    );
                }
            }
        }
    }
    assert_eq!(status("GET", "flows/n0", &json!({"ask": "novel"})).await, StatusCode::BAD_REQUEST);
}

#[test]
fn a_pods_workload_is_what_people_made_and_is_plain_text() {
    for (kind, name, expected) in [
        ("ReplicaSet", "my-web-7d9f", Some("deployment/my-web")),
        ("ReplicaSet", "bare-set", Some("replicaset/bare-set")),
        ("Job", "backup-29971234", Some("cronjob/backup")),
        ("Job", "backup-2", Some("job/backup-2")),
        ("StatefulSet", "a\"}\n\\b", Some("statefulset/ab")),
        ("Node", "n0", None),
    ] {
        let (mut world, owners) = (
            World::new(),
            json!([{"kind": "X", "name": "x"}, {"kind": kind, "name": name, "controller": true}]),
        );
        world.apply([pod("x/a", "10.0.0.1")
            .with("metadata.ownerReferences", owners)
            .with("metadata.labels.pod-template-hash", json!("7d9f"))]);
        assert_eq!(world.pod("x/a").workload.as_deref(), expected);
    }
}
