//! Programs that check their own surroundings find nothing of hostlane's in their way.

use hostlane_e2e::*;

static UNNOTICED: Module =
    Module { name: "unnoticed", source: include_str!("unnoticed.py"), imports: &[&ECHO] };

#[test]
fn an_entrypoint_gets_its_own_library_and_a_chroot_prints_only_its_own_output() {
    let test = Test::start();
    let [client, server] = test.pair();
    let entrypoint = r#"[ -n "${LD_PRELOAD+x}" ] || export LD_PRELOAD=libresolv.so.2; exec "$@""#;
    for shell in ["sh", "bash"] {
        let program = client.under(&[shell, "-c", entrypoint, "-"]);
        assert!(program.read("/proc/self/maps").contains("libresolv.so"), "under {shell}");
        program.await_path(server.at(80), Path::Lane);
    }
    client.under(&["sh", "-c", r#"LD_PRELOAD= exec "$@""#, "-"]).await_path(server.at(80), Path::Overlay);

    let output = client.sh(
        "mkdir /tmp/root; cp -L --parents /bin/echo $(LD_PRELOAD= ldd /bin/echo | grep -o '/[^ ]*') /tmp/root
                            chroot /tmp/root /bin/echo 42 2>&1",
    );
    assert_eq!(output, "42\n");
}

#[test]
fn a_pod_sees_its_lane_connections_until_they_close_and_they_block_no_port() {
    let test = Test::start();
    let [client, server] = test.pair();
    let await_listed = |pod: &Pod, filter: &str, count: usize| {
        eventually(&format!("{} to list {count} with {filter}", pod.name), || {
            let listed = pod.sh(&format!("ss -Htn state established {filter}"));
            check(listed.lines().count() == count, listed)
        })
    };
    let user = server.under(&["setpriv", "--reuid=1000"]);
    for (port, accept) in [(8081, Accept::Epoll), (8082, Accept::Blocking)] {
        let serve = || user.call::<()>(&UNNOTICED, "share", json!({"port": port, "accept": accept}));
        serve();
        client.await_path(server.at(port), Path::Lane);
        let connection: Connection = client.call(&UNNOTICED, "hold", Target::from(server.at(port)).to_json());
        assert_eq!(connection.path(), Path::Lane);
        let ends = [
            (&client, format!("dst {}", server.at(port))),
            (&server, format!("dst {}", connection.client.local)),
        ];
        ends.iter().for_each(|(pod, filter)| await_listed(pod, filter, 1));

        serve();
        client.call::<()>(&UNNOTICED, "bind", json!({"port": connection.client.local.port()}));
        let listed = test.ask("connections client");
        assert!(!listed.to_string().contains("overlay"), "{listed}");
        client.call::<()>(&UNNOTICED, "half_close", json!({}));
        ends.iter().for_each(|(pod, filter)| await_listed(pod, filter, 0));
    }
}

#[test]
fn every_option_that_can_be_set_on_an_overlay_connection_can_be_on_the_lane() {
    let test = Test::start();
    let [lane, overlay, server] =
        test.pods([pod("lane"), pod("overlay").path(Path::Overlay), pod("server").on(1).serving(80)]);
    let [on_lane, on_overlay] = [(&lane, Path::Lane), (&overlay, Path::Overlay)].map(|(client, path)| {
        client.await_path(server.at(80), path);
        let (connection, options): (Connection, Vec<String>) =
            client.call(&UNNOTICED, "set_every_option", Target::from(server.at(80)).to_json());
        assert_eq!(connection.path(), path);
        options
    });
    let refused = Vec::from_iter(on_overlay.iter().filter(|option| !on_lane.contains(option)));
    assert!(on_overlay.len() > 60 && refused.is_empty(), "{refused:?} of {on_overlay:?}");
}

#[test]
fn under_the_launcher_signals_fail_no_call_of_a_program_that_uses_libc() {
    let test = Test::start();
    let [client, server] = test.pair();
    let program = client.under(&[LAUNCHER]);
    program.await_path(server.at(80), Path::Lane);
    assert_eq!(
        program.call::<Vec<String>>(&UNNOTICED, "call_under_signals", json!({"count": 1000})),
        [""; 0]
    );
}

#[test]
fn a_sanitized_program_starts_and_takes_the_lane() {
    let test = Test::start();
    let [client, server] = test.pair();
    let runtime = shell("cc -print-file-name=libasan.so").success();
    client.write("/tmp/libasan.so", std::fs::read(runtime.trim()).unwrap());
    // The loader puts a program's own libraries behind the shim, and so does this.
    let shim = client.sh("printenv LD_PRELOAD");
    let sanitized = client.under(&["env", &format!("LD_PRELOAD={}:/tmp/libasan.so", shim.trim())]);
    sanitized.await_path(server.at(80), Path::Lane);
}

#[test]
fn a_server_that_confines_itself_serves_on_the_overlay() {
    let test = Test::start();
    let [client, server] = test.pair();
    client.await_path(server.at(80), Path::Lane);
    server.write("/tmp/confined", compile_c("cc", "-Wall", &["tests/e2e/suite/confined.c"]));
    for (port, argv) in [(81, &["/tmp/confined", "81"][..]), (82, &["/tmp/confined", "82", "seccomp"])] {
        server.start(argv);
        server.await_listener(port);
        eventually("the reason", || {
            let route = &test.ask(&format!("explain client server:{port}"))["routes"][0];
            check(route["reason"] == "listener-option", route)
        });
        let greetings = client.sh(&format!("for _ in 1 2 3; do socat -u TCP:{} -; done", server.at(port)));
        assert_eq!(greetings, "hello\n".repeat(3));
    }
}

#[test]
fn a_transparent_proxy_serves_and_a_pod_has_the_doorbells_rule_only_while_it_may_take_the_lane() {
    let test = Test::start();
    let admin = json!({"securityContext": {"capabilities": {"add": ["NET_ADMIN"]}}});
    let [client, proxy, server] =
        test.pods([pod("client"), pod("proxy").on(1).container(admin), pod("server").on(1)]);
    proxy.sh("nft 'table ip proxy { chain divert { type filter hook prerouting priority mangle
                  tcp dport 80 tproxy to :8080 meta mark set 1; }; }'
              ip rule add fwmark 1 lookup 100; ip route add local default dev lo table 100");
    proxy.start(&["socat", "TCP4-LISTEN:8080,ip-transparent,fork", "SYSTEM:echo hello"]);
    eventually("the proxy to serve", || {
        let answer = client.run(&["socat", "-u", &format!("TCP:{},connect-timeout=1", proxy.at(80)), "-"]);
        check(answer.stdout == "hello\n", answer)
    });

    let await_traces = |expected: &str| {
        eventually("the pod's rules and sysctls", || {
            let traces = server.sh(
                "cd /proc/sys/net/ipv4; ip rule | grep -c fwmark || :; cat tcp_fwmark_accept fwmark_reflect",
            );
            check(traces == expected.repeat(3), traces)
        })
    };
    server.serve_by(80, Accept::Blocking);
    server.annotate(MODE, Some("overlay"));
    await_traces("0\n");
    server.annotate(MODE, None);
    client.await_path(server.at(80), Path::Lane);
    await_traces("1\n");
}
