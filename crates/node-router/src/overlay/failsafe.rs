//! Cuts pods off while the firewall's table is missing, as after `nft flush ruleset`.
//!
//! It takes no process: a filter on each side of a pod's veth stops whatever the table has not seen.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use hostlane_kernel::failsafe::Filters;
use nix::net::if_::if_nametoindex;

use super::sysctl;
use super::tc::{Hook, Tc};

#[derive(Default)]
pub struct Failsafe {
    filters: Option<Filters>,
    /// The links that are known to have them.
    guarded: HashSet<u32>,
}

impl Failsafe {
    /// Only once the table is in place, since its rules are what lets packets through.
    pub fn reconcile(&mut self, links: HashMap<u32, String>) -> Result<()> {
        self.guarded.retain(|link| links.contains_key(link));
        let filters = match &mut self.filters {
            Some(filters) => filters,
            none => none.insert(Filters::load().context("loading its eBPF filters")?),
        };
        let (tc, mut outcome) = (Tc::open()?, Ok(()));
        for (link, name) in links {
            if self.guarded.contains(&link) {
                continue;
            }
            let hooks = [(Hook::Ingress, &filters.from_pod), (Hook::Egress, &filters.to_pod)];
            let attached =
                hooks.into_iter().try_for_each(|(hook, filter)| tc.attach_first(link, hook, filter));
            let attached = attached.context("attaching its filters to a pod's link");
            match attached.and_then(|()| sysctl::drop_unicast_in_broadcast(&name)) {
                Ok(()) => _ = self.guarded.insert(link),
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
