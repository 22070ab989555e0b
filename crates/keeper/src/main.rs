//! Creates host sockets, and holds those that must outlive the router.
//!
//! The router starts it. It then leaves the router's container for a cgroup of its own, where the guard
//! is attached, and for the lane's namespace. The main thread obeys the router and touches nothing that a pod could make it wait on;
//! each pod and each seccomp filter gets a thread, so that a pod can stall only itself.

mod census;
mod companion;
mod doorbell;
mod keeper;
mod placeholders;
mod pod;
mod pod_network;
mod poller;
mod relay;
mod short_connections;
mod spares;
mod supervisor;
mod sysctls;

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, bail};
use hostlane_ebpf::guard::Guard;
use hostlane_kernel::host;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{Uid, setresuid, setsid};

/// Descriptors in flight count against the sender's real user. Were that root, queued spares would stop
/// root's processes in pods from passing descriptors of their own.
const REAL_USER: Uid = Uid::from_raw(0x7fff_686c);

fn main() -> anyhow::Result<()> {
    let arguments: Vec<PathBuf> = env::args_os().skip(1).map(PathBuf::from).collect();
    let [pins, run_dir] = &arguments[..] else {
        bail!("usage: hostlane-keeper PINS_DIR RUN_DIR (hostlane-router starts this program)");
    };
    settle_on_node().context("leaving the router's container")?;
    let guard = Guard::open(pins).context("opening the guard")?;
    keeper::Keeper::new(guard, run_dir)?.run()
}

fn settle_on_node() -> anyhow::Result<()> {
    setsid()?;
    host::leave_container()?;
    setresuid(REAL_USER, Uid::effective(), Uid::effective())?;
    // Neither is essential, and both may need a capability that the node withholds.
    let _ = fs::write("/proc/self/oom_score_adj", "-997");
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
    Ok(())
}
