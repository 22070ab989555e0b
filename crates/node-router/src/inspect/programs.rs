//! Finding the programs that bypass libc, and so the shim.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::os::unix::fs::MetadataExt;

use hostlane_kernel::netns;
use hostlane_kernel::program::Kind;
use hostlane_model::sandbox::{Sandbox, SandboxId};

const DESCRIPTORS_SEARCHED: usize = 64;

/// The sandboxes in which a Go or static program holds a socket. It reads the files that they run.
pub fn bypassing_libc<'a>(sandboxes: impl Iterator<Item = &'a Sandbox>) -> BTreeSet<SandboxId> {
    let namespace_of = |sandbox: &Sandbox| Some(netns::open(&sandbox.netns).ok()?.metadata().ok()?.ino());
    let sandboxes: HashMap<_, _> = sandboxes.filter_map(|it| Some((namespace_of(it)?, it.id()))).collect();
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let found = processes.filter_map(|entry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let id = sandboxes.get(&fs::metadata(entry.path().join("ns/net")).ok()?.ino())?;
        (holds_a_socket(pid) && Kind::of(pid)? != Kind::Dynamic).then_some(*id)
    });
    found.collect()
}

fn holds_a_socket(pid: u32) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let mut targets = descriptors.take(DESCRIPTORS_SEARCHED).flat_map(|entry| fs::read_link(entry.path()));
    targets.any(|target| target.to_string_lossy().starts_with("socket:"))
}
