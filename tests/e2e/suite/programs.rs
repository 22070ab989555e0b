//! Unmodified iperf3, redis and nginx on the lane, across nodes and on one node.

use hostlane_e2e::*;

const SIZE: u64 = 8 << 20;

/// Starts a server, and runs `exchange` from a client on its node and from one on another. Each time the
/// bytes must bypass both pods' interfaces.
fn on_the_lane(server_script: &str, port: u16, exchange: impl Fn(&Pod, &Pod)) {
    let test = Test::start();
    let [near, far, server] = test.pods([pod("near").on(1), pod("far").on(0), pod("server").on(1)]);
    server.start(&["sh", "-ec", server_script]);
    server.await_listener(port);
    server.serve(7);
    for client in [&near, &far] {
        client.await_path(server.at(7), Path::Lane);
        assert_carried(&[client, &server], Path::Lane, SIZE, || exchange(client, &server));
    }
}

#[test]
fn iperf3_streams_both_ways() {
    on_the_lane("exec iperf3 --server", 5201, |client, server| {
        for direction in ["", "--reverse"] {
            let script = format!("iperf3 --json --client {} --bytes {SIZE} {direction}", server.address());
            // The server reopens its listener between runs.
            server.await_listener(5201);
            let report: Value = serde_json::from_str(&client.sh(&script)).unwrap();
            let stream = &report["start"]["connected"][0];
            assert_eq!(stream["local_host"], client.address().to_string());
            assert_eq!(stream["remote_host"], server.address().to_string());
            assert_eq!(stream["remote_port"], 5201);
            assert!(report["end"]["sum_sent"]["bytes"].as_u64().unwrap() >= SIZE, "{report}");
        }
    });
}

#[test]
fn redis_stores_a_value_and_lists_its_client_by_pod_address() {
    on_the_lane("exec redis-server --protected-mode no --save ''", 6379, |client, server| {
        let host = server.address();
        let info = client.sh(&format!(
            "head -c {SIZE} /dev/urandom >/tmp/value
             redis-cli -h {host} -x set key </tmp/value
             redis-cli -h {host} get key | head -c {SIZE} | sha256sum >/tmp/digest
             sha256sum --check /tmp/digest </tmp/value
             redis-benchmark -h {host} -t incr -n 2000 -c 10 -q
             redis-cli -h {host} client info"
        ));
        let seen = client.at(0).to_string();
        assert!(info.contains(&format!(" addr={}", seen.trim_end_matches('0'))), "{info}");
        assert!(info.contains(&format!(" laddr={} ", server.at(6379))), "{info}");
    });
}

#[test]
fn nginx_sends_a_file_and_agrees_with_curl_on_all_addresses() {
    let script = format!(
        r#"head -c {SIZE} /dev/urandom >/tmp/file
        sha256sum </tmp/file >/tmp/digest
        echo 'daemon off; user root; pid /tmp/pid; worker_processes 2; events {{}} http {{ server {{
            listen 80; listen [::]:80; root /tmp; sendfile on;
            location /ends {{ return 200 "$remote_addr $remote_port $server_addr $server_port\n"; }}
        }} }}' >/tmp/nginx.conf
        exec nginx -c /tmp/nginx.conf"#
    );
    on_the_lane(&script, 80, |client, server| {
        let url = format!("http://{}", server.at(80));
        assert_eq!(client.sh(&format!("curl -sS {url}/file | sha256sum")), server.read("/tmp/digest"));
        let format = "%{local_ip} %{local_port} %{remote_ip} %{remote_port}";
        let ends = client.sh(&format!("curl -sS {url}/ends --write-out '{format}'"));
        let (by_nginx, by_curl) = ends.split_once('\n').unwrap();
        assert_eq!(by_nginx, by_curl);
        assert!(by_curl.starts_with(&format!("{} ", client.address())), "{by_curl}");
        assert!(by_curl.ends_with(&format!(" {} 80", server.address())), "{by_curl}");
    });
}
