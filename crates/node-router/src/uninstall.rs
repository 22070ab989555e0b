//! Removing every trace of hostlane from a node.

use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use clap::Args;
use hostlane_kernel::host::{self, GuardPaths};
use hostlane_model::paths::{Paths, RUN_DIR, STATE_DIR};
use rustix::fs::{Access, access};
use rustix::io::Errno;

use crate::config::CniFolders;
use crate::lane::teardown;
use crate::{install, network, platform};

#[derive(Args, Debug)]
pub struct Options {
    /// Only check that everything could be removed.
    #[arg(long)]
    dry_run: bool,

    #[command(flatten)]
    cni: CniFolders,
}

/// Removes all that it can, and reports the first failure. Running it again finishes the rest.
pub async fn run(Options { dry_run, cni }: Options) -> Result<()> {
    let folders = [RUN_DIR, STATE_DIR].map(host::on_node);
    if dry_run {
        let parents = folders.iter().filter_map(|folder| folder.parent());
        let all =
            parents.chain(folders.iter().chain([&cni.cni_bin_dir, &cni.cni_conf_dir]).map(AsRef::as_ref));
        return all.into_iter().try_for_each(|folder| match access(folder, Access::WRITE_OK) {
            Err(Errno::NOENT) => Ok(()),
            outcome => outcome.with_context(|| format!("cannot write to {}", folder.display())),
        });
    }
    let socket = host::on_node(Paths::default().node_socket());
    ensure!(UnixStream::connect(socket).is_err(), "a router is running on this node");
    let outcomes = [
        if platform::is_standalone(&cni) { Ok(()) } else { teardown::drain().context("draining the lane") },
        install::remove(&cni),
        // The guard stays until it has been left on the sockets that pods still hold.
        teardown::dismantle()
            .context("ending the lane")
            .and_then(|()| GuardPaths::remove().context("removing the guard")),
        network::uninstall(&host::on_node(RUN_DIR)).await,
    ];
    let removed = folders.iter().map(|folder| install::remove_path(folder));
    outcomes.into_iter().chain(removed).fold(Ok(()), Result::and)?;
    tracing::info!("hostlane has been removed from this node");
    Ok(())
}
