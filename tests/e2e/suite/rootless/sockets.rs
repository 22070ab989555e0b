//! The lane's socket cases. Their partner calls back to the host's address, so each ephemeral port is published.

use super::*;

const SOURCES: [&str; 4] = ["support", "clients", "listeners", "processes"];
/// Nothing tells the agent that a listener has closed, so its next client is reset and not refused.
const RESET_AT_FIRST: [&str; 2] =
    ["a_closed_listener_refuses_and_its_successor_answers_at_once", "a_listener_that_is_shut_down_refuses"];
/// These prove a way of accepting that only the lane has.
const DIRECTLY: [&str; 2] = ["!ready(listener, POLLIN, 0)", "from_partner == 2"];
/// As in cases/support.h.
const WRONG_PATH: i32 = 3;

#[test]
fn every_case_holds_for_a_dynamic_and_a_static_program() {
    let [near, far] = hosts();
    let sources = SOURCES.map(|name| format!("tests/e2e/suite/sockets/cases/{name}.c"));
    near.add_program("dynamic", compile_c("cc", "-pthread", &sources));
    near.add_program("static", compile_c("musl-gcc", "-static -pthread", &sources));
    far.add_program(
        "partner.py",
        format!("{}\nserve('192.0.2.2'); threading.Event().wait()", include_str!("../sockets/partner.py")),
    );
    far.start("python3 /opt/partner.py");
    far.await_listener(7001);

    let mut failures = Vec::new();
    for (engine, program, first) in [(Engine::Podman, "dynamic", 20_000), (Engine::Runc, "static", 21_000)] {
        let last = first + 255;
        let container = near.container(engine, &format!("-p {first}-{last}:{first}-{last}"));
        near.as_root(&format!(
            "nsenter -t {} --net sysctl net.ipv4.ip_local_port_range='{first} {last}'",
            container.pid
        ));
        let cases = container.sh(program);
        assert!(cases.lines().count() > 50);
        for case in cases.lines() {
            let run = |path| container.run(&format!("PARTNER=192.0.2.2 {path} {program} {case}"));
            let mut output = run("LANE=1");
            if output.status == WRONG_PATH && DIRECTLY.iter().any(|it| output.stderr.contains(it)) {
                output = run("");
            }
            if output.status != 0
                && !(RESET_AT_FIRST.contains(&case) && output.stderr.contains("== ECONNREFUSED"))
            {
                failures.push(format!("{engine:?} {program} {case}: {}: {}", output.status, output.stderr));
            }
        }
    }
    assert!(failures.is_empty(), "\n{}", failures.concat());
}
