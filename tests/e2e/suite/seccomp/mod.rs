//! Go and static programs reach the lane through the launcher's filter.

use std::sync::LazyLock;

use hostlane_e2e::*;

use crate::scale;
use crate::scene::{Scene, replace};

static WEB: LazyLock<Vec<u8>> = LazyLock::new(|| compile_go("tests/e2e/suite/seccomp/web.go"));
static STATIC: LazyLock<Vec<u8>> =
    LazyLock::new(|| compile_c("musl-gcc", "-static -pthread", &["tests/e2e/suite/seccomp/static.c"]));

/// The connections that were begun or accepted in each pod's own network namespace during `work`.
fn opened_in<const N: usize>(pods: [&Pod; N], work: impl FnOnce()) -> [u64; N] {
    let before = pods.map(|pod| pod.counters().connections);
    work();
    std::array::from_fn(|index| pods[index].counters().connections - before[index])
}

/// Runs /tmp/program as the container's own command, once the test has put it there.
fn awaiting_program(spec: PodSpec, arguments: &str) -> PodSpec {
    let script = format!("until [ -x /tmp/program ]; do sleep 0.1; done; exec /tmp/program {arguments}");
    spec.command(&["sh", "-c", &script])
}

fn load(client: &Pod, server: &Pod, count: usize) {
    let url = format!("http://{}", server.at(80));
    client.start(&[LAUNCHER, "/tmp/program", "load", &url, &count.to_string()]).finish(5 * TIMEOUT).success();
}

fn await_go_on_the_lane(client: &Pod, server: &Pod) {
    eventually("Go programs to take the lane", || {
        let opened = opened_in([client, server], || load(client, server, 1));
        check(opened == [0, 0], opened)
    });
}

#[test]
fn go_programs_make_short_connections_on_the_lane_and_lose_none_to_router_restarts() {
    let test = Test::exclusive();
    test.annotate(INTERCEPT, Some(" Seccomp "));
    let [client, server] = test.pods([pod("client"), awaiting_program(pod("server").on(1), "serve 80")]);
    [&client, &server].iter().for_each(|pod| pod.write("/tmp/program", &*WEB));
    server.await_listener(80);
    await_go_on_the_lane(&client, &server);

    let count = scale(10_000, 100_000);
    let [by_client, by_server] = opened_in([&client, &server], || load(&client, &server, count));
    assert!(by_client < count as u64 / 100, "{by_client} of {count} connections took the overlay");
    assert!(by_server < count as u64 / 4, "{by_server} of {count} connections were not accepted directly");

    std::thread::scope(|scope| {
        let loading = scope.spawn(|| load(&client, &server, count));
        while !loading.is_finished() {
            replace(Component::Router);
        }
    });
    await_go_on_the_lane(&client, &server);
}

#[test]
fn every_way_of_accepting_works_beside_the_shim_and_is_revoked() {
    let test = Test::start();
    let [client, server] = test.pods([pod("client"), pod("server").on(1)]);
    let [trapped_client, trapped_server] = [&client, &server].map(Pod::trapped);
    for (port, accept) in (80..).zip([Accept::Epoll, Accept::Poll, Accept::Select, Accept::Blocking]) {
        trapped_server.serve_by(port, accept);
        // With the shim alone, with the filter alone, and with both.
        for client in [&client, &trapped_client, &client.under(&[LAUNCHER])] {
            client.await_path(server.at(port), Path::Lane);
            let Connection { client, server } = client.assert_transfer(server.at(port), Path::Lane);
            assert_eq!((client.local, client.peer), (server.peer, server.local), "{accept:?}");
        }
    }
    trapped_client.await_failure(server.at(79), "ECONNREFUSED");

    let held = Held::open(&trapped_client, &trapped_server, server.at(80), Path::Lane);
    test.policy("deny", json!({"podSelector": {}}));
    held.assert_cut();
}

#[test]
fn a_service_takes_the_lane_once_all_of_its_backends_do() {
    let test = Test::start();
    let backend = |name| pod(name).on(1).label("app", "web").serving(80);
    let [client, _, second] = test.pods([pod("client"), backend("first"), backend("second")]);
    let service =
        (test.service("web", json!({"selector": {"app": "web"}, "ports": [{"port": 80}]}))[0], 80).into();
    let client = client.trapped();
    for (mode, path) in [(Some("overlay"), Path::Overlay), (None, Path::Lane)] {
        second.annotate(MODE, mode);
        client.await_path(service, path);
        eventually("an even spread", || {
            let connections = client.connect_many(service, 400);
            assert!(connections.iter().all(|connection| connection.client.peer == service));
            let share =
                |name| connections.iter().filter(|it| it.server.pod == name && it.path() == path).count();
            check(share("first") > 170 && share("second") > 170, (share("first"), share("second")))
        });
    }
}

/// The keeper has threads for 64 of them, and the others wait in the kernel, where they race with those.
#[test]
fn more_blocking_workers_than_the_keeper_has_threads_hold_up_no_connect() {
    let test = Test::start();
    let [server] = test.pods([pod("server")]);
    let script = "import socket, threading
listener = socket.create_server(('', 80), backlog=128)
def work():
    while True: listener.accept()[0].close()
for _ in range(100): threading.Thread(target=work, daemon=True).start()
for _ in range(3000): socket.create_connection(('127.0.0.1', 80)).recv(1)";
    server.trapped().start(&["python3", "-S", "-c", script]).finish(TIMEOUT).success();
}

#[test]
fn a_held_accept_does_not_keep_its_process_from_stopping() {
    let test = Test::start();
    let [client, server] = test.pair();
    let program = "import os, socket, threading, time
listener = socket.create_server(('', 81))
threading.Thread(target=lambda: [listener.accept()[0].close() for _ in iter(int, 1)]).start()
open('/tmp/pid', 'w').write(str(os.getpid())); time.sleep(600)";
    let _running = server.start(&["env", "-u", "LD_PRELOAD", LAUNCHER, "python3", "-c", program]);
    server.await_listener(81);
    eventually("the accept to be held", || {
        let opened = opened_in([&client], || drop(client.sh(&format!("socat -u TCP:{} -", server.at(81)))));
        check(opened == [0], opened)
    });
    server.sh("sleep 0.3; kill -STOP $(cat /tmp/pid)");
    eventually("both threads to stop", || {
        let states = server.sh("cut -d' ' -f3 /proc/$(cat /tmp/pid)/task/*/stat");
        check(states == "T\nT\n", states)
    });
}

#[test]
fn trapped_programs_outlive_their_keeper_even_after_a_router_restart() {
    let scene = Scene::set();
    let (client, server) = (scene.client.trapped(), scene.server.trapped());
    server.serve(81);
    server.serve_by(82, Accept::Blocking);
    let await_lane = || [81, 82].map(|port| client.await_path(server.at(port), Path::Lane));
    await_lane();
    replace(Component::Router);
    for _ in 0..scale(2, 20) {
        await_lane();
        let traffic = Traffic::start(&client, server.at(81), Path::Lane);
        for shell in &scene.shells {
            shell.sh(&format!("kill -KILL {}", shell.processes("hostlane-keeper")[0]));
        }
        await_lane();
        let report = traffic.stop();
        assert!(report.broken.is_empty() && report.outage < 1.0, "{report:?}");
    }
}

#[test]
fn the_launcher_changes_nothing_in_a_restricted_pod_with_no_libc() {
    let test = Test::start();
    test.label("pod-security.kubernetes.io/enforce", Some("restricted"));
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("static");
    std::fs::write(&file, &*STATIC).unwrap();
    kubectl(&["-n", &test.name, "create", "configmap", "program", "--from-file", file.to_str().unwrap()]);
    let images = kubectl(&["get", "node", &nodes()[1].name, "-o", "jsonpath={.status.images[*].names[-1]}"]);
    let image = images.split(' ').find(|name| name.contains("pause")).expect("the node has a sandbox image");

    let bare = |name: &str, intercept| {
        let volume = json!({"name": "program", "configMap": {"name": "program", "defaultMode": 0o755}});
        (pod(name).on(1).restricted().annotate(INTERCEPT, intercept))
            .command(&["/bin/static", "serve", any_address(), "", "two words"])
            .container(json!({"image": image, "volumeMounts": [{"name": "program", "mountPath": "/bin"}]}))
            .spec(json!({"volumes": [volume], "terminationGracePeriodSeconds": 30, "restartPolicy": "Never",
                "securityContext": {"sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}]}}))
    };
    let [client, launched, plain] =
        test.pods([pod("client").restricted(), bare("launched", "seccomp"), bare("plain", "preload")]);
    client.write("/tmp/static", &*STATIC);
    let dial = |server: &Pod| {
        let dial = [LAUNCHER, "/tmp/static", "dial-in-a-storm", &server.address().to_string()];
        let mut status = 0;
        let [opened] = opened_in([&client], || status = client.run(&dial).status);
        check(status == 0, status).map(|()| opened)
    };
    eventually("the launched server to be on the lane", || {
        dial(&launched).and_then(|opened| check(opened == 0, opened))
    });
    assert!(eventually("the plain server", || dial(&plain)) > 0);

    let logs = [&launched, &plain].map(|pod| kubectl(&["-n", &test.name, "logs", &pod.name]));
    assert!(logs[0] == logs[1] && logs[0].starts_with("pid 1\n"), "{logs:?}");
    // The deadline has the kubelet send SIGTERM, and leaves the pod to be read.
    api::patch(&launched.api_path(), json!({"spec": {"activeDeadlineSeconds": 1}}));
    eventually("the program's own exit status", || {
        let state = &api::get(&launched.api_path()).unwrap()["status"]["containerStatuses"][0]["state"];
        check(state["terminated"]["exitCode"] == 42, state)
    });
}

#[test]
fn static_programs_ride_out_a_storm_of_signals_and_are_revoked() {
    let test = Test::start();
    let [client, server] = test.pods([pod("client"), pod("server").on(1)]);
    [&client, &server].iter().for_each(|pod| pod.write("/tmp/static", &*STATIC));
    let (stormy, host) = (
        server.start(&[LAUNCHER, "/tmp/static", "serve-in-a-storm", any_address()]),
        server.address().to_string(),
    );
    server.await_listener(80);
    eventually("a whole run on the lane", || {
        let [opened] = opened_in([&client], || {
            drop(client.sh(&format!("{LAUNCHER} /tmp/static dial-in-a-storm {host}")))
        });
        check(opened == 0, opened)
    });

    let [opened] = opened_in([&client], || {
        let holding = client.start(&[LAUNCHER, "/tmp/static", "hold", &host]);
        eventually("the connection", || {
            let call = client.read(&format!("/proc/{}/wchan", holding.pid));
            check(call.contains("wait_woken") || call.contains("sk_wait_data"), call)
        });
        test.policy("deny", json!({"podSelector": {}}));
        holding.finish(TIMEOUT).success();
    });
    assert_eq!(opened, 0);
    stormy.signal("KILL");
    assert_eq!(stormy.finish(TIMEOUT).stderr, "");
}

#[test]
fn rewriting_the_address_during_connect_never_reaches_a_forbidden_pod() {
    let test = Test::start();
    let [client, allowed, forbidden] =
        test.pods([pod("client"), pod("allowed").on(1), pod("forbidden").on(1)]);
    [&allowed, &forbidden].iter().for_each(|pod| pod.serve(80));
    let only = |name| json!({"matchLabels": {"pod": name}});
    test.policy(
        "one",
        json!({"podSelector": only("client"), "egress": [{"to": [{"podSelector": only("allowed")}]}]}),
    );
    client.await_failure(forbidden.at(80), "ETIMEDOUT");
    client.await_path(allowed.at(80), Path::Lane);

    client.write("/tmp/static", &*STATIC);
    let arrivals =
        || (forbidden.call::<u64>(&ECHO, "count_arrivals", json!({})), forbidden.counters().connections);
    let (before, mut completed) = (arrivals(), 0);
    let race = format!("{LAUNCHER} /tmp/static race {} {}", allowed.address(), forbidden.address());
    let [by_overlay] = opened_in([&allowed], || completed = client.sh(&race).parse().unwrap());
    assert!(completed > by_overlay + 100, "of {completed} connections, {by_overlay} took the overlay");
    assert_eq!(arrivals(), before);
}

#[test]
fn a_pod_is_told_what_would_move_its_go_program_to_the_lane() {
    let test = Test::start();
    let spec = |name| awaiting_program(pod(name), "serve 80");
    // A process may have only one filter that is answered, so the inner launcher fails.
    let twice = pod("twice").annotate(INTERCEPT, "seccomp").command(&[LAUNCHER, "sleep", "infinity"]);
    let [plain, launched, _] =
        test.pods([spec("plain"), spec("launched").annotate(INTERCEPT, "seccomp"), twice]);
    test.await_event("twice", &["could not install its filter", "busy"]);
    for pod in [&plain, &launched] {
        pod.write("/tmp/program", &*WEB);
        pod.await_listener(80);
    }
    let advice = |pod: &Pod| test.hostlane(&format!("pods {}", pod.name)).success();
    assert!(!advice(&launched).contains("Go or static"));
    eventually("no advice where the shortcut serves", || {
        check(!advice(&plain).contains("Go or"), advice(&plain))
    });
    // A pod with a limit has no shortcut.
    plain.annotate("kubernetes.io/egress-bandwidth", Some("1G"));
    eventually("advice", || check(advice(&plain).contains("hostlane.io/intercept=seccomp"), advice(&plain)));
    plain.annotate(INTERCEPT, Some("seccomp"));
    eventually("advice to restart", || check(advice(&plain).contains("restart the pod, on"), advice(&plain)));
    plain.annotate(INTERCEPT, Some("ptrace"));
    test.await_event("plain", &["ptrace", "preload and seccomp"]);
}
