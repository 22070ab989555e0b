//! Whether the pod network lets each client pod through to each server that it has on the lane.
//!
//! The lane skips filters that it cannot know, so it asks the network. A dial waits for the answer to a bare SYN.
//! Later probes are also watched for by the server's router, which tells a filter from a closed or busy listener.
//! In add-on mode a dial's probe is watched too: that proves the server's node, and that no proxy of the base's answered.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hostlane_api::address;
use hostlane_api::peer::{Watch, request};
use hostlane_model::address::{Family, NodeIp};
use hostlane_model::sandbox::{Sandbox, SandboxId};
use tokio::sync::mpsc;

use super::grants::Link;
use super::sessions::Sessions;
use crate::lane::random::random_id;
use crate::lane::rules::{self, Facts};
use crate::lane::syn::{Answer, Syn};

/// For a filter that raises no event.
const INTERVAL: Duration = Duration::from_secs(30);
/// A dial's own probe cannot tell the server's answer from a proxy's.
const FIRST_WATCH: Duration = Duration::from_secs(1);
const AFTER_MISS: Duration = Duration::from_millis(750);
const WHILE_BLOCKED: Duration = Duration::from_secs(5);
/// So many misses in a row take longer than a brief loss.
const MISSES_TO_CUT: u8 = 4;
const DIAL_PATIENCE: Duration = Duration::from_millis(150);
const PATIENCE: Duration = Duration::from_millis(400);
/// A peer that has said nothing by then has not seen a miss.
const SILENCE: Duration = Duration::from_millis(1500);
/// A pair is forgotten this long after its last grant, connection or dial.
const UNUSED: Duration = Duration::from_secs(12);
/// Past these, probes wait their turn. Those that follow a miss do not count against the rate.
const BURST: u32 = 1000;
const SPACING: Duration = Duration::from_millis(10);
const MAX_WATCHED: usize = 512;
/// Above a pod's ephemeral ports, so that a probe is part of no connection.
const FIRST_PORT: u16 = 61_000;

/// The client pod, and the server's own address.
pub type Pair = (SandboxId, SocketAddr);

/// A SYN for a task to send, whose answer goes to [`Pairs::answered`].
pub struct Order {
    pub serial: u64,
    pub sandbox: Arc<Sandbox>,
    pub syn: Syn,
    pub patience: Duration,
    /// Whether rules in the pod may have a proxy of its own answer.
    pub is_redirected: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Opened,
    /// New connections take the overlay.
    Blocked,
    /// Open ones end too.
    Cut,
}

pub struct Pairs {
    known: BTreeMap<Pair, Known>,
    probes: BTreeMap<u64, Probe>,
    orders: mpsc::UnboundedSender<Order>,
    /// When the probes sent so far will have been earned.
    repaid_at: Duration,
}

struct Known {
    node: (String, (NodeIp, NodeIp)),
    is_open: Option<bool>,
    is_followed: bool,
    misses: u8,
    due: Duration,
    used: Duration,
}

struct Probe {
    pair: Pair,
    syn: Syn,
    began: Duration,
    is_for_dial: bool,
    /// The lease of the session on which the server's router watches.
    witness: Option<u64>,
    answer: Option<Answer>,
    arrived: Option<bool>,
}

impl Known {
    /// Whether it is part of the way through a run of misses.
    fn is_suspect(&self) -> bool {
        (1..MISSES_TO_CUT).contains(&self.misses)
    }
}

impl Pairs {
    pub fn new(orders: mpsc::UnboundedSender<Order>) -> Self {
        Self { known: BTreeMap::new(), probes: BTreeMap::new(), orders, repaid_at: Duration::ZERO }
    }

    pub fn is_open(&self, pair: Pair) -> Option<bool> {
        self.known.get(&pair)?.is_open
    }

    /// For a dial: finds out, unless that is known or under way. `link` leads to the server's router.
    pub fn ask(&mut self, facts: &Facts, pair: Pair, link: &Link) {
        let is_new =
            self.note(facts, pair, facts.now + FIRST_WATCH).is_some_and(|known| known.is_open.is_none());
        if is_new && !self.probes.values().any(|probe| probe.pair == pair && probe.is_for_dial) {
            self.begin(facts, pair, Some(link).filter(|_| facts.snapshot.is_addon), true);
        }
    }

    /// Takes the pairs that have a grant or a connection, and keeps a session with each of their nodes.
    pub fn follow(&mut self, facts: &Facts, sessions: &mut Sessions, used: impl Iterator<Item = Pair>) {
        for pair in used {
            self.note(facts, pair, facts.now).into_iter().for_each(|known| known.is_followed = true);
        }
        self.known.retain(|_, known| facts.now < known.used + UNUSED);
        for (node, ends) in BTreeSet::from_iter(self.known.values().map(|known| &known.node)) {
            sessions.keep(node, *ends, facts.now);
        }
    }

    /// For a dial that the peer has refused. A pair that has had a grant or a connection stays.
    pub fn withdraw(&mut self, pair: Pair) {
        if self.known.get(&pair).is_some_and(|known| !known.is_followed) {
            self.forget(|other| other == pair);
        }
    }

    /// For a ticket that was withdrawn. In add-on mode only the probes can end its connections, so they go on.
    pub fn start_over(&mut self, facts: &Facts, pair: Pair) {
        match self.known.get_mut(&pair).filter(|_| facts.snapshot.is_addon) {
            Some(known) => (known.is_open, known.is_followed) = (None, true),
            None => self.forget(|other| other == pair),
        }
    }

    /// Forgets the pairs whose server's address is now on another node.
    pub fn reconcile(&mut self, facts: &Facts) {
        let has_moved = |server: SocketAddr, known: &Known| {
            facts.snapshot.view.addresses.get(&server.ip()).is_some_and(|node| **node != known.node.0)
        };
        self.known.retain(|(_, server), known| !has_moved(*server, known));
    }

    pub fn forget(&mut self, is_over: impl Fn(Pair) -> bool) {
        self.known.retain(|pair, _| !is_over(*pair));
        self.probes.retain(|_, probe| !is_over(probe.pair));
    }

    /// Something has changed on that node, or else on this one.
    pub fn doubt(&mut self, node: Option<&str>, now: Duration) {
        let doubted = self.known.values_mut().filter(|known| node.is_none_or(|node| node == known.node.0));
        // A run of misses keeps its pace, or a brief loss could cut connections.
        doubted.filter(|it| !it.is_suspect()).for_each(|it| it.due = it.due.min(now));
    }

    /// Begins the probes that are due, the most urgent first.
    pub fn tick(&mut self, facts: &Facts, sessions: &mut Sessions) {
        for (_, probe) in self.probes.extract_if(.., |_, probe| facts.now > probe.began + SILENCE) {
            if let Some(known) = self.known.get_mut(&probe.pair) {
                // A dial can still find out by itself.
                (known.misses, known.is_open) = (0, known.is_open.filter(|is_open| *is_open));
                known.due = known.due.min(facts.now + AFTER_MISS);
            }
        }
        let busy = BTreeSet::from_iter(self.probes.values().map(|probe| probe.pair));
        let due = self.known.iter().filter(|(pair, known)| known.due <= facts.now && !busy.contains(pair));
        let due = BTreeSet::from_iter(due.map(|(pair, it)| (!it.is_suspect(), it.due, *pair)));
        for (is_routine, _, pair) in due.into_iter().take(MAX_WATCHED.saturating_sub(busy.len())) {
            if is_routine {
                if self.repaid_at > facts.now + SPACING * BURST {
                    break;
                }
                self.repaid_at = self.repaid_at.max(facts.now) + SPACING;
            }
            self.ask_witness(facts, sessions, pair);
        }
    }

    pub fn watching(&mut self, facts: &Facts, lease: u64, serial: u64) {
        if self.probes.get(&serial).is_some_and(|probe| probe.witness == Some(lease)) {
            self.send(facts, serial);
        }
    }

    pub fn watched(&mut self, lease: u64, serial: u64, sequence: Option<u32>) -> Option<(Pair, Verdict)> {
        let probe = self.probes.get_mut(&serial).filter(|probe| probe.witness == Some(lease))?;
        probe.arrived = Some(sequence == Some(probe.syn.sequence));
        self.settle(serial)
    }

    pub fn answered(&mut self, serial: u64, answer: Answer) -> Option<(Pair, Verdict)> {
        self.probes.get_mut(&serial)?.answer = Some(answer);
        self.settle(serial)
    }

    fn settle(&mut self, serial: u64) -> Option<(Pair, Verdict)> {
        let Probe { pair, began, is_for_dial, witness, answer, arrived, .. } = *self.probes.get(&serial)?;
        let (passed, is_miss) = match (answer?, witness.map(|_| arrived)) {
            (Answer::Silence, _) if is_for_dial => (false, false),
            (_, Some(None)) => return None,
            (answer, None) => (answer == Answer::Accepted, false),
            (Answer::Silence, _) | (Answer::Reset, Some(Some(false))) => (false, true),
            // If another has answered in the server's place, only new connections are diverted.
            (_, Some(Some(arrived))) => (arrived, false),
        };
        self.probes.remove(&serial);
        let known = self.known.get_mut(&pair)?;
        let was_open = known.is_open.replace(passed) == Some(true);
        if !is_for_dial {
            known.misses = if is_miss { known.misses.saturating_add(1) } else { 0 };
        }
        let is_urgent = is_for_dial || known.is_suspect();
        match (passed, is_urgent) {
            (true, _) => return (!was_open).then_some((pair, Verdict::Opened)),
            (false, true) => known.due = began + AFTER_MISS,
            (false, false) => known.due = known.due.min(began + WHILE_BLOCKED),
        }
        Some((pair, if known.misses >= MISSES_TO_CUT { Verdict::Cut } else { Verdict::Blocked }))
    }

    /// `due` is for a pair that is new.
    fn note(&mut self, facts: &Facts, pair: Pair, due: Duration) -> Option<&mut Known> {
        let known = match self.known.entry(pair) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let (node, _) = facts.snapshot.locate(pair.1.ip())?;
                let node = (node.into(), rules::lane_ends(&facts.snapshot, node)?);
                place.insert(Known {
                    node,
                    is_open: None,
                    is_followed: false,
                    misses: 0,
                    due,
                    used: facts.now,
                })
            }
        };
        known.used = facts.now;
        Some(known)
    }

    fn ask_witness(&mut self, facts: &Facts, sessions: &mut Sessions, pair: Pair) -> Option<()> {
        let known = self.known.get_mut(&pair)?;
        known.due = facts.now + INTERVAL;
        // Without WireGuard both paths are lost, while the routers still talk. That is a partition, and no filter.
        let (node, ends) = &known.node;
        if known.is_suspect()
            && facts.snapshot.encrypts_to(node)
            && sessions.for_dial(node, *ends, facts.now).is_err()
        {
            known.misses = 0;
        }
        let link = sessions.keep(&known.node.0, known.node.1, facts.now).link.clone();
        self.begin(facts, pair, Some(&link), false)
    }

    fn begin(
        &mut self,
        facts: &Facts,
        pair @ (id, server): Pair,
        witness: Option<&Link>,
        is_for_dial: bool,
    ) -> Option<()> {
        let (source, serial) =
            (facts.snapshot.sandboxes.get(&id)?.address(Family::of(server.ip()))?, random_id());
        let client = SocketAddr::new(source.0, FIRST_PORT + serial as u16 % (u16::MAX - FIRST_PORT));
        let (syn, lease) =
            (Syn { client, server, sequence: random_id() as u32 }, witness.map(|link| link.lease));
        let probe =
            Probe { pair, syn, began: facts.now, is_for_dial, witness: lease, answer: None, arrived: None };
        self.probes.insert(serial, probe);
        match witness {
            None => self.send(facts, serial),
            Some(link) => link.send(request::Kind::Watch(Watch {
                serial,
                client_address: address::encode(client.ip()),
                client_port: client.port().into(),
                server_address: address::encode(server.ip()),
                server_port: server.port().into(),
            })),
        }
        Some(())
    }

    /// What a witness would see, by serial.
    #[cfg(test)]
    pub fn sequences(&self) -> impl Iterator<Item = (u64, u32)> {
        self.probes.iter().map(|(serial, probe)| (*serial, probe.syn.sequence))
    }

    fn send(&self, facts: &Facts, serial: u64) {
        let Probe { pair: (id, _), syn, is_for_dial, .. } = self.probes[&serial];
        let patience = if is_for_dial { DIAL_PATIENCE } else { PATIENCE };
        if let (Some(sandbox), Some(pod)) = (facts.snapshot.sandboxes.get(&id), facts.pods.get(&id)) {
            let (sandbox, is_redirected) = (sandbox.clone(), pod.is_redirected);
            let _ = self.orders.send(Order { serial, sandbox, syn, patience, is_redirected });
        }
    }
}
