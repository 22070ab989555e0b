//! A pod that takes more of the lane than its budget goes to the overlay alone.

use hostlane_e2e::*;

use crate::hostile::HOSTILE;

/// For a cluster on which a pod may buffer 1 MiB. `server` echoes on port 80.
pub fn hoard(test: &Test, server: &Pod) {
    let [hoarder, neighbour] = test.pods([pod("hoarder"), pod("neighbour")]);
    let [idle, spared] =
        [&hoarder, &neighbour].map(|from| Held::open(from, server, server.at(80), Path::Lane));
    // It never reads the echo. Each connection comes to hold about 250 KiB.
    let fill = |count: usize| {
        let script = format!(
            "import contextlib, socket, time
held = [socket.create_connection(('{}', 80), 10) for _ in range({count})]
for it in held: it.setblocking(False); it.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 65536)
for it in held * 5000:
    with contextlib.suppress(OSError): it.sendall(bytes(1 << 20))
    time.sleep(0.002)",
            server.address()
        );
        hoarder.start(&["python3", "-S", "-c", &script])
    };
    for (count, is_cut) in [(8, false), (40, true)] {
        hoarder.await_path(server.at(80), Path::Lane);
        let filling = fill(count);
        if is_cut {
            test.await_event("hoarder", &["far past its budget"]);
        } else {
            hoarder.await_path(server.at(80), Path::Overlay);
            assert_eq!(test.ask("pods hoarder")["items"][0]["reason"], "quota");
        }
        neighbour.assert_transfer(server.at(80), Path::Lane);
        [&idle, &spared].into_iter().for_each(Held::assert_alive);
        filling.signal("KILL");
    }
}

#[test]
fn a_pod_that_keeps_its_companions_uses_up_only_its_own_lane_ports() {
    let test = Test::start();
    let [hostile, neighbour, client] = test.pods([pod("hostile"), pod("neighbour"), pod("client").on(1)]);
    let mut ports = 100..;
    let mut keep = |count| {
        hostile.call::<usize>(
            &HOSTILE,
            "keep_companions",
            json!({"ports": Vec::from_iter(ports.by_ref().take(count))}),
        )
    };
    eventually("a first companion", || check(keep(1) == 1, "none"));
    assert_eq!(keep(40), 31);
    eventually("its ports to close", || {
        check(test.ask("pods hostile")["items"][0]["listeners"] == json!([]), "some are open")
    });
    assert_eq!(keep(1), 0);
    neighbour.serve(80);
    client.await_path(neighbour.at(80), Path::Lane);
    hostile.call::<()>(&HOSTILE, "let_go", json!({}));
    eventually("its ports to be free again", || check(keep(1) == 1, "they are not"));
}

#[test]
fn a_source_port_that_a_pod_takes_by_listening_is_taken_back() {
    let test = Test::start();
    let [hostile, server] = test.pair();
    let held = Held::open(&hostile, &server, server.at(80), Path::Lane);
    hostile.call::<u64>(&HOSTILE, "listen", json!({}));
    eventually("the socket to be closed", || {
        check(!hostile.call::<bool>(&HOSTILE, "listens", json!({})), "it listens")
    });
    held.assert_alive();
}
