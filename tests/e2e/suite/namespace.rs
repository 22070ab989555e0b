//! The lane's namespace takes nothing from its node, follows the node's routes, and is put right when disturbed.

use std::net::SocketAddr;

use hostlane_e2e::*;

use crate::hostile::HOSTILE;

/// Borrows a host socket, and does to the link `lane` all that NET_ADMIN allows through it.
const DEBUGGER: &str = "import fcntl, socket, struct
door = socket.socket(socket.AF_UNIX); door.connect('\\0debug'); host = socket.recv_fds(door, 1, 1)[1][0]
try: fcntl.ioctl(host, 0x8922, struct.pack('16si20x', b'eth0', 1234))
except OSError as error: print(error.strerror)
fcntl.ioctl(host, 0x8922, struct.pack('16si20x', b'lane', 600))
fcntl.ioctl(host, 0x8916, struct.pack('16sH2x4s16x', b'lane', socket.AF_INET, bytes([192, 0, 2, 1])))
for link in b'lane', b'lo': fcntl.ioctl(host, 0x8914, struct.pack('16s24x', link))";

#[test]
fn the_node_keeps_every_port_whatever_the_lane_uses() {
    let test = Test::start();
    let [client, server, neighbour, near, far] =
        test.pods([pod("client"), pod("server").on(1), pod("neighbour").on(1), node_shell(0), node_shell(1)]);
    server.serve(80);
    let held = Held::open(&client, &server, server.at(80), Path::Lane);
    let source = held.connection.client.local.port();
    let listed = near.in_lane().sh(&format!("ss -Htn state established sport = {source}"));
    let lane_port =
        listed.split_whitespace().last().and_then(|peer| peer.parse::<SocketAddr>().ok()).unwrap().port();

    far.serve(lane_port);
    near.serve(source);
    for from in [&client, &neighbour, &near] {
        assert_eq!(
            from.connect(SocketAddr::new(nodes()[1].address, lane_port)).server.local.port(),
            lane_port
        );
    }
    far.connect(SocketAddr::new(nodes()[0].address, source));
    client.assert_transfer(server.at(80), Path::Lane);
    held.assert_alive();

    assert!(client.connect_many(server.at(80), 50).iter().all(|it| it.path() == Path::Lane));
    let waiting =
        |shell: &Pod| shell.sh(&format!("ss -Htn state time-wait dport = {lane_port}")).lines().count();
    assert!(waiting(&near.in_lane()) >= 50 && waiting(&near) <= 1);
}

#[test]
fn net_admin_reaches_no_link_of_the_node_and_the_namespace_is_put_right() {
    let test = Test::exclusive();
    let [debugged, client, server, shell] =
        test.pods([pod("debugged"), pod("client"), pod("server").on(1), node_shell(0)]);
    server.serve(80);
    let (held, lane) = (Held::open(&client, &server, server.at(80), Path::Lane), shell.in_lane());
    let state = || {
        lane.sh("ip -oneline link | cut -d' ' -f3-5; ip -brief address | cut -c30-; ip route; ip -6 route")
    };
    let sound = state();
    let await_repair = || {
        eventually("the namespace to be put right", || check(state() == sound, (state(), &sound)));
        held.assert_alive();
        client.await_path(server.at(80), Path::Lane);
    };

    debugged.call::<()>(&HOSTILE, "lend", json!({}));
    let security = json!({"capabilities": {"add": ["NET_ADMIN"]}});
    let debugger = json!({"name": "debugger", "image": TOOLBOX, "command": ["python3", "-c", DEBUGGER], "securityContext": security});
    api::patch(
        &format!("{}/ephemeralcontainers", debugged.api_path()),
        json!({"spec": {"ephemeralContainers": [debugger]}}),
    );
    eventually("the debugger to succeed", || {
        let status = &api::get(&debugged.api_path()).unwrap()["status"]["ephemeralContainerStatuses"][0];
        check(status["state"]["terminated"]["exitCode"] == 0, status)
    });
    assert_eq!(
        kubectl(&["logs", "--namespace", &test.name, "debugged", "-c", "debugger"]),
        "No such device\n"
    );
    await_repair();

    lane.sh("ip link add extra type bridge; ip route add blackhole default");
    await_repair();
    shell.sh("ip link delete hostlane.lane");
    await_repair();
}

#[test]
fn the_lane_follows_the_route_to_a_node_and_leaves_one_that_it_must_not_take() {
    let test = Test::exclusive();
    let [client, server, shell] = test.pods([pod("client"), pod("server").on(1), node_shell(0)]);
    server.serve(80);
    let (held, lane, [own, peer]) = (
        Held::open(&client, &server, server.at(80), Path::Lane),
        shell.in_lane(),
        [0, 1].map(|it| nodes()[it].address),
    );

    shell.sh(&format!("ip route add {peer} dev eth0 mtu 1400"));
    let narrow = Undo::by(|| drop(shell.sh(&format!("ip route del {peer}"))));
    eventually("the route's MTU", || {
        check(lane.sh(&format!("ip route get {peer}")).contains("mtu 1400"), "it is not there")
    });
    client.assert_transfer(server.at(80), Path::Lane);
    held.assert_alive();
    drop(narrow);

    // It covers no port that is in use, so the overlay carries on with no key.
    let policy = format!("src {own} dst {peer} proto udp dport 9 dir out");
    shell.sh(&format!("ip xfrm policy add {policy} tmpl proto esp"));
    let ipsec = Undo::by(|| drop(shell.sh(&format!("ip xfrm policy delete {policy}"))));
    assert!(held.await_end(&client).iter().any(|ending| ending != "EOF"));
    client.await_path(server.at(80), Path::Overlay);
    assert!(test.await_check(0, "uplinks", "warn").contains("IPsec"));
    assert_eq!(test.ask("explain client server:80")["routes"][0]["reason"], "uplink");
    drop(ipsec);
    client.await_path(server.at(80), Path::Lane);
}
