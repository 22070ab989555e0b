//! An option that guards a listener guards it on the lane too, by taking it off the lane.

use hostlane_e2e::*;

use crate::scene::replace;

static OPTIONS: Module =
    Module { name: "listener_options", source: include_str!("listener_options.py"), imports: &[&ECHO] };

#[test]
fn an_option_that_is_set_after_listen_shuts_clients_out_as_on_the_overlay() {
    let test = Test::exclusive();
    let [client, server] = test.pair();
    let trapped = server.trapped();
    let cases =
        [(&server, "key", false), (&server, "ttl", false), (&server, "key", true), (&trapped, "key", false)];
    let ports = 81..81 + cases.len() as u16;
    for (port, (agent, option, unseen)) in ports.clone().zip(cases) {
        agent.serve(port);
        client.await_path(server.at(port), Path::Lane);
        let arguments = json!({"port": port, "option": option, "client": client.address(), "unseen": unseen});
        agent.call::<()>(&OPTIONS, "restrict", arguments);
    }
    let assert_shut_out = || {
        let attempts = ports.clone().flat_map(|port| [Target::hasty(server.at(port)); 5]);
        let outcomes = client.probe(attempts);
        assert!(outcomes.iter().all(Result::is_err), "{outcomes:?}");
        client.await_path(server.at(80), Path::Lane);
    };
    for port in ports.clone() {
        eventually("the reason", || {
            let route = &test.ask(&format!("explain client server:{port}"))["routes"][0];
            check(route["reason"] == "listener-option", route)
        });
    }
    assert_shut_out();
    replace(Component::Router);
    client.await_path(server.at(80), Path::Lane);
    assert_shut_out();

    server.stop_serving(81);
    server.serve(81);
    client.await_path(server.at(81), Path::Lane);
}
