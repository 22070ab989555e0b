//! The task that sends and watches for the probes of the pod network, and hears what calls for new ones.

use std::sync::Arc;
use std::time::Duration;

use hostlane_api::peer::{Watched, Watching, notice};
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::client::pairs::Order;
use super::handle::Lane;
use super::server::WatchOrder;
use super::setup::Check;
use super::state::State;
use super::syn::{Answer, End, Syn};
use crate::netlink::watch::Subscription;

/// Twice as long as the client goes on sending.
const WATCH: Duration = Duration::from_millis(800);
/// For all peers together. A further request gets no answer, which counts as no miss.
const MAX_WATCHES: usize = 2048;

pub struct Prober {
    pub lane: Lane,
    pub orders: mpsc::UnboundedReceiver<Order>,
    pub watches: mpsc::UnboundedReceiver<WatchOrder>,
    pub changes: [Subscription; 2],
    pub checks: mpsc::UnboundedSender<Check>,
}

impl Prober {
    pub async fn run(self) {
        let Self { lane, mut orders, mut watches, changes: [mut paths, mut rules], checks } = self;
        let room = Arc::new(Semaphore::new(MAX_WATCHES));
        loop {
            tokio::select! {
                Some(order) = orders.recv() => drop(tokio::spawn(send(lane.clone(), order, checks.clone()))),
                Some(order) = watches.recv() => {
                    if let Ok(permit) = room.clone().try_acquire_owned() {
                        let lane = lane.clone();
                        tokio::spawn(async move { (watch(lane, order).await, permit) });
                    }
                }
                _ = paths.next() => lane.tell(State::doubt_filters),
                changes = rules.next() => {
                    if changes.beyond_table {
                        lane.tell(State::doubt_filters);
                    }
                }
            }
        }
    }
}

/// A probe that cannot be sent gets no verdict.
async fn send(lane: Lane, order: Order, checks: mpsc::UnboundedSender<Check>) {
    let Order { serial, sandbox, syn: Syn { client, server, sequence }, patience, is_redirected } = order;
    let Ok(end) = End::open(&sandbox.netns, client, server, is_redirected) else { return };
    let answer = end.ask(sequence, patience).await;
    lane.tell(move |it| it.client.probed(&it.facts, serial, answer));
    if answer == Answer::Silence && !is_redirected {
        // A mesh may have just enrolled the pod, which must not end its connections.
        let _ = checks.send((sandbox.id(), oneshot::channel().0));
    }
}

async fn watch(lane: Lane, WatchOrder { peer, serial, sandbox, client, server }: WatchOrder) {
    let notify = |notice| lane.tell(move |state| state.server.tickets.notify(peer, notice));
    let Ok(end) = sandbox.map(|it| End::open(&it.netns, server, client, false)).transpose() else {
        return;
    };
    notify(notice::Kind::Watching(Watching { serial }));
    let sequence = match end {
        Some(end) => end.watch(WATCH).await,
        None => None,
    };
    notify(notice::Kind::Watched(Watched { serial, sequence }));
}
