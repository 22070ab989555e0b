//! `hostlane-rootless`, run by an ordinary user under Podman and runc, on two stand-in hosts.

mod confinement;
mod faults;
mod programs;
mod sockets;

use hostlane_e2e::rootless::{Container, Engine, Host};
use hostlane_e2e::*;

const ENGINES: [Engine; 2] = [Engine::Podman, Engine::Runc];

fn hosts() -> [Host; 2] {
    let hosts = Host::pair();
    hosts.iter().for_each(|host| drop(host.start_holder()));
    hosts
}

/// Waits for a line of `connections`, or a warning, that has all of these words.
#[track_caller]
fn await_report(host: &Host, words: &[&str]) {
    eventually(&format!("a line with {words:?}"), || {
        let report = host.sh("hostlane-rootless connections 2>&1");
        check(
            report.lines().any(|line| words.iter().all(|word| line.contains(word))),
            format_args!("{report}"),
        )
    });
}

/// The kernel's counters show that the work crossed the link between the hosts, and none of the containers' own.
#[track_caller]
fn assert_on_host_sockets<T>(containers: &[&Container], bytes: u64, work: impl FnOnce() -> T) -> T {
    let counters = || {
        let files = containers[0].host.sh("cat /sys/class/net/eth0/statistics/[rt]x_bytes");
        let between: u64 = files.lines().map(|line| line.parse::<u64>().unwrap()).sum();
        (between, containers.iter().map(|it| it.bytes_on_own_links()).sum::<u64>())
    };
    let (before, outcome, after) = (counters(), work(), counters());
    let (between, own) = (after.0 - before.0, after.1 - before.1);
    assert!(
        between >= bytes && own < bytes / 10,
        "of {bytes} bytes, {between} between the hosts and {own} inside"
    );
    outcome
}

#[test]
fn it_installs_from_git_without_clang() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, target) = (folder.path().display(), rootless::built("hostlane-rootless"));
    let target = target.ancestors().nth(2).unwrap().join("install");
    let version = shell(&format!(
        "mkdir {folder}/{{clone,bin}}; git ls-files -z --cached --others --exclude-standard | tar --null -cT - | tar -xC {folder}/clone
         cd {folder}/clone; git init -q; git add .; git -c user.name=test -c user.email=test@example.com commit -qm tree
         cd {folder}; printf '#!/bin/sh\\nexit 1' | install /dev/stdin bin/clang
         CARGO_NET_OFFLINE=false PATH={folder}/bin:$PATH cargo install --quiet --locked --debug --git file://{folder}/clone \\
             --root {folder} --target-dir {} hostlane-rootless
         bin/hostlane-rootless --version",
        target.display()
    ));
    assert!(version.success().starts_with("hostlane-rootless "));
}

#[test]
fn setup_writes_a_unit_that_serves_and_refuses_bad_input_by_its_cause() {
    let [host, _] = Host::pair();
    let flag = host.sh("XDG_CONFIG_HOME=~/'100% odd' hostlane-rootless setup -p 8080:80 -p 8443:443");
    assert_eq!(flag, "--security-opt seccomp=/home/user/100% odd/hostlane/podman+8080_80+8443_443.json\n");
    let unit = host.sh("cat '100% odd/systemd/user/hostlane-rootless.service'");
    assert!(
        unit.contains("ExecStart=\"/opt/hostlane-rootless\" serve") && unit.contains("/100%% odd\""),
        "{unit}"
    );
    host.start_holder();
    for (command, cause) in [
        ("hostlane-rootless setup -p 53:53/udp", "only TCP"),
        ("hostlane-rootless setup --base /etc/passwd", "/etc/passwd: expected value at line 1"),
        ("env -u XDG_RUNTIME_DIR hostlane-rootless setup", "XDG_RUNTIME_DIR is not set"),
        ("hostlane-rootless serve", "is running"),
    ] {
        let output = host.run(command);
        assert!(output.status == 1 && output.stderr.contains(cause), "{command}: {output:?}");
    }
    // nerdctl hands runc such a profile, which must deny what the original does.
    let profile = host.sh("cat $(hostlane-rootless setup --engine nerdctl | cut -d = -f 2)");
    let container = host.runc(serde_json::from_str(&profile).unwrap());
    assert!(
        container
            .run("setarch --addr-no-randomize --read-implies-exec true")
            .stderr
            .contains("not implemented")
    );
}
