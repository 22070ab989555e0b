//! Takes the CLI's questions from one replica, and sends it the answers.

use futures::stream;
use hostlane_api::controller::{Answer, Question, Subscription};
use tokio::sync::{mpsc, oneshot};

use super::Client;

const PART_BYTES: usize = 256 << 10;

/// A question, and where its answer or the cause of its failure goes.
pub type Asked = (Question, oneshot::Sender<Result<String, String>>);

/// Never returns. It is dropped with the connection, and a replica of another version may ask nothing.
pub(super) async fn take(mut client: Client, asked: mpsc::Sender<Asked>) {
    if let Ok(mut questions) = client.ask(Subscription {}).await.map(|it| it.into_inner()) {
        while let Ok(Some(question)) = questions.message().await {
            tokio::spawn(answer(client.clone(), question, asked.clone()));
        }
    }
    std::future::pending().await
}

async fn answer(mut client: Client, question: Question, asked: mpsc::Sender<Asked>) {
    let (id, (reply, replied)) = (question.id, oneshot::channel());
    let _ = asked.try_send((question, reply));
    let outcome =
        replied.await.unwrap_or_else(|_| Err("its router is starting, or has too many questions".into()));
    let (has_failed, Ok(text) | Err(text)) = (outcome.is_err(), outcome);
    let parts = Vec::from_iter(text.as_bytes().chunks(PART_BYTES).map(|part| Answer {
        id,
        has_failed,
        part: part.into(),
    }));
    drop(text);
    let _ = client.reply(stream::iter(parts)).await;
}
