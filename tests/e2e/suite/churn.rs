//! Many pods that come and go.

use hostlane_e2e::*;

use crate::scale;

const BATCH: usize = 20;

/// Starts `count` pods labelled `role=churn`, a batch at a time, and deletes each batch after `inspect`.
fn churn(test: &Test, count: usize, spec: impl Fn(PodSpec) -> PodSpec, inspect: impl Fn(&[Pod])) {
    for first in (0..count).step_by(BATCH) {
        let batch = (first..count.min(first + BATCH))
            .map(|n| pod(&format!("churn-{n}")).on(n % 2).label("role", "churn"));
        inspect(&test.many_pods(batch.map(&spec)));
        test.delete_pods("role=churn");
    }
}

#[test]
fn pods_that_used_the_lane_leave_nothing_behind() {
    let test = Test::exclusive();
    let [hub, shells @ ..] = test.pods([pod("hub"), node_shell(0), node_shell(1)]);
    hub.serve(80);
    // Each listens, and connects to the hub.
    let script = format!(
        "socat TCP6-LISTEN:80,fork,ipv6only=0 /dev/null & exec socat -u TCP:{} /dev/null",
        hub.at(80)
    );
    let spec = |spec: PodSpec| spec.command(&["sh", "-c", &format!("trap exit TERM; ({script}) & wait")]);
    let inspect = |pods: &[Pod]| {
        for pod in pods {
            assert_eq!(hub.try_connect(pod.at(80)).unwrap_err(), "EPIPE", "socat accepts, and says nothing");
        }
    };

    // The first round opens what stays open: the hub's own resources, and the routers' sessions.
    churn(&test, 2, spec, inspect);
    let before = shells.each_ref().map(Pod::inventory);
    assert!(before[0].keys().any(|name| name.starts_with("map ")), "no pinned map was found: {before:?}");
    let opened_on_the_overlay = hub.counters().connections;
    let count = 200;
    churn(&test, count, spec, inspect);
    // A doorbell counts as well, and a busy machine has some.
    let in_the_hub = hub.counters().connections - opened_on_the_overlay;
    assert!(in_the_hub < count as u64 / 2, "{in_the_hub} of {} connections missed the lane", 2 * count);
    // A departed client's ticket stays for 130 s, or until its listener closes. Only the long form waits.
    if scale(0, 1) == 0 {
        hub.stop_serving(80);
    }
    for (shell, before) in shells.iter().zip(&before) {
        shell.await_inventory(before);
    }
}

#[test]
fn no_pod_started_under_deny_all_gets_a_packet_out() {
    let (test, outside) = (Test::start(), Namespace::create());
    let [witness] = outside.pods([pod("witness")]);
    witness.serve(80);
    let host = witness.address();
    let script = format!(
        "for _ in 1 2 3 4 5; do echo >/dev/udp/{host}/80; sleep 0.02; done
         timeout 0.3 bash -c ': </dev/tcp/{host}/80'; trap exit TERM; sleep infinity & wait"
    );
    let spec = |spec: PodSpec| spec.command(&["bash", "-c", &script]);
    let arrivals = || -> u64 { witness.call(&ECHO, "count_arrivals", json!({})) };

    outside.apply(spec(pod("control").on(1)).spec(json!({"restartPolicy": "Never"})).0);
    eventually("a pod that is not isolated to be heard", || check(arrivals() == 6, arrivals()));
    outside.delete_pods("pod=control");

    test.policy("deny", json!({"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}));
    let handshakes = witness.counters().connections;
    churn(&test, scale(20, 100), spec, |_| {});
    assert_eq!((arrivals(), witness.counters().connections), (6, handshakes));
}
