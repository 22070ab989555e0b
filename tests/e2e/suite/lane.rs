//! What a program sees of a connection between two pods.

use hostlane_e2e::*;

fn assert_pod_addresses(connection: &Connection, client: &Pod, server: &Pod, port: u16) {
    assert_eq!(connection.client.local.ip(), client.address(), "{connection:?}");
    assert_eq!(connection.client.peer, server.at(port), "{connection:?}");
    assert_eq!(connection.server.local, server.at(port), "{connection:?}");
    assert_eq!(connection.server.peer, connection.client.local, "{connection:?}");
}

#[test]
fn bytes_arrive_intact_between_pod_addresses_however_the_server_accepts() {
    let test = Test::start();
    let [near, far, server] = test.pods([pod("near").on(1), pod("far").on(0), pod("server").on(1)]);
    for (port, accept) in (80..).zip([Accept::Epoll, Accept::Poll, Accept::Select, Accept::Blocking]) {
        server.serve_by(port, accept);
        for client in [&near, &far] {
            client.await_path(server.at(port), Path::Lane);
            let bulk = assert_carried(&[&server], Path::Lane, 4 << 20, || {
                client.assert_transfer(server.at(port), Path::Lane)
            });
            let blocking = client.connect_many(Target { blocking: true, ..server.at(port).into() }, 3);
            for connection in blocking.iter().chain([&bulk]) {
                assert_eq!(connection.path(), Path::Lane, "{accept:?}: {connection:?}");
                assert_pod_addresses(connection, client, &server, port);
            }
        }
    }
}

#[test]
fn a_closed_port_refuses_and_a_restarted_listener_is_reached_at_once() {
    let test = Test::start();
    let [near, far, server] = test.pods([pod("near").on(1), pod("far").on(0), pod("server").on(1)]);
    let assert_refused = |client: &Pod| {
        for blocking in [false, true] {
            let outcome = client.try_connect(Target { blocking, ..server.at(80).into() });
            assert_eq!(outcome.unwrap_err(), "ECONNREFUSED", "from {}, blocking: {blocking}", client.name);
        }
    };
    for client in [&near, &far] {
        client.await_failure(server.at(80), "ECONNREFUSED");
        for accept in [Accept::Epoll, Accept::Blocking] {
            assert_refused(client);
            server.serve_by(80, accept);
            client.connect(server.at(80));
            client.await_path(server.at(80), Path::Lane);
            server.stop_serving(80);
        }
        assert_refused(client);
    }
}

#[test]
fn an_opted_out_pod_and_a_lane_pod_talk_in_both_directions() {
    let test = Test::start();
    let opted_out = Namespace::create();
    opted_out.annotate(MODE, Some("overlay"));
    let [lane, witness, near] =
        test.pods([pod("lane").on(0), pod("witness").on(1), pod("near").on(0).path(Path::Overlay)]);
    let [far] = opted_out.pods([pod("far").on(1)]);
    in_parallel([&lane, &near, &far], |pod| pod.serve(80));
    witness.await_path(lane.at(80), Path::Lane);
    for other in [&near, &far] {
        for (client, server) in [(&lane, other), (other, &lane)] {
            assert_pod_addresses(&client.assert_transfer(server.at(80), Path::Overlay), client, server, 80);
        }
        assert!(!other.read("/proc/self/maps").contains("hostlane"), "{} has the shim", other.name);
    }
}

#[test]
fn a_restricted_pod_takes_the_lane() {
    let test = Test::start();
    test.label("pod-security.kubernetes.io/enforce", Some("restricted"));
    let [server, clients @ ..] = test
        .pods([("server", 0), ("near", 0), ("far", 1)].map(|(name, node)| pod(name).on(node).restricted()));
    server.serve(8080);
    for client in &clients {
        client.await_path(server.at(8080), Path::Lane);
        client.assert_transfer(server.at(8080), Path::Lane);
    }
}

#[test]
fn a_pod_recreated_on_another_node_is_reached_at_once() {
    let test = Test::start();
    let [client, mut server] = test.pair();
    client.await_path(server.at(80), Path::Lane);
    for node in [0, 1] {
        server.delete();
        [server] = test.pods([pod("server").on(node)]);
        server.serve(80);
        assert_pod_addresses(&client.connect(server.at(80)), &client, &server, 80);
        client.await_path(server.at(80), Path::Lane);
    }
}

#[test]
fn the_overlay_carries_datagrams_pings_probes_and_calls_to_the_node() {
    let test = Test::start();
    let probed = pod("probed").on(1).command(&["socat", "TCP6-LISTEN:80,fork,ipv6only=0", "/dev/null"]);
    let probe = json!({"readinessProbe": {"tcpSocket": {"port": 80}, "periodSeconds": 1}});
    let [client, server, node, _] =
        test.pods([pod("client"), pod("server").on(1), node_shell(1), probed.container(probe)]);
    server.serve(80);
    let datagram = client.connect(Target { udp: true, ..server.at(80).into() });
    assert_eq!((datagram.client.local.ip(), datagram.server.peer), (client.address(), datagram.client.local));

    // A packet of the pod's full MTU must fit the tunnel unfragmented.
    let mtu: usize = client.read("/sys/class/net/eth0/mtu").trim().parse().unwrap();
    let payload = mtu - if server.address().is_ipv4() { 28 } else { 48 };
    client.sh(&format!("ping -c 1 -W 5 -M do -s {payload} {}", server.address()));

    assert_eq!(node.connect(server.at(80)).path(), Path::Overlay);
    node.serve(31780);
    assert_eq!(client.connect(node.at(31780)).path(), Path::Overlay);
    let resolved = client.sh("getent ahosts kubernetes.default.svc.cluster.local");
    assert!(resolved.contains("STREAM"), "{resolved}");
}
