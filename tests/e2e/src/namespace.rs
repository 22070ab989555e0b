//! A test's hold on the cluster, and the namespaces that it works in.

use std::net::IpAddr;
use std::ops::Deref;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{PoisonError, RwLock};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::api::{self, items, text};
use crate::cluster::Component;
use crate::command::Output;
use crate::pod::{Pod, PodSpec, pod};
use crate::wait::{check, eventually};

static CLUSTER: RwLock<()> = RwLock::new(());

/// Stands for its own [`Namespace`]. A test that fails prints hostlane's logs.
pub struct Test {
    namespace: Namespace,
    began: Instant,
    _lock: Box<dyn Sync>,
}

impl Test {
    /// For a test that keeps to its own namespaces. It runs beside others.
    pub fn start() -> Self {
        Self::holding(Box::new(CLUSTER.read().unwrap_or_else(PoisonError::into_inner)))
    }

    /// For a test that disturbs the whole cluster, or needs it quiet. It runs alone.
    pub fn exclusive() -> Self {
        let test = Self::holding(Box::new(CLUSTER.write().unwrap_or_else(PoisonError::into_inner)));
        Component::Controller.await_rollout();
        Component::Router.await_rollout();
        test
    }

    fn holding(lock: Box<dyn Sync>) -> Self {
        Self { namespace: Namespace::create(), began: Instant::now(), _lock: lock }
    }

    /// What a component has logged since this test began.
    pub fn logs(&self, component: Component) -> String {
        component.logs(self.began.elapsed())
    }
}

impl Deref for Test {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

impl Drop for Test {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for component in [Component::Router, Component::Controller] {
                // From before the test too: a node says only once why it has no lane.
                let logs = component.logs(Duration::from_secs(3600));
                eprintln!("--- {} logs that name {}, or warn", component.name(), self.name);
                let relevant = |line: &&str| {
                    line.contains(&self.name) || !(line.contains(r#""INFO""#) || line.contains("e2e-"))
                };
                let lines: Vec<_> = logs.lines().filter(relevant).collect();
                eprintln!("{}", lines[lines.len().saturating_sub(20)..].join("\n"));
            }
        }
    }
}

/// Deleted with all that it holds when dropped.
pub struct Namespace {
    pub name: String,
}

impl Namespace {
    pub fn create() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        Self::make(format!("e2e-{}-{:03}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed)))
    }

    /// One that the release knows by name. Needs [`Test::exclusive`].
    pub fn named(name: &str) -> Self {
        let earlier = || api::get(&format!("/api/v1/namespaces/{name}"));
        crate::wait::within(3 * crate::TIMEOUT, "its predecessor to go", || {
            check(earlier().is_none(), "it is there")
        });
        Self::make(name.into())
    }

    fn make(name: String) -> Self {
        let labels = json!({"pod-security.kubernetes.io/enforce": "privileged"});
        api::apply(
            &json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}),
        );
        let namespace = Self { name };
        let account = namespace.path("serviceaccounts/default");
        eventually("the default ServiceAccount", || api::get(&account).ok_or_else(|| "none".into()));
        namespace
    }

    pub fn own_path(&self) -> String {
        format!("/api/v1/namespaces/{}", self.name)
    }

    /// The API path of something in the core group, such as `pods/client`.
    pub fn path(&self, resource: &str) -> String {
        format!("{}/{resource}", self.own_path())
    }

    #[track_caller]
    pub fn apply(&self, mut object: Value) -> Value {
        object["metadata"]["namespace"] = json!(self.name);
        api::apply(&object)
    }

    /// `None` removes the label.
    pub fn label(&self, key: &str, value: Option<&str>) {
        api::patch(&self.own_path(), json!({"metadata": {"labels": {key: value}}}));
    }

    /// `None` removes the annotation.
    pub fn annotate(&self, key: &str, value: Option<&str>) {
        api::patch(&self.own_path(), json!({"metadata": {"annotations": {key: value}}}));
    }

    /// Starts pods side by side, and waits until all are Ready.
    #[track_caller]
    pub fn pods<const N: usize>(&self, specs: [PodSpec; N]) -> [Pod; N] {
        let mut pods = self.many_pods(specs).into_iter();
        std::array::from_fn(|_| pods.next().expect("one pod per spec"))
    }

    #[track_caller]
    pub fn many_pods(&self, specs: impl IntoIterator<Item = PodSpec>) -> Vec<Pod> {
        let created: Vec<_> = specs.into_iter().map(|spec| self.apply(spec.0)).collect();
        created.iter().map(|object| Pod::await_ready(&self.name, text(&object["metadata"]["name"]))).collect()
    }

    /// The usual pair: `client` on the first node, and `server`, which echoes on port 80, on the second.
    #[track_caller]
    pub fn pair(&self) -> [Pod; 2] {
        let pair = self.pods([pod("client").on(0), pod("server").on(1)]);
        pair[1].serve(80);
        pair
    }

    /// Creates a pod that the routers know of, but that the kubelet never starts, for want of a volume.
    /// Returns the `CNI_ARGS` that name it.
    pub fn pod_without_sandbox(&self, node: usize) -> String {
        let volume = json!({"volumes": [{"name": "absent", "configMap": {"name": "absent"}}]});
        let mount = json!({"volumeMounts": [{"name": "absent", "mountPath": "/absent"}]});
        let created = self.apply(pod("waiting").on(node).spec(volume).container(mount).0);
        let uid = text(&created["metadata"]["uid"]);
        format!("IgnoreUnknown=1;K8S_POD_NAMESPACE={};K8S_POD_NAME=waiting;K8S_POD_UID={uid}", self.name)
    }

    /// The CLI as kubectl finds it, from the build that these tests belong to.
    pub fn hostlane_command(&self, arguments: &str) -> Command {
        let tests = std::env::current_exe().expect("a path");
        let programs = tests.ancestors().nth(2).expect("the tests are in the target folder");
        let path = format!("{}:{}", programs.display(), std::env::var("PATH").unwrap_or_default());
        let mut command = Command::new("kubectl");
        command.env("PATH", path).arg("hostlane").args(["-n", &self.name]).args(arguments.split(' '));
        command
    }

    pub fn hostlane(&self, arguments: &str) -> Output {
        Output::of(&mut self.hostlane_command(arguments))
    }

    /// What the CLI prints as JSON, whether or not it succeeds.
    #[track_caller]
    pub fn ask(&self, arguments: &str) -> Value {
        let output = self.hostlane(&format!("{arguments} -o json"));
        serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("hostlane {arguments}: {output:?}"))
    }

    /// Waits until a check on one of the nodes has this outcome, and returns its detail.
    #[track_caller]
    pub fn await_check(&self, node: usize, name: &str, outcome: &str) -> String {
        eventually(&format!("the check {name} to {outcome}"), || {
            let checks = self.ask(&format!("check {}", crate::nodes()[node].name));
            let found =
                items(&checks["items"]).iter().find(|it| it["name"] == name && it["outcome"] == outcome);
            found.map(|it| text(&it["detail"]).into()).ok_or_else(|| checks.to_string())
        })
    }

    /// Creates or replaces a NetworkPolicy.
    pub fn policy(&self, name: &str, spec: Value) {
        let metadata = json!({"name": name});
        self.apply(json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec}));
    }

    pub fn delete_policies(&self) {
        api::delete(&format!("/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies", self.name));
    }

    /// Creates or replaces a Service, and returns its ClusterIPs.
    pub fn service(&self, name: &str, spec: Value) -> Vec<IpAddr> {
        let service = self
            .apply(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}));
        items(&service["spec"]["clusterIPs"])
            .iter()
            .filter_map(|address| text(address).parse().ok())
            .collect()
    }

    /// Waits for an Event about an object whose message has all of `words`.
    #[track_caller]
    pub fn await_event(&self, object: &str, words: &[&str]) -> Value {
        eventually(&format!("an Event about {object} that says {words:?}"), || {
            let events = api::list(&self.path(&format!("events?fieldSelector=involvedObject.name={object}")));
            let found =
                events.iter().find(|event| words.iter().all(|word| text(&event["message"]).contains(word)));
            let messages: Vec<_> = events.iter().map(|event| text(&event["message"])).collect();
            found.cloned().ok_or_else(|| format!("{messages:?}"))
        })
    }

    /// Deletes the pods that a label selector matches, and waits until their nodes have let them go.
    #[track_caller]
    pub fn delete_pods(&self, selector: &str) {
        let pods = self.path(&format!("pods?labelSelector={selector}"));
        api::delete(&pods);
        crate::wait::within(3 * crate::TIMEOUT, "pods to go", || {
            let left = api::list(&pods).len();
            check(left == 0, format_args!("{left} are left"))
        });
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let (_, events) = api::request("GET", &self.path("events?fieldSelector=type=Warning"), "", "");
            for event in items(&serde_json::from_str::<Value>(&events).unwrap_or_default()["items"]) {
                eprintln!(
                    "--- {}/{}: {}",
                    self.name,
                    text(&event["involvedObject"]["name"]),
                    event["message"]
                );
            }
            if std::env::var_os("E2E_KEEP").is_some() {
                return;
            }
        }
        // The namespace controller would start on the pods only after five seconds.
        api::request("DELETE", &self.path("pods"), "application/json", "");
        api::request("DELETE", &self.own_path(), "application/json", "");
    }
}
