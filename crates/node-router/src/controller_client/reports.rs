//! Tells every replica which addresses this node's pods have. Pod status says so too, but a second later.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;

use super::{Asked, Retry, Shared, questions};

/// A stream that lasted this long was sound, and its end is news.
const SETTLED: Duration = Duration::from_secs(5);

pub(super) async fn tell_every_replica(shared: Arc<Shared>, asked: mpsc::Sender<Asked>) {
    let mut known = WatchStream::new(shared.replicas.subscribe());
    let mut reporters = HashMap::new();
    while let Some(replicas) = known.next().await {
        reporters.retain(|replica, _| replicas.contains(replica));
        for replica in replicas {
            reporters
                .entry(replica)
                .or_insert_with(|| Reporter(tokio::spawn(tell(shared.clone(), replica, asked.clone()))));
        }
    }
}

struct Reporter(JoinHandle<()>);

impl Drop for Reporter {
    fn drop(&mut self) {
        self.0.abort();
    }
}

async fn tell(shared: Arc<Shared>, replica: SocketAddr, asked: mpsc::Sender<Asked>) {
    let mut retry = Retry::default();
    loop {
        let started = Instant::now();
        let outcome = async {
            let reports = WatchStream::new(shared.sandboxes.subscribe()).filter_map(|report| report);
            let mut client = shared.connect_as_node(replica).await?;
            // The API server may pass a question to any replica.
            tokio::select! {
                () = questions::take(client.clone(), asked.clone()) => {}
                reported = client.report(reports) => drop(reported?),
            }
            anyhow::Ok(anyhow::anyhow!("{replica} ended the stream"))
        };
        let (Ok(error) | Err(error)) = outcome.await;
        if started.elapsed() > SETTLED {
            retry = Retry::default();
        }
        retry.after("report", error).await;
    }
}
