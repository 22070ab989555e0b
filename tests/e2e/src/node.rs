//! Looking into a node, from a [`node_shell`](crate::node_shell) pod.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;

use crate::agent::Module;
use crate::pod::Pod;
use crate::release::Undo;
use crate::wait::{PATIENCE, check, within};

static NODE: Module = Module { name: "node", source: include_str!("agent/node.py"), imports: &[] };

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
    #[track_caller]
    pub fn inventory(&self) -> Inventory {
        self.call(&NODE, "inventory", json!({}))
    }

    /// Waits until the node holds no more of anything than it did.
    #[track_caller]
    pub fn await_inventory(&self, before: &Inventory) {
        within(3 * PATIENCE, &format!("{} to hold no more than before", self.name), || {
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

    #[track_caller]
    pub fn usage(&self, program: &str) -> Usage {
        self.call(&NODE, "usage", json!({"program": program}))
    }
}
