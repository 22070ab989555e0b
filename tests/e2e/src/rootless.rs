//! Two stand-in hosts on one link, and an ordinary user's containers on them. This needs no cluster.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::command::{Output, in_repository};
use crate::wait::{check, eventually};

const PATH: &str = "PATH=/opt:/usr/sbin:/usr/bin";
const PODMAN: &str = "podman --log-level error --runtime runc --storage-driver vfs --cgroup-manager cgroupfs --events-backend none";
/// A container has these of its host's.
const SHARED: [&str; 3] = ["/usr", "/opt", "/etc"];

pub struct Host {
    /// IPv4, then IPv6.
    pub addresses: [String; 2],
    script: Child,
    pid: String,
    tools: TempDir,
    containers: AtomicU32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// With pasta.
    Podman,
    /// With slirp4netns.
    Runc,
}

pub struct Container<'a> {
    pub host: &'a Host,
    /// Of its first process, on its host.
    pub pid: String,
    exec: String,
}

impl Host {
    /// Each has `hostlane-rootless` on its PATH, and a default route through a gateway that does not exist.
    pub fn pair() -> [Self; 2] {
        let [near, far] = [1, 2].map(Self::boot);
        let link = format!(
            "nsenter -t {} --net ip link add eth0 type veth peer name eth0 netns {}",
            near.pid, far.pid
        );
        crate::shell(&link).success();
        for host in [&near, &far] {
            let [ipv4, ipv6] = &host.addresses;
            host.as_root(&format!(
                "ip address add {ipv4}/24 dev eth0; ip address add {ipv6}/64 dev eth0 nodad; ip link set eth0 up
                 ip route add default via 192.0.2.254; ip route add default via 2001:db8::fe"
            ));
        }
        [near, far]
    }

    fn boot(number: u8) -> Self {
        let tools = tempfile::tempdir().expect("a temporary folder");
        fs::set_permissions(&tools, fs::Permissions::from_mode(0o755)).expect("it is ours");
        let mut script = Command::new(in_repository("tests/e2e/lab/host"));
        let mut script =
            script.arg(tools.path()).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("it runs");
        let pid = BufReader::new(script.stdout.take().expect("a pipe"))
            .lines()
            .map_while(Result::ok)
            .next()
            .expect("the host starts");
        let addresses = [format!("192.0.2.{number}"), format!("2001:db8::{number}")];
        let host = Self { addresses, script, pid, tools, containers: AtomicU32::new(0) };
        host.add_program(
            "hostlane-rootless",
            fs::read(built("hostlane-rootless")).expect("make has built it"),
        );
        host
    }

    pub fn address(&self) -> &str {
        &self.addresses[0]
    }

    /// For the host and its containers.
    pub fn add_program(&self, name: &str, contents: impl AsRef<[u8]>) {
        // Through another process, or a child that some thread forks meanwhile would keep the file busy.
        let (draft, path) = (self.tools.path().join("draft"), self.tools.path().join(name));
        fs::write(&draft, contents).expect("there is room");
        Output::of(Command::new("install").args([draft, path])).success();
    }

    #[track_caller]
    pub fn as_root(&self, script: &str) -> String {
        Output::of(self.enter().args(["env", "-i", PATH, "bash", "-ec", script])).success()
    }

    /// As the ordinary user, in the home folder.
    pub fn run(&self, script: &str) -> Output {
        let user = "setpriv --reuid 1000 --regid 1000 --clear-groups env -i -C /home/user HOME=/home/user XDG_RUNTIME_DIR=/run/user/1000";
        Output::of(self.enter().args(user.split(' ')).args([PATH, "timeout", "300", "bash", "-ec", script]))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.run(script).success()
    }

    /// Returns its PID. What it prints goes to `~/log`.
    #[track_caller]
    pub fn start(&self, command: &str) -> String {
        self.sh(&format!("setsid {command} </dev/null >>log 2>&1 & echo $!")).trim().into()
    }

    #[track_caller]
    pub fn await_listener(&self, port: u16) {
        eventually(&format!("a listener at port {port}"), || {
            check(!self.sh(&format!("ss -Hltn sport = {port}")).is_empty(), self.run("tail log").stdout)
        });
    }

    /// Does what the systemd unit would, and returns the PID.
    #[track_caller]
    pub fn start_holder(&self) -> String {
        let pid = self.start("hostlane-rootless serve");
        eventually("the holder", || {
            let warnings = self.run("hostlane-rootless connections").stderr;
            check(!warnings.contains("is not running"), warnings)
        });
        pid
    }

    /// One that uses hostlane, with these arguments of `setup`.
    #[track_caller]
    pub fn container(&self, engine: Engine, setup: &str) -> Container<'_> {
        let printed = self.sh(&format!("hostlane-rootless setup --engine {engine:?} {setup}"));
        match engine {
            Engine::Podman => self.podman(printed.trim()),
            Engine::Runc => {
                self.runc(serde_json::from_str(&self.sh(&format!("cat {printed}"))).expect("it is JSON"))
            }
        }
    }

    #[track_caller]
    pub fn podman(&self, flags: &str) -> Container<'_> {
        let (name, volumes) = (self.new_bundle(), SHARED.map(|it| format!("-v {it}:{it}:ro")).join(" "));
        let run = format!("run -d --name {name} --no-hosts --dns none --env {PATH} {volumes} {flags}");
        let pid = self.sh(&format!(
            "{PODMAN} {run} --rootfs ~/{name}/root sleep infinity >/dev/null; {PODMAN} inspect -f '{{{{.State.Pid}}}}' {name}"
        ));
        Container { host: self, pid: pid.trim().into(), exec: format!("{PODMAN} exec {name}") }
    }

    /// In a user namespace, as under RootlessKit. Outside one, runc cannot fetch the filter of an `exec`.
    #[track_caller]
    pub fn runc(&self, seccomp: Value) -> Container<'_> {
        let owner = self.start("unshare --map-root-user --map-auto --mount sleep infinity");
        eventually("its IDs", || {
            check(self.sh(&format!("cat /proc/{owner}/comm")) == "sleep\n", "it has none")
        });
        let runc =
            format!("nsenter --target {owner} --user --mount --wd --preserve-credentials runc --root ~/runc");
        self.runc_with(&runc, [0, 1], seccomp, "exec sleep infinity")
    }

    /// Outside any user namespace. It runs only `script`.
    #[track_caller]
    pub fn bare_runc(&self, seccomp: Value, script: &str) -> Container<'_> {
        self.runc_with("runc", [1000, 100_000], seccomp, script)
    }

    #[track_caller]
    fn runc_with(&self, runc: &str, [root, others]: [u32; 2], seccomp: Value, script: &str) -> Container<'_> {
        let ids = json!([{"containerID": 0, "hostID": root, "size": 1}, {"containerID": 1, "hostID": others, "size": 65535}]);
        let binds =
            SHARED.map(|it| json!({"destination": it, "source": it, "type": "none", "options": ["rbind"]}));
        let own =
            [("/proc", "proc"), ("/dev", "tmpfs")].map(|(at, kind)| json!({"destination": at, "type": kind}));
        let capabilities = ["CAP_SETUID", "CAP_SETGID", "CAP_CHOWN", "CAP_NET_BIND_SERVICE"];
        let config = json!({
            "ociVersion": "1.0.2",
            "root": {"path": "root"},
            "process": {
                "user": {"uid": 0, "gid": 0}, "cwd": "/", "env": [PATH], "args": ["bash", "-c", script],
                "capabilities": {"bounding": capabilities, "permitted": capabilities, "effective": capabilities},
            },
            "mounts": Vec::from_iter(own.into_iter().chain(binds)),
            "linux": {
                "uidMappings": ids, "gidMappings": ids, "seccomp": seccomp,
                "namespaces": (["user", "mount", "pid", "network"].map(|kind| json!({"type": kind}))),
            },
        });
        let name = self.new_bundle();
        let run = format!(
            "{runc} run -d -b {name} --pid-file ~/{name}/pid {name} </dev/null >>log 2>&1 || tail log >&2"
        );
        let pid = self
            .sh(&format!("echo {} >{name}/config.json; {run}; cat {name}/pid", quoted(&config.to_string())));
        self.start(&format!("slirp4netns --configure --mtu 65520 --disable-host-loopback {pid} eth0"));
        eventually("slirp4netns", || {
            check(self.sh(&format!("cat /proc/{pid}/net/route")).contains("eth0\t00000000"), "no route")
        });
        Container { host: self, pid, exec: format!("{runc} exec {name}") }
    }

    fn new_bundle(&self) -> String {
        let name = format!("box{}", self.containers.fetch_add(1, Ordering::Relaxed));
        self.sh(&format!("mkdir -p {name}/root; cd {name}/root; ln -s usr/{{bin,lib,lib64}} .; install -d -m 1777 tmp var/lib/nginx var/log/nginx"));
        name
    }

    fn enter(&self) -> Command {
        let mut command = Command::new("nsenter");
        command
            .args(["--target", &self.pid, "--net", "--mount", "--pid", "--uts", "--ipc"])
            .stdin(Stdio::null());
        command
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "{}: {}",
                self.address(),
                self.run("tail -n 20 log; hostlane-rootless connections 2>&1").stdout
            );
        }
        // It closes the input first.
        let _ = self.script.wait();
    }
}

impl Container<'_> {
    /// By the engine's `exec`, which comes with a filter of its own.
    pub fn run(&self, script: &str) -> Output {
        self.host.run(&format!("{} bash -ec {}", self.exec, quoted(script)))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.run(script).success()
    }

    /// What it prints goes to its host's log.
    #[track_caller]
    pub fn start(&self, script: &str) {
        self.host.start(&format!("{} bash -ec {}", self.exec, quoted(script)));
    }

    /// What the kernel has counted on all the links of its own network, the loopback too.
    #[track_caller]
    pub fn bytes_on_own_links(&self) -> u64 {
        let sum = format!(
            "awk 'NR > 2 {{ sum += $2 + $10 }} END {{ printf \"%.0f\", sum }}' /proc/{}/net/dev",
            self.pid
        );
        self.host.sh(&sum).parse().expect("a number")
    }
}

/// A program of the build that this one belongs to.
pub fn built(name: &str) -> PathBuf {
    let own = std::env::current_exe().expect("this program has a path");
    own.ancestors().map(|folder| folder.join(name)).find(|path| path.is_file()).expect("make has built it")
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
