//! The task that halts a rollout: a router of a new revision is not Ready until all that worked before it works again.
//!
//! Once it has been, no later fault makes it unready. Those are for alerts.

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use hostlane_model::paths::Paths;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::sleep;

use crate::inspect::{self, Router};
use crate::install;

const FILE: &str = "working.v1.json";
const WHILE_HALTED: Duration = Duration::from_millis(250);
const AFTERWARDS: Duration = Duration::from_secs(2);

#[derive(Default, Serialize, Deserialize)]
struct Record {
    revision: String,
    working: BTreeSet<String>,
}

/// `losses` is `None` until they are known.
pub async fn run(router: Arc<Router>, losses: watch::Sender<Option<Vec<String>>>) {
    let (config, path) = (&router.inputs.config, Paths::default().run.join(FILE));
    let before: Option<Record> = fs::read(&path).ok().and_then(|json| serde_json::from_slice(&json).ok());
    let before = before.filter(|it| config.halt_on_loss && it.revision != config.revision);
    let mut owed = before.unwrap_or_default().working;
    loop {
        if router.network.is_ready() {
            let abilities = block_in_place(|| inspect::abilities(&router));
            let lost = Vec::from_iter(owed.iter().filter(|it| abilities.get(*it) == Some(&false)).cloned());
            if lost.is_empty() {
                owed.clear();
                let working =
                    abilities.into_iter().filter_map(|(name, works)| works.then_some(name)).collect();
                let record = serde_json::to_vec(&Record { revision: config.revision.clone(), working });
                let _ = block_in_place(|| install::place(&path, &record?, 0o644));
            }
            losses.send_replace(Some(lost));
        }
        let is_through = losses.borrow().as_ref().is_some_and(Vec::is_empty);
        sleep(if is_through { AFTERWARDS } else { WHILE_HALTED }).await;
    }
}
