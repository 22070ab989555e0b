//! The per-node daemon: overlay, firewall, grants and injection.

use std::process::ExitCode;

use clap::Parser;
use hostlane_api::listener::raise_descriptor_limit;
use hostlane_model::paths::Paths;
use hostlane_router::config::Config;
use hostlane_router::{daemon, inspect, preflight, uninstall};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

/// The router is never on the data path, so more would cost memory and gain nothing.
const WORKERS: usize = 2;
/// They start on demand. A pod can stall one per connection to its socket, and must not stall them all.
const BLOCKING_THREADS: usize = 16_384;

#[derive(Parser)]
#[command(version, about)]
enum Command {
    /// Serve this node.
    Run(Box<Config>),
    /// Print, in JSON, what would work on this node.
    Preflight(Box<Config>),
    /// Remove every trace of hostlane from this node.
    Uninstall(uninstall::Options),
    /// Wait to be stopped, as a DaemonSet's pod must once its work is done.
    Idle,
    /// Put one of the CLI's questions, in JSON, to the running router.
    Inspect { question: String },
    /// Print the keeper's log, whether or not a router runs.
    KeeperLog,
}

fn main() -> anyhow::Result<ExitCode> {
    let command = Command::parse();
    let filter = EnvFilter::try_from_env("HOSTLANE_LOG").unwrap_or_else(|_| EnvFilter::new("info"));
    tracing_subscriber::fmt().json().flatten_event(true).with_env_filter(filter).init();
    raise_descriptor_limit();

    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(WORKERS)
        .max_blocking_threads(BLOCKING_THREADS)
        .enable_all()
        .build()?;
    let outcome = match command {
        Command::Run(config) => runtime.block_on(daemon::run(*config)),
        Command::Preflight(config) => {
            Ok(serde_json::to_writer(std::io::stdout(), &preflight::run(&config)?)?)
        }
        // Its last words are shown to whoever uninstalls, so they are plain text.
        Command::Uninstall(options) => {
            return runtime.block_on(uninstall::run(options)).map(|()| ExitCode::SUCCESS);
        }
        Command::Idle => runtime.block_on(async {
            signal(SignalKind::terminate())?.recv().await;
            Ok(())
        }),
        Command::KeeperLog => {
            std::io::copy(&mut std::fs::File::open(Paths::default().keeper_log())?, &mut std::io::stdout())?;
            Ok(())
        }
        Command::Inspect { question } => return Ok(runtime.block_on(inspect::ask(question))),
    };
    // A pod can keep a blocking thread busy for as long as it likes, so the tasks end with the process.
    std::mem::forget(runtime);
    Ok(outcome.map_or_else(
        |error| {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    ))
}
