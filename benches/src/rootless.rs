//! A rootless container's networks, between two stand-in hosts.

use std::fs;
use std::time::Duration;

use hostlane_e2e::rootless::{Container, Engine, Host, built};
use hostlane_e2e::{Output, Value, json, shell};

use crate::measure::{Sample, take_turns};
use crate::ratio::{Ratio, quantile};

const TIME: Duration = Duration::from_secs(10);
/// In seconds. A turn takes a fraction of one.
const STALL: u32 = 2;
const TIMED_OUT: i32 = 124;
const NAMES: [&str; 5] = ["host", "hostlane", "bypass4netns", "slirp4netns", "pasta"];
/// Those of its own profile.
const BYPASS_TRAPS: [&str; 8] =
    ["bind", "close", "connect", "setsockopt", "fcntl", "_exit", "exit_group", "getpeername"];
/// Each with its server, and its client before and after the address.
const LOADS: [(&str, &str, [&str; 2]); 2] =
    [("Gbit/s", "sink", ["stream", "64"]), ("connections/s", "serve", ["exchange", "400 --reconnect"])];

/// The port at which a contestant serves a load, both in its container and on its host.
fn port(contestant: usize, load: usize) -> u16 {
    (7000 + 10 * contestant + load) as u16
}

pub fn run() {
    let [near, far] = &Host::pair();
    for host in [near, far] {
        host.add_program("bench", fs::read(built("hostlane-bench")).expect("it is running"));
    }
    near.add_program(
        "bypass4netns",
        fs::read(shell("command -v bypass4netns").success().trim()).expect("it is there"),
    );
    near.start_holder();
    let flags = |contestant| [0, 1].map(|load| format!("-p {0}:{0}", port(contestant, load))).join(" ");
    near.start(&format!("bypass4netns --socket /tmp/bypass.sock {}", flags(2)));
    let containers: [Option<Container>; 5] = [
        None,
        Some(near.container(Engine::Podman, &flags(1))),
        Some(near.podman(&format!("--network slirp4netns --security-opt seccomp={}", bypass_profile(near)))),
        Some(near.podman(&format!("--network slirp4netns {}", flags(3)))),
        Some(near.podman(&format!("--network pasta {}", flags(4)))),
    ];
    for (load, (_, server, _)) in LOADS.iter().enumerate() {
        let command = |contestant| format!("bench load {server} 0.0.0.0:{}", port(contestant, load));
        for (contestant, container) in containers.iter().enumerate() {
            container
                .as_ref()
                .map_or_else(|| drop(near.start(&command(0))), |it| it.start(&command(contestant)));
            far.start(&command(contestant));
            [near, far].iter().for_each(|host| host.await_listener(port(contestant, load)));
        }
    }

    for container in containers.iter().flatten() {
        near.sh(&format!("cd /proc/{}/root/tmp; mkfifo command outcome", container.pid));
        container.start(
            "cd /tmp; while read -r line <command; do (set +e; $line >printed; echo $? >outcome); done",
        );
    }

    println!("| | {} | hostlane to bypass4netns |\n{}|", NAMES.join(" | "), "|---".repeat(NAMES.len() + 2));
    for (way, is_outbound) in [("Outbound", true), ("Published", false)] {
        for (load, (unit, _, [verb, amount])) in LOADS.iter().enumerate() {
            let turn = |contestant: usize| {
                let command = |host: &Host, port| {
                    format!("timeout {STALL} bench load {verb} {}:{port} {amount}", host.address())
                };
                let output = match &containers[contestant] {
                    _ if !is_outbound => far.run(&command(near, port(contestant, load))),
                    Some(container) => run_inside(container, &command(far, port(contestant, load))),
                    None => near.run(&command(far, port(contestant, load))),
                };
                (output.status != TIMED_OUT)
                    .then(|| serde_json::from_str::<Sample>(&output.success()).expect("a sample").rate)
            };
            // A network that stalls takes no more turns in this row.
            let mut has_stalled = [false; NAMES.len()];
            let rates = take_turns(NAMES.len(), TIME, |contestant, _| {
                let rate = (!has_stalled[contestant]).then(|| turn(contestant)).flatten();
                has_stalled[contestant] = rate.is_none();
                rate.unwrap_or(1.0)
            });
            assert!(!has_stalled[..3].contains(&true), "{has_stalled:?}");
            let cell = |it: usize| {
                if has_stalled[it] { "stalled".into() } else { Ratio::of(&rates[it], &rates[0]).to_string() }
            };
            let ratios = Vec::from_iter((1..NAMES.len()).map(cell));
            let (host, rival) = (quantile(&rates[0], 0.5), Ratio::of(&rates[1], &rates[2]));
            println!("| {way}, {unit} | {host:.0} | {} | {rival} |", ratios.join(" | "));
        }
    }
}

/// Without an `exec`, after each of which bypass4netns would spin for ever.
fn run_inside(container: &Container, command: &str) -> Output {
    let script = format!("echo {command} >command; read -r status <outcome; cat printed; exit $status");
    container.host.run(&format!("cd /proc/{}/root/tmp; {script}", container.pid))
}

/// Podman's, with that program's calls trapped.
fn bypass_profile(host: &Host) -> &'static str {
    let mut profile: Value =
        serde_json::from_str(&host.sh("cat /usr/share/containers/seccomp.json")).expect("it is JSON");
    let rules = profile["syscalls"].as_array_mut().expect("it has rules");
    for names in rules.iter_mut().filter_map(|rule| rule["names"].as_array_mut()) {
        names.retain(|name| !BYPASS_TRAPS.iter().any(|trapped| name == trapped));
    }
    rules.push(json!({"names": BYPASS_TRAPS, "action": "SCMP_ACT_NOTIFY"}));
    profile["listenerPath"] = "/tmp/bypass.sock".into();
    host.add_program("bypass.json", profile.to_string());
    "/opt/bypass.json"
}
