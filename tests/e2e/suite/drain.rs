//! A way off the lane, and back with no restart.

use std::time::{Duration, Instant};

use hostlane_e2e::*;

#[test]
fn a_drain_closes_lane_connections_at_its_pace_and_an_undrain_brings_the_lane_back() {
    let test = Test::start();
    let [client, other, server, shell] =
        test.pods([pod("client").annotate(MODE, "lane"), pod("other"), pod("server").on(1), node_shell(0)]);
    server.serve(80);
    let [held, spared] = [&client, &other].map(|from| Held::open(from, &server, server.at(80), Path::Lane));
    let crowd = Crowd::between(&client, &server);
    assert_eq!(crowd.gather(29), 29);

    let began = Instant::now();
    test.hostlane("drain pod/client --rate 10").success();
    assert!(began.elapsed() >= Duration::from_secs(3), "30 connections were closed too fast");
    held.assert_cut();
    crowd.await_cut();
    spared.assert_alive();
    client.assert_transfer(server.at(80), Path::Overlay);
    assert_eq!(test.ask("pods client")["items"][0]["reason"], "drained");
    test.await_event("client", &["for a drain"]);
    assert!(shell.gauge(Component::Router, r#"hostlane_lane_resets_total{reason="drained"}"#) >= Some(30));
    test.hostlane("undrain pod/client").success();
    client.await_path(server.at(80), Path::Lane);

    test.hostlane(&format!("drain ns/{}", test.name)).success();
    spared.assert_cut();
    let [newcomer] = test.pods([pod("newcomer")]);
    newcomer.serve(80);
    newcomer.assert_transfer(server.at(80), Path::Overlay);
    test.hostlane(&format!("undrain namespace/{}", test.name)).success();
    newcomer.await_path(server.at(80), Path::Lane);
    server.await_path(newcomer.at(80), Path::Lane);
    assert!(test.hostlane("drain client").stderr.contains("expected pod/NAME"));
}

#[test]
fn a_pod_returns_to_the_lane_when_its_debug_container_has_ended() {
    let test = Test::start();
    let [client, server] = test.pair();
    client.await_path(server.at(80), Path::Lane);
    let debugger = json!({
        "name": "debugger",
        "image": TOOLBOX,
        "command": ["socat", "-u", "UDP6-RECVFROM:9,ipv6only=0", "-"],
        "securityContext": {"capabilities": {"add": ["NET_ADMIN"]}},
    });
    let containers = json!({"spec": {"ephemeralContainers": [debugger]}});
    api::patch(&format!("{}/ephemeralcontainers", client.api_path()), containers);
    client.await_path(server.at(80), Path::Overlay);
    assert_eq!(test.await_event("client", &["power over the pod's network"])["reason"], "LaneLeft");
    eventually("the lane", || {
        client.sh("bash -c 'echo done >/dev/udp/127.0.0.1/9'");
        let connection = client.connect(server.at(80));
        check(connection.path() == Path::Lane, connection)
    });
}
