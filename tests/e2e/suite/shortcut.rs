//! The shortcut in a cluster. The CNI plugin's `network` tests have its details.

use std::net::SocketAddr;

use hostlane_e2e::*;

#[test]
fn a_flow_through_a_service_is_shown_and_counted_and_leaves_a_backend_that_is_removed() {
    let test = Test::start();
    let ports = json!([{"port": 8125, "targetPort": 80, "protocol": "UDP"}]);
    let service = test.service("statistics", json!({"selector": {"role": "server"}, "ports": ports}));
    let [client, server, shells @ ..] =
        test.pods([pod("client"), pod("server").on(1).label("role", "server"), node_shell(0), node_shell(1)]);
    server.serve(80);
    let address = SocketAddr::new(service[0], 8125);
    let flow = Chatter::udp(&client, address);
    in_parallel(&shells, |shell| flow.await_shortcut(shell));

    let (listed, own) = (test.ask("shortcuts"), flow.connection.client.local);
    let [near, far] = api::items(&listed["items"]) else { panic!("{listed}") };
    assert_eq!(
        [&near["local"], &near["peer"], &near["protocol"]],
        [&json!(own), &json!(address), &json!("UDP")]
    );
    assert_eq!(
        [&far["local"], &far["peerPod"]],
        [&json!(server.at(80)), &json!(format!("{}/client", test.name))]
    );
    assert!(test.hostlane("shortcuts client").success().contains(&address.to_string()));
    let series =
        format!(r#"shortcut_bytes_total{{namespace="{}",pod="client",direction="egress"}} "#, test.name);
    let metrics = shells[0].scrape(Component::Router);
    let sent: u64 = metrics.split_once(&series).unwrap().1.lines().next().unwrap().parse().unwrap();
    assert!((1..=sent).contains(&near["bytesSent"].as_u64().unwrap()) && sent < client.counters().bytes);
    assert!(metrics.contains("hostlane_shortcut_ready 1"));

    let [successor] = test.pods([pod("successor").label("role", "server")]);
    successor.serve(80);
    server.label("role", None);
    eventually("the flow to move", || {
        check(successor.call::<u64>(&ECHO, "count_arrivals", json!({})) > 0, "not yet")
    });
}

#[test]
fn a_limit_reaches_a_flow_that_is_on_the_shortcut_and_the_chart_turns_it_off() {
    let test = Test::exclusive();
    let [client, server, shell] =
        test.pods([pod("client").path(Path::Overlay), pod("server").on(1), node_shell(0)]);
    server.serve(80);
    let flow = Chatter::udp(&client, server.at(80));
    for (pod, limit) in
        [(&client, "kubernetes.io/egress-bandwidth"), (&server, "kubernetes.io/ingress-bandwidth")]
    {
        let flood = [Flood::start(&client, &server, 80, Path::Overlay, 1)];
        flow.await_shortcut(&shell);
        pod.annotate(limit, Some("20M"));
        crate::limits::await_rate(&flood, 20.0);
        pod.annotate(limit, None);
        flood.into_iter().for_each(Flood::stop);
    }

    let _off = Release::change("overlay.shortcut=false");
    assert_eq!(test.await_check(0, "shortcut", "pass"), "turned off");
    assert!(!shell.sh("tc filter show dev eth0 egress").contains("hostlane"));
    client.assert_transfer(server.at(80), Path::Overlay);
}
