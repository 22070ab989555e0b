//! The loop that ends forbidden connections. It runs once for each source of sockets, at that source's pace.

use std::io;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, watch};
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};

use super::RETRY;
use crate::snapshot::Snapshots;
use crate::tasks::Tasks;

const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub trait Sockets: Send + 'static {
    type Cause: Clone + Send;
    const NAME: &str;
    /// How long after a sweep another must follow, for connections that were being set up.
    const SECOND_SWEEP: Option<Duration>;
    /// The pause after a sweep, as a multiple of the time that it took.
    const PAUSE: u32;

    /// Lists the sockets and destroys the forbidden ones. It may block. Its snapshot must be newer than
    /// its list, or it would destroy what has only just been allowed.
    fn sweep(&self, snapshots: &Snapshots, causes: &[Self::Cause]) -> io::Result<()>;
}

#[derive(Clone)]
pub struct Revoker<C> {
    pub causes: mpsc::UnboundedSender<C>,
    /// The last sweep judged by this revision, or a later one.
    pub swept: watch::Receiver<u64>,
}

impl<C: Clone + Send + 'static> Revoker<C> {
    pub fn start<S: Sockets<Cause = C>>(sockets: S, snapshots: Snapshots, tasks: &Tasks) -> Self {
        let ((causes, mut received), (report, swept)) = (mpsc::unbounded_channel(), watch::channel(0));
        tasks.spawn(S::NAME, async move {
            let mut causes = Vec::new();
            while !received.is_closed() {
                let earlier = causes.len();
                let wait = if earlier == 0 { Duration::MAX } else { S::SECOND_SWEEP.unwrap_or_default() };
                let _ = timeout(wait, received.recv_many(&mut causes, usize::MAX)).await;
                let (revision, began) = (snapshots.borrow().revision, Instant::now());
                let outcome = block_in_place(|| sockets.sweep(&snapshots, &causes));
                report.send_replace(revision);
                match outcome {
                    Ok(()) if S::SECOND_SWEEP.is_some() => drop(causes.drain(..earlier)),
                    Ok(()) => causes.clear(),
                    Err(error) => {
                        tracing::error!(%error, task = S::NAME, "connections could not be revoked; retrying");
                        sleep(RETRY).await;
                    }
                }
                if S::PAUSE > 0 {
                    sleep((S::PAUSE * began.elapsed()).min(LONGEST_PAUSE)).await;
                }
            }
        });
        Self { causes, swept }
    }

    pub fn wake(&self, cause: C) {
        let _ = self.causes.send(cause);
    }
}
