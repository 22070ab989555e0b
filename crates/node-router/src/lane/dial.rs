//! The client's side of a dial: judging egress, asking each backend's router, and making the grant.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures::future::join_all;
use hostlane_model::address::Family;
use hostlane_model::policy::Direction;
use hostlane_model::reason::Reason;
use hostlane_model::sandbox::{Sandbox, SandboxId};
use tokio::time::timeout;

use super::admission::tcp_attempt;
use super::grants::{Dialed, Plan};
use super::session::{DIAL_PATIENCE, Health, Permit, Session};
use super::{Lane, Ledger};
use crate::audit::Path;
use crate::state::State;

impl Lane {
    /// Makes a grant or says why not, and posts the answer on the pod's board.
    pub async fn dial(self: &Arc<Self>, id: SandboxId, destination: SocketAddr) -> Result<(), Reason> {
        let started = Instant::now();
        let turn = self.ledger.lock().turn_to_dial((id, destination))?;
        let _turn = turn.lock().await;
        let epoch = self.ledger.lock().epoch;
        let outcome = self.make_grant((id, destination), epoch).await;
        self.counters.note_dial(outcome, started.elapsed());

        let ledger = &mut *self.ledger.lock();
        if let Some(pod) = ledger.pods.get_mut(&id) {
            match outcome {
                Ok(()) => pod.board.post_grant(destination),
                Err(reason) if epoch == ledger.epoch => {
                    pod.board.post_refusal(destination, shelf_life(reason))
                }
                Err(_) => {}
            }
        }
        outcome
    }

    async fn make_grant(self: &Arc<Self>, dialed: Dialed, epoch: u64) -> Result<(), Reason> {
        let (plan, sandbox, sessions) = {
            let state = self.state.read();
            let ledger = &mut *self.ledger.lock();
            let sandbox = ledger.eligible(&state, dialed.0)?.sandbox.clone();
            let plan = plan(&state, &sandbox, dialed.1)?;
            if ledger.grants.is_resting(&dialed) {
                return Err(Reason::ShortConnections);
            }
            let is_live = |permit: &Permit| permit.session.is_leased();
            if ledger
                .grants
                .get(&dialed)
                .is_some_and(|grant| grant.plan == plan && grant.permits().all(is_live))
            {
                return Ok(());
            }
            let session = |&(backend, allowed): &(SocketAddr, bool)| match allowed {
                true => self.session_for(&state, ledger, backend),
                false => {
                    let attempt = tcp_attempt(Direction::Egress, backend.ip(), backend.port());
                    self.audit.denied(Path::Lane, sandbox.clone(), attempt, None);
                    Err(Reason::Denied)
                }
            };
            let sessions: Vec<_> = plan.backends.iter().map(session).collect();
            (plan, sandbox, sessions)
        };

        let name = sandbox.pod.as_ref().map(ToString::to_string).unwrap_or_default();
        let ask = async |(session, (backend, _)): (Result<Arc<Session>, Reason>, (SocketAddr, bool))| {
            session?.ask(plan.source.0, name.clone(), backend).await
        };
        let answers = join_all(sessions.into_iter().zip(plan.backends.clone()).map(ask)).await;
        let first_refusal = answers.iter().find_map(|answer| answer.as_ref().err().copied());
        match first_refusal {
            Some(reason) if answers.iter().all(Result::is_err) => return Err(reason),
            Some(_) => self.steer(dialed.1, &plan).await?,
            None => {}
        }

        let state = self.state.read();
        let ledger = &mut *self.ledger.lock();
        ledger.eligible(&state, dialed.0)?;
        let stands = |permit: &Permit| permit.stands() && permit.session.is_leased();
        let outdated = first_refusal.is_some() && epoch != ledger.epoch;
        if outdated
            || self::plan(&state, &sandbox, dialed.1)? != plan
            || !answers.iter().flatten().all(stands)
        {
            // Something changed on the way. This connection takes the overlay, and the next asks again.
            ledger.epoch = ledger.epoch.max(epoch + 1);
            return Err(first_refusal.unwrap_or(Reason::PeerUnreachable));
        }
        ledger.grants.make(dialed, plan, answers.into_iter().map(Result::ok).collect())
    }

    fn session_for(
        self: &Arc<Self>,
        state: &State,
        ledger: &mut Ledger,
        backend: SocketAddr,
    ) -> Result<Arc<Session>, Reason> {
        let (name, node) = state.view.node_of(backend.ip()).ok_or(Reason::NotAPod)?;
        let ends = state.own_node().and_then(|own| own.lane_to(node));
        let ends = ends
            .filter(|(own, _)| backend.is_ipv6() || own.family() == Family::V4)
            .ok_or(Reason::AddressFamily)?;
        let open = || Session::open(self.clone(), name.into(), ends, Health::Untested);
        Ok(ledger.sessions.entry(name.into()).or_insert_with(open).clone())
    }

    /// Has the overlay send a connection to whichever of the Service's backends the guard picked.
    async fn steer(&self, service: SocketAddr, plan: &Plan) -> Result<(), Reason> {
        let backends: Vec<_> = plan.backends.iter().map(|(backend, _)| *backend).collect();
        {
            let mut state = self.state.write();
            if state.view.services.get(&service).is_none_or(|port| port.backends.as_ref() != Ok(&backends)) {
                return Err(Reason::ServiceFeature);
            }
            state.steered.insert(service, backends);
        }
        timeout(DIAL_PATIENCE, self.overlay.sync())
            .await
            .ok()
            .and_then(Result::ok)
            .ok_or(Reason::NodeNotReady)
    }

    /// Takes back every grant that would not be made now, and leaves nodes that have gone or moved.
    pub(super) fn recheck_grants(&self, state: &State, ledger: &mut Ledger) {
        ledger.grants.retain(|(id, destination), grant| {
            let pod = ledger.pods.get(id).filter(|pod| pod.published.is_some());
            pod.is_some_and(|pod| plan(state, &pod.sandbox, *destination).as_ref() == Ok(&grant.plan))
        });
        for (name, session) in &ledger.sessions {
            let ends =
                state.own_node().zip(state.view.nodes.get(name)).and_then(|(own, node)| own.lane_to(node));
            if ends != Some(session.ends) {
                session.close();
            }
        }
    }
}

impl Session {
    fn is_leased(&self) -> bool {
        matches!(self.health(), Health::LeasedUntil(end) if end > tokio::time::Instant::now())
    }
}

impl Ledger {
    /// A peer may now admit what it refused.
    pub(super) fn reconsider_refusals(&mut self) {
        self.forget_refusals();
        self.grants.retain(|_, grant| !grant.is_mixed());
    }

    fn turn_to_dial(&mut self, (id, destination): Dialed) -> Result<Arc<tokio::sync::Mutex<()>>, Reason> {
        let dialing = &mut self.pods.get_mut(&id).ok_or(Reason::NotInjected)?.dialing;
        dialing.retain(|_, turn| turn.strong_count() > 0);
        let turn = dialing.get(&destination).and_then(Weak::upgrade).unwrap_or_default();
        dialing.insert(destination, Arc::downgrade(&turn));
        Ok(turn)
    }
}

fn plan(state: &State, sandbox: &Sandbox, destination: SocketAddr) -> Result<Plan, Reason> {
    let source = sandbox.address(Family::of(destination.ip())).ok_or(Reason::AddressFamily)?;
    let backends = match state.view.services.get(&destination) {
        Some(service) => service.backends.as_deref().map_err(|reason| *reason)?,
        None => std::slice::from_ref(&destination),
    };
    if backends.is_empty() {
        return Err(Reason::NoEndpoints);
    }
    // kube-proxy shows a pod that reaches itself the node's address, which the lane would not.
    if backends.iter().any(|backend| backend.ip() == source.0) {
        return Err(Reason::OwnPod);
    }
    let judged = |backend: &SocketAddr| {
        (
            *backend,
            state.judge(sandbox, tcp_attempt(Direction::Egress, backend.ip(), backend.port())).allows(),
        )
    };
    Ok(Plan { source, backends: backends.iter().map(judged).collect() })
}

/// How long the shim may rely on a refusal, unless it is forgotten sooner because something changed.
fn shelf_life(reason: Reason) -> Duration {
    match reason {
        Reason::PeerUnreachable | Reason::NodeNotReady | Reason::Quota => Duration::ZERO,
        _ => Duration::from_secs(5),
    }
}
