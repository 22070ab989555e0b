//! What operators see of a router: answers to the CLI, metrics, and advice by Event. It changes nothing.

mod advice;
mod connections;
mod explain;
mod metrics;
mod node;
mod pods;
mod programs;

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;

pub use advice::advise;
use anyhow::{Context, anyhow};
use hostlane_api::node::node_client::NodeClient;
use hostlane_model::paths::Paths;
use hostlane_model::report::{Filter, Question};
use hostlane_model::sandbox::{PodRef, Sandbox};
pub use metrics::metrics;
use serde_json::to_string;
use tokio::task::spawn_blocking;

use crate::daemon::Router;
use crate::state::State;

/// Puts a question to the running router, and prints its answer. The CLI runs this in the router's pod.
pub async fn ask(question: String) -> ExitCode {
    let Err(error) = relay(question).await else { return ExitCode::SUCCESS };
    eprintln!("{error:#}");
    ExitCode::FAILURE
}

async fn relay(json: String) -> anyhow::Result<()> {
    let socket = Paths::default().node_socket();
    let client = NodeClient::connect(format!("unix://{}", socket.display())).await;
    let mut client = client.context("the router is not serving")?.max_decoding_message_size(usize::MAX);
    let answer = client.inspect(hostlane_api::node::Question { json }).await;
    let answer = answer.map_err(|status| anyhow!("{}", status.message()))?;
    Ok(writeln!(std::io::stdout(), "{}", answer.get_ref().json)?)
}

pub async fn answer(router: Arc<Router>, question: &str) -> anyhow::Result<String> {
    let question = serde_json::from_str(question).context("this router does not understand the question")?;
    Ok(match question {
        Question::Status => to_string(&[node::status(&router)]),
        Question::Check => to_string(&node::checks(&router)),
        Question::Pods(filter) => {
            let pods = spawn_blocking(move || pods::with_advice(&router, &filter)).await??;
            to_string(&pods.into_values().collect::<Vec<_>>())
        }
        Question::Connections(filter) => to_string(&connections::list(router, filter).await?),
        Question::Departure { pod, destination, protocol } => {
            to_string(&explain::departure(&router, &pod, destination, protocol)?)
        }
        Question::Arrival { client, server, protocol } => {
            to_string(&explain::arrival(&router, client, server, protocol))
        }
    }?)
}

fn selected<'a>(state: &'a State, filter: &Filter) -> impl Iterator<Item = (&'a Arc<Sandbox>, &'a PodRef)> {
    let pods = state.sandboxes.values().filter_map(|sandbox| Some((sandbox, sandbox.pod.as_ref()?)));
    pods.filter(|(_, pod)| {
        filter.namespace.as_ref().is_none_or(|namespace| *namespace == pod.namespace)
            && filter.name.as_ref().is_none_or(|name| *name == pod.name)
    })
}
