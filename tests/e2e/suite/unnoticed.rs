//! Programs that check their own surroundings find nothing of hostlane's in their way.

use hostlane_e2e::*;

#[test]
fn a_sanitized_program_starts_and_takes_the_lane() {
    let test = Test::start();
    let [client, server] = test.pair();
    let runtime = shell("cc -print-file-name=libasan.so").success();
    client.write("/tmp/libasan.so", std::fs::read(runtime.trim()).unwrap());
    // The loader puts a program's own libraries behind the shim, and so does this.
    let sanitized = client.under(&["sh", "-c", r#"LD_PRELOAD=$LD_PRELOAD:/tmp/libasan.so exec "$@""#, "-"]);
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
