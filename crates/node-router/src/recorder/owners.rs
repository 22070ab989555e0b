//! The pods' places in the flow table: the filters on their links, and how many flows each may add.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use hostlane_ebpf::flows::{CAPACITY, FlowTable, Losses};
use hostlane_model::flow::Party;
use hostlane_model::sandbox::Sandbox;
use nix::net::if_::if_nametoindex;

use crate::netlink::tc::{Hook, Place, Tc};
use crate::snapshot::Snapshot;

/// New flows a second, of one pod on one path; and of all that are busy, together.
const OWN_RATE: usize = 250;
const NODE_RATE: usize = 2000;
const MIN_RATE: usize = 10;
/// Flows in the table, of one pod on one path.
const MAX_HELD: usize = 4096;

/// One pod on one path.
pub struct Owner {
    pub sandbox: Arc<Sandbox>,
    pub party: Arc<Party>,
    pub is_lane: bool,
    /// At the last sweep.
    pub losses: Losses,
    pub held: usize,
    /// Since the last allowance.
    pub added: usize,
}

/// By the number that the table knows each by.
#[derive(Default)]
pub struct Owners(pub HashMap<u64, Owner>);

impl Owners {
    /// Takes in the pods that are new. One that fails is tried again the next time.
    pub fn admit(&mut self, table: &FlowTable, snapshot: &Snapshot) -> Result<()> {
        for (id, sandbox) in snapshot.sandboxes.iter() {
            let Some(party) = snapshot.party(sandbox) else { continue };
            // In add-on mode there is no such link.
            let link = if_nametoindex(&*id.link()).ok();
            for (number, is_lane) in link.map(|it| (it.into(), false)).into_iter().chain([(id.0, true)]) {
                if let Some(known) = self.0.get_mut(&number) {
                    // The controller may have told of it only since.
                    known.party =
                        if snapshot.pod_of(sandbox).is_some() { party.clone() } else { known.party.clone() };
                    known.sandbox = sandbox.clone();
                    continue;
                }
                table.losses.insert(&number, &Losses::default())?;
                table.allowances.insert(&number, &(OWN_RATE as i64))?;
                if !is_lane {
                    let tc = Tc::open()?;
                    for (hook, filter) in Hook::BOTH.into_iter().zip(&table.filters) {
                        tc.attach_direct(number as u32, hook, Place::Flows, filter)
                            .context("attaching a filter")?;
                    }
                }
                let (sandbox, party, losses) = (sandbox.clone(), party.clone(), Losses::default());
                self.0.insert(number, Owner { sandbox, party, is_lane, losses, held: 0, added: 0 });
            }
        }
        Ok(())
    }

    pub fn dismiss(&mut self, table: &FlowTable, snapshot: &Snapshot) {
        for (number, _) in self.0.extract_if(|_, it| !snapshot.holds(it.sandbox.id(), &it.sandbox)) {
            table.allowances.remove(&number);
            table.losses.remove(&number);
        }
    }

    /// Once a second.
    pub fn allow(&mut self, table: &FlowTable) {
        let busy = self.0.values().filter(|it| it.added >= MIN_RATE).count().max(1);
        let holding = self.0.values().filter(|it| it.held >= OWN_RATE).count();
        // One share more, for whoever comes next.
        let (rate, room) =
            ((NODE_RATE / busy).clamp(MIN_RATE, OWN_RATE), MAX_HELD.min(CAPACITY / (holding + 1)));
        for (number, owner) in &mut self.0 {
            owner.added = 0;
            let _ = table.allowances.insert(number, &(rate.min(room.saturating_sub(owner.held)) as i64));
        }
    }
}

/// For a router that records nothing, after one that did.
pub fn release(snapshot: &Snapshot) {
    let Ok(tc) = Tc::open() else { return };
    for link in snapshot.sandboxes.keys().flat_map(|id| if_nametoindex(&*id.link())) {
        Hook::BOTH.into_iter().for_each(|hook| drop(tc.detach(link, hook, Place::Flows)));
    }
}
