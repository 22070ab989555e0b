//! The programs that pods run, and whether the shim sees their calls.

use std::fs;

use hostlane_kernel::netns;
use hostlane_kernel::program::{self, Kind};
use hostlane_model::sandbox::{Sandbox, SandboxId};

const DESCRIPTORS_SEARCHED: usize = 64;
/// The runtime's own process in each pod.
const SANDBOX_PROGRAM: &str = "pause";

pub struct Program {
    /// As the pod chose it.
    pub name: String,
    pid: u32,
    pub holds_a_socket: bool,
}

impl Program {
    /// It reads the file that the process runs.
    pub fn bypasses_libc(&self) -> bool {
        Kind::of(self.pid).is_some_and(|kind| kind != Kind::Dynamic)
    }

    /// Why the shim does not see its calls.
    pub fn obstacle(&self) -> Option<&'static str> {
        match Kind::of(self.pid)? {
            Kind::Go => Some("is a Go program"),
            Kind::Static => Some("is linked statically"),
            Kind::Dynamic if program::has_shim(self.pid) => None,
            Kind::Dynamic => Some("has file capabilities, is setuid or was started without LD_PRELOAD"),
        }
    }
}

pub fn running_in<'a>(sandboxes: impl Iterator<Item = &'a Sandbox>) -> Vec<(SandboxId, Program)> {
    let processes = netns::processes(sandboxes.map(|it| (it.id(), &*it.netns)));
    let found = processes.into_iter().filter_map(|(id, pid)| {
        let name = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/comm")).ok()?).trim().to_owned();
        (name != SANDBOX_PROGRAM).then(|| (id, Program { name, pid, holds_a_socket: holds_a_socket(pid) }))
    });
    found.collect()
}

fn holds_a_socket(pid: u32) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let mut targets = descriptors.take(DESCRIPTORS_SEARCHED).flat_map(|entry| fs::read_link(entry.path()));
    targets.any(|target| target.to_string_lossy().starts_with("socket:"))
}
