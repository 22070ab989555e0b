//! A rootless container's networks, between two stand-in hosts.

use std::fs;
use std::time::Duration;

use hostlane_e2e::rootless::{Container, Engine, Host, built};
use hostlane_e2e::{Value, json, shell};

use crate::measure::{Sample, take_turns};
use crate::ratio::{Ratio, quantile};

const TIME: Duration = Duration::from_secs(30);
const NAMES: [&str; 5] = ["host", "hostlane", "bypass4netns", "slirp4netns", "pasta"];
/// Those of its own profile.
const BYPASS_TRAPS: [&str; 8] =
    ["bind", "close", "connect", "setsockopt", "fcntl", "_exit", "exit_group", "getpeername"];
/// Each with its server, and its client before and after the address.
const LOADS: [(&str, &str, [&str; 2]); 2] =
    [("Gbit/s", "sink", ["stream", "100"]), ("connections/s", "serve", ["exchange", "400 --reconnect"])];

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
        far.start(&command(0));
        far.await_listener(port(0, load));
        for (contestant, container) in containers.iter().enumerate() {
            container
                .as_ref()
                .map_or_else(|| drop(near.start(&command(0))), |it| it.start(&command(contestant)));
            near.await_listener(port(contestant, load));
        }
    }

    println!("| | {} | hostlane to bypass4netns |\n{}|", NAMES.join(" | "), "|---".repeat(NAMES.len() + 2));
    for (way, is_outbound) in [("Outbound", true), ("Published", false)] {
        for (load, (unit, _, [verb, amount])) in LOADS.iter().enumerate() {
            let rates = take_turns(NAMES.len(), TIME, |contestant, _| {
                let command =
                    |host: &Host, port| format!("bench load {verb} {}:{port} {amount}", host.address());
                let printed = match &containers[contestant] {
                    _ if !is_outbound => far.sh(&command(near, port(contestant, load))),
                    Some(container) => container.sh(&command(far, port(0, load))),
                    None => near.sh(&command(far, port(0, load))),
                };
                serde_json::from_str::<Sample>(&printed).expect("a sample").rate
            });
            let ratios = Vec::from_iter(rates[1..].iter().map(|each| Ratio::of(each, &rates[0]).to_string()));
            let (host, rival) = (quantile(&rates[0], 0.5), Ratio::of(&rates[1], &rates[2]));
            println!("| {way}, {unit} | {host:.0} | {} | {rival} |", ratios.join(" | "));
        }
    }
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
