//! hostlane's own processes come and go.

use std::time::{Duration, SystemTime};

use hostlane_e2e::*;

use crate::scale;
use crate::scene::{Scene, replace};

#[test]
fn rolling_restarts_break_no_connection_and_fail_none() {
    Scene::set().ride_out(|| {
        for _ in 0..scale(1, 20) {
            let stamp = json!({"kubectl.kubernetes.io/restartedAt": format!("{:?}", SystemTime::now())});
            in_parallel([Component::Router, Component::Controller], |component| {
                api::patch(
                    &component.workload(),
                    json!({"spec": {"template": {"metadata": {"annotations": stamp}}}}),
                );
                component.await_rollout();
            });
        }
    });
}

#[test]
fn a_killed_router_keeper_or_controller_costs_at_most_the_connections_in_mid_setup() {
    let scene = Scene::set();
    let address = scene.server.at(80);
    let victims = [
        ("hostlane-keeper", None),
        ("hostlane-router", Some(Component::Router)),
        ("hostlane-controller", Some(Component::Controller)),
    ];
    for (program, component) in victims {
        scene.survive(|| {
            for round in 0..scale(1, 20) {
                let attempts = Traffic::short(&scene.client, Target::hasty(address));
                // First both nodes at once, then each alone.
                let shells = [&scene.shells[..], &scene.shells[..1], &scene.shells[1..]][round % 3];
                let running: Vec<_> = shells.iter().filter(|it| !it.processes(program).is_empty()).collect();
                // Both of the controller's replicas may be on one node.
                let expected = if program == "hostlane-controller" { shells.len() - 1 } else { shells.len() };
                assert!(running.len() >= expected, "{program} is not running");
                running.iter().for_each(|shell| shell.signal(program, "KILL"));
                // The kubelet would wait longer and longer before each restart.
                component.into_iter().for_each(replace);
                scene.client.await_path(address, Path::Lane);
                let report = attempts.stop();
                assert!(report.outage < 1.0, "after {program} was killed: {report:?}");
            }
        });
    }
}

#[test]
fn with_the_controller_away_the_last_policy_holds_even_through_a_router_restart() {
    let scene = Scene::set();
    let (test, address) = (&scene.test, scene.server.at(80));
    scene.ride_out(|| {
        let workload = Component::Controller.workload();
        let replicas = api::get(&workload).unwrap()["spec"]["replicas"].clone();
        let scale_to = |replicas: Value| {
            api::patch(&workload, json!({"spec": {"replicas": replicas}}));
            Component::Controller.await_rollout();
        };
        let away = Undo::by(|| scale_to(replicas));
        scale_to(json!(0));

        // Nobody can tell the routers who this is, so it must not get in, whether or not it starts.
        let newcomer = pod("newcomer").label("pod", "stranger");
        let knock = format!(
            "trap exit TERM; for _ in $(seq 500); do echo >/dev/udp/{}/81; sleep 0.1; done & wait",
            address.ip()
        );
        let witness = scene.server.start(&["socat", "-u", "UDP6-RECV:81,ipv6only=0", "-"]);
        test.apply(newcomer.command(&["bash", "-c", &knock]).0);

        let old = Component::Router.pods();
        api::delete(&Component::Router.selection());
        eventually("new routers to run", || {
            let fresh = |pod: &&Value| old.iter().all(|old| old["metadata"]["uid"] != pod["metadata"]["uid"]);
            let running = Component::Router
                .pods()
                .iter()
                .filter(fresh)
                .filter(|pod| pod["status"]["phase"] == "Running")
                .count();
            check(running == old.len(), running)
        });
        scene.client.connect_many(address, 100);

        drop(away);
        Component::Router.await_rollout();
        Pod::await_ready(&test.name, "newcomer");
        scene.client.sh(&format!("bash -c 'echo welcome >/dev/udp/{}/81'", address.ip()));
        assert_eq!(witness.finish(Duration::from_secs(1)).stdout, "welcome\n");
    });
}

#[test]
fn a_router_that_starts_while_a_pod_is_slow_to_stop_holds_up_no_other_pod() {
    let test = Test::exclusive();
    let [slow, server, shell] = test.pods([
        pod("slow").serving(80).spec(json!({"terminationGracePeriodSeconds": 600})),
        pod("server").on(1).serving(80),
        node_shell(0),
    ]);
    let hurry = Undo::by(|| slow.interrupt());
    slow.sh("true");
    api::delete(&slow.api_path());
    api::delete(&Component::Router.selection_on(0));
    Component::Router.await_rollout();
    assert!(test.await_check(0, "runtime", "fail").contains("/slow has stopped"));
    test.pods([pod("meanwhile")])[0].await_path(server.at(80), Path::Overlay);

    drop(hurry);
    test.await_check(0, "runtime", "pass");
    let stranded = test.ask("pods --needs-restart");
    assert_eq!(Vec::from_iter(api::items(&stranded["items"]).iter().map(|it| &it["name"])), ["meanwhile"]);
    test.pods([pod("later")])[0].await_path(server.at(80), Path::Lane);
    assert!(!shell.sh("nft list tables").contains("standby"));
}
