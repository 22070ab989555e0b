//! CPython's own socket tests, which between them make nearly every socket call there is.

use std::collections::BTreeMap;

use hostlane_e2e::*;

use crate::IMAGE;

static RUNNER: Module = Module { name: "cpython", source: include_str!("cpython.py"), imports: &[] };

/// Each test's outcome, by its name.
type Outcomes = BTreeMap<String, String>;

fn assert_same_on_both_paths(suite: &str, at_least: usize) {
    let test = Test::start();
    let spec = |name, path| pod(name).path(path).container(json!({"image": IMAGE}));
    let pods = test.pods([spec("overlay", Path::Overlay), spec("lane", Path::Lane)]);
    assert!(pods[1].read("/proc/self/maps").contains("libhostlane.so"));
    let run = |names: Vec<&str>| -> Vec<Outcomes> {
        in_parallel(&pods, |pod| pod.call(&RUNNER, "run", json!({"names": names})))
    };

    let outcomes = run(vec![suite]);
    let passed = outcomes[1].values().filter(|outcome| *outcome == "passed").count();
    println!("{suite}: {passed} of {} passed in the lane pod", outcomes[1].len());
    assert!(outcomes[0].keys().eq(outcomes[1].keys()) && passed >= at_least, "{outcomes:?}");
    // Some of the tests race a timer, so a difference counts only if it repeats.
    for name in outcomes[0].keys().filter(|name| outcomes[0][*name] != outcomes[1][*name]) {
        let again = run(vec![name]);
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
