//! Toolbox pods, and programs in them.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::agent::{Agent, ECHO, Module, PROGRAMS};
use crate::api::{self, items, text};
use crate::cluster::{any_address, nodes};
use crate::command::Output;
use crate::connection::Path;
use crate::wait::{TIMEOUT, check, eventually, within};

pub const TOOLBOX: &str = "hostlane.test/toolbox:dev";
pub const MODE: &str = "hostlane.io/mode";
pub const INTERCEPT: &str = "hostlane.io/intercept";
pub const LAUNCHER: &str = "/.hostlane/hostlane-launch";

/// A pod's manifest.
#[derive(Clone)]
pub struct PodSpec(pub Value);

/// An idle toolbox pod on the first node, labelled `pod=NAME`, with one container named `main`.
pub fn pod(name: &str) -> PodSpec {
    let idle = ["sh", "-c", "trap exit TERM; sleep infinity & wait"];
    PodSpec(json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"pod": name}},
        "spec": {
            "nodeName": nodes()[0].name,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": 1,
            "containers": [{"name": "main", "image": TOOLBOX, "imagePullPolicy": "IfNotPresent", "command": idle}],
        },
    }))
}

/// A privileged pod in a node's network and among its processes. The node's files are under /proc/1/root.
pub fn node_shell(node: usize) -> PodSpec {
    pod(&format!("node-{node}"))
        .on(node)
        .spec(json!({"hostNetwork": true, "hostPID": true}))
        .container(json!({"securityContext": {"privileged": true}}))
}

impl PodSpec {
    /// An index into [`nodes`].
    pub fn on(self, node: usize) -> Self {
        self.spec(json!({"nodeName": nodes()[node].name}))
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["labels"][key] = json!(value);
        self
    }

    pub fn annotate(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["annotations"][key] = json!(value);
        self
    }

    /// Opts the pod out if `path` is the overlay.
    pub fn path(self, path: Path) -> Self {
        if path == Path::Overlay { self.annotate(MODE, "overlay") } else { self }
    }

    /// Merges fields into the pod's spec.
    pub fn spec(mut self, fields: Value) -> Self {
        api::merge(&mut self.0["spec"], fields);
        self
    }

    /// Merges fields into the container `main`.
    pub fn container(mut self, fields: Value) -> Self {
        api::merge(&mut self.0["spec"]["containers"][0], fields);
        self
    }

    pub fn command(self, argv: &[&str]) -> Self {
        self.container(json!({"command": argv}))
    }

    /// Runs the echo server from the start, which goes on serving until its grace period is over.
    pub fn serving(self, port: u16) -> Self {
        let serve = format!("serve('{}', {port}, 'epoll'); threading.Event().wait()", any_address());
        let probe = json!({"tcpSocket": {"port": port}, "periodSeconds": 1});
        self.command(&["python3", "-S", "-c", &format!("{}\n{serve}", ECHO.source)])
            .container(json!({"startupProbe": probe}))
    }

    /// Meets the Pod Security standard of that name.
    pub fn restricted(self) -> Self {
        self.container(json!({"securityContext": {
            "runAsNonRoot": true,
            "runAsUser": 65534,
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        }}))
    }
}

pub struct Pod {
    pub namespace: String,
    pub name: String,
    /// One per family, the primary first.
    pub addresses: Vec<IpAddr>,
    wrapper: Vec<String>,
    agent: Mutex<Option<Agent>>,
}

impl Pod {
    /// Finds a pod that exists, or soon will.
    #[track_caller]
    pub fn await_ready(namespace: &str, name: &str) -> Self {
        let addresses = within(3 * TIMEOUT, &format!("pod {namespace}/{name} to be ready"), || {
            let object =
                api::get(&format!("/api/v1/namespaces/{namespace}/pods/{name}")).ok_or("no such pod")?;
            let addresses = items(&object["status"]["podIPs"]);
            check(api::is_ready(&object) && !addresses.is_empty(), format_args!("{}", object["status"]))?;
            Ok(addresses.iter().filter_map(|entry| text(&entry["ip"]).parse().ok()).collect())
        });
        Self {
            namespace: namespace.into(),
            name: name.into(),
            addresses,
            wrapper: Vec::new(),
            agent: None.into(),
        }
    }

    /// The same pod with a new agent, under which everything runs inside `wrapper`, such as `unshare --net`.
    pub fn under(&self, wrapper: &[&str]) -> Self {
        Self {
            namespace: self.namespace.clone(),
            name: self.name.clone(),
            addresses: self.addresses.clone(),
            wrapper: wrapper.iter().map(|&word| word.to_owned()).collect(),
            agent: None.into(),
        }
    }

    /// The same pod with a new agent, whose calls the shim misses, as it does a static program's.
    pub fn trapped(&self) -> Self {
        self.under(&["env", "--unset=LD_PRELOAD", LAUNCHER])
    }

    pub fn address(&self) -> IpAddr {
        self.addresses[0]
    }

    pub fn at(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.address(), port)
    }

    pub fn api_path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods/{}", self.namespace, self.name)
    }

    /// `None` removes the label.
    pub fn label(&self, key: &str, value: Option<&str>) {
        api::patch(&self.api_path(), json!({"metadata": {"labels": {key: value}}}));
    }

    /// `None` removes the annotation.
    pub fn annotate(&self, key: &str, value: Option<&str>) {
        api::patch(&self.api_path(), json!({"metadata": {"annotations": {key: value}}}));
    }

    /// Ends the command of a [serving](PodSpec::serving) pod, which ignores SIGTERM.
    #[track_caller]
    pub fn interrupt(&self) {
        self.sh("(sleep 0.2; kill -INT 1) &");
    }

    /// Returns once the pod is gone.
    #[track_caller]
    pub fn delete(&self) {
        api::delete(&self.api_path());
        eventually("the pod to go", || check(api::get(&self.api_path()).is_none(), "it is still there"));
    }

    /// Calls a Python function in the pod, with keyword arguments. Calls to one pod take turns.
    #[track_caller]
    pub fn call<T: DeserializeOwned>(&self, module: &Module, function: &str, arguments: Value) -> T {
        let mut agent = self.agent.lock().unwrap_or_else(PoisonError::into_inner);
        let agent = agent.get_or_insert_with(|| Agent::attach(&self.namespace, &self.name, &self.wrapper));
        let reply = agent.call(module, function, arguments);
        match reply.and_then(|value| T::deserialize(&value).map_err(|error| format!("{error} in {value}"))) {
            Ok(value) => value,
            Err(error) => panic!("{}.{function} in {}/{}: {error}", module.name, self.namespace, self.name),
        }
    }

    #[track_caller]
    pub fn start(&self, argv: &[&str]) -> Process<'_> {
        Process { pod: self, pid: self.call(&PROGRAMS, "start", json!({"argv": argv})) }
    }

    #[track_caller]
    pub fn run(&self, argv: &[&str]) -> Output {
        self.start(argv).finish(2 * TIMEOUT)
    }

    /// The standard output of a shell script, every command of which must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.run(&["sh", "-ec", script]).success()
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        self.call(&PROGRAMS, "read", json!({"path": path}))
    }

    /// The file is executable, and its folders are made as needed.
    #[track_caller]
    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        let digits = contents.as_ref().iter().flat_map(|byte| [byte >> 4, byte & 15]);
        let hexadecimal: String =
            digits.map(|digit| char::from(b"0123456789abcdef"[digit as usize])).collect();
        self.call(&PROGRAMS, "write", json!({"path": path, "hexadecimal": hexadecimal}))
    }

    /// Waits until a program in the pod listens on a TCP port, without connecting to it.
    #[track_caller]
    pub fn await_listener(&self, port: u16) {
        eventually(&format!("a listener on port {port} in {}", self.name), || {
            let listeners = self.run(&["ss", "-Hltn", &format!("sport = {port}")]).success();
            check(!listeners.is_empty(), "there is none")
        });
    }
}

/// A program that runs in a pod until it is finished, or the pod goes.
pub struct Process<'a> {
    pod: &'a Pod,
    pub pid: u32,
}

impl Process<'_> {
    /// `name` is `TERM`, `HUP` and so on.
    pub fn signal(&self, name: &str) {
        self.pod.call(&PROGRAMS, "send_signal", json!({"pid": self.pid, "name": name}))
    }

    /// Waits for it to end, and kills it if it takes longer than `timeout`.
    #[track_caller]
    pub fn finish(self, timeout: Duration) -> Output {
        self.pod.call(&PROGRAMS, "finish", json!({"pid": self.pid, "seconds": timeout.as_secs_f64()}))
    }
}
