//! When the pod network is probed, and what each outcome leads to.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use hostlane_api::peer::{Watched, Watching, notice, request};
use hostlane_model::sandbox::SandboxId;

use super::node::{Node, pod_address};
use crate::enforce::lane_sockets::Cause;
use crate::lane::client::sessions::Opened;
use crate::lane::rules::Holdings;
use crate::lane::syn::Answer;

const TICK: Duration = Duration::from_millis(250);
/// The answer that the client hears, and whether the server's router saw the SYN.
type Outcome = Option<(Answer, bool)>;
const OPEN: Outcome = Some((Answer::Accepted, true));
const DROPPED: Outcome = Some((Answer::Silence, false));

/// A pod with a connection to each of some ports on the other node.
struct Client {
    node: Node,
    id: SandboxId,
    servers: Vec<SocketAddr>,
    session: Option<Opened>,
    probes: usize,
}

impl Client {
    fn with(connections: u16) -> Self {
        let mut node = Node::new(0);
        let id = node.add_pod(pod_address(0, 0));
        let servers = (1..=connections).map(|port| SocketAddr::new(pod_address(1, 0), port)).collect();
        let mut client = Self { node, id, servers, session: None, probes: 0 };
        client.run(20.0, OPEN);
        client
    }

    /// Every probe in this time has that outcome, or gets no word from the peer. Returns whether any led to a cut.
    fn run(&mut self, seconds: f64, outcome: Outcome) -> bool {
        let Node { state, opened, revoker, .. } = &mut self.node;
        self.probes = 0;
        for _ in 0..(seconds / TICK.as_secs_f64()) as u32 {
            state.facts.now += TICK;
            let holdings =
                Holdings { servers: self.servers.iter().copied().collect(), ..Holdings::default() };
            state.set_holdings(BTreeMap::from([(self.id, holdings)]));
            state.tick();
            let Opened { link, requests, .. } =
                self.session.get_or_insert_with(|| opened.try_recv().unwrap());
            while let Ok(request) = requests.try_recv() {
                let (Some(request::Kind::Watch(watch)), Some((answer, arrived))) = (request.kind, outcome)
                else {
                    continue;
                };
                let (serial, facts) = (watch.serial, &state.facts);
                state.client.hear(facts, link, notice::Kind::Watching(Watching { serial }));
                state.client.probed(facts, serial, answer);
                // A node that does not have the pod can only guess.
                let sent = state.client.pairs.sequences().find(|it| it.0 == serial);
                let sequence = sent.map(|(_, sequence)| if arrived { sequence } else { !sequence });
                state.client.hear(facts, link, notice::Kind::Watched(Watched { serial, sequence }));
                self.probes += 1;
            }
        }
        Vec::from_iter(std::iter::from_fn(|| revoker.try_recv().ok()))
            .contains(&Cause::Filtered(self.id, self.servers[0]))
    }

    fn is_open(&self) -> Option<bool> {
        self.node.state.client.pairs.is_open((self.id, self.servers[0]))
    }
}

#[test]
fn only_a_filter_cuts_and_only_after_it_has_outlasted_a_brief_loss() {
    for (outcome, is_open, cuts) in [
        (OPEN, true, false),
        (Some((Answer::Reset, true)), true, false),
        (None, true, false),
        (Some((Answer::Accepted, false)), false, false),
        (DROPPED, false, true),
        (Some((Answer::Silence, true)), false, true),
        (Some((Answer::Reset, false)), false, true),
    ] {
        let mut client = Client::with(1);
        for _ in 0..8 {
            client.node.state.doubt_filters();
            assert!(!client.run(0.25, outcome), "{outcome:?} within two seconds, however many events come");
        }
        assert_eq!((client.run(1.0, outcome), client.is_open()), (cuts, Some(is_open)), "{outcome:?}");
        client.run(5.0, OPEN);
        assert_eq!(client.is_open(), Some(true), "after {outcome:?}");
    }
}

#[test]
fn without_an_event_a_filter_is_found_within_35_seconds() {
    let mut client = Client::with(1);
    assert!(!client.run(60.0, OPEN) && client.probes == 2);
    assert!(client.run(35.0, DROPPED));
}

#[test]
fn no_storm_of_events_brings_more_than_the_stated_rate_of_probes() {
    let mut client = Client::with(400);
    let storm = (0..40).map(|_| {
        client.node.state.doubt_filters();
        client.run(0.25, OPEN);
        client.probes
    });
    assert!((1000..=2001).contains(&storm.sum::<usize>()));
}
