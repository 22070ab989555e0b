//! A million connections, one after another.

use hostlane_e2e::*;

const PROGRAMS: [&str; 2] = ["hostlane-router", "hostlane-keeper"];

#[test]
fn memory_descriptors_and_maps_stay_flat_under_connections_and_pod_churn() {
    const BATCH: usize = 20_000;
    let test = Test::exclusive();
    let shells = test.pods([node_shell(0), node_shell(1)]);
    let [client, server] = test.pair();
    let configuration = "daemon off; pid /tmp/pid; events {} http { access_log off; server { listen 81; listen [::]:81; return 200; } }";
    server.write("/tmp/nginx.conf", configuration);
    server.start(&["nginx", "-c", "/tmp/nginx.conf"]);
    server.await_listener(81);
    let batch = || {
        let load = client.start(&[
            "ab",
            "-q",
            "-c",
            "8",
            "-n",
            &BATCH.to_string(),
            &format!("http://{}/", server.at(81)),
        ]);
        let passers = test.pods(
            [0, 1].map(|node| pod(&format!("passer-{node}")).on(node).label("role", "passer").serving(80)),
        );
        in_parallel(&passers, |passer| server.await_path(passer.at(80), Path::Lane));
        test.delete_pods("role=passer");
        let report = load.finish(3 * TIMEOUT).success();
        assert!(report.contains("Failed requests:        0\n"), "{report}");
    };
    let memory = || shells.each_ref().map(|shell| PROGRAMS.map(|program| shell.usage(program).memory));

    client.await_path(server.at(80), Path::Lane);
    batch();
    let (inventories, memory_before, counters) =
        (shells.each_ref().map(Pod::inventory), memory(), client.counters());
    let count = 1_000_000;
    (0..count / BATCH).for_each(|_| batch());

    let on_the_overlay = client.counters().connections - counters.connections;
    assert!(on_the_overlay < count as u64 / 100, "{on_the_overlay} of {count} connections took the overlay");
    shells.iter().zip(&inventories).for_each(|(shell, before)| shell.await_inventory(before));
    for (before, after) in memory_before.as_flattened().iter().zip(memory().as_flattened()) {
        assert!(*after < before + (4 << 20), "a process grew from {before} to {after} bytes");
    }
}
