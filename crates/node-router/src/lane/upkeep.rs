//! What the lane does by the clock: reviving the keeper, and giving up what is no longer used.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hostlane_kernel::control::{Answer, Command, Finding};
use tokio::time::MissedTickBehavior;

use super::{Lane, Ledger};
use crate::state::State;

const TICK: Duration = Duration::from_millis(250);
/// Expiry can wait this many ticks.
const SLOW_TICKS: u32 = 8;
const KEEPER_DOWN: &str = "the keeper is down";

impl Lane {
    pub(super) async fn keep_up(self: Arc<Self>) {
        let mut clock = tokio::time::interval(TICK);
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        for tick in (0..SLOW_TICKS).cycle() {
            clock.tick().await;
            let state = self.state.read();
            let ledger = &mut *self.ledger.lock();
            let heard = self.hear_keeper(ledger);
            if !ledger.keeper.is_connected() {
                self.revive_keeper(&state, ledger);
            }
            for door in ledger.doors.close_vacant(&mut ledger.keeper) {
                ledger.tickets.close_door(door);
            }
            if heard || self.a_server_is_at_quota(ledger) {
                self.recheck_tickets(&state, ledger);
            }
            if tick == 0 {
                ledger.keeper.drop_ended_filters();
                ledger.grants.expire();
                ledger.tickets.expire(Instant::now());
            }
        }
    }

    /// Whether that may have shut a door.
    fn hear_keeper(&self, ledger: &mut Ledger) -> bool {
        let Ok((Answer::Findings(findings), _)) = ledger.keeper.call(&Command::Findings, None) else {
            return false;
        };
        for finding in &findings {
            match finding {
                Finding::Relayed(seat) => ledger.withdraw_door(seat.lane_port()),
                Finding::Brief(seat) => ledger.doors.rest(seat.lane_port()),
            }
        }
        !findings.is_empty()
    }

    fn revive_keeper(&self, state: &State, ledger: &mut Ledger) {
        let revived = ledger.keeper.connect().and_then(|_| {
            for pod in ledger.pods.values() {
                // This fails for a pod that is being deleted, which is no reason to fail the others.
                ledger.keeper.tell(&self.serve_command(&pod.sandbox));
            }
            ledger.doors.hand_over(&mut ledger.keeper)
        });
        match revived {
            Ok(()) => drop(ledger.fault.take_if(|fault| fault.starts_with(KEEPER_DOWN))),
            Err(error) if ledger.fault.is_none() => {
                tracing::error!("{KEEPER_DOWN}, so new connections take the overlay: {error:#}");
                ledger.fault = Some(format!("{KEEPER_DOWN}: {error:#}"));
            }
            Err(_) => {}
        }
        self.publish_pods(state, ledger);
        self.recheck_tickets(state, ledger);
        ledger.tickets.invite_reconsideration();
    }

    /// The guard refuses a client at its quota by itself. A server's callers must be told.
    fn a_server_is_at_quota(&self, ledger: &Ledger) -> bool {
        ledger.tickets.any_held()
            && ledger
                .doors
                .iter()
                .filter_map(|door| ledger.pods.get(&door.sandbox))
                .any(|pod| self.is_at_quota(pod))
    }
}

impl Ledger {
    fn withdraw_door(&mut self, lane_port: u16) {
        let Some(door) = self.doors.withdraw(lane_port) else { return };
        let pod = self.pods.get(&door.sandbox).and_then(|pod| pod.sandbox.pod.as_ref());
        tracing::info!(
            pod = pod.map(ToString::to_string),
            listener = %door.place.bound,
            "a program without the shim accepts from this listener, so it leaves the lane"
        );
    }
}
