//! Load on a real program, and the kernel's evidence of the way in which its connections were accepted.

use hostlane_e2e::*;

/// The size of every HTTP answer.
pub const BODY: u64 = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Direct,
    Doorbell,
}

/// A client and a server on different nodes, between which the lane is known to be open.
pub fn pair(test: &Test, image: &str) -> [Pod; 2] {
    let specs = [pod("client").on(0), pod("server").on(1)];
    // The usual profile blocks io_uring, by which Node would otherwise register with epoll, and get doorbells.
    let container =
        json!({"image": image, "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}}});
    let pods = test.pods(specs.map(|spec| spec.container(container.clone())));
    pods.iter().for_each(|pod| pod.serve(7));
    pods[0].await_path(pods[1].at(7), Path::Lane);
    pods[1].await_path(pods[0].at(7), Path::Lane);
    pods
}

/// Runs a script that becomes a server on `port`. Its output goes to /tmp/PORT.log.
pub fn serve<'a>(pod: &'a Pod, port: u16, script: &str) -> Process<'a> {
    let process = pod.start(&["sh", "-ec", &format!("exec >/tmp/{port}.log 2>&1\n{script}")]);
    eventually(&format!("a listener on port {port}"), || {
        let listeners = pod.sh(&format!("ss -Hltn sport = {port}"));
        check(!listeners.is_empty(), pod.sh(&format!("cat /tmp/{port}.log || :")))
    });
    process
}

/// Makes HTTP requests, each on a connection of its own. None may fail.
pub fn requests(client: &Pod, server: &Pod, port: u16, count: u64) {
    let report = client.sh(&format!("ab -q -c 8 -n {count} http://{}/body", server.at(port)));
    let figure = |name: &str| {
        let line = report.lines().find_map(|line| line.strip_prefix(name));
        line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok())
    };
    let figures = ["Complete requests:", "Failed requests:", "Non-2xx responses:", "HTML transferred:"];
    assert_eq!(figures.map(figure), [Some(count), Some(0), None, Some(count * BODY)], "{report}");
}

/// Runs `load` again and again, until `change` has been made under it.
pub fn throughout(change: impl FnOnce() + Send, load: impl Fn()) {
    std::thread::scope(|scope| {
        load();
        let changing = scope.spawn(change);
        while !changing.is_finished() {
            load();
        }
    });
    load();
}

/// Through every interface of the pod: a relay's bytes cross its loopback.
pub fn bytes_in(pod: &Pod) -> u64 {
    let counts = pod.sh("cat /sys/class/net/*/statistics/?x_bytes");
    counts.lines().map(|count| count.parse::<u64>().unwrap()).sum()
}

/// Runs `load`, which moves at least `bytes` over `connections`. The bytes must bypass the network stacks
/// of both pods. A doorbell is a connection there, so their number tells the way of accepting.
#[track_caller]
pub fn assert_on_lane(
    [client, server]: [&Pod; 2],
    way: Way,
    connections: u64,
    bytes: u64,
    load: impl FnOnce(),
) {
    let measure = || [bytes_in(client), bytes_in(server), server.counters().connections];
    let before = measure();
    load();
    let after = measure();
    let [by_client, by_server, opened] = std::array::from_fn(|index| after[index] - before[index]);
    assert!(
        by_client.max(by_server) < bytes / 8,
        "of {bytes} bytes, the pods carried {by_client} and {by_server}"
    );
    // Each doorbell is counted at both its ends. A program that is slow to accept gets a few too.
    let doorbells = opened / 2;
    let seen = if doorbells > connections / 2 { Way::Doorbell } else { Way::Direct };
    assert_eq!(seen, way, "{doorbells} doorbells for {connections} connections");
}

/// The usual test of an HTTP server.
#[track_caller]
pub fn assert_http(pods @ [client, server]: [&Pod; 2], port: u16, way: Way, count: u64) {
    assert_on_lane(pods, way, count, count * BODY, || requests(client, server, port, count));
}

/// Writes the answer's body to /tmp/body.
pub fn write_body(pod: &Pod) {
    pod.sh(&format!("head -c {BODY} /dev/urandom >/tmp/body"));
}
