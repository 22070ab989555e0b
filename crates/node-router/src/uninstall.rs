//! Removing every trace of hostlane from a node.

use std::fs;
use std::io::ErrorKind;

use anyhow::Context;
use hostlane_api::http;
use hostlane_kernel::host::{self, Site};
use hostlane_model::paths::{RUN_DIR, STATE_DIR};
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
        remove_folders(),
    ];
    outcomes.into_iter().collect::<anyhow::Result<()>>()?;
    tracing::info!("hostlane has been removed from this node");

    tokio::spawn(http::serve(http::listen(config.http_address).await?, Registry::default(), || Ok(())));
    terminated.recv().await;
    Ok(())
}

/// From the node's side, since in this container both are mount points.
fn remove_folders() -> anyhow::Result<()> {
    [RUN_DIR, STATE_DIR].into_iter().try_for_each(|folder| match fs::remove_dir_all(host::on_node(folder)) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error).context(format!("removing {folder}")),
        _ => Ok(()),
    })
}
