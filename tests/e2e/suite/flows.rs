//! `flows` and `top`, and what a user with rights in one namespace can see and do.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use hostlane_e2e::api::{items, text};
use hostlane_e2e::*;

const MIB: u64 = 1 << 20;

fn records(test: &Test, arguments: &str) -> Vec<Value> {
    let lines = test.hostlane(&format!("flows -o json {arguments}")).success();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
fn await_record(test: &Test, arguments: &str) -> Value {
    eventually(&format!("a record for `flows {arguments}`"), || {
        records(test, arguments).into_iter().rfind(|it| it["event"] != "dropped").ok_or_else(|| "none".into())
    })
}

/// Gives the user `owner` a role in the test's namespace alone.
fn grant(test: &Test, role: &str) {
    kubectl(&["create", "rolebinding", role, "-n", &test.name, "--clusterrole", role, "--user=owner"]);
}

#[test]
fn a_namespaces_owner_finds_the_dns_query_that_a_default_deny_forgot() {
    let test = Test::start();
    let [client] = test.pods([pod("client")]);
    grant(&test, "view");
    test.policy("default-deny", json!({"podSelector": {}, "policyTypes": ["Egress"]}));
    let table = eventually("the denied query to show", || {
        client.run(&["timeout", "1", "getent", "hosts", "kubernetes.default"]);
        let table = test.hostlane("flows --event denied --as owner");
        check(table.stdout.contains("kube-system/kube-dns"), &table).map(|()| table)
    });
    let cause = format!("denied: isolated by {}/default-deny", test.name);
    let line = table.stdout.lines().find(|it| it.contains("kube-dns")).unwrap();
    assert!(["denied", "pod/client", "udp", ":53 ", &cause].iter().all(|it| line.contains(it)), "{table:?}");
    assert_eq!((table.status, &*table.stderr), (0, ""));
}

#[test]
fn a_namespaces_owner_sees_nothing_of_anothers_pods_and_needs_more_to_capture_or_drain() {
    let (test, other) = (Test::start(), Namespace::create());
    let [own, friend, shell] = test.pods([pod("own"), pod("friend").on(1), node_shell(0)]);
    let [secret] = other.pods([pod("secret").on(1)]);
    [&own, &friend, &secret].iter().for_each(|pod| pod.serve(80));
    let door =
        (other.service("door", json!({"selector": {"pod": "secret"}, "ports": [{"port": 80}]}))[0], 80)
            .into();
    let _held =
        [Held::open(&own, &secret, door, Path::Lane), Held::open(&own, &friend, friend.at(80), Path::Lane)];
    let datagrams = Chatter::udp(&own, friend.at(80));
    datagrams.await_shortcut(&shell);
    grant(&test, "admin");
    let as_owner = |arguments: &str| test.hostlane(&format!("{arguments} --as owner"));
    eventually("the role to hold", || check(as_owner("top --total").status == 0, as_owner("top --total")));

    let views = ["pods", "connections", "shortcuts", "flows", "top --total", &format!("explain own {door}")];
    let assert_hidden = |words: &[&str]| {
        for view in views.iter().flat_map(|view| [view.to_string(), format!("{view} -o json")]) {
            let seen = as_owner(&view).success();
            assert!(!words.iter().any(|word| seen.contains(word)), "{view}: {seen}");
        }
    };
    // A pod that dials a Service is not told its backend.
    assert_hidden(&["secret", &format!("{}:", secret.address())]);
    let _inbound = Held::open(&secret, &own, own.at(80), Path::Lane);
    let direct = Chatter::udp(&own, secret.at(80));
    direct.await_shortcut(&shell);
    assert_hidden(&["secret"]);
    for view in ["connections", "shortcuts", "flows"] {
        assert!(
            as_owner(view).success().contains("/friend:80")
                && test.hostlane(view).success().contains("/secret")
        );
    }
    assert!(as_owner("explain own friend:80").success().contains("Path:     lane"));
    assert!(as_owner(&format!("explain own {}", secret.at(80))).success().contains("not shown"));

    let folder = tempfile::tempdir().unwrap();
    let capture = format!("capture own --for 1ms -w {}/pcap", folder.path().display());
    let others =
        ["pods -A", "connections -A", "flows -A", "top -A", "status", "check", "drain pod/own", &capture];
    let elsewhere = ["pods", "connections", "shortcuts", "flows", "top"]
        .map(|it| format!("{it} --node {} -n {}", nodes()[1].name, other.name));
    for refused in others.iter().copied().chain(elsewhere.iter().map(String::as_str)) {
        let output = as_owner(refused);
        assert!(
            output.status == 1 && output.stderr.contains("forbidden") && !output.stdout.contains("secret"),
            "{refused}: {output:?}"
        );
    }
    // Nor by a URL that the CLI would not make.
    let raw = |question: Value| {
        let query = String::from_iter(question.to_string().bytes().map(|byte| format!("%{byte:02x}")));
        let url = format!(
            "/apis/hostlane.io/v1/namespaces/{}/flows/{}?question={query}",
            test.name,
            nodes()[1].name
        );
        hostlane_e2e::shell(&format!("kubectl --as owner get --raw '{url}'"))
    };
    assert!(raw(json!({"ask": "pods", "namespace": other.name})).stderr.contains("more than its URL says"));
    let arrival =
        json!({"ask": "arrival", "client": own.address(), "server": secret.at(80), "protocol": "TCP"});
    assert_eq!(raw(arrival).success().trim(), "null");

    ["hostlane-capture", "hostlane-drain"].iter().for_each(|role| grant(&test, role));
    for allowed in [&capture, "drain pod/own"] {
        eventually(allowed, || {
            Some(as_owner(allowed)).filter(|it| it.status != 0).map_or(Ok(()), |it| Err(it.stderr))
        });
    }
}

#[test]
fn flows_and_top_give_each_workloads_bytes_on_every_path() {
    let test = Test::start();
    let limit = "kubernetes.io/egress-bandwidth";
    let [server, lane, shortcut, slow, datagrams, sink] = test.pods([
        pod("server").on(1),
        pod("lane"),
        pod("shortcut").path(Path::Overlay),
        pod("slow").path(Path::Overlay).annotate(limit, "200M"),
        pod("datagrams"),
        pod("sink").on(1).annotate("kubernetes.io/ingress-bandwidth", "1G"),
    ]);
    server.serve(80);
    let service =
        (test.service("web", json!({"selector": {"pod": "server"}, "ports": [{"port": 80}]}))[0], 80).into();
    test.policy("open", json!({"podSelector": {}, "policyTypes": ["Egress"], "egress": [{}]}));
    let clients = [
        (&lane, Path::Lane, "lane", 3),
        (&shortcut, Path::Overlay, "shortcut", 2),
        (&slow, Path::Overlay, "overlay", 1),
    ];
    for (client, path, _, transfers) in clients {
        client.await_path(service, path);
        (0..transfers).for_each(|_| drop(client.assert_transfer(service, path)));
    }
    let send =
        "import socket, sys, time; out = socket.socket(socket.AF_INET6 if ':' in sys.argv[1] else 2, 2)
for _ in range(1024): out.sendto(bytes(1024), (sys.argv[1], 9)); time.sleep(0.0005)";
    datagrams.run(&["python3", "-S", "-c", send, &sink.address().to_string()]).success();

    let expected = [
        ("lane", "lane", [12, 12]),
        ("shortcut", "shortcut", [8, 8]),
        ("slow", "overlay", [4, 4]),
        ("server", "lane", [12, 12]),
        // A limit keeps a flow off the shortcut only on its pod's own node.
        ("server", "shortcut", [12, 12]),
        ("datagrams", "shortcut", [1, 0]),
        ("sink", "overlay", [0, 1]),
    ];
    let (top, all) = (test.ask("top --total"), records(&test, "--event open,closed"));
    let row =
        |pod: &str| items(&top["items"]).iter().find(|it| it["workload"] == format!("pod/{pod}")).unwrap();
    for (pod, path, mebibytes) in expected {
        for (field, sent) in ["bytesSent", "bytesReceived"].into_iter().zip(mebibytes.map(|it| it * MIB)) {
            let own = all.iter().filter(|it| it["pod"]["name"] == pod && it["path"] == path);
            let counted = [
                own.map(|it| it[field].as_u64().unwrap()).sum(),
                row(pod)["paths"][path][field].as_u64().unwrap(),
            ];
            assert!(
                counted.iter().all(|it| it.abs_diff(sent) <= sent / 50),
                "{pod} {path} {field}: {counted:?}, not {sent}"
            );
        }
    }
    assert_eq!(items(&top["items"])[0]["workload"], "pod/server");
    assert!(
        row("slow")["reason"] == "opted-out"
            && text(&row("slow")["advice"]).contains("hostlane.io/mode=lane"),
        "{top}"
    );

    for (client, _, path, _) in clients {
        let closed = await_record(
            &test,
            &format!("{} --event closed --path {path} --peer web --port 80", client.name),
        );
        let reason = (path != "lane").then_some("opted-out");
        assert_eq!(
            json!([
                closed["service"],
                closed["peerPod"]["workload"],
                closed["peer"],
                closed["policy"]["policy"],
                closed["reason"]
            ]),
            json!([
                format!("{}/web", test.name),
                "pod/server",
                server.at(80),
                format!("{}/open", test.name),
                reason
            ]),
        );
    }
}

#[test]
fn a_follower_sees_a_connection_open_and_be_revoked_and_is_told_of_what_it_missed() {
    let test = Test::start();
    let [client, server] = test.pair();
    client.await_path(server.at(80), Path::Lane);
    let mut follower =
        test.hostlane_command("flows server --follow -o json").stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    let _stop = Undo::by(move || drop(follower.kill().and_then(|()| follower.wait())));
    let (send, seen) = std::sync::mpsc::channel::<Value>();
    std::thread::spawn(move || {
        lines.map_while(Result::ok).try_for_each(|it| send.send(serde_json::from_str(&it).unwrap()))
    });
    let next = |event: &str, peer: Option<String>| {
        let mut coming =
            std::iter::repeat_with(|| seen.recv_timeout(TIMEOUT).unwrap_or_else(|_| panic!("no {event}")));
        coming
            .find(|it| it["event"] == event && peer.as_ref().is_none_or(|peer| it["peer"] == **peer))
            .unwrap()
    };

    let held = Held::open(&client, &server, server.at(80), Path::Lane);
    let opened = next("opened", Some(held.connection.client.local.to_string()));
    assert_eq!(
        json!([opened["role"], opened["path"], opened["peerPod"]["name"]]),
        json!(["server", "lane", "client"])
    );
    let open = await_record(&test, "client --event open");
    assert!(open["roundTripMicros"].as_u64() > Some(0) && open["retransmissions"].is_u64(), "{open}");

    // Far past the pod's allowance.
    eventually("records to be dropped", || {
        client.connect_many(server.at(80), 900);
        check(
            records(&test, "server --event revoked").iter().any(|it| it["count"].as_u64() > Some(0)),
            "none was",
        )
    });
    assert!(next("dropped", None)["count"].as_u64() > Some(0));
    test.policy("deny", json!({"podSelector": {}}));
    assert_eq!(next("revoked", None)["policy"]["policies"], json!([format!("{}/deny", test.name)]));
}
