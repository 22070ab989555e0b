//! The client's side of a dial: judging egress, asking each backend's router, and making the grant.

pub mod grants;
pub mod hints;
pub mod pairs;
pub mod sessions;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hostlane_api::address;
use hostlane_api::peer::{Admit, Refused, notice, request};
use hostlane_ebpf::guard::Guard;
use hostlane_model::policy::{Attempt, Direction};
use hostlane_model::reason::Reason;
use hostlane_model::report::Path;
use hostlane_model::sandbox::SandboxId;
use tokio::sync::{mpsc, oneshot};

use self::grants::{Dialed, Grants, HeldTicket, Link};
use self::hints::HintsFile;
use self::pairs::{Pair, Pairs, Verdict};
use self::sessions::{Health, Opened, Session, Sessions};
use super::rules::{self, Facts, Plan};
use super::syn::Answer;
use crate::enforce::lane_sockets::Cause;
use crate::flows::Flows;

/// Further probes that must fail before waiting connects are ended. Just after an outage, one can be lost by chance.
const MISSES_BEFORE_ABORT: u8 = 3;
/// Shorter than the shim's own timeout, so that the answer is posted before it gives up.
const DIAL_TIMEOUT: Duration = Duration::from_millis(200);
/// A request's serial is its dial's number, and then this many bits for the backend.
const BACKEND_BITS: u32 = 16;

pub struct Client {
    pub grants: Grants,
    pub sessions: Sessions,
    pub pairs: Pairs,
    pub hints: BTreeMap<SandboxId, HintsFile>,
    /// Those that wait for peers, oldest first.
    dials: BTreeMap<u64, Dial>,
    dials_begun: u64,
    flows: Flows,
    revoker: mpsc::UnboundedSender<Cause>,
}

struct Dial {
    dialed: Dialed,
    plan: Plan,
    began: Duration,
    /// By backend.
    asked: Vec<(Arc<Link>, Option<HeldTicket>)>,
    waiters: Vec<oneshot::Sender<bool>>,
}

impl Client {
    pub fn new(
        guard: &Arc<Guard>,
        opened: mpsc::UnboundedSender<Opened>,
        pairs: Pairs,
        flows: Flows,
        revoker: mpsc::UnboundedSender<Cause>,
    ) -> Self {
        let (grants, sessions) = (Grants::new(guard.clone()), Sessions::new(guard.clone(), opened));
        Self {
            grants,
            sessions,
            pairs,
            hints: BTreeMap::new(),
            dials: BTreeMap::new(),
            dials_begun: 0,
            flows,
            revoker,
        }
    }

    /// Makes a grant or refuses. The answer also goes into the pod's hints.
    pub fn dial(&mut self, facts: &Facts, dialed: Dialed, waiter: oneshot::Sender<bool>) {
        if let Some(dial) = self.dials.values_mut().find(|dial| dial.dialed == dialed) {
            return dial.waiters.push(waiter);
        }
        // A pod that ignores its hints must not cost the peers more than one that heeds them.
        if self.hints.get(&dialed.0).is_some_and(|hints| hints.refuses(dialed.1, facts.now)) {
            return drop(waiter);
        }
        match self.ask_peers(facts, dialed) {
            Ok(Some(dial)) => {
                drop(self.dials.insert(self.dials_begun, Dial { waiters: vec![waiter], ..dial }))
            }
            outcome => self.answer(facts, dialed, outcome.map(drop), facts.now, vec![waiter]),
        }
    }

    pub fn plan(&self, facts: &Facts, dialed: Dialed) -> Result<Plan, Reason> {
        let plan = rules::plan(facts, dialed.0, dialed.1)?;
        if self.grants.cooldowns.contains_key(&dialed) { Err(Reason::ShortConnections) } else { Ok(plan) }
    }

    /// `None` if the grant exists.
    fn ask_peers(&mut self, facts: &Facts, dialed: Dialed) -> Result<Option<Dial>, Reason> {
        let (plan, (sandbox, _)) = (self.plan(facts, dialed)?, rules::eligible(facts, dialed.0)?);
        if let Some((backend, _)) = plan.backends.iter().find(|(_, allowed)| !allowed) {
            // If only some are denied, kube-proxy may well pick another.
            if plan.backends.iter().all(|(_, allowed)| !allowed) && !facts.snapshot.is_addon {
                let attempt = Attempt::tcp(Direction::Egress, backend.ip(), backend.port());
                self.flows.denied(Path::Lane, sandbox.clone(), attempt, 0, None);
            }
            return Err(Reason::Denied);
        }
        let is_leased =
            |held: &HeldTicket| self.sessions.of(&held.link).is_some_and(|it| it.is_leased(facts.now));
        if self.grants.get(&dialed).is_some_and(|grant| grant.tickets.iter().all(is_leased)) {
            return Ok(None);
        }
        let link = |(backend, _): &(SocketAddr, bool)| {
            let (node, ends) = rules::route(facts, *backend)?;
            Ok((self.sessions.for_dial(node, ends, facts.now)?, None))
        };
        let asked: Vec<_> = plan.backends.iter().map(link).collect::<Result<_, Reason>>()?;
        self.dials_begun += 1;
        for (serial, ((link, _), (backend, _))) in
            (self.dials_begun << BACKEND_BITS..).zip(asked.iter().zip(&plan.backends))
        {
            link.send(request::Kind::Admit(Admit {
                serial,
                client_address: address::encode(plan.source.0),
                client_name: sandbox.pod.as_ref().map(ToString::to_string).unwrap_or_default(),
                server_address: address::encode(backend.ip()),
                server_port: backend.port().into(),
            }));
            // Beside the request, unless many may be refused, or the server may be a pod that is to be left alone.
            if plan.backends.len() == 1 && !facts.snapshot.is_addon {
                self.pairs.ask(facts, (dialed.0, *backend), link);
            }
        }
        Ok(Some(Dial { dialed, plan, began: facts.now, asked, waiters: Vec::new() }))
    }

    pub fn hear(&mut self, facts: &Facts, link: &Link, notice: notice::Kind) {
        let Some(link) = self.sessions.of(link).map(|session| session.link.clone()) else { return };
        // A peer answers only for what it was asked.
        let index = |serial: u64| (serial % (1 << BACKEND_BITS)) as usize;
        let asks_it =
            |dial: &Dial, serial| dial.asked.get(index(serial)).is_some_and(|(it, _)| it.lease == link.lease);
        match notice {
            notice::Kind::Admitted(admitted) => {
                let (serial, ticket, lane_port) =
                    (admitted.serial, admitted.ticket, admitted.lane_port as u16);
                let held = HeldTicket { link: link.clone(), ticket, lane_port, unused: true };
                if let Some(dial) =
                    self.dials.get_mut(&(serial >> BACKEND_BITS)).filter(|it| asks_it(it, serial))
                {
                    dial.asked[index(serial)].1 = Some(held);
                    let pair = (dial.dialed.0, dial.plan.backends[index(serial)].0);
                    self.pairs.ask(facts, pair, &link);
                    match self.pairs.is_open(pair) {
                        Some(false) => self.judge(facts, Some((pair, Verdict::Blocked))),
                        _ => self.complete_dials(facts),
                    }
                }
            }
            // Only kube-proxy can give a backend that is off the lane its share, so one refusal decides.
            notice::Kind::Refused(Refused { serial, reason }) => {
                if let Some(dial) = self.dials.get(&(serial >> BACKEND_BITS)).filter(|it| asks_it(it, serial))
                {
                    // A probe of what has been refused says nothing of filters.
                    self.pairs.withdraw((dial.dialed.0, dial.plan.backends[index(serial)].0));
                    self.refuse(facts, Reason::from_label(&reason), |number, _| {
                        number == serial >> BACKEND_BITS
                    });
                }
            }
            notice::Kind::Withdraw(withdraw) => {
                let is_it =
                    |held: &HeldTicket| (held.link.lease, held.ticket) == (link.lease, withdraw.ticket);
                let mut withdrawn = None;
                self.grants.retain(|(id, _), grant| {
                    let index = grant.tickets.iter().position(is_it);
                    index.inspect(|index| withdrawn = Some((*id, grant.plan.backends[*index].0))).is_none()
                });
                withdrawn.into_iter().for_each(|pair| self.pairs.start_over(facts, pair));
                self.refuse(facts, Reason::NodeNotReady, |_, it| {
                    it.asked.iter().flat_map(|it| &it.1).any(is_it)
                });
                if withdraw.forbidden {
                    let _ = self.revoker.send(Cause::Ticket(link.ends.1, withdraw.ticket));
                }
            }
            notice::Kind::Retry(_) => self.forget_refusals(|_| true),
            notice::Kind::Watching(watching) => self.pairs.watching(facts, link.lease, watching.serial),
            notice::Kind::Watched(watched) => {
                let verdict = self.pairs.watched(link.lease, watched.serial, watched.sequence);
                self.judge(facts, verdict);
            }
            notice::Kind::Recheck(_) => self.pairs.doubt(Some(&link.node), facts.now),
            notice::Kind::Welcome(_) | notice::Kind::Renewed(_) => {}
        }
    }

    /// A probe over the pod network has had its answer.
    pub fn probed(&mut self, facts: &Facts, serial: u64, answer: Answer) {
        let verdict = self.pairs.answered(serial, answer);
        self.judge(facts, verdict);
    }

    fn judge(&mut self, facts: &Facts, verdict: Option<(Pair, Verdict)>) {
        let Some(((id, server), verdict)) = verdict else { return };
        if verdict == Verdict::Opened {
            // Unless a dial has just asked, the pair was blocked and the pod may have been told so.
            if !self.dials.values().any(|dial| dial.dialed.0 == id) {
                self.hints.get_mut(&id).into_iter().for_each(|hints| hints.forget_refusals(|_| true));
            }
            return self.complete_dials(facts);
        }
        let index_in =
            |own: SandboxId, plan: &Plan| plan.backends.iter().position(|it| (own, it.0) == (id, server));
        self.grants.retain(|(own, _), grant| index_in(*own, &grant.plan).is_none());
        // Until the peer has admitted it, the peer may have a better reason.
        let is_admitted =
            |dial: &Dial| index_in(dial.dialed.0, &dial.plan).is_some_and(|it| dial.asked[it].1.is_some());
        self.refuse(facts, Reason::Filtered, |_, dial| is_admitted(dial));
        if verdict == Verdict::Cut {
            let _ = self.revoker.send(Cause::Filtered(id, server));
        }
    }

    /// The peer has answered a renewal that began at `began`, and its lane ports were probed.
    pub fn renewed(&mut self, facts: &Facts, link: &Link, began: Duration, probe: Result<(), String>) {
        let (Some(session), node) = (self.sessions.of(link), &link.node) else { return };
        match probe {
            Ok(()) => {
                if let Some(Health::Failed(_)) = self.sessions.extend(link, began) {
                    tracing::info!(node, "the lane to the node is back");
                    self.forget_refusals(|_| true);
                }
                self.complete_dials(facts);
            }
            // One lost packet is no verdict.
            Err(_) if session.is_leased(facts.now) => {}
            Err(_) if session.failure() == Some(Reason::ProbeFailed) => {
                session.misses = session.misses.saturating_add(1);
                if session.misses == MISSES_BEFORE_ABORT {
                    let _ = self.revoker.send(Cause::Unreachable(link.ends.1));
                }
            }
            Err(cause) => {
                tracing::warn!(node, "the node's lane ports failed a probe, so the overlay is used: {cause}");
                session.misses = 0;
                self.fail(facts, link, Reason::ProbeFailed);
            }
        }
    }

    pub fn fail(&mut self, facts: &Facts, link: &Link, reason: Reason) {
        self.sessions.fail(link, reason);
        self.grants.retain(|_, grant| grant.tickets.iter().all(|held| held.link.lease != link.lease));
        self.refuse(facts, reason, |_, dial| dial.asked.iter().any(|(asked, _)| asked.lease == link.lease));
    }

    /// Takes back every grant that would not be made now, and leaves nodes that have gone or moved.
    pub fn reconcile(&mut self, facts: &Facts) {
        self.grants.retain(|&(id, to), grant| rules::plan(facts, id, to).as_ref() == Ok(&grant.plan));
        let is_barred = |held: &HeldTicket| facts.uplinks.get(&held.link.ends.1) != Some(&None);
        self.grants.retain(|_, grant| !grant.tickets.iter().any(is_barred));
        self.pairs.forget(|(id, server)| {
            let attempt = Attempt::tcp(Direction::Egress, server.ip(), server.port());
            facts.snapshot.sandboxes.get(&id).is_none_or(|it| facts.snapshot.forbids(it, attempt))
        });
        self.pairs.reconcile(facts);
        let has_moved =
            |node: &String, it: &mut Session| rules::lane_ends(&facts.snapshot, node) != Some(it.link.ends);
        for (_, session) in Vec::from_iter(self.sessions.by_node.extract_if(.., has_moved)) {
            self.fail(facts, &session.link, Reason::PeerUnreachable);
        }
    }

    pub fn forget_refusals(&mut self, is_outdated: impl Fn(SocketAddr) -> bool) {
        self.hints.values_mut().for_each(|hints| hints.forget_refusals(&is_outdated));
    }

    /// When the oldest dial has waited long enough.
    pub fn deadline(&self) -> Option<Duration> {
        self.dials.values().next().map(|dial| dial.began + DIAL_TIMEOUT)
    }

    pub fn give_up_late_dials(&mut self, facts: &Facts) {
        let is_late = |dial: &Dial| facts.now >= dial.began + DIAL_TIMEOUT;
        for (link, _) in self.dials.values().take_while(|dial| is_late(dial)).flat_map(|dial| &dial.asked) {
            // Spares further dials the same wait, until a lease proves the peer well.
            if let Some(session) = self.sessions.of(link).filter(|it| it.health == Health::Untested) {
                session.health = Health::Failed(Reason::PeerUnreachable);
            }
        }
        self.refuse(facts, Reason::PeerUnreachable, |_, dial| is_late(dial));
    }

    fn complete_dials(&mut self, facts: &Facts) {
        let mut is_ready = |(link, held): &(Arc<Link>, Option<HeldTicket>)| {
            held.is_some() && self.sessions.of(link).is_some_and(|session| session.is_leased(facts.now))
        };
        let passes = |dial: &Dial| {
            dial.plan.backends.iter().all(|it| self.pairs.is_open((dial.dialed.0, it.0)) == Some(true))
        };
        let ready = Vec::from_iter(
            self.dials.extract_if(.., |_, dial| dial.asked.iter().all(&mut is_ready) && passes(dial)),
        );
        for (_, Dial { dialed, plan, began, asked, waiters }) in ready {
            // Judged again, so that a late "yes" cannot restore what a change has removed.
            let outcome = match self.plan(facts, dialed) {
                Ok(current) if current == plan => self.grants.make(
                    dialed,
                    plan,
                    asked.into_iter().flat_map(|(_, held)| held).collect(),
                    facts.now,
                ),
                other => other.and(Err(Reason::NodeNotReady)),
            };
            self.answer(facts, dialed, outcome, began, waiters);
        }
    }

    fn refuse(&mut self, facts: &Facts, reason: Reason, applies: impl Fn(u64, &Dial) -> bool) {
        for (_, dial) in Vec::from_iter(self.dials.extract_if(.., |number, dial| applies(*number, dial))) {
            self.answer(facts, dial.dialed, Err(reason), dial.began, dial.waiters);
        }
    }

    fn answer(
        &mut self,
        facts: &Facts,
        dialed: Dialed,
        outcome: Result<(), Reason>,
        began: Duration,
        waiters: Vec<oneshot::Sender<bool>>,
    ) {
        self.flows.dialed(dialed, outcome.err(), facts.now - began);
        if let Some(hints) = self.hints.get_mut(&dialed.0) {
            hints.post(dialed.1, outcome.err().map(|reason| facts.now + rules::shelf_life(reason)));
        }
        waiters.into_iter().for_each(|waiter| _ = waiter.send(outcome.is_ok()));
    }
}
