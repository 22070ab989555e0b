//! The tasks that must never end. Without one, the node would report health while its policy went stale.

use anyhow::anyhow;
use tokio::sync::mpsc;

#[derive(Clone)]
pub struct Tasks(mpsc::UnboundedSender<anyhow::Error>);

impl Tasks {
    /// The receiver hears of each task that returns or panics.
    pub fn new() -> (Self, mpsc::UnboundedReceiver<anyhow::Error>) {
        let (ended, endings) = mpsc::unbounded_channel();
        (Self(ended), endings)
    }

    pub fn spawn(&self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        let (task, ended) = (tokio::spawn(task), self.0.clone());
        tokio::spawn(async move {
            let cause = task.await.map_or_else(|panic| panic.to_string(), |()| "it returned".into());
            ended.send(anyhow!("the task {name} has ended: {cause}"))
        });
    }
}
