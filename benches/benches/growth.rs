//! How the controller's and a router's time and memory grow when a tenant's objects grow tenfold.
//!
//! The controller goes from the API server's JSON to a router's chunks. The router goes from those to the
//! kernel, in a network namespace of the benchmark's own. That needs root.

#[path = "../src/shapes.rs"]
mod shapes;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Args, Command, FromArgMatches};
use hostlane_api::controller::Assembler;
use hostlane_controller::cluster::input::Key;
use hostlane_controller::cluster::{Cluster, Kind};
use hostlane_controller::hub::{Feed, Hub};
use hostlane_controller::objects::{Allowances, Namespace, NetworkPolicy, Node, Object, Pod, Reading};
use hostlane_model::address::PodIp;
use hostlane_model::sandbox::{PodRef, Sandbox};
use hostlane_router::config::Config;
use hostlane_router::enforce::firewall::Firewall;
use hostlane_router::snapshot::Snapshot;
use nix::sched::{CloneFlags, unshare};
use peak_alloc::PeakAlloc;
use serde_json::{Value, json};
use shapes::{Dimension, Shape};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const PODS: u8 = 10;
/// The least of these counts, which a busy machine does not change.
const ROUNDS: usize = 5;
const COLUMNS: [&str; 4] = ["Controller time", "Controller memory", "Router time", "Router memory"];

struct Rig {
    hub: Hub,
    feed: Feed,
    config: Config,
    state: Snapshot,
    firewall: Firewall,
}

fn pod(number: u8, labels: Value, ports: Value) -> String {
    let name = format!("pod-{number}");
    let pod = json!({
        "metadata": {"namespace": "tenant", "name": name, "uid": name, "labels": labels},
        "spec": {"nodeName": "node", "containers": [{"ports": ports}]},
        "status": {"podIPs": [{"ip": format!("10.0.0.{number}")}]},
    });
    pod.to_string()
}

fn namespace(labels: Value) -> String {
    json!({"metadata": {"name": "tenant", "labels": labels}}).to_string()
}

fn store<K: Object>(hub: &mut Hub, json: &str) -> Result<()> {
    let reading = Reading::<K>::of(json, &Allowances::default())?;
    hub.change(|cluster| reading.apply(cluster));
    Ok(())
}

/// Seconds, and the most bytes of heap that it added.
fn cost(work: impl FnOnce() -> Result<()>) -> Result<[f64; 2]> {
    HEAP.reset_peak_usage();
    let (before, start) = (HEAP.current_usage(), Instant::now());
    work()?;
    Ok([start.elapsed().as_secs_f64(), (HEAP.peak_usage() - before) as f64])
}

impl Rig {
    fn new() -> Result<Self> {
        let mut hub = Hub::new(Cluster::default(), Key::default(), 0);
        let mut state = Snapshot { node_name: "node".into(), ..Snapshot::default() };
        store::<Node>(&mut hub, r#"{"metadata": {"name": "node"}, "spec": {"podCIDRs": ["10.0.0.0/24"]}}"#)?;
        store::<Namespace>(&mut hub, &namespace(json!({})))?;
        for number in 1..=PODS {
            store::<Pod>(&mut hub, &pod(number, json!({"l0": "v0"}), shapes::container_ports()))?;
            let name = format!("pod-{number}");
            let sandbox = Sandbox {
                version: Sandbox::VERSION,
                boot_id: String::new(),
                container_id: name.clone(),
                interface: "eth0".into(),
                netns: "/nonexistent".into(),
                addresses: vec![PodIp([10, 0, 0, number].into())],
                pod: Some(PodRef { namespace: "tenant".into(), uid: name.clone(), name }),
            };
            state.sandboxes.insert(sandbox.id(), Arc::new(sandbox));
        }
        Kind::ALL.into_iter().for_each(|kind| hub.freshness().confirm(kind, Instant::now()));
        let (_, feed) = hub.subscribe("node").map_err(anyhow::Error::msg)?;
        let flags = ["router", "--node-name=node", "--controller-host=127.0.0.1", "--controller-port=1"];
        let config =
            Config::from_arg_matches(&Config::augment_args(Command::new("")).get_matches_from(flags))?;
        let mut rig = Self { hub, feed, config, state, firewall: Firewall::open()? };
        rig.enforce().map(|()| rig)
    }

    fn enforce(&mut self) -> Result<()> {
        let mut assembler = Assembler::default();
        for chunk in std::iter::from_fn(|| self.feed.try_recv().ok()).flatten() {
            assembler.push(chunk)?.into_iter().for_each(|(update, _)| self.state.view.apply(update));
        }
        self.firewall.apply(&self.config, &self.state).map(drop)
    }
}

/// The size of the objects, and each of [`COLUMNS`].
fn measure(shape: &Shape) -> Result<(f64, [f64; 4])> {
    let policy =
        json!({"metadata": {"namespace": "tenant", "name": "wide"}, "spec": shape.policy()}).to_string();
    let namespace = namespace(shape.labels(Dimension::NamespaceLabels).into());
    let pod = pod(PODS, shape.labels(Dimension::PodLabels).into(), json!([]));
    let mut least = [f64::MAX; 4];
    for _ in 0..ROUNDS {
        let mut rig = Rig::new()?;
        let controller = cost(|| {
            store::<NetworkPolicy>(&mut rig.hub, &policy)?;
            store::<Namespace>(&mut rig.hub, &namespace)?;
            store::<Pod>(&mut rig.hub, &pod)
        })?;
        ensure!(rig.hub.cluster().refused() == 0, "{} is past a limit", shape.name());
        let router = cost(|| rig.enforce())?;
        least.iter_mut().zip([controller, router].concat()).for_each(|(least, new)| *least = new.min(*least));
    }
    Ok(((policy.len() + namespace.len() + pod.len()) as f64, least))
}

fn main() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNET).context("this benchmark needs root")?;
    println!(
        "Each cell is the cost at the limit, and how much faster than the objects it grew from a tenth.\n"
    );
    println!("| Objects | Size | {} |\n|---|---|---|---|---|---|", COLUMNS.join(" | "));
    let mut worst = [(); 4].map(|()| (0.0, String::new()));
    for shape in Shape::at_the_limits() {
        let ((small, before), (large, after)) = (measure(&shape.divided_by(10))?, measure(&shape)?);
        let cells = [0, 1, 2, 3].map(|column| {
            let growth = after[column] / before[column] / (large / small);
            if growth > worst[column].0 {
                worst[column] = (growth, shape.name());
            }
            let (scale, unit) = if column % 2 == 0 { (1e3, "ms") } else { (1.0 / f64::from(1 << 20), "MiB") };
            format!("{:.1} {unit}, {growth:.2}x", after[column] * scale)
        });
        println!("| {} | {:.0} KiB | {} |", shape.name(), large / 1024.0, cells.join(" | "));
    }
    println!("\nA cost that grew as a product would show 10x. The worst:");
    COLUMNS
        .iter()
        .zip(worst)
        .for_each(|(column, (growth, shape))| println!("{column}: {growth:.2}x, for {shape}"));
    Ok(())
}
