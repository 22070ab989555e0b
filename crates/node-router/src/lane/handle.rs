//! The way to the lane's task, for all who have something to tell it or to ask.

use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};

use super::state::State;

pub type Job = Box<dyn FnOnce(&mut State) + Send>;

/// Jobs run one at a time, in order, each after the state has followed the newest snapshot. Callers wait
/// for theirs, which bounds the queue.
#[derive(Clone)]
pub struct Lane(pub(super) mpsc::UnboundedSender<Job>);

impl Lane {
    pub(super) fn tell(&self, job: impl FnOnce(&mut State) + Send + 'static) {
        let _ = self.0.send(Box::new(job));
    }

    /// Never resolves if the task has ended, which takes the router down.
    pub(super) async fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut State) -> T + Send + 'static,
    ) -> T {
        let (reply, replied) = oneshot::channel();
        self.tell(|state| drop(reply.send(job(state))));
        let Ok(value) = replied.await else { return std::future::pending().await };
        value
    }

    /// For a thread that may block.
    pub(super) fn blocking_call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut State) -> T + Send + 'static,
    ) -> T {
        Handle::current().block_on(self.call(job))
    }
}
