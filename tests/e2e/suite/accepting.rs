//! A real program under load for each way of accepting. The `apps` suite has many more.

use hostlane_e2e::*;

use crate::load::*;

fn start_nginx<'a>(pod: &'a Pod, location: &str) -> Process<'a> {
    let listen = pod.at(80);
    let http =
        format!("http {{ access_log off; server {{ listen {listen}; location / {{ {location}; }} }} }}");
    pod.write("/tmp/nginx.conf", format!("user root; pid /tmp/pid; worker_processes 2; events {{}} {http}"));
    // The binary upgrade needs a daemon, started by its full path.
    serve(pod, 80, "/usr/sbin/nginx -c /tmp/nginx.conf")
}

/// Signals nginx's master, and waits until all of its workers have been replaced.
fn replace_workers(pod: &Pod, script: &str) {
    let workers = || pod.sh("pgrep -f '^nginx: worker' || :");
    let old = workers();
    pod.sh(script);
    eventually("new workers", || {
        let now = workers();
        check(!now.is_empty() && now.lines().all(|pid| !old.lines().any(|old| old == pid)), now)
    });
}

#[test]
fn nginx_accepts_directly_as_server_and_proxy_through_a_reload() {
    let test = Test::start();
    let [origin, proxy] = &pair(&test, TOOLBOX);
    write_body(origin);
    start_nginx(origin, "root /tmp");
    start_nginx(proxy, &format!("proxy_pass http://{}", origin.at(80)));
    let reload =
        || [origin, proxy].into_iter().for_each(|pod| replace_workers(pod, "kill -HUP $(cat /tmp/pid)"));
    throughout(reload, || requests(origin, proxy, 80, 200));
    assert_http([origin, proxy], 80, Way::Direct, 1000);
}

#[test]
fn a_blocking_server_answers_doorbells() {
    let test = Test::start();
    let [client, server] = &pair(&test, TOOLBOX);
    write_body(server);
    let script =
        "import http.server as h; h.HTTPServer.request_queue_size = 64; h.test(h.SimpleHTTPRequestHandler";
    serve(
        server,
        80,
        &format!("cd /tmp; exec python3 -c '{script}, port=80, bind=\"{}\")'", server.address()),
    );
    assert_http([client, server], 80, Way::Doorbell, 300);
}

/// nginx scrubs the new binary's environment, so that one has no shim.
#[test]
fn nginx_loses_no_request_to_a_binary_upgrade() {
    let test = Test::start();
    let [client, server] = &pair(&test, TOOLBOX);
    write_body(server);
    start_nginx(server, "root /tmp");
    assert_http([client, server], 80, Way::Direct, 200);
    let upgrade = "kill -USR2 $(cat /tmp/pid)
        until [ -s /tmp/pid.oldbin ] && [ -s /tmp/pid ]; do sleep 0.02; done
        kill -QUIT $(cat /tmp/pid.oldbin)";
    throughout(|| replace_workers(server, upgrade), || requests(client, server, 80, 200));
    eventually("the listener to be withdrawn from the lane", || {
        let before = client.counters().connections;
        requests(client, server, 80, 20);
        let on_overlay = client.counters().connections - before;
        check(on_overlay >= 20, on_overlay)
    });
}

#[test]
fn a_flood_of_short_connections_to_a_blocking_server_moves_to_the_overlay() {
    let test = Test::start();
    let [client, server] = test.pair();
    server.serve_by(81, Accept::Blocking);
    let held = Held::open(&client, &server, server.at(81), Path::Lane);
    eventually("the listener to leave the lane", || {
        let last = client.connect_many(server.at(81), 1500).pop().unwrap();
        check(last.path() == Path::Overlay, last)
    });
    assert!(
        test.hostlane(&format!("explain client {}", server.at(81))).success().contains("short-connections")
    );
    held.assert_alive();
    assert!(
        client.connect_many(server.at(80), 1500).iter().all(|connection| connection.path() == Path::Lane)
    );
}

#[test]
fn a_flood_of_short_connections_within_a_node_moves_to_the_overlay() {
    let test = Test::start();
    let [client, bystander, server] = test.pods([pod("client"), pod("bystander"), pod("server")]);
    server.serve(80);
    let held = Held::open(&client, &server, server.at(80), Path::Lane);
    client.connect_many(server.at(80), 1100);
    client.await_path(server.at(80), Path::Overlay);
    assert!(
        test.hostlane(&format!("explain client {}", server.at(80))).success().contains("short-connections")
    );
    held.assert_alive();
    bystander.assert_transfer(server.at(80), Path::Lane);
}

#[test]
fn a_connection_that_the_keeper_holds_ends_with_an_error_when_the_keeper_dies() {
    let test = Test::exclusive();
    let [client, server, shell] = test.pods([pod("client"), pod("server").on(1).serving(80), node_shell(1)]);
    client.await_path(server.at(80), Path::Lane);
    let shimless = server.serve_without_shim(81);
    let relayed = Held::open(&client, &shimless, server.at(81), Path::Relay);
    // This one's doorbell is never answered.
    let idle = "import socket, time; listener = socket.create_server(('', 82)); time.sleep(60)";
    server.start(&["python3", "-S", "-c", idle]);
    server.await_listener(82);
    let read =
        format!("import socket; print(socket.create_connection(('{}', 82)).recv(1))", server.address());
    let waiting = client.start(&["python3", "-S", "-c", &read]);
    eventually("the doorbell to ring", || {
        let queued = server.sh("ss -Htn state established sport = 82");
        check(!queued.is_empty(), queued)
    });

    shell.signal("hostlane-keeper", "KILL");
    relayed.assert_cut();
    let waiting = waiting.finish(TIMEOUT);
    assert!(waiting.stderr.contains("ConnectionResetError"), "{waiting:?}");
}

#[test]
fn a_relayed_stream_that_ends_in_order_arrives_whole() {
    let test = Test::start();
    let [client, server] = test.pods([pod("client"), pod("server").on(1).serving(80)]);
    client.await_path(server.at(80), Path::Lane);
    let _shimless = server.serve_without_shim(81);
    client.assert_transfer(server.at(81), Path::Relay);
}
