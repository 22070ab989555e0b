//! A server behaves under pressure as on the overlay, and is back on the lane when the pressure ends.

use hostlane_e2e::*;

static PRESSURE: Module = Module { name: "pressure", source: include_str!("pressure.py"), imports: &[&ECHO] };

#[test]
fn a_stuck_servers_backlog_fills_so_that_its_clients_can_go_elsewhere() {
    const BACKLOG: usize = 4;
    let test = Test::start();
    let [client, server] = test.pair();
    client.await_path(server.at(80), Path::Lane);
    let mut held = 0;
    for (port, accept) in [(81, Accept::Blocking), (82, Accept::Epoll)] {
        server.call::<()>(
            &PRESSURE,
            "serve_stuck",
            json!({"port": port, "backlog": BACKLOG, "accept": accept}),
        );
        client.connect(server.at(port));
        let on_lane: Vec<bool> =
            client.call(&PRESSURE, "crowd", json!({"host": server.address(), "port": port, "most": 40}));
        // The companion has a queue of its own, and Linux lets each hold one more than its backlog.
        assert!(on_lane.len() <= 2 * (BACKLOG + 1), "{accept:?}: {on_lane:?}");
        held += on_lane.len();
    }
    let [lane] = test.pods([node_shell(1)]).map(|shell| shell.in_lane());
    let server_ports = lane.sh("ss -Hltn | awk '$3 == 4 && $2 == 5' | wc -l");
    assert_eq!(server_ports.trim(), "2", "the connections do not wait in both companions");
    server.call::<()>(&PRESSURE, "resume", json!({}));
    assert_eq!(client.call::<usize>(&PRESSURE, "await_greetings", json!({})), held);
    (81..=82).for_each(|port| drop(client.await_path(server.at(port), Path::Lane)));
}

#[test]
fn a_pods_own_somaxconn_holds_on_the_lane() {
    let test = Test::start();
    let [server, shell] = test.pods([pod("server"), node_shell(0)]);
    shell.in_network_of(&server).sh("sysctl -w net.core.somaxconn=20000");
    eventually("a companion with that backlog", || {
        server.call::<()>(
            &PRESSURE,
            "serve_stuck",
            json!({"port": 80, "backlog": 16_384, "accept": Accept::Epoll}),
        );
        check(shell.in_lane().sh("ss -Hltn").contains(" 16384 "), "there is none")
    });
}

#[test]
fn a_blocking_server_serves_a_client_whose_port_its_own_pod_listens_on() {
    let test = Test::start();
    let [client, server] = test.pair();
    server.serve_by(81, Accept::Blocking);
    let mut taken = Vec::new();
    eventually("a client to show one of the ports that are taken", || {
        let connection = client.await_path(server.at(81), Path::Lane);
        let port = connection.server.peer.port();
        check(taken.contains(&port), connection).inspect_err(|_| {
            // Linux gives the next connections to one destination the ports that follow, but jumps every 10 s.
            let next = Vec::from_iter((port + 1..port + 100).filter(|it| !taken.contains(it)));
            server.call::<()>(&PRESSURE, "occupy", json!({"ports": next}));
            taken.extend(next);
        })
    });
}

#[test]
fn more_workers_than_a_lane_port_holds_all_serve_and_fewer_get_the_lane_back() {
    let test = Test::start();
    let [client, server] = test.pair();
    client.await_path(server.at(80), Path::Lane);
    server.call::<()>(&PRESSURE, "serve_many", json!({"ports": vec![81; 300]}));
    eventually("one of the last workers to serve", || {
        client.connect_many(server.at(81), 50);
        check(server.call::<usize>(&PRESSURE, "last_served", json!({})) >= 256, "none has")
    });
    assert_eq!(test.ask("explain client server:81")["routes"][0]["reason"], "mixed-listeners");
    server.call::<()>(&PRESSURE, "keep_only", json!({"count": 10}));
    client.await_path(server.at(81), Path::Lane);
}

#[test]
fn a_server_with_more_listeners_than_lane_ports_seldom_asks_its_router() {
    let test = Test::start();
    let [client, server] = test.pods([pod("client").path(Path::Overlay), pod("server").on(1)]);
    let traced = server.under(&["strace", "-f", "--seccomp-bpf", "--trace=connect", "--output=/tmp/calls"]);
    let ports = Vec::from_iter(1000..1150);
    traced.call::<()>(&PRESSURE, "serve_many", json!({"ports": ports}));
    let calls = || server.read("/tmp/calls").matches("router.sock").count() as u64;
    // By then, each listener could ask again.
    std::thread::sleep(std::time::Duration::from_secs(1));
    let (before, began) = (calls(), std::time::Instant::now());
    ports.iter().for_each(|port| drop(client.connect(server.at(*port))));
    let asked = calls() - before;
    assert!(before > 0 && asked <= began.elapsed().as_secs() + 2, "{before} calls, and then {asked}");
}

#[test]
fn a_worker_that_replaces_another_while_the_router_is_away_serves_at_once() {
    let test = Test::exclusive();
    let [client, server, shell] = test.pods([pod("client"), pod("server").on(1), node_shell(1)]);
    for (port, accept) in [(81, Accept::Epoll), (82, Accept::Blocking)] {
        let replace =
            || server.call::<()>(&PRESSURE, "replace_worker", json!({"port": port, "accept": accept}));
        replace();
        client.await_path(server.at(port), Path::Lane);
        let traffic = Traffic::short(&client, server.at(port));
        let resume = Undo::by(|| shell.signal("hostlane-router", "CONT"));
        shell.signal("hostlane-router", "STOP");
        eventually("the client's lease to lapse", || {
            replace();
            let connections = client.connect_many(server.at(port), 5);
            check(connections[0].path() == Path::Overlay, connections)
        });
        drop(resume);
        client.await_path(server.at(port), Path::Lane);
        // On either path, a killed worker takes its connections with it.
        let report = traffic.stop();
        assert!(
            report.failed.iter().all(|it| it.ends_with("ECONNRESET") || it.ends_with("EPIPE")),
            "{report:?}"
        );
    }
}
