//! Verbs programs in unprivileged pods, on two virtual machines. The lab lists one namespace, with a quota of 256.

use std::thread::sleep;
use std::time::{Duration, Instant};

use hostlane_e2e::rdma::*;
use hostlane_e2e::*;

const PERFTEST_PORT: u16 = 18515;
/// The first GID is link-local, and the second the pod's address.
const PERFTEST: &str = "--gid-index 1 --CPU-freq";

fn start() -> (Test, Namespace) {
    (Test::exclusive(), Namespace::named(RDMA_NAMESPACE))
}

fn device(pod: &Pod) -> String {
    let devices = pod.sh("ibv_devices | awk 'NR > 2 { print $1 }'");
    assert_eq!(devices.lines().count(), 1, "{devices}");
    devices.trim().into()
}

/// The kernel's count of the bytes that a pod's device has taken in.
fn meter<'a>(shell: &'a Pod, pod: &Pod) -> impl Fn() -> u64 + use<'a> {
    let file = format!("/sys/class/infiniband/{}/ports/1/hw_counters/rcvd_bytes", device(pod));
    move || shell.read(&file).trim().parse().unwrap()
}

#[track_caller]
fn await_growth(meter: &impl Fn() -> u64) {
    let before = meter();
    eventually("the device to take in more", || check(meter() > before + 100_000, meter() - before));
}

/// One that outlasts any test.
fn transfer<'a>(client: &'a Pod, server: &'a Pod, port: u16) -> Exchange<'a> {
    let command =
        format!("ib_write_bw {PERFTEST} --port {port} --size 16384 --tx-depth 4 --cq-mod 1 --duration 3000");
    Exchange::start(client, server, port, &command)
}

/// The client's, in bits per second and with the default timeout.
fn goodput(client: &Pod, server: &Pod, program: &str) -> f64 {
    let command = format!("{program} {PERFTEST} --duration 20 --margin 4 --cq-mod 1");
    let printed = Exchange::start(client, server, PERFTEST_PORT, &command).finish();
    // It counts the messages between the margins. Its own rates have too few digits.
    perftest_column(&printed, 1) * perftest_column(&printed, 0) * 8.0 / 12.0
}

fn limit<'a>(namespace: &'a Namespace, pod: &'a Pod, way: &'a str, rate: f64) -> Undo<'a> {
    let set = move |rate: Option<&str>| {
        let shown = || namespace.hostlane("pods").stdout.matches(&format!("{way}=")).count();
        let before = shown();
        pod.annotate(&format!("kubernetes.io/{way}-bandwidth"), rate);
        eventually("the router to know of it", || check(shown() != before, before));
    };
    set(Some(&rate.to_string()));
    Undo::by(move || set(None))
}

fn rping(client: &Pod, server: &Pod) -> Output {
    let command = format!("exec rping -a {} -p 7174 -C 3 -V -v", server.address());
    let listener = server.start(&["sh", "-c", &format!("{command} -s")]);
    await_listener(server, 7174);
    let output = client.start(&["sh", "-c", &format!("{command} -c")]).finish(2 * TIMEOUT);
    listener.finish(Duration::ZERO);
    output
}

#[track_caller]
fn assert_failed(exchange: Exchange) {
    let output = exchange.outcome();
    assert!(output.status > 0 && output.stderr.contains("Completion with error"), "{output:?}");
}

/// The new ones have the token that `scrape` shows.
fn restart_routers() {
    let secret =
        format!("create secret generic scraper --from-literal token=own -n {}", cluster::system_namespace());
    hostlane_e2e::shell(&format!("kubectl {secret} --dry-run=client -o yaml | kubectl apply -f -")).success();
    api::delete(&Component::Router.selection());
    Component::Router.await_rollout();
}

fn scrape(shell: &Pod) -> String {
    shell.sh("curl -sSf -H 'Authorization: Bearer own' http://127.0.0.1:9642/metrics")
}

fn assert_kernels_are_quiet() {
    for node in [0, 1] {
        assert_eq!(
            on_node(node, "dmesg | grep -E 'BUG|Oops|WARNING:|waiting for .* to become free'").stdout,
            ""
        );
    }
}

/// Leaves a pod all of TCP, by which the programs meet, and UDP with one other pod.
fn isolate(namespace: &Namespace, pod: &str, direction: &str, friend: &str) {
    let (rules, peers) = if direction == "Ingress" { ("ingress", "from") } else { ("egress", "to") };
    let roce = json!({peers: [{"podSelector": {"matchLabels": {"pod": friend}}}], "ports": [{"protocol": "UDP", "port": 4791}]});
    let spec = json!({"podSelector": {"matchLabels": {"pod": pod}}, "policyTypes": [direction], rules: [{"ports": [{"protocol": "TCP"}]}, roce]});
    namespace.policy("isolation", spec);
}

#[test]
fn unmodified_programs_work_between_pods_which_have_their_own_devices_and_addresses() {
    let (test, namespace) = start();
    let [client, near, far, plain] = namespace.pods([
        rdma_pod("client"),
        rdma_pod("near").path(Path::Overlay),
        rdma_pod("far").on(1),
        rdma_pod("plain").annotate(RDMA, " False"),
    ]);
    for server in [&near, &far] {
        assert_eq!(rping(&client, server).success().matches("ping data").count(), 3);
        for program in ["ibv_rc_pingpong", "ibv_ud_pingpong"] {
            let command = format!("{program} --gid-idx 1 --iters 20 --size 512 --events");
            let printed = Exchange::start(&client, server, PERFTEST_PORT, &command).finish();
            for pod in [&client, server] {
                assert!(printed.contains(&format!("::ffff:{}\n", pod.address())), "{printed}");
            }
        }
    }
    for program in ["ib_write_bw", "ib_read_bw", "ib_send_bw", "ib_atomic_bw", "ib_write_bw --rdma_cm"] {
        let printed =
            Exchange::start(&client, &far, PERFTEST_PORT, &format!("{program} {PERFTEST} --iters 20"))
                .finish();
        assert_eq!(perftest_column(&printed, 1), 20.0, "{printed}");
    }

    assert_ne!(client.run(&["ibv_devinfo", "--ib-dev", &device(&near)]).status, 0);
    assert_eq!(client.sh("ls /dev/infiniband").lines().count(), 2);
    assert_ne!(plain.run(&["ls", "/dev/infiniband"]).status, 0);
    for node in [0, 1] {
        test.await_check(node, "rdma", "pass");
    }
}

#[test]
fn ucx_sends_its_messages_over_the_device() {
    let (test, namespace) = start();
    let ([client, server], [shell]) =
        (namespace.pods([rdma_pod("client"), rdma_pod("server").on(1)]), test.pods([node_shell(1)]));
    let received = meter(&shell, &server);
    // Without a terminal, it would expect to be run by MPI.
    let command = "env UCX_IB_GID_INDEX=1 UCX_UD_VERBS_ETH_DGID_CHECK=n UCX_TLS=rc_verbs,ud_verbs ucx_perftest -t tag_bw -s 16384 -n 100 -w 5 </dev/ptmx";
    let printed = Exchange::start(&client, &server, 13337, command).finish();
    assert!(received() > 100 * 16384, "{} bytes: {printed}", received());
}

#[test]
fn a_pair_that_policy_denies_either_way_never_connects_and_explain_names_the_way() {
    let (test, namespace) = start();
    let [client, friend, server] =
        namespace.pods([rdma_pod("client"), rdma_pod("friend"), rdma_pod("server").on(1)]);
    let [shell] = test.pods([node_shell(0)]);
    let explain = || namespace.hostlane("explain client server:4791 --protocol udp").stdout;
    let received = meter(&shell, &client);
    for (pod, direction, words) in [
        ("server", "Ingress", "Ingress:  denied"),
        ("server", "Egress", "the server's egress to the client is denied by rdma/isolation"),
        ("client", "Ingress", "the client's ingress from the server is denied by rdma/isolation"),
    ] {
        isolate(&namespace, pod, direction, "friend");
        eventually(words, || check(explain().contains(words), explain()));
        let command = format!("ib_write_bw {PERFTEST} --size 1024 --iters 20");
        assert_failed(Exchange::start(&client, &server, PERFTEST_PORT, &command));
        assert_eq!(received(), 0);
    }
    let denied = rping(&client, &server);
    assert!(denied.status > 0 && denied.stderr.contains("UNREACHABLE"), "{denied:?}");
    rping(&friend, &server).success();
    namespace.delete_policies();
    eventually("the way back to open", || check(!explain().contains("denied"), explain()));
    rping(&client, &server).success();
}

#[test]
fn transfers_survive_the_routers_and_a_deny_ends_one_with_an_error_while_its_neighbour_goes_on() {
    let (test, namespace) = start();
    // perftest polls without a pause, and two of it leave an emulated node no time to start a router.
    let throttled = |name| rdma_pod(name).container(json!({"resources": {"limits": {"cpu": "200m"}}}));
    let [client, friend, server] =
        namespace.pods([throttled("client"), throttled("friend"), rdma_pod("server").on(1)]);
    let [shell] = test.pods([node_shell(0)]);
    let (denied, _allowed) = (transfer(&client, &server, 7001), transfer(&friend, &server, 7002));
    // A writer takes in only acknowledgements, which the server sends for what has reached it.
    let [acknowledged, friends] = [&client, &friend].map(|pod| meter(&shell, pod));
    let assert_flows = |meter: &dyn Fn() -> u64| {
        let before = meter();
        eventually("more acknowledgements", || check(meter() > before + 1000, meter() - before));
    };
    assert_flows(&acknowledged);
    restart_routers();
    assert_flows(&acknowledged);
    assert_flows(&friends);

    let usage = eventually("the routers to answer", || {
        let output = namespace.hostlane("pods -o json");
        check(output.status == 0, &output).map(|()| namespace.ask("pods"))
    });
    let usage = &api::items(&usage["items"]).iter().find(|it| it["name"] == "server").unwrap()["rdma"];
    assert!(usage["queuePairs"] == 2 && usage["bytesReceived"].as_u64() > Some(100_000), "{usage}");
    let metrics = scrape(&shell);
    assert!(
        metrics.contains("hostlane_pod_rdma_queue_pairs{namespace=\"rdma\",pod=\"client\"} 1"),
        "{metrics}"
    );
    assert!(
        metrics.contains(
            "hostlane_pod_rdma_bytes_total{namespace=\"rdma\",pod=\"client\",direction=\"egress\"}"
        )
    );

    // Only the server's node has a policy, and only the client is waiting for a completion.
    isolate(&namespace, "server", "Ingress", "friend");
    assert_failed(denied);
    namespace.await_event("server", &["4791", &client.address().to_string()]);
    let last = acknowledged();
    assert_flows(&friends);
    assert_eq!(acknowledged(), last);
}

#[test]
fn a_bandwidth_limit_holds_and_the_connection_lasts() {
    let (test, namespace) = start();
    let ([client, server], [shell]) =
        (namespace.pods([rdma_pod("client"), rdma_pod("server").on(1)]), test.pods([node_shell(1)]));
    let received = meter(&shell, &server);
    // In each case, a message takes longer than the usual acknowledgement timeout of 67 ms.
    for (pod, way, rate, program) in [
        (&client, "egress", 2e6, "ib_write_bw --size 16384 --tx-depth 4"),
        (&client, "egress", 2e6, "ib_send_bw --size 65536 --tx-depth 8"),
        (&server, "ingress", 4e6, "ib_write_bw --size 8192 --tx-depth 8 --qp 8"),
        (&server, "ingress", 6e6, "ib_write_bw --size 65536 --tx-depth 8"),
        (&client, "ingress", 2e6, "ib_read_bw --size 65536 --tx-depth 8"),
    ] {
        let _limit = limit(&namespace, pod, way, rate);
        let (began, before) = (Instant::now(), received());
        let share = goodput(&client, &server, program) / rate;
        println!("{program}, {way}: {share:.3} of the limit");
        assert!((0.85..1.15).contains(&share), "{program} got {share} of the {way} limit");
        assert!(((received() - before) * 8) as f64 / began.elapsed().as_secs_f64() < rate);
    }
}

#[test]
fn a_limit_is_shared_with_tcp_and_with_the_acknowledgements_of_the_other_way() {
    let (_test, namespace) = start();
    let [client, server] = namespace.pods([rdma_pod("client"), rdma_pod("server").on(1)]);
    let (rate, program) = (2e6, "ib_write_bw --size 16384 --tx-depth 4");
    let _limits = [&client, &server].map(|pod| limit(&namespace, pod, "egress", rate));
    let share = goodput(&client, &server, &format!("{program} --bidirectional")) / rate;
    println!("both ways: {share:.3} of the limits");
    assert!((0.85..1.15).contains(&share), "{share}");

    let sink =
        "import socket; peer = socket.create_server(('', 7000)).accept()[0]\nwhile peer.recv(1 << 16): pass";
    let source = format!(
        "import socket; socket.create_connection(('{}', 7000)).sendall(bytes(1 << 26))",
        server.address()
    );
    let _sink = server.start(&["python3", "-c", sink]);
    await_listener(&server, 7000);
    let _source = client.start(&["python3", "-c", &source]);
    let share = goodput(&client, &server, program) / rate;
    println!("beside TCP: {share:.3} of the limit");
    assert!((0.35..0.65).contains(&share), "{share}");
}

#[test]
fn a_limit_that_comes_in_mid_transfer_ends_nothing_and_a_program_with_a_backlog_can_exit() {
    let (test, namespace) = start();
    let [client, server] = namespace.pods([rdma_pod("client"), rdma_pod("server").on(1)]);
    let [near, far] = test.pods([node_shell(0), node_shell(1)]);
    let (exchange, received) = (transfer(&client, &server, PERFTEST_PORT), meter(&far, &server));
    await_growth(&received);
    let _limit = limit(&namespace, &client, "egress", 2e6);
    await_growth(&received);
    restart_routers();
    await_growth(&received);

    // The client now retries faster than its limit lets packets out.
    exchange.server.finish(Duration::ZERO);
    eventually("the queue to overflow", || {
        let metrics = scrape(&near);
        let mut drops = metrics.lines().filter(|it| it.starts_with("hostlane_pod_limit_drops_total{"));
        check(drops.any(|it| !it.ends_with(" 0")), "")
    });
    // The kernel would wait 50 s for the queue pair's packets, warn, and free it under them.
    exchange.client.finish(Duration::ZERO);
    assert_kernels_are_quiet();
}

#[test]
fn the_quota_refuses_the_object_past_it() {
    let (_test, namespace) = start();
    let [client, server] = namespace.pods([rdma_pod("client"), rdma_pod("server").on(1)]);
    let command = |pairs| format!("ib_write_bw {PERFTEST} --size 64 --iters 5 --tx-depth 5 --qp {pairs}");
    Exchange::start(&client, &server, PERFTEST_PORT, &command(8)).finish();
    let refused = Exchange::start(&client, &server, PERFTEST_PORT, &command(257)).outcome();
    assert!(refused.status > 0 && refused.stderr.contains("create QP"), "{refused:?}");
    assert_eq!(client.read("/sys/fs/cgroup/rdma.max").matches("hca_object=256").count(), 1);
}

#[test]
fn a_pod_that_lost_its_device_is_not_handed_the_file_of_the_next() {
    let (test, namespace) = start();
    let [first] = namespace.pods([rdma_pod("first")]);
    let lost = device(&first);
    on_node(0, &format!("ip link delete $(ip -o route get {} | cut -d ' ' -f 3)", first.address())).success();
    eventually("the device to go", || {
        check(!on_node(0, "ls /sys/class/infiniband").success().contains(&lost), "")
    });
    let [second] = namespace.pods([rdma_pod("second")]);
    namespace.await_event("second", &["rdma/first has lost its own device"]);
    assert_ne!(second.run(&["ls", "/dev/infiniband"]).status, 0);
    assert_eq!(first.sh("ibv_devices | awk 'NR > 2'"), "");
    test.await_check(0, "rdma", "warn");
}

#[test]
fn twenty_pods_come_and_go_and_leave_no_device() {
    let (test, namespace) = start();
    let ([server], [shell]) = (namespace.pods([rdma_pod("server").on(1)]), test.pods([node_shell(1)]));
    let received = meter(&shell, &server);
    for round in 0..4 {
        let specs =
            (0..5).map(|index| rdma_pod(&format!("p{round}-{index}")).on(index % 2).label("passing", "yes"));
        let pods = namespace.many_pods(specs);
        pods.iter().for_each(|pod| drop(device(pod)));
        let transfers = [0, 1].map(|index| transfer(&pods[index], &server, 7000 + 2 * round + index as u16));
        await_growth(&received);
        namespace.delete_pods("passing");
        transfers.into_iter().for_each(|it| drop(it.server.finish(Duration::ZERO)));
    }
    sleep(Duration::from_secs(1));
    let left = [0, 1].map(|node| on_node(node, "ls /sys/class/infiniband").success());
    assert_eq!(left, [String::new(), device(&server) + "\n"]);
    assert_kernels_are_quiet();
}

#[test]
fn a_pod_that_may_not_have_a_device_starts_without_one_and_is_told_why() {
    let (test, namespace) = start();
    let ([unlisted], [misspelt]) =
        (test.pods([rdma_pod("unlisted")]), namespace.pods([rdma_pod("misspelt").annotate(RDMA, "ture")]));
    test.await_event("unlisted", &["no RDMA device", "rdma.namespaces does not list"]);
    namespace.await_event("misspelt", &["ture", "no RDMA device"]);
    let detail = test.await_check(0, "rdma", "warn");
    assert!(detail.contains("/unlisted") && detail.contains("rdma/misspelt"), "{detail}");
    for pod in [unlisted, misspelt] {
        assert_ne!(pod.run(&["ls", "/dev/infiniband"]).status, 0);
    }
}

#[test]
fn without_soft_roce_a_pod_starts_without_a_device_and_is_told_why() {
    let (test, namespace) = start();
    let mend = Undo::by(|| drop(on_node(1, "rm /etc/modprobe.d/test.conf").success()));
    let block = "mkdir -p /etc/modprobe.d; echo install rdma_rxe /bin/false >/etc/modprobe.d/test.conf";
    on_node(1, &format!("{block}; rmmod rdma_rxe")).success();
    api::delete(&Component::Router.selection_on(1));
    Component::Router.await_rollout();
    assert!(test.await_check(1, "rdma", "fail").contains("the kernel has no Soft-RoCE"));
    let [pod] = namespace.pods([rdma_pod("early").on(1)]);
    namespace.await_event("early", &["no RDMA device", "the kernel has no Soft-RoCE"]);
    assert_ne!(pod.run(&["ls", "/dev/infiniband"]).status, 0);
    drop(mend);
    test.await_check(1, "rdma", "pass");
}
