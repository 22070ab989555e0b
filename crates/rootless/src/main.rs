//! Host sockets for rootless containers, with no root, no eBPF and no Kubernetes. `docs/rootless.md` has the design.

mod agent;
mod files;
mod holder;
mod peers;
mod ports;
mod profile;
mod report;
mod setup;

use std::process::ExitCode;

use clap::Parser;

/// Gives rootless containers host sockets.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Write a seccomp profile and a systemd user unit, and print the flag to add.
    Setup(setup::Options),
    /// Show which of the containers' connections were swapped, and why the others were not.
    Connections {
        /// Print JSON.
        #[arg(long)]
        json: bool,
    },
    /// Serve the containers that use such a profile. The systemd unit runs this.
    Serve,
    /// Serve one container. `serve` runs this.
    #[command(hide = true)]
    Agent { container: String },
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Setup(options) => setup::run(&options),
        Command::Connections { json } => report::print(json),
        Command::Serve => holder::run(),
        Command::Agent { container } => agent::run(&container),
    };
    outcome
        .inspect_err(|error| eprintln!("error: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
