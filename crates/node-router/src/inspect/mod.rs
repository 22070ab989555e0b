//! What operators see of a router: answers to the CLI, metrics, and advice by Event. It owns no state.
//!
//! All of it runs on threads that may block.

mod advice;
mod checks;
mod connections;
mod drain;
mod explain;
mod metrics;
mod node;
mod pods;
mod programs;
mod router;

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;

pub use advice::advise;
use anyhow::{Context, anyhow};
use hostlane_api::node::node_client::NodeClient;
use hostlane_model::paths::Paths;
use hostlane_model::report::Question;
pub use metrics::metrics;
pub use node::abilities;
pub use router::Router;
use serde_json::to_string;
use tokio::task::spawn_blocking;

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
    let answer = move || {
        Ok(match question {
            Question::Status => to_string(&[node::status(&router)]),
            Question::Connections(filter) => to_string(&connections::list(&router, &filter)?),
            Question::Shortcuts(filter) => to_string(&connections::on_shortcut(&router, &filter)),
            Question::Check => to_string(&checks::all(&router)),
            Question::Pods(filter) => {
                to_string(&Vec::from_iter(pods::with_advice(&router, &filter)?.into_values()))
            }
            Question::Drain { pods, most } => to_string(&drain::round(&router, &pods, most)?),
            Question::ClientSide { pod, destination, protocol } => {
                to_string(&explain::client_side(&router, &pod, destination, protocol)?)
            }
            Question::ServerSide { client, server, protocol } => {
                to_string(&explain::server_side(&router, client, server, protocol))
            }
        }?)
    };
    spawn_blocking(answer).await?
}
