//! Programs written in Go, which reach the lane through seccomp. They are the lab's own, from the machine.

use std::process::Command;

use hostlane_e2e::*;

/// A pod whose command is `script`, with the machine's `program` on its path.
fn running(spec: PodSpec, program: &str, script: &str) -> PodSpec {
    let path =
        Output::of(Command::new("sh").args(["-c", &format!("realpath $(command -v {program})")])).success();
    let own = json!({"name": "OWN", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}});
    let mount = json!({"name": "program", "mountPath": format!("/usr/bin/{program}")});
    (spec.annotate(INTERCEPT, "seccomp").command(&["sh", "-ec", script]))
        .spec(json!({"volumes": [{"name": "program", "hostPath": {"path": path.trim()}}]}))
        .container(json!({"env": [own], "volumeMounts": [mount]}))
}

/// The sockets that a pod's first process holds, less those of the pod's own network namespace.
fn host_sockets(pod: &Pod) -> usize {
    let (held, own) =
        (pod.sh("readlink /proc/1/fd/* || :"), pod.sh("cat /proc/net/tcp* /proc/net/udp* /proc/net/unix"));
    let inodes = held.lines().filter_map(|target| target.strip_prefix("socket:[")?.strip_suffix(']'));
    inodes.filter(|inode| !own.split_whitespace().any(|word| word == *inode)).count()
}

#[test]
fn three_etcd_members_replicate_on_the_lane_until_policy_parts_them() {
    const VALUES: u64 = 50;
    const SIZE: u64 = 60_000;
    let test = Test::start();
    let script = "until [ -s /tmp/members ]; do sleep 0.1; done
        exec etcd --name $(hostname) --data-dir /tmp/data --initial-cluster $(cat /tmp/members) \
        --listen-peer-urls http://0.0.0.0:2380 --initial-advertise-peer-urls http://$OWN:2380 \
        --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379";
    let members = test.pods([0, 1, 2].map(|n| running(pod(&format!("etcd-{n}")).on(n % 2), "etcd", script)));
    let list =
        members.each_ref().map(|member| format!("{}=http://{}", member.name, member.at(2380))).join(",");
    members.iter().for_each(|member| member.write("/tmp/members", &list));

    let call = |member: &Pod, verb: &str, body: &str| {
        member.run(&[
            "sh",
            "-c",
            &format!(r#"curl -fsS -m 3 localhost:2379/v3/kv/{verb} -d "{{\"key\": \"a2V5\"{body}}}""#),
        ])
    };
    let put = |member| {
        call(member, "put", &format!(r#", \"value\": \"$(head -c {SIZE} /dev/urandom | base64 -w0)\""#))
    };
    eventually("a leader", || check(members.iter().all(|member| put(member).status == 0), "none"));
    assert_carried(&members.each_ref(), Path::Lane, VALUES * SIZE, || {
        (0..VALUES).for_each(|n| drop(put(&members[n as usize % 3]).success()));
    });
    let value =
        |member| serde_json::from_str::<Value>(&call(member, "range", "").success()).unwrap()["kvs"].clone();
    assert!(value(&members[0]).is_array() && value(&members[0]) == value(&members[2]));

    assert!(host_sockets(&members[2]) >= 4);
    test.policy(
        "alone",
        json!({"podSelector": {"matchLabels": {"pod": "etcd-2"}}, "policyTypes": ["Ingress", "Egress"]}),
    );
    eventually("the member to lose its peers", || check(host_sockets(&members[2]) == 0, "it has some"));
    assert_ne!(put(&members[2]).status, 0);
    eventually("the other two to carry on", || check(put(&members[0]).status == 0, "they do not"));
}

#[test]
fn coredns_answers_over_tcp_on_the_lane_until_policy_forbids_it() {
    const QUERIES: &str = r#"
import socket, sys, time
query = b"\0\x18\0\1\1\0\0\1\0\0\0\0\0\0\1a\4test\0\0\1\0\1"
def ask(server):
    server.sendall(query)
    assert server.recv(512).endswith(bytes([192, 0, 2, 1]))
for _ in range(int(sys.argv[2])):
    with socket.create_connection((sys.argv[1], 53), 10) as server:
        ask(server)
server = socket.create_connection((sys.argv[1], 53), 30)
# CoreDNS hangs up by itself after 128 queries or 8 idle seconds, which must not pass for a revocation.
for _ in range(100 if sys.argv[3:] else 0):
    ask(server)
    open("/tmp/asking", "w").close()
    time.sleep(0.2)
"#;
    let test = Test::start();
    let script =
        "printf '.:53 {\nhosts {\n192.0.2.1 a.test\n}\n}\n' >/tmp/Corefile; exec coredns -conf /tmp/Corefile";
    let [client, server] = test.pods([pod("client"), running(pod("dns").on(1), "coredns", script)]);
    server.await_listener(53);
    let (host, opened) = (server.address().to_string(), || client.counters().connections);
    eventually("1,000 queries on the lane", || {
        let before = opened();
        client.run(&["python3", "-c", QUERIES, &host, "1000"]).success();
        check(opened() == before, opened() - before)
    });

    let (before, asking) = (opened(), client.start(&["python3", "-c", QUERIES, &host, "0", "linger"]));
    client.sh("until [ -e /tmp/asking ]; do sleep 0.01; done");
    test.policy("deny", json!({"podSelector": {}}));
    let ending = asking.finish(TIMEOUT).stderr;
    assert!(ending.contains("ConnectionAbortedError") || ending.contains("ConnectionResetError"), "{ending}");
    assert_eq!(opened(), before);
}
