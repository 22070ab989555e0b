//! Watches the cluster and streams each router what its node needs.

use std::net::{Ipv6Addr, SocketAddr};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use clap::{Args, Parser, Subcommand};
use hostlane_api::http::{Endpoint, Metrics};
use hostlane_api::listener::{self, Listener};
use hostlane_controller::annotations::Mode;
use hostlane_controller::api::registration::Registration;
use hostlane_controller::api::relay::Relay;
use hostlane_controller::cluster::Cluster;
use hostlane_controller::cluster::input::Key;
use hostlane_controller::events::Recorder;
use hostlane_controller::hub::Hub;
use hostlane_controller::objects::Allowances;
use hostlane_controller::server::Server;
use hostlane_controller::watches::Watches;
use hostlane_controller::{
    api, authority, availability, base_policies, enforcement, events, metrics, release, selftest, uninstall,
};
use kube::{Api, Client, Config};
use parking_lot::Mutex;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing_subscriber::EnvFilter;

const API_CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// A call, a list or a watch that is silent for this long has lost its server.
const API_SILENCE: Duration = Duration::from_secs(30);
/// Descriptors that routers' connections must leave for the API server and the HTTP endpoint.
const RESERVED_DESCRIPTORS: usize = 640 + API_CONNECTIONS;
const API_CONNECTIONS: usize = 128;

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
    /// Remove hostlane from every node, or from none.
    Uninstall,
    /// Check, from inside a pod, that the installation works.
    Selftest(Selftest),
    /// Answer the self-test.
    Echo,
}

#[derive(Args)]
struct Options {
    /// The TCP port that routers call.
    #[arg(long, default_value_t = 9640)]
    port: u16,

    /// The TCP port at which the API server passes on the CLI's questions.
    #[arg(long, default_value_t = 9644)]
    api_port: u16,

    /// Where /healthz, /readyz and /metrics are served.
    #[arg(long, default_value = "[::]:9643")]
    http_address: SocketAddr,

    /// The path of pods that have no hostlane.io/mode, nor a namespace that has.
    #[arg(long, value_enum, default_value_t)]
    default_mode: Mode,

    /// Whether another plugin provides the pods' network.
    #[arg(long)]
    addon: bool,

    /// The kinds of policy, as PLURAL.GROUP, after a change of which that plugin is probed again.
    #[arg(long, value_delimiter = ',', requires = "addon")]
    policy_kinds: Vec<String>,

    /// The ServiceAccount whose tokens may enrol.
    #[arg(long, default_value = "hostlane-router")]
    router_service_account: String,

    #[command(flatten)]
    allowances: Allowances,

    #[command(flatten)]
    authority: authority::secret::Options,
}

#[derive(Args)]
struct Selftest {
    /// The path that connections must take.
    #[arg(long, value_enum)]
    path: Mode,

    /// How long to go on trying.
    #[arg(long, default_value_t = 60)]
    timeout_seconds: u32,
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
    let mut config = Config::infer().await.context("finding the API server")?;
    (config.connect_timeout, config.read_timeout) = (Some(API_CONNECT_TIMEOUT), Some(API_SILENCE));
    // The library's own retries pause for minutes.
    (config.reset_reader_on_write, config.default_retry) = (true, false);
    let client = Client::try_from(config)?;
    let mut terminated = signal(SignalKind::terminate())?;
    match command {
        Command::Uninstall => uninstall::run(client, &namespace).await,
        Command::Selftest(Selftest { path, timeout_seconds }) => {
            selftest::run(client, &namespace, path, Duration::from_secs(timeout_seconds.into())).await
        }
        Command::Echo => tokio::select! {
            outcome = selftest::serve() => outcome,
            _ = terminated.recv() => Ok(()),
        },
        // There is nothing to drain: routers keep their view, and move to another replica.
        Command::Run(options) => tokio::select! {
            outcome = run(client, namespace, options) => outcome,
            _ = terminated.recv() => Ok(()),
        },
    }
}

async fn run(client: Client, namespace: String, options: Options) -> anyhow::Result<()> {
    let capacity = listener::raise_descriptor_limit().saturating_sub(RESERVED_DESCRIPTORS);
    let routers = Listener::bind((Ipv6Addr::UNSPECIFIED, options.port).into(), capacity);
    let mut routers = routers.with_context(|| format!("listening on port {}", options.port))?;
    let questions = Listener::bind((Ipv6Addr::UNSPECIFIED, options.api_port).into(), API_CONNECTIONS);
    let questions = questions.with_context(|| format!("listening on port {}", options.api_port))?;
    let http = Endpoint::bind(options.http_address);
    let http = http.with_context(|| format!("listening on {}", options.http_address))?;
    let service = Key { namespace: namespace.clone(), name: release::CONTROLLER.into() };
    let cluster = Cluster::new(options.default_mode);
    let cluster = if options.addon { cluster.into_addon() } else { cluster };
    let hub = Arc::new(Mutex::new(Hub::new(cluster, service, options.port)));
    let (recorder, recorded) = Recorder::new();

    let mut tasks = JoinSet::new();
    let (held, mut authorities) = watch::channel(None);
    let (probed, metrics) =
        (hub.clone(), Metrics { public: metrics::registry(hub.clone()), ..Metrics::default() });
    tasks.spawn(http.serve(metrics, move || probed.lock().readiness()));
    tasks.spawn(events::deliver(client.clone(), recorded));
    tasks.spawn(authority::secret::keep(client.clone(), namespace.clone(), options.authority, held));
    let (relay, (proxies, proxy)) = (Relay::default(), watch::channel(None));
    let service_name = format!("{}.{namespace}.svc", release::CONTROLLER);
    tasks.spawn(api::serve(questions, service_name, relay.clone(), authorities.clone(), proxy));
    let registration = Registration {
        client: client.clone(),
        namespace: namespace.clone(),
        hub: hub.clone(),
        authorities: authorities.clone(),
        proxies,
    };
    tasks.spawn(registration.keep());
    if options.addon {
        tasks.spawn(base_policies::watch(client.clone(), hub.clone(), options.policy_kinds));
    } else {
        tasks.spawn(availability::keep(client.clone(), namespace.clone(), hub.clone()));
        tasks.spawn(enforcement::report(client.clone(), hub.clone()));
    }
    // Before the watches, so that a replica is not ready until it can serve.
    authorities.wait_for(Option::is_some).await?;
    Watches {
        client: client.clone(),
        hub: hub.clone(),
        allowances: options.allowances,
        recorder: recorder.clone(),
        is_addon: options.addon,
    }
    .spawn(&mut tasks);

    // Each authority gets a server of its own. Streams outlive the server that accepted them.
    loop {
        let server = Server {
            hub: hub.clone(),
            authority: authorities.borrow_and_update().clone().context("the authority is gone")?,
            reviewer: Box::new(Api::all(client.clone())),
            router_user: format!("system:serviceaccount:{namespace}:{}", options.router_service_account),
            recorder: recorder.clone(),
            relay: relay.clone(),
        };
        tokio::select! {
            outcome = server.serve(&mut routers) => return outcome,
            Ok(()) = authorities.changed() => {}
            // A replica that has stopped watching would serve stale policy for ever.
            ended = tasks.join_next() => bail!("a task ended: {ended:?}"),
        }
    }
}
