//! A container that misuses its host sockets reaches nothing new.

use super::*;

const TRIES: u32 = 100_000;
/// The host's loopback, by each of its names, and its second link.
const TARGETS: &str = "::ffff:127.0.0.1 ::1 ::ffff:0.0.0.0 :: ::ffff:198.51.100.1";

/// By the host's own count.
fn connections_accepted(host: &Host) -> String {
    host.sh("awk '/^Tcp: [0-9]/ { print $7 }' /proc/net/snmp").trim().into()
}

#[test]
fn no_race_reaches_the_hosts_loopback_or_its_other_link() {
    let [near, _far] = hosts();
    near.as_root("ip link add side up type veth peer name other; ip link set other up; ip address add 198.51.100.1/24 dev side");
    near.add_program("race", compile_c("cc", "-static -pthread", &["tests/e2e/suite/rootless/race.c"]));
    for (family, address) in [(4, "127.0.0.1"), (6, "[::1]"), (4, "198.51.100.1")] {
        near.start(&format!("socat TCP{family}-LISTEN:7000,bind={address},fork /dev/null"));
    }
    eventually("three servers", || check(near.sh("ss -Hltn").lines().count() == 3, ""));
    let container = near.container(Engine::Runc, "");
    // slirp4netns itself would carry these.
    near.as_root(&format!("nsenter -t {} --net ip route add unreachable 198.51.100.0/24", container.pid));
    for mode in ["reuse", "rewrite"] {
        let on_host = container.sh(&format!("race {mode} ::ffff:192.0.2.2 7000 {TRIES} {TARGETS}"));
        assert_eq!((on_host.trim(), &*connections_accepted(&near)), (&*TRIES.to_string(), "0"), "{mode}");
    }
    // The same program does reach it from sockets that are not confined.
    near.sh(&format!("race reuse ::ffff:192.0.2.2 7000 5 {TARGETS}"));
    assert_ne!(connections_accepted(&near), "0");
}

#[test]
fn an_accepted_socket_is_confined_too_and_no_host_socket_listens() {
    let [near, far] = hosts();
    near.start("socat TCP4-LISTEN:7000,bind=127.0.0.1,fork /dev/null");
    near.await_listener(7000);
    let container = near.container(Engine::Runc, "-p 8080:80");
    let script = r#"
import contextlib, ctypes, socket
taken = socket.create_server(("", 80)).accept()[0]
assert taken.getsockopt(socket.SOL_SOCKET, 71, 8) != socket.socket().getsockopt(socket.SOL_SOCKET, 71, 8)
assert ctypes.CDLL(None).connect(taken.fileno(), bytes(16), 16) == 0
taken.setblocking(False)
for attempt in taken.listen, lambda: taken.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b""):
    with contextlib.suppress(OSError):
        attempt(); print("allowed")
with contextlib.suppress(OSError):
    taken.sendto(b"x", socket.MSG_FASTOPEN, ("127.0.0.1", 7000))
"#;
    near.add_program("escape.py", script);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            near.await_listener(8080);
            far.run("socat -u TCP:192.0.2.1:8080 -")
        });
        assert_eq!(container.sh("python3 /opt/escape.py"), "");
    });
    assert_eq!(connections_accepted(&near), "1");
}

#[test]
fn what_is_not_another_machines_stays_on_the_ordinary_network() {
    let [near, _far] = hosts();
    let container = near.container(Engine::Runc, "");
    for (address, reason) in [
        ("127.0.0.1", "loopback"),
        ("169.254.0.9", "link-local"),
        ("10.0.2.2", "container's own network"),
        ("10.89.0.2", "the engine's"),
        ("192.0.2.1", "host's own"),
    ] {
        assert_ne!(container.run(&format!("curl -m 0.2 http://{address}:1")).status, 0);
        await_report(&near, &[&format!("{address}:1"), reason]);
    }
    container.run("unshare --user --net curl -m 0.2 http://192.0.2.2:1");
    await_report(&near, &["192.0.2.2:1", "nested"]);
}
