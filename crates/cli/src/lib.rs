//! kubectl hostlane: which connections are fast, and why the others are not.

mod arguments;
mod bundle;
mod capture;
mod cluster;
mod drain;
mod errand;
mod explain;
mod flows;
mod names;
mod preflight;
mod routers;
mod table;
mod top;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::{CommandFactory, Parser};
use hostlane_model::reason::Reason;
use hostlane_model::report::{
    Check, Connection, Filter, NodeStatus, Outcome, PodStatus, Question, ShortcutFlow,
};
use serde::Serialize;

use crate::arguments::{Arguments, Format, Pods, Verb};
use crate::routers::{Listing, Routers};
use crate::table::Row;

const WATCH_INTERVAL: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// Fails if a node gave no answer, or a check failed.
#[tokio::main(flavor = "current_thread")]
pub async fn main() -> ExitCode {
    match run(Arguments::parse()).await {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        // As when the output goes to `head`.
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(Arguments { verb, cluster, output }: Arguments) -> anyhow::Result<bool> {
    // Made once, since that may run a credential plugin.
    let client = tokio::sync::OnceCell::new();
    let list =
        async || Routers::list(client.get_or_try_init(|| cluster.connect()).await?.clone(), &cluster).await;
    let absent = format!(
        "no router runs in namespace {}; if hostlane is elsewhere, pass --hostlane-namespace",
        cluster.hostlane_namespace
    );
    let find = async || Some(list().await?).filter(|it| !it.are_absent()).context(absent.clone());
    match verb {
        Verb::Status { node } => {
            let routers = find().await?;
            let listing =
                routers.ask_each::<NodeStatus>(node.map(|node| [node].into()), &Question::Status).await?;
            show(&listing, output, "nodes")
        }
        Verb::Check { node, image } => {
            let routers = list().await?;
            let listing = if routers.are_absent() || image.is_some() {
                routers.are_absent().then(|| eprintln!("warning: {absent}"));
                eprintln!("This is what an install would meet.");
                preflight::run(&routers, node, image.as_deref()).await?
            } else {
                routers.ask_each::<Check>(routers.machines(node).await, &Question::Check).await?
            };
            let passed = listing.items.iter().all(|check| check.outcome != Outcome::Fail);
            Ok(show(&listing, output, "nodes")? && passed)
        }
        Verb::Pods { pods, needs_restart } => {
            let routers = find().await?;
            let (nodes, filter) = routers.locate(&pods).await?;
            let mut listing = routers.ask_each::<PodStatus>(nodes, &Question::Pods(filter.clone())).await?;
            listing.items.retain(|pod| !needs_restart || pod.reason == Some(Reason::NotInjected));
            listing.items.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
            show(&listing, output, &scoped("pods", &filter))
        }
        Verb::Connections { pods, watch: false } => connections(&find().await?, &pods, output, "").await,
        Verb::Connections { pods, watch: true } => {
            let fresh_page =
                if output == Format::Table && io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
            loop {
                // Found anew, since routers come and go.
                connections(&find().await?, &pods, output, fresh_page).await?;
                tokio::time::sleep(WATCH_INTERVAL).await;
            }
        }
        Verb::Shortcuts(pods) => {
            let routers = find().await?;
            let (nodes, filter) = routers.locate(&pods).await?;
            let mut listing =
                routers.ask_each::<ShortcutFlow>(nodes, &Question::Shortcuts(filter.clone())).await?;
            listing.items.sort_by_cached_key(|it| (it.namespace.clone(), it.pod.clone(), it.peer, it.local));
            show(&listing, output, &scoped("flows on the shortcut", &filter))
        }
        Verb::Flows(options) => flows::show(find, &options, output).await,
        Verb::Top(options) => {
            let routers = find().await?;
            let (nodes, filter) = routers.locate(&options.pods).await?;
            show(
                &top::measure(&routers, nodes, filter.clone(), &options).await?,
                output,
                &scoped("pods", &filter),
            )
        }
        Verb::Capture(options) => capture::run(&find().await?, options).await.map(|()| true),
        Verb::Explain { pod, destination, protocol } => {
            let explanation = explain::explain(&find().await?, &pod, &destination, protocol.into()).await?;
            print(&explanation, output, || explain::describe(&explanation))?;
            Ok(true)
        }
        Verb::Drain { subject, rate } => {
            drain::drain(&find().await?, &subject, rate).await?;
            eprintln!("Drained. `undrain` lets new connections take the lane again.");
            Ok(true)
        }
        Verb::Undrain { subject } => drain::mark(&find().await?, &subject, false).await.map(|()| true),
        Verb::Bundle { node, file } => {
            let bundle = serde_json::to_vec_pretty(&bundle::collect(&find().await?, node).await?)?;
            std::fs::write(&file, bundle).with_context(|| format!("writing {}", file.display()))?;
            eprintln!("Wrote {}. It names pods and addresses, and holds no Secret.", file.display());
            Ok(true)
        }
        Verb::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "hostlane", &mut script);
            io::stdout().write_all(&script)?;
            Ok(true)
        }
    }
}

async fn connections(routers: &Routers, pods: &Pods, output: Format, before: &str) -> anyhow::Result<bool> {
    let (nodes, filter) = routers.locate(pods).await?;
    let mut listing = routers.ask_each::<Connection>(nodes, &Question::Connections(filter.clone())).await?;
    listing.items.sort_by_cached_key(|it| (it.namespace.clone(), it.pod.clone(), it.role, it.peer, it.local));
    write!(io::stdout(), "{before}")?;
    show(&listing, output, &scoped("connections", &filter))
}

fn scoped(what: &str, filter: &Filter) -> String {
    match filter {
        Filter { namespace: Some(namespace), name: None } => {
            format!("{what} in namespace {namespace}; -A looks in all")
        }
        _ => what.into(),
    }
}

/// Whether every node answered.
fn show<T: Row + Serialize>(listing: &Listing<T>, output: Format, what: &str) -> anyhow::Result<bool> {
    print(listing, output, || table::render(&listing.items))?;
    for (node, cause) in &listing.errors {
        eprintln!("error: node {node}: {cause}");
    }
    if output == Format::Table && listing.items.is_empty() && listing.errors.is_empty() {
        eprintln!("No {what}.");
    }
    Ok(listing.errors.is_empty())
}

fn print(value: &impl Serialize, output: Format, text: impl FnOnce() -> String) -> anyhow::Result<()> {
    let text = match output {
        Format::Table => text(),
        Format::Json => serde_json::to_string_pretty(value)? + "\n",
    };
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes())?;
    Ok(stdout.flush()?)
}
