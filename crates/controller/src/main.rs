//! Watches the cluster and streams each router what its node needs.

use std::net::{Ipv6Addr, SocketAddr};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use clap::{Args, Parser, Subcommand};
use hostlane_api::http;
use hostlane_controller::annotations::Mode;
use hostlane_controller::authority::Authority;
use hostlane_controller::cluster::Cluster;
use hostlane_controller::cluster::input::Key;
use hostlane_controller::events::Recorder;
use hostlane_controller::hub::Hub;
use hostlane_controller::objects::Allowances;
use hostlane_controller::server::Server;
use hostlane_controller::watches::Watches;
use hostlane_controller::{events, metrics, release};
use kube::{Api, Client};
use parking_lot::Mutex;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tracing_subscriber::EnvFilter;

const AUTHORITY_RETRY_PAUSE: Duration = Duration::from_secs(1);

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    /// The namespace that hostlane is installed in.
    #[arg(long, env = "POD_NAMESPACE", global = true, default_value = "kube-system")]
    namespace: String,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve the routers.
    Run(Options),
    /// Have every router remove hostlane from its node.
    Uninstall(Patience),
    /// Check, from inside a pod, that the installation works.
    Selftest(Patience),
}

#[derive(Args)]
struct Options {
    /// The TCP port that routers call.
    #[arg(long, default_value_t = 9640)]
    port: u16,

    /// Where /healthz, /readyz and /metrics are served.
    #[arg(long, default_value = "[::]:9643")]
    http_address: SocketAddr,

    /// The path of pods that have no hostlane.io/mode, nor a namespace that has.
    #[arg(long, value_enum, default_value_t)]
    default_mode: Mode,

    /// The ServiceAccount whose tokens may enrol.
    #[arg(long, default_value = "hostlane-router")]
    router_service_account: String,

    #[command(flatten)]
    allowances: Allowances,
}

#[derive(Args)]
struct Patience {
    /// How long to wait for the routers.
    #[arg(long, default_value_t = 120)]
    timeout_seconds: u32,
}

impl Patience {
    fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout_seconds.into())
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    let cli = Cli::parse();
    let filter = EnvFilter::try_from_env("HOSTLANE_LOG").unwrap_or_else(|_| "info".into());
    tracing_subscriber::fmt().json().flatten_event(true).with_env_filter(filter).init();
    match execute(cli).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn execute(Cli { namespace, command }: Cli) -> anyhow::Result<()> {
    let client = Client::try_default().await.context("finding the API server")?;
    let mut terminated = signal(SignalKind::terminate())?;
    match command {
        Command::Uninstall(patience) => release::uninstall(client, &namespace, patience.timeout()).await,
        Command::Selftest(patience) => release::selftest(client, &namespace, patience.timeout()).await,
        // There is nothing to drain: routers keep their view, and move to another replica.
        Command::Run(options) => tokio::select! {
            outcome = run(client, namespace, options) => outcome,
            _ = terminated.recv() => Ok(()),
        },
    }
}

async fn run(client: Client, namespace: String, options: Options) -> anyhow::Result<()> {
    let listen =
        async |address| http::listen(address).await.with_context(|| format!("listening on {address}"));
    let routers = listen((Ipv6Addr::UNSPECIFIED, options.port).into()).await?;
    let probes = listen(options.http_address).await?;
    let service = Key { namespace: namespace.clone(), name: release::CONTROLLER.into() };
    let hub = Arc::new(Mutex::new(Hub::new(Cluster::new(options.default_mode), service, options.port)));
    let (recorder, recorded) = Recorder::new();

    let mut tasks = JoinSet::new();
    let probed = hub.clone();
    tasks.spawn(http::serve(probes, metrics::registry(hub.clone()), move || probed.lock().readiness()));
    tasks.spawn(events::deliver(client.clone(), recorded));
    // Before the watches, so that a replica is not ready until it can serve.
    let authority = loop {
        match Authority::establish(&client, &namespace).await {
            Ok(authority) => break authority,
            Err(error) => {
                tracing::warn!(cause = format!("{error:#}"), "no certificate authority yet; retrying")
            }
        }
        tokio::time::sleep(AUTHORITY_RETRY_PAUSE).await;
    };
    Watches {
        client: client.clone(),
        hub: hub.clone(),
        allowances: options.allowances,
        recorder: recorder.clone(),
    }
    .spawn(&mut tasks);

    let router_user = format!("system:serviceaccount:{namespace}:{}", options.router_service_account);
    let server = Server { hub, authority, reviewer: Box::new(Api::all(client)), router_user, recorder };
    tokio::select! {
        outcome = server.serve(routers) => outcome,
        // A replica that has stopped watching would serve stale policy for ever.
        ended = tasks.join_next() => bail!("a task ended: {ended:?}"),
    }
}
