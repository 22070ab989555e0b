//! `hostlane.io/mode`, changed while pods run.

use hostlane_e2e::*;

#[test]
fn every_transition_moves_new_connections_and_breaks_no_established_one() {
    let test = Test::start();
    let [client, server] = test.pair();
    let mut held = vec![Held::open(&client, &server, server.at(80), Path::Lane)];
    let traffic = Traffic::start(&client, server.at(80), Path::Lane);
    // The namespace's value, the client's and the server's. Each row changes the path.
    let transitions = [
        ([None, Some("overlay"), None], Path::Overlay),
        ([None, Some("lane"), None], Path::Lane),
        ([None, None, Some(" Overlay ")], Path::Overlay),
        ([None, None, None], Path::Lane),
        ([Some("overlay"), None, None], Path::Overlay),
        ([Some("overlay"), Some("LANE"), Some("lane ")], Path::Lane),
        ([Some("overlay"), Some("lane"), None], Path::Overlay),
        ([Some("lane"), None, None], Path::Lane),
        ([Some("lane"), Some("overlay"), None], Path::Overlay),
        ([None, None, None], Path::Lane),
    ];
    for ([namespace, on_client, on_server], path) in transitions {
        test.annotate(MODE, namespace);
        client.annotate(MODE, on_client);
        server.annotate(MODE, on_server);
        // A row is three writes, and the path may waver between them.
        eventually(&format!("the {path:?} to hold"), || {
            let paths: Vec<_> = client.connect_many(server.at(80), 50).iter().map(Connection::path).collect();
            check(paths.iter().all(|&taken| taken == path), paths)
        });
        held.push(Held::open(&client, &server, server.at(80), path));
        held.iter().for_each(Held::assert_alive);
    }
    traffic.assert_undisturbed();
}

#[test]
fn an_unknown_value_raises_a_warning_and_leaves_the_pod_on_the_overlay() {
    let test = Test::start();
    let [client, server] = test.pair();
    client.await_path(server.at(80), Path::Lane);
    client.annotate(MODE, Some("fast"));
    assert_eq!(test.await_event("client", &["fast", "lane", "overlay"])["type"], "Warning");
    client.await_path(server.at(80), Path::Overlay);
    client.annotate(MODE, None);
    client.await_path(server.at(80), Path::Lane);
}

#[test]
fn a_pod_created_opted_out_is_told_to_restart_when_it_is_opted_in() {
    let test = Test::start();
    let [client, server] = test.pods([pod("client").path(Path::Overlay), pod("server").on(1).serving(80)]);
    client.annotate(MODE, Some("lane"));
    test.await_event("client", &["restart"]);
    client.assert_transfer(server.at(80), Path::Overlay);

    client.delete();
    let [client] = test.pods([pod("client").annotate(MODE, "lane")]);
    client.await_path(server.at(80), Path::Lane);
}
