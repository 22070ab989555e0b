//! Looking into a node, from a [`node_shell`](crate::node_shell) pod.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;

use crate::agent::Module;
use crate::cluster::Component;
use crate::pod::Pod;
use crate::release::Undo;
use crate::wait::{TIMEOUT, check, within};

pub static NODE: Module = Module { name: "node", source: include_str!("agent/node.py"), imports: &[] };

/// How many links, routes, records, map entries, descriptors and so on there are.
pub type Inventory = BTreeMap<String, u64>;

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Usage {
    /// Proportional set size, in bytes.
    pub memory: u64,
    /// CPU time since it started.
    pub seconds: f64,
}

impl Pod {
    /// The same shell, inside the lane's network namespace.
    pub fn in_lane(&self) -> Self {
        self.under(&["nsenter", "--net=/proc/1/root/run/hostlane/lane.netns"])
    }

    /// The same shell, inside the network namespace of a pod on its node.
    #[track_caller]
    pub fn in_network_of(&self, pod: &Self) -> Self {
        let inode = pod.sh("stat -Lc %i /proc/self/ns/net");
        let found = self.sh(&format!(
            "stat -c '%i %n' /proc/1/root/run/netns/* 2>/dev/null | sed -n 's/^{} //p'",
            inode.trim()
        ));
        self.under(&["nsenter", &format!("--net={}", found.trim())])
    }

    #[track_caller]
    pub fn inventory(&self) -> Inventory {
        self.call(&NODE, "inventory", json!({}))
    }

    /// Waits until the node holds no more of anything than it did.
    #[track_caller]
    pub fn await_inventory(&self, before: &Inventory) {
        within(3 * TIMEOUT, &format!("{} to hold no more than before", self.name), || {
            let grown = self.inventory().into_iter().filter_map(|(name, now)| {
                let was = before.get(&name).copied().unwrap_or(0);
                (now > was).then(|| format!("{name}: from {was} to {now}"))
            });
            let grown: Vec<_> = grown.collect();
            check(grown.is_empty(), grown)
        });
    }

    /// Leaves no room in one of the guard's maps.
    #[track_caller]
    pub fn fill_map(&self, name: &'static str) -> Undo<'_> {
        let stuff = move |full: bool| self.call::<u64>(&NODE, "stuff", json!({"name": name, "full": full}));
        let added = stuff(true);
        assert!(added > 0, "nothing went into {name}");
        Undo::by(move || assert_eq!(stuff(false), added))
    }

    /// The node's processes of a program, such as `hostlane-keeper`.
    #[track_caller]
    pub fn processes(&self, program: &str) -> Vec<u32> {
        self.call(&NODE, "processes", json!({"program": program}))
    }

    /// Signals every process of a program on the node, of which there must be one.
    #[track_caller]
    pub fn signal(&self, program: &str, signal: &str) {
        let processes = self.processes(program);
        assert!(!processes.is_empty(), "no {program} runs on {}", self.name);
        processes.iter().for_each(|pid| drop(self.sh(&format!("kill -{signal} {pid}"))));
    }

    /// All the metrics of the node's own router or controller.
    #[track_caller]
    pub fn scrape(&self, component: Component) -> String {
        self.sh(&format!("curl -sSf http://127.0.0.1:{}/metrics", component.http_port()))
    }

    /// The value of a metric that has no labels.
    #[track_caller]
    pub fn gauge(&self, component: Component, name: &str) -> Option<u64> {
        self.scrape(component)
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
    }

    #[track_caller]
    pub fn usage(&self, program: &str) -> Usage {
        self.call(&NODE, "usage", json!({"program": program}))
    }
}
