//! Does for a program that bypasses libc what the shim would have done, with the same hints, grants, spares and doorbells.

mod accept;
mod connect;
mod lane;

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use hostlane_supervisor::{Calls, Outcome};

use self::accept::Listeners;
pub use self::lane::Lane;

/// Empty until the router has told the keeper about the pod.
pub type PodLane = Arc<OnceLock<Lane>>;

pub struct PodCalls {
    lane: PodLane,
    listeners: Listeners,
}

struct Trap<'a> {
    trap: &'a hostlane_supervisor::Trap<'a>,
    lane: &'a Lane,
}

impl PodCalls {
    pub fn new(lane: PodLane) -> Self {
        Self { lane, listeners: Listeners::default() }
    }
}

impl Calls for PodCalls {
    fn serve(&self, trap: &hostlane_supervisor::Trap) -> Option<Outcome> {
        let trap = Trap { trap, lane: self.lane.get().filter(|_| !trap.process.is_shimmed)? };
        match trap.call.number {
            libc::SYS_connect => connect::serve(&trap),
            libc::SYS_listen => self.listeners.listen(&trap),
            _ => self.listeners.accept(&trap),
        }
    }

    fn remembers(&self) -> bool {
        !self.listeners.is_empty()
    }

    fn forget(&self) {
        self.listeners.forget_closed();
    }
}

impl<'a> Deref for Trap<'a> {
    type Target = hostlane_supervisor::Trap<'a>;

    fn deref(&self) -> &Self::Target {
        self.trap
    }
}
