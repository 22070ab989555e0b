//! Enforcing NetworkPolicy: the overlay's firewall, and ending forbidden connections on both paths.

pub mod conntrack;
mod denials;
mod failsafe;
pub mod firewall;
pub mod lane_sockets;
pub mod revoker;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep_until};
use tracing::warn;

use self::failsafe::Failsafe;
use self::firewall::Firewall;
use self::revoker::Revoker;
use crate::config::Config;
use crate::flows::Flows;
use crate::netlink::watch::Subscription;
use crate::shortcut::Shortcut;
use crate::snapshot::{Snapshot, Snapshots};
use crate::tasks::Tasks;

pub const RETRY: Duration = Duration::from_secs(1);
/// For what the kernel does not announce, such as a changed sysctl or a deleted file.
pub const INSPECTION: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
pub struct Enforced {
    /// The last that the firewall took.
    pub snapshot: Arc<Snapshot>,
    /// The last that it was given, and why that failed.
    pub revision: u64,
    pub failure: Option<String>,
    /// Why some pod would not be cut off if the firewall were flushed.
    pub failsafe_fault: Option<String>,
}

/// Makes the overlay's firewall follow the snapshots.
pub fn start(
    config: Arc<Config>,
    snapshots: Snapshots,
    shortcut: Shortcut,
    flows: Flows,
    tasks: &Tasks,
) -> Result<watch::Receiver<Enforced>> {
    let (status, statuses) = watch::channel(Enforced::default());
    let changes = Subscription::to_rules().context("watching the node's nftables rules")?;
    let enforcer = Enforcer {
        config,
        firewall: Firewall::open().context("opening nftables")?,
        failsafe: Failsafe::default(),
        shortcut,
        revoker: Revoker::start(conntrack::OverlaySockets(flows.clone()), snapshots.clone(), tasks),
        enforced: Enforced::default(),
        suspects_other_tables: true,
    };
    tasks.spawn("denials", denials::report(snapshots.clone(), flows));
    tasks.spawn("firewall", enforcer.run(snapshots, changes, status));
    Ok(statuses)
}

struct Enforcer {
    config: Arc<Config>,
    firewall: Firewall,
    failsafe: Failsafe,
    shortcut: Shortcut,
    revoker: Revoker<()>,
    enforced: Enforced,
    suspects_other_tables: bool,
}

impl Enforcer {
    async fn run(
        mut self,
        mut snapshots: Snapshots,
        mut changes: Subscription,
        status: watch::Sender<Enforced>,
    ) {
        let mut due = Instant::now();
        loop {
            tokio::select! {
                Ok(()) = snapshots.changed() => {}
                changes = changes.next() => {
                    self.firewall.note(changes);
                    self.suspects_other_tables = true;
                }
                () = sleep_until(due) => {
                    self.failsafe.doubt();
                    (self.firewall.in_doubt, self.suspects_other_tables) = (true, true);
                    due = Instant::now() + INSPECTION;
                }
            }
            let snapshot = snapshots.borrow_and_update().clone();
            self.enforced.revision = snapshot.revision;
            self.enforced.failure =
                match snapshot.generation.map(|_| block_in_place(|| self.enforce(snapshot))) {
                    None => Some("the router has not heard from the controller yet".into()),
                    Some(Ok(())) => None,
                    Some(Err(error)) => {
                        warn!(error = format!("{error:#}"), "the firewall is not up to date");
                        due = due.min(Instant::now() + RETRY);
                        Some(format!("{error:#}"))
                    }
                };
            status.send_replace(self.enforced.clone());
        }
    }

    fn enforce(&mut self, snapshot: Arc<Snapshot>) -> Result<()> {
        if !self.firewall.is_intact() || snapshot.differs_beyond_services(&self.enforced.snapshot) {
            let may_forbid = self.firewall.apply(&self.config, &snapshot);
            let voided = self.shortcut.void();
            // Sockets can be destroyed even when the rules cannot be changed.
            if !matches!(may_forbid, Ok(false)) {
                self.revoker.wake(());
            }
            may_forbid.and(voided)?;
        }
        let fault = self.failsafe.reconcile(&snapshot).err().map(|error| format!("{error:#}"));
        if fault.is_some() && fault != self.enforced.failsafe_fault {
            warn!(cause = fault, "the failsafe is off, so pods are unfiltered if the firewall is flushed");
        }
        (self.enforced.snapshot, self.enforced.failsafe_fault) = (snapshot, fault);
        if std::mem::take(&mut self.suspects_other_tables) {
            self.firewall.open_forward_chains()?;
        }
        Ok(())
    }
}
