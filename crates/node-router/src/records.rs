//! Reading the address records, which the CNI plugin writes.

use std::fs;
use std::path::Path;

use anyhow::{Context, ensure};
use hostlane_kernel::netns;
use hostlane_model::paths::Paths;
use hostlane_model::sandbox::Sandbox;

const NODE_BOOT_ID: &str = "/proc/1/root/proc/sys/kernel/random/boot_id";

pub fn read(path: &Path) -> anyhow::Result<Sandbox> {
    let parse = || {
        let sandbox: Sandbox = serde_json::from_slice(&fs::read(path)?)?;
        ensure!(sandbox.version == Sandbox::VERSION, "its version is {}", sandbox.version);
        Ok(sandbox)
    };
    parse().with_context(|| format!("reading the address record {}", path.display()))
}

/// The sandboxes that exist now. One whose record is damaged stays cut off until its pod is recreated.
pub fn read_all(paths: &Paths) -> Vec<Sandbox> {
    let boot_id = fs::read_to_string(NODE_BOOT_ID).ok();
    let files = fs::read_dir(paths.records()).into_iter().flatten().flatten().map(|entry| entry.path());
    files
        .filter(|path| path.extension().is_some_and(|extension| extension == "json"))
        .filter_map(|path| read(&path).inspect_err(|error| tracing::error!("{error:#}")).ok())
        .filter(|sandbox| boot_id.as_ref().is_none_or(|current| current.trim() == sandbox.boot_id))
        .filter(|sandbox| netns::open(&sandbox.netns).is_ok())
        .collect()
}
