//! Puts back the files that hostlane owns on the node, and names the pods whose network is past repair.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use hostlane_model::paths::Paths;
use hostlane_model::sandbox::{LINK_PREFIX, PodRef};
use nix::net::if_::{if_nameindex, if_nametoindex};
use tokio::sync::watch;

use super::records;
use crate::config::Config;
use crate::controller_client::Controller;
use crate::install;
use crate::snapshot::{Snapshot, Snapshots};
use crate::tasks::Tasks;

const INTERVAL: Duration = Duration::from_secs(5);
const ADVICE: &str = "The pod has lost its network, as pods do when hostlane is uninstalled or their node gets \
    another podCIDR: delete the pod, so that it is created again";

/// Pods without a network, by name, or by their link if nothing says whose that is.
type Lost = BTreeMap<String, Option<PodRef>>;

/// Returns the names of the pods that have no network.
pub fn start(
    config: Arc<Config>,
    snapshots: Snapshots,
    controller: Controller,
    is_installed: bool,
    tasks: &Tasks,
) -> watch::Receiver<Vec<String>> {
    let (names, watched) = watch::channel(Vec::new());
    let thread =
        tokio::task::spawn_blocking(move || run(&config, &snapshots, &controller, &names, is_installed));
    tasks.spawn("repair", async { drop(thread.await) });
    watched
}

fn run(
    config: &Config,
    snapshots: &Snapshots,
    controller: &Controller,
    names: &watch::Sender<Vec<String>>,
    mut programs_are_current: bool,
) {
    let (paths, mut suspected, mut warning) = (Paths::default(), None::<Lost>, None);
    loop {
        programs_are_current &= install::programs_look_whole(config);
        let programs = if programs_are_current { Ok(()) } else { install::programs(config) };
        programs_are_current = programs.is_ok();
        let snapshot = snapshots.borrow().clone();
        let failure =
            restore_records(&snapshot, &paths).and(programs).err().map(|error| format!("{error:#}"));
        if failure.is_some() && failure != warning {
            tracing::error!(cause = failure, "the node's files cannot be repaired; retrying");
        }
        warning = failure;

        // A pod that is being deleted looks lost for a moment.
        let mut lost = if config.is_addon() { Lost::new() } else { lost(&snapshot, &paths) };
        if let Some(earlier) = suspected.replace(lost.clone()) {
            lost.retain(|name, _| earlier.contains_key(name));
        }
        let known = names.send_replace(lost.keys().cloned().collect());
        for (name, pod) in lost.iter().filter(|(name, _)| !known.contains(name)) {
            tracing::error!(pod = name, "a pod has no network, and must be created again");
            pod.iter().for_each(|pod| controller.event(pod, true, "NetworkLost", ADVICE.into()));
        }
        std::thread::sleep(INTERVAL);
    }
}

fn restore_records(snapshot: &Snapshot, paths: &Paths) -> anyhow::Result<()> {
    // In this order, because DEL removes the link before the record.
    let damaged = snapshot.sandboxes.iter().filter(|(id, sandbox)| {
        !records::read(&paths.record(**id)).is_ok_and(|record| record == ***sandbox)
            && if_nametoindex(&*id.link()).is_ok()
    });
    damaged.map(|(_, sandbox)| records::restore(paths, sandbox)).fold(Ok(()), Result::and)
}

fn lost(snapshot: &Snapshot, paths: &Paths) -> Lost {
    let Ok(links) = if_nameindex() else { return Lost::new() };
    let mut links: BTreeSet<_> =
        links.iter().map(|link| link.name().to_string_lossy().into_owned()).collect();
    let mut lost = Lost::new();
    for (id, sandbox) in snapshot.sandboxes.iter() {
        let node = snapshot.own_node().filter(|node| !node.pod_cidrs.is_empty());
        let is_unrouted = node.is_some_and(|node| !sandbox.addresses.iter().all(|own| node.owns(own.0)));
        if !links.remove(&id.link()) || is_unrouted {
            lost.extend(sandbox.pod.clone().map(|pod| (pod.to_string(), Some(pod))));
        }
    }
    links.retain(|link| link.starts_with(LINK_PREFIX));
    if !links.is_empty() {
        // A pod that is being added has its record, and is not registered yet.
        for record in records::files(paths.records()).flat_map(|path| records::read(&path)) {
            links.remove(&record.id().link());
        }
    }
    lost.extend(links.into_iter().map(|link| (format!("the pod behind the link {link}"), None)));
    lost
}
