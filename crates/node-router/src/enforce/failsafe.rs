//! Cuts pods off while the firewall's table is missing, as after `nft flush ruleset`.
//!
//! It takes no process: a filter on each side of a pod's veth stops whatever the table has not seen.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use hostlane_ebpf::failsafe::Filters;
use hostlane_model::sandbox::{Sandbox, SandboxId};
use nix::net::if_::if_nametoindex;

use crate::netlink::tc::{Hook, Place, Tc};
use crate::snapshot::Snapshot;
use crate::sysctl;

#[derive(Default)]
pub struct Failsafe {
    filters: Option<Filters>,
    /// The sandboxes whose links are known to have them. One that is registered again may have a new link.
    guarded: HashMap<SandboxId, Arc<Sandbox>>,
}

impl Failsafe {
    /// Only once the table is in place, since its rules are what lets packets through.
    pub fn reconcile(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.guarded.retain(|id, known| snapshot.holds(*id, known));
        let filters = match &mut self.filters {
            Some(filters) => filters,
            none => none.insert(Filters::load().context("loading its eBPF filters")?),
        };
        let (tc, mut outcome) = (Tc::open()?, Ok(()));
        for (id, sandbox) in snapshot.sandboxes.iter() {
            let name = id.link();
            let Some(Ok(link)) = (!self.guarded.contains_key(id)).then(|| if_nametoindex(&*name)) else {
                continue;
            };
            let hooks = [(Hook::Ingress, &filters.from_pod), (Hook::Egress, &filters.to_pod)];
            let attached = hooks
                .into_iter()
                .try_for_each(|(hook, filter)| tc.attach_direct(link, hook, Place::Failsafe, filter));
            let attached = attached.context("attaching its filters to a pod's link");
            match attached.and_then(|()| sysctl::drop_unicast_in_broadcast(&name)) {
                Ok(()) => _ = self.guarded.insert(*id, sandbox.clone()),
                // A pod may be deleted at any moment.
                Err(_) if if_nametoindex(&*name).is_err() => {}
                Err(error) => outcome = Err(error),
            }
        }
        outcome
    }

    /// Has the next pass attach them again, in case something removed them.
    pub fn doubt(&mut self) {
        self.guarded.clear();
    }
}
