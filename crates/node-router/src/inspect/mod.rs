//! What operators see of a router: answers to the CLI, metrics, and advice by Event. It owns no state but captures.
//!
//! All of it runs on threads that may block.

mod advice;
mod capture;
mod checks;
mod connections;
mod drain;
mod explain;
mod flows;
mod metrics;
mod node;
mod pods;
mod programs;
mod router;

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;

pub use advice::advise;
use anyhow::{Context, anyhow, ensure};
use hostlane_api::node::node_client::NodeClient;
use hostlane_model::paths::Paths;
use hostlane_model::report::Question;
pub use metrics::metrics;
pub use node::abilities;
pub use router::Router;
use serde_json::to_string;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use crate::controller_client::Asked;

/// Puts a question to the running router, and prints its answer. Without a controller, the CLI runs this in the router's pod.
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

/// Answers those that come through the controller.
pub async fn serve(router: Arc<Router>, mut asked: mpsc::Receiver<Asked>) {
    while let Some((question, reply)) = asked.recv().await {
        let router = router.clone();
        tokio::spawn(async move {
            reply.send(
                answer(router, &question.json, question.scope).await.map_err(|error| format!("{error:#}")),
            )
        });
    }
}

/// `scope` is the only namespace whose pods the answer may tell of.
pub async fn answer(router: Arc<Router>, question: &str, scope: Option<String>) -> anyhow::Result<String> {
    let question: Question =
        serde_json::from_str(question).context("this router does not understand the question")?;
    let answer = move || {
        let scope = scope.as_deref();
        ensure!(
            scope.is_none_or(|scope| question.is_within(scope)),
            "the question is about another namespace"
        );
        Ok(match question {
            Question::Status => to_string(&[node::status(&router)]),
            Question::Connections(filter) => to_string(&connections::list(&router, &filter, scope)?),
            Question::Shortcuts(filter) => to_string(&connections::on_shortcut(&router, &filter, scope)),
            Question::Check => to_string(&checks::all(&router)),
            Question::Pods(filter) => {
                to_string(&Vec::from_iter(pods::with_advice(&router, &filter)?.into_values()))
            }
            Question::Drain { pods, most } => to_string(&drain::round(&router, &pods, most)?),
            Question::ClientSide { pod, destination, protocol } => {
                to_string(&explain::client_side(&router, &pod, destination, protocol, scope)?)
            }
            Question::ServerSide { client, server, protocol } => {
                to_string(&explain::server_side(&router, client, server, protocol, scope))
            }
            Question::Flows { pods, cursor } => {
                to_string(&flows::page(&router, &pods, cursor, scope.is_some())?)
            }
            Question::Traffic(filter) => {
                to_string(&flows::traffic(&router, &pods::with_live_bytes(&router, &filter)?)?)
            }
            Question::Capture { pod, session, ends } => {
                to_string(&router.captures.ask(&router, &pod, session, ends)?)
            }
            Question::Sever { pod, from } => {
                router.rdma.sever(pod, from);
                to_string(&())
            }
            Question::KeeperLog => {
                to_string(&String::from_utf8_lossy(&std::fs::read(Paths::default().keeper_log())?))
            }
        }?)
    };
    spawn_blocking(answer).await?
}
