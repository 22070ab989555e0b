//! Real programs: outbound, published, and across hosts.

use super::*;

const MEGABYTE: u64 = 1 << 20;
/// iperf3's, nginx's, redis's and the Go server's.
const PORTS: [u16; 4] = [5201, 8000, 6379, 8001];
const NGINX: &str = "daemon off; pid /tmp/nginx.pid; events {} http { access_log off; server { listen 8000; root /tmp;
    location /who { return 200 $remote_addr; } location /proxied { proxy_pass http://192.0.2.2:8000/file; } } }";

fn servers() -> String {
    let redis = "redis-server --protected-mode no --save ''";
    format!(
        "cd /tmp; head -c 4M /dev/zero >file; echo '{NGINX}' >nginx.conf; iperf3 -s & nginx -c /tmp/nginx.conf & {redis} & web serve 8001 & wait"
    )
}

/// Published ports are 1,000 higher than the container's.
fn publishing(host: &Host, engine: Engine) -> Container<'_> {
    let container = host.container(engine, &PORTS.map(|port| format!("-p {}:{port}", port + 1000)).join(" "));
    container.start(&servers());
    PORTS.iter().for_each(|port| host.await_listener(port + 1000));
    container
}

#[track_caller]
fn assert_all_work(containers: &[&Container], client: impl Fn(&str) -> String, address: &str, shift: u16) {
    let [iperf, nginx, redis, go] = PORTS.map(|port| port + shift);
    for (bytes, script) in [
        (8 * MEGABYTE, format!("iperf3 -c {address} -p {iperf} -n 16M")),
        (4 * MEGABYTE, format!("curl -sSf http://{address}:{nginx}/file | wc -c | grep -x 4194304")),
        (
            4 * MEGABYTE,
            format!("redis-benchmark -h {address} -p {redis} -t set,get -c 10 -n 200 -d 16384 -q"),
        ),
        (4 * MEGABYTE, format!("web load http://a:$(printf %8000s | tr ' ' x)@{address}:{go} 400")),
    ] {
        assert_on_host_sockets(containers, bytes, || client(&script));
    }
}

fn with_programs() -> [Host; 2] {
    let (hosts, web) = (hosts(), compile_go("tests/e2e/suite/seccomp/web.go"));
    hosts.iter().for_each(|host| host.add_program("web", &web));
    hosts
}

#[test]
fn clients_dial_out_from_host_sockets() {
    let [near, far] = with_programs();
    far.add_program("servers", servers());
    far.start("bash /opt/servers");
    PORTS.iter().for_each(|port| far.await_listener(*port));
    for engine in ENGINES {
        let container = near.container(engine, "");
        assert_all_work(&[&container], |script| container.sh(script), far.address(), 0);
        if engine == Engine::Podman {
            let over_ipv6 = format!("iperf3 -c {} -n 16M", far.addresses[1]);
            assert_on_host_sockets(&[&container], 8 * MEGABYTE, || container.sh(&over_ipv6));
        }
    }
    await_report(&near, &["out", "192.0.2.2:6379", "yes"]);
}

#[test]
fn servers_get_host_sockets_and_true_addresses_and_other_clients_are_relayed() {
    for engine in ENGINES {
        let [near, far] = with_programs();
        let container = publishing(&near, engine);
        assert_all_work(&[&container], |script| far.sh(script), near.address(), 1000);
        assert_eq!(far.sh("curl -sSf http://192.0.2.1:9000/who"), far.address());
        await_report(&near, &["in to 8000", far.address(), "yes"]);

        // nginx puts its socket in an epoll set before it connects.
        far.add_program("servers", servers());
        far.start("bash /opt/servers");
        far.await_listener(8000);
        let proxied = || far.sh("curl -sSf http://192.0.2.1:9000/proxied | wc -c");
        assert_eq!(assert_on_host_sockets(&[&container], 8 * MEGABYTE, proxied), "4194304\n");

        assert_eq!(container.sh("curl -sSf http://127.0.0.1:8000/who"), "127.0.0.1");
        for (client, address, reason) in [
            (&near, "127.0.0.1", "loopback"),
            (&near, "192.0.2.1", "host's own"),
            (&far, "[2001:db8::1]", "IPv6"),
        ] {
            assert_eq!(client.sh(&format!("curl -sSf http://{address}:9000/file | wc -c")), "4194304\n");
            assert!(!client.sh(&format!("curl -sSf http://{address}:9000/who")).starts_with("127."));
            await_report(&near, &["in to 8000", "relayed", reason]);
        }
    }
}

#[test]
fn containers_on_two_hosts_reach_each_other_by_the_last_good_peers_file() {
    for [clients, servers] in [ENGINES, [Engine::Runc, Engine::Podman]] {
        let [near, far] = with_programs();
        let (client, server) = (near.container(clients, ""), publishing(&far, servers));
        let lines =
            String::from_iter(PORTS.map(|port| format!("10.0.9.2:{port}  192.0.2.2:{}\r\n", port + 1000)));
        near.sh(&format!("printf '{lines}' >.config/hostlane/peers"));
        let who = |flags| {
            client
                .run(&format!(
                    "curl -sSf -m 1 {flags} -w ' %{{remote_ip}}:%{{remote_port}}' http://10.0.9.2:8000/who"
                ))
                .stdout
        };
        eventually("the file to be read", || check(who("") == "192.0.2.1 10.0.9.2:8000", who("")));
        assert_all_work(&[&client, &server], |script| client.sh(script), "10.0.9.2", 0);
        let peer = "python3 -c \"import socket; print(*socket.create_connection(('10.0.9.2', 8000)).getpeername())\"";
        assert_eq!(client.sh(peer), "10.0.9.2 8000\n");
        assert!(who("--local-port 20000-20010").starts_with("192.0.2.1 "));
        await_report(&near, &["10.0.9.2:8000", "has bound the socket"]);

        near.sh("printf '# none\\n10.0.9.2 192.0.2.2:9000' >draft; mv draft .config/hostlane/peers");
        await_report(&near, &["peers: line 2: \"10.0.9.2\" is not an IP address with a port"]);
        eventually("the holder to complain", || check(near.sh("cat log").contains("line 2"), ""));
        assert_eq!(near.container(clients, "").sh(peer), "10.0.9.2 8000\n");
        assert_eq!(client.sh(peer), "10.0.9.2 8000\n");
    }
}

#[test]
fn runc_needs_no_user_namespace_around_it_and_a_program_no_root() {
    let [near, far] = hosts();
    far.start("socat TCP4-LISTEN:7000,fork 'SYSTEM:head -c 4M /dev/zero'");
    let profile = near.sh("cat $(hostlane-rootless setup --engine runc -p 8080:8000)");
    let proxy = "exec setpriv --reuid 1000 socat TCP4-LISTEN:8000,fork TCP:192.0.2.2:7000";
    let container = near.bare_runc(serde_json::from_str(&profile).unwrap(), proxy);
    near.await_listener(8080);
    let fetch = || far.sh("socat -u TCP:192.0.2.1:8080 - | wc -c");
    assert_eq!(assert_on_host_sockets(&[&container], 8 * MEGABYTE, fetch), "4194304\n");
}
