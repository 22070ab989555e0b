//! How far this replica's view can be trusted to be current.
//!
//! A quiet watch and a dead one look alike. So each watch is opened anew every few seconds, and the API
//! server's answer proves that nothing before that moment was missed.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::cluster::Kind;

const RENEWAL_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default)]
pub struct Freshness {
    confirmed: watch::Sender<HashMap<Kind, Instant>>,
    demands: watch::Sender<()>,
}

impl Freshness {
    /// Every change to this kind from before `as_of` has been applied.
    pub fn confirm(&self, kind: Kind, as_of: Instant) {
        self.confirmed.send_modify(|confirmed| _ = confirmed.insert(kind, as_of));
    }

    /// The same of all kinds together, or a kind that has never been confirmed.
    pub fn as_of(&self) -> Result<Instant, Kind> {
        oldest(&self.confirmed.borrow())
    }

    /// Has every watch confirm itself now. False if one cannot.
    pub async fn renew(&self) -> bool {
        let (asked, mut confirmed) = (Instant::now(), self.confirmed.subscribe());
        self.demands.send_replace(());
        let renewed = confirmed.wait_for(|confirmed| oldest(confirmed).is_ok_and(|as_of| as_of >= asked));
        tokio::time::timeout(RENEWAL_TIMEOUT, renewed).await.is_ok()
    }

    /// Changes at each later call of [`Self::renew`].
    pub fn demands(&self) -> watch::Receiver<()> {
        self.demands.subscribe()
    }
}

fn oldest(confirmed: &HashMap<Kind, Instant>) -> Result<Instant, Kind> {
    Kind::ALL
        .iter()
        .try_fold(Instant::now(), |oldest, kind| Ok(oldest.min(*confirmed.get(kind).ok_or(*kind)?)))
}
