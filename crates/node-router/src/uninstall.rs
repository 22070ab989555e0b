//! Removing every trace of hostlane from a node.

use std::fs;

use anyhow::Context;
use hostlane_api::http;
use hostlane_kernel::host::Site;
use hostlane_model::paths::Paths;
use prometheus_client::registry::Registry;
use tokio::signal::unix::{SignalKind, signal};

use crate::config::Config;
use crate::{install, lane, overlay};

/// Cleans up, and then reports ready until SIGTERM, which is how the chart's hook knows that it has.
pub async fn run(config: Config) -> anyhow::Result<()> {
    let mut terminated = signal(SignalKind::terminate())?;
    let outcomes = [
        install::remove(&config),
        lane::dismantle().context("ending the lane"),
        Site::remove().context("removing the guard"),
        overlay::uninstall(&config).await,
        empty_run_dir(),
    ];
    outcomes.into_iter().collect::<anyhow::Result<()>>()?;
    tracing::info!("hostlane has been removed from this node");

    tokio::spawn(http::serve(http::listen(config.http_address).await?, Registry::default(), || Ok(())));
    terminated.recv().await;
    Ok(())
}

/// The folder itself is a mount point here.
fn empty_run_dir() -> anyhow::Result<()> {
    fs::read_dir(Paths::default().run)?.try_for_each(|entry| Ok(fs::remove_file(entry?.path())?))
}
