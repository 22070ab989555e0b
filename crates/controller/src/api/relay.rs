//! Carries questions to routers over the streams that they hold open, and their answers back.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hostlane_api::controller::Question;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

/// Under way at one node: in all, and on behalf of one namespace.
const MAX_PER_NODE: usize = 64;
const MAX_PER_NAMESPACE: usize = 16;
/// Shorter than the CLI's own.
const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Default)]
pub struct Relay(Arc<Mutex<Routers>>);

#[derive(Default)]
struct Routers {
    by_node: HashMap<String, Router>,
    last_id: u64,
}

struct Router {
    questions: mpsc::Sender<Question>,
    /// By ID, each with its scope.
    waiting: HashMap<u64, (Option<String>, Reply)>,
}

pub type Reply = oneshot::Sender<Result<Vec<u8>, String>>;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Failure {
    #[error("its router is not connected to the controller")]
    Absent,
    #[error("its router has too many questions to answer; try again")]
    Busy,
    #[error("its router did not answer in time")]
    Late,
    #[error("{0}")]
    Refused(String),
}

impl Relay {
    /// From now on, only this stream gets the node's questions.
    pub fn connect(&self, node: String) -> mpsc::Receiver<Question> {
        let ((questions, stream), mut routers) = (mpsc::channel(MAX_PER_NODE), self.0.lock());
        if routers.by_node.len() == routers.by_node.capacity() {
            routers.by_node.retain(|_, router| !router.questions.is_closed());
        }
        routers.by_node.insert(node, Router { questions, waiting: HashMap::new() });
        stream
    }

    /// Where the answer goes, if this node was asked that question.
    pub fn claim(&self, node: &str, id: u64) -> Option<Reply> {
        Some(self.0.lock().by_node.get_mut(node)?.waiting.remove(&id)?.1)
    }

    /// `scope` is the only namespace that the answer may tell of.
    pub async fn ask(&self, node: &str, json: String, scope: Option<String>) -> Result<Vec<u8>, Failure> {
        let (reply, replied) = oneshot::channel();
        let stream = {
            let routers = &mut *self.0.lock();
            let router = routers
                .by_node
                .get_mut(node)
                .filter(|it| !it.questions.is_closed())
                .ok_or(Failure::Absent)?;
            router.waiting.retain(|_, (_, reply)| !reply.is_closed());
            let alike = router.waiting.values().filter(|(own, _)| scope.is_some() && *own == scope).count();
            if router.waiting.len() >= MAX_PER_NODE || alike >= MAX_PER_NAMESPACE {
                return Err(Failure::Busy);
            }
            routers.last_id += 1;
            let id = routers.last_id;
            router
                .questions
                .try_send(Question { id, json, scope: scope.clone() })
                .map_err(|_| Failure::Busy)?;
            router.waiting.insert(id, (scope, reply));
            router.questions.clone()
        };
        tokio::select! {
            answer = replied => answer.map_err(|_| Failure::Absent)?.map_err(Failure::Refused),
            () = stream.closed() => Err(Failure::Absent),
            () = tokio::time::sleep(TIMEOUT) => Err(Failure::Late),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn one_namespace_cannot_crowd_out_another_and_only_the_node_that_was_asked_can_answer() {
        let relay = Relay::default();
        let ask = |scope: &str| Box::pin(relay.ask("n1", String::new(), Some(scope.into())));
        assert_eq!(ask("x").await, Err(Failure::Absent));
        let (mut questions, _other) = (relay.connect("n1".into()), relay.connect("n2".into()));
        let mut waiting = Vec::from_iter((0..MAX_PER_NAMESPACE).map(|_| ask("x")).chain([ask("y")]));
        assert!(waiting.iter_mut().all(|it| it.now_or_never().is_none()));
        assert_eq!(ask("x").await, Err(Failure::Busy));

        let id = questions.recv().await.unwrap().id;
        assert!(relay.claim("n2", id).is_none());
        relay.claim("n1", id).unwrap().send(Ok(b"[]".into())).unwrap();
        assert_eq!(waiting.remove(0).await, Ok(b"[]".into()));
        drop(questions);
        assert_eq!(waiting.remove(0).await, Err(Failure::Absent));
    }
}
