//! What only a real API server and real routers show of the controller.

use hostlane_e2e::*;

#[test]
fn a_namespaces_bad_annotation_raises_one_warning_however_many_replicas_see_it() {
    let test = Test::start();
    test.annotate(MODE, Some("fastest"));
    let event = test.await_event(&test.name, &["fastest", "lane and overlay"]);
    assert_eq!((&event["type"], &event["reason"]), (&json!("Warning"), &json!("InvalidAnnotation")));
    // Each replica raises its Events in order, so by the second, a duplicate of the first would be there.
    test.annotate(MODE, Some("slowest"));
    test.await_event(&test.name, &["slowest"]);
    assert_eq!(api::list(&test.path("events")).len(), 2);
}

#[test]
fn without_the_controller_a_service_follows_kube_proxy_and_then_returns_to_the_lane() {
    let test = Test::exclusive();
    let web = |name| pod(name).on(1).label("app", "web").serving(80);
    let [client, kept, dropped] = test.pods([pod("client"), web("kept"), web("dropped")]);
    let service =
        (test.service("web", json!({"selector": {"app": "web"}, "ports": [{"port": 80}]}))[0], 80).into();
    client.await_path(service, Path::Lane);

    let deployment = Component::Controller.workload();
    let replicas = api::get(&deployment).unwrap()["spec"]["replicas"].clone();
    let away = Undo::by(|| {
        api::patch(&deployment, json!({"spec": {"replicas": replicas}}));
        Component::Controller.await_rollout();
    });
    api::patch(&deployment, json!({"spec": {"replicas": 0}}));
    client.await_path(service, Path::Overlay);
    dropped.label("app", None);
    eventually("only the remaining backend to be chosen", || {
        let connections = client.connect_many(service, 20);
        check(connections.iter().all(|it| it.server.local == kept.at(80)), connections)
    });
    client.await_path(kept.at(80), Path::Lane);

    drop(away);
    assert_eq!(client.await_path(service, Path::Lane).server.local, kept.at(80));
}
