//! The upstream suite of ClusterNetworkPolicy, on whichever path the installed `defaultMode` names.

use std::process::Command;

use hostlane_e2e::api::{items, text};
use hostlane_e2e::*;

const TESTS: usize = 30;

#[test]
fn the_upstream_suite_passes_with_its_connections_on_the_default_path() {
    let test = Test::exclusive();
    let program = shell("command -v policy-conformance").success();
    kubectl(&["apply", "--server-side", "--filename", &format!("{}.crd.yaml", program.trim())]);
    ClusterPolicy::install_crd();
    test.cluster_policy("status", json!({})).await_condition("Enforced");

    let mut suite = Command::new(program.trim());
    suite.args(["-test.run=TestConformance$", "-test.v", "--all-features", "--cleanup-base-resources=false"]);
    let output = Output::of(&mut suite).success();
    let passed = output.lines().filter_map(|line| line.trim().strip_prefix("--- PASS: TestConformance/"));
    assert_eq!(passed.filter(|name| !name.contains('/')).count(), TESTS, "{output}");
    assert!(!output.contains("--- SKIP"), "{output}");

    let controller = api::get(&Component::Controller.workload()).unwrap();
    let is_lane = items(&controller["spec"]["template"]["spec"]["containers"][0]["args"])
        .contains(&json!("--default-mode=lane"));
    let mut pods = api::list("/api/v1/pods?labelSelector=conformance-house");
    pods.retain(|pod| pod["spec"]["hostNetwork"] != true);
    let is_pod = |server: &str| {
        pods.iter().any(|it| server.starts_with(&format!("{}:", text(&it["status"]["podIP"]))))
    };
    let mut proved = 0;
    for pod in &pods {
        let [namespace, name] = ["namespace", "name"].map(|field| text(&pod["metadata"][field]));
        let record = kubectl(&["exec", "-n", namespace, name, "--", "sh", "-c", "cat /tmp/connections || :"]);
        // Each server, with the connections that the kernel counted in the client's pod. The lane's are not there.
        let connections =
            Vec::from_iter(record.lines().filter_map(|line| line.split_once(' ')).filter(|it| is_pod(it.0)));
        // The suite connects until it succeeds, and then once more. Only the first can have raced with a change.
        for run in connections.chunk_by(|one, next| one.0 == next.0) {
            assert_eq!(run[run.len() - 1].1, if is_lane { "0" } else { "1" }, "from {name}: {run:?}");
        }
        proved += connections.iter().filter(|it| (it.1 == "0") == is_lane).count();
    }
    println!("{proved} TCP connections between pods were on the expected path");
    assert!(proved >= 100, "only {proved} connections were on the expected path");
}
