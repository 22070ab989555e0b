//! CPython's own socket tests, which between them make nearly every socket call there is.

use std::collections::BTreeMap;

use hostlane_e2e::*;

use crate::IMAGE;

/// Each test's outcome, by its name.
type Outcomes = BTreeMap<String, String>;

fn assert_same_on_both_paths(suite: &str, at_least: usize) {
    let test = Test::start();
    let spec = |name, path| pod(name).path(path).container(json!({"image": IMAGE}));
    let pods = test.pods([spec("overlay", Path::Overlay), spec("lane", Path::Lane)]);
    assert!(pods[1].read("/proc/self/maps").contains("hostlane.so"));
    let run = |name: &str| -> Vec<Outcomes> {
        in_parallel(&pods, |pod| {
            pod.write("/tmp/cpython.py", include_str!("cpython.py"));
            pod.start(&["python3", "/tmp/cpython.py", name]).finish(14 * TIMEOUT).success();
            serde_json::from_str(&pod.read("/tmp/outcomes.json")).unwrap()
        })
    };

    let outcomes = run(suite);
    let count = |kind| outcomes[1].values().filter(|outcome| *outcome == kind).count();
    let [passed, skipped, failed] = ["passed", "skipped", "failed"].map(count);
    println!("{suite} in the lane pod: {passed} passed, {skipped} skipped, {failed} failed");
    assert!(outcomes[0].keys().eq(outcomes[1].keys()) && passed >= at_least, "{outcomes:?}");
    // Some of the tests race a timer, so a difference counts only if it repeats.
    for name in outcomes[0].keys().filter(|name| outcomes[0][*name] != outcomes[1][*name]) {
        let again = run(name);
        assert_eq!(again[0], again[1], "overlay, then lane");
    }
}

#[test]
fn test_socket() {
    assert_same_on_both_paths("test.test_socket", 400);
}

#[test]
fn test_selectors() {
    assert_same_on_both_paths("test.test_selectors", 60);
}

#[test]
fn test_asyncio() {
    assert_same_on_both_paths("test.test_asyncio", 2000);
}
