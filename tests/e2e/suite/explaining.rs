//! `explain`, `pods` and `connections` tell what a pod's programs really meet.

use hostlane_e2e::*;

#[track_caller]
fn await_said(test: &Test, arguments: &str, words: &[&str]) -> String {
    eventually(&format!("`{arguments}` to say {words:?}"), || {
        let output = test.hostlane(arguments);
        check(words.iter().all(|word| output.stdout.contains(word)), &output).map(|()| output.stdout)
    })
}

#[test]
fn explain_names_the_programs_that_lack_the_shim_and_what_else_is_in_the_way() {
    let test = Test::start();
    // The loader ignores LD_PRELOAD for a user who gains a capability.
    let capable = "import os, shutil, struct; shutil.copy('/usr/bin/socat', '/tmp/capable')
os.setxattr('/tmp/capable', 'security.capability', struct.pack('<5I', 0x2000001, 1 << 10, 0, 0, 0))
os.setuid(1000); os.execv('/tmp/capable', ['capable', 'TCP-LISTEN:80', '-'])";
    let [client, _capable, go, server] = test.pods([
        pod("client").annotate("kubernetes.io/egress-bandwidth", "20M"),
        pod("capable").command(&["python3", "-S", "-c", capable]),
        pod("go"),
        pod("server").on(1).serving(80),
    ]);
    go.write("/tmp/web", compile_go("tests/e2e/suite/seccomp/web.go"));
    go.start(&["/tmp/web", "serve", "80"]);
    await_said(&test, "explain go server:80", &["(no-shim)", r#""web" is a Go program"#]);
    await_said(&test, "explain capable server:80", &["(no-shim)", r#""capable" has file capabilities"#]);
    await_said(&test, "explain client server:80", &["Path:     lane", "client may send 20 Mbit/s"]);

    let stuck = "import socket, time; a = socket.create_server(('127.0.0.1', 81)); b = socket.create_server(('', 82), backlog=0)
c = socket.create_connection(('127.0.0.1', 82)); time.sleep(999)";
    server.start(&["python3", "-S", "-c", stuck]);
    await_said(&test, "explain client server:7999", &["nothing listens at port 7999", "[80, 81, 82]"]);
    await_said(&test, "explain client server:81", &["listens only on 127.0.0.1"]);
    await_said(&test, "explain client server:82", &["queue is full"]);

    test.service("web", json!({"selector": {"pod": "server"}, "ports": [{"port": 80}]}));
    assert!(!await_said(&test, "explain client web:80", &["allowed"]).contains("kube-dns"));
    let egress = json!([{"to": [{"podSelector": {}}]}]);
    test.policy("inside", json!({"podSelector": {}, "policyTypes": ["Egress"], "egress": egress}));
    await_said(&test, "explain client web:80", &["Verdict:  allowed", "denies the pod's queries"]);
    assert_ne!(client.run(&["timeout", "1", "getent", "hosts", "web"]).status, 0);
}

#[test]
fn explain_takes_the_names_that_kubectl_and_dns_take() {
    let test = Test::start();
    let member =
        pod("redis-0").on(1).label("app", "redis").spec(json!({"hostname": "redis-0", "subdomain": "redis"}));
    let [redis] = test.pods([member.serving(80)]);
    let template = json!({"metadata": {"labels": {"app": "api"}}, "spec": pod("api").0["spec"]});
    let spec = json!({"selector": {"matchLabels": {"app": "api"}}, "template": template});
    test.apply(
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "api"}, "spec": spec}),
    );
    test.service(
        "redis",
        json!({"selector": {"app": "redis"}, "clusterIP": "None", "ports": [{"port": 80}]}),
    );
    let udp = json!([{"port": 8125, "targetPort": 80, "protocol": "UDP"}]);
    test.service("stats", json!({"selector": {"app": "redis"}, "ports": udp}));

    let (server, namespace) = (format!("Server:   {} ", redis.at(80)), &test.name);
    for name in ["redis", "redis-0.redis", &format!("redis-0.redis.{namespace}.svc.cluster.local")] {
        await_said(&test, &format!("explain deploy/api {name}:80"), &[&server, "Path:     lane"]);
    }
    await_said(&test, "explain deployment.apps/api stats:8125 --protocol udp", &[&server, "(not-tcp)"]);
    await_said(&test, "explain pod/redis-0 deploy/api:80", &["/api-", "nothing listens"]);
    assert!(test.hostlane("explain sts/api redis:80").stderr.contains("has no sts/api"));
}

#[test]
fn a_pods_share_of_the_lane_its_retransmissions_and_its_node_ports_show() {
    let test = Test::start();
    let [client, server, slow, shell] =
        test.pods([pod("client"), pod("server").on(1), pod("slow").on(1).path(Path::Overlay), node_shell(0)]);
    [&server, &slow].iter().for_each(|pod| pod.serve(80));
    let held = Held::open(&client, &server, server.at(80), Path::Lane);
    client.assert_transfer(server.at(80), Path::Lane);
    (0..2).for_each(|_| drop(client.assert_transfer(slow.at(80), Path::Overlay)));
    let table = test.hostlane("pods client").success();
    assert!((30..=34).any(|share| table.contains(&format!(" {share}% "))), "{table}");

    let connection = || test.ask("connections client")["items"][0].clone();
    let [local, peer] = ["nodeLocal", "nodePeer"].map(|name| api::text(&connection()[name]).to_owned());
    let lane = shell.in_lane();
    assert_eq!(lane.sh(&format!("ss -Htn src {local} dst {peer}")).lines().count(), 1);
    let total = || shell.gauge(Component::Router, "hostlane_lane_retransmissions_total").unwrap();
    let (before, port) = (total(), local.rsplit(':').next().unwrap());
    let lossy = lane.firewall("prerouting", &format!("tcp dport {port} drop"));
    std::thread::scope(|scope| {
        scope.spawn(|| held.assert_alive());
        eventually("a retransmission", || check(connection()["retransmissions"] != 0, connection()));
        drop(lossy);
    });
    assert!(total() > before);

    client.annotate(MODE, Some("overlay"));
    await_said(&test, "pods client", &["(opted-out)", "1 connection(s) are still on the lane"]);
}
