//! What the lane does by the clock: reviving the keeper, retrying pods, and giving up what is no longer used.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hostlane_kernel::control::{Answer, Command, Finding};
use tokio::time::MissedTickBehavior;

use super::{Lane, Ledger};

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
            let was_down = !ledger.keeper.is_connected();
            if was_down {
                ledger.revive_keeper();
            }
            let may_join = (was_down || tick == 0) && ledger.keeper.is_connected();
            let joined = may_join && self.retry_joins(&state, ledger);
            if joined || was_down {
                self.publish_pods(&state, ledger);
                self.recheck_tickets(&state, ledger);
                ledger.forget_refusals();
                ledger.tickets.invite_reconsideration();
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
    fn revive_keeper(&mut self) {
        self.pods.values_mut().for_each(|pod| pod.is_served = false);
        match self.keeper.connect() {
            Ok(_) => drop(self.fault.take_if(|fault| fault.starts_with(KEEPER_DOWN))),
            Err(error) if self.fault.is_none() => {
                tracing::error!("{KEEPER_DOWN}, so new connections take the overlay: {error:#}");
                self.fault = Some(format!("{KEEPER_DOWN}: {error:#}"));
            }
            Err(_) => {}
        }
    }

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
