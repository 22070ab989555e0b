//! The nftables table `inet hostlane`. Every call blocks until the kernel has answered.

mod base;
mod encryption;
mod foreign;
mod marks;
mod policy;
mod ruleset;

use std::hash::RandomState;
use std::{io, mem};

use anyhow::{Context, Result};
use netlink_packet_netfilter::NetfilterProtoFamily::Inet;
use tracing::warn;

use self::ruleset::Ruleset;
use crate::config::Config;
use crate::netlink::nftables::{Batch, Nftables, TABLE};
use crate::netlink::watch::Changes;
use crate::snapshot::Snapshot;

/// Between one router and the next: see [`hand_over`].
const STANDBY_TABLE: &str = "hostlane-standby";

pub struct Firewall {
    nftables: Nftables,
    /// What the kernel is known to hold.
    applied: Option<Ruleset>,
    /// Names chains after their content. Its key is secret, so no policy can be made to collide with another.
    hasher: RandomState,
    /// Whether a change may have gone unannounced, so that the table's rules must be counted.
    pub(super) in_doubt: bool,
}

impl Firewall {
    pub fn open() -> io::Result<Self> {
        Ok(Self { nftables: Nftables::open()?, applied: None, hasher: RandomState::new(), in_doubt: false })
    }

    pub(super) fn note(&mut self, changes: Changes) {
        if changes.table_writers.iter().any(|writer| *writer != self.nftables.0.port) {
            self.forget();
        }
        self.in_doubt |= changes.overflowed;
    }

    /// Whether the kernel still holds what was last applied.
    pub(super) fn is_intact(&mut self) -> bool {
        // Of the sets, only the verdicts are counted: a pod that is missing there could send what it likes.
        let holds = |expected: &Ruleset| {
            self.nftables.count_rules().ok() == Some(expected.rule_count())
                && expected
                    .verdict_maps()
                    .all(|(name, it)| self.nftables.count_elements(name).ok() == Some(it.elements.len()))
        };
        if mem::take(&mut self.in_doubt) && !self.applied.as_ref().is_some_and(holds) {
            self.forget();
        }
        self.applied.is_some()
    }

    fn forget(&mut self) {
        if self.applied.take().is_some() {
            warn!("something else changed hostlane's nftables rules; restoring them");
        }
    }

    /// Enforces `snapshot` in one transaction, and says whether that may have forbidden a live connection.
    pub fn apply(&mut self, config: &Config, snapshot: &Snapshot) -> Result<bool> {
        let mut next = Ruleset::default();
        base::add_chains(&mut next, config);
        base::add_sets(&mut next, snapshot);
        encryption::add(&mut next, config, snapshot);
        marks::add(&mut next, snapshot);
        policy::add(&mut next, &self.hasher, snapshot);

        let previous = self.applied.take().filter(|present| {
            let updated = self.nftables.commit(&[next.write(present, Batch::new(Inet, TABLE))]);
            updated.inspect_err(|error| warn!(%error, "could not update the firewall; replacing it")).is_ok()
        });
        if previous.is_none() {
            let whole = next.write(&Ruleset::default(), Batch::without(TABLE).with_table());
            self.nftables.commit(&[whole, Batch::without(STANDBY_TABLE)]).context("writing the firewall")?;
        }
        let may_forbid = next.isolates() && previous.is_none_or(|it| next.may_forbid_more_than(&it));
        self.applied = Some(next);
        Ok(may_forbid)
    }

    pub(super) fn open_forward_chains(&mut self) -> Result<()> {
        foreign::reconcile(&mut self.nftables, true)
    }
}

/// For a router that is stopping. The next may be rolled back to a version whose table does not answer
/// the failsafe, which would cut every pod off. A router that knows this table replaces it with its own.
pub fn hand_over() -> Result<()> {
    let mut nftables = Nftables::open()?;
    // With the main table gone, pods must stay cut off.
    if nftables.count_rules()? > 0 {
        nftables.commit(&[
            base::standby().write(&Ruleset::default(), Batch::without(STANDBY_TABLE).with_table())
        ])?;
    }
    Ok(())
}

pub fn remove() -> Result<()> {
    let mut nftables = Nftables::open()?;
    let tables =
        nftables.commit(&[TABLE, STANDBY_TABLE].map(Batch::without)).context("removing the firewall");
    tables.and(foreign::reconcile(&mut nftables, false))
}
