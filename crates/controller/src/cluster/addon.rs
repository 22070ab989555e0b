//! What routers need only in add-on mode: where each pod address lives, and when the base's policy may change.

use std::collections::BTreeSet;
use std::mem::take;
use std::net::IpAddr;

use hostlane_model::view::Change;

use super::Cluster;

#[derive(Debug, Default)]
pub(super) struct Addon {
    pub moved: BTreeSet<IpAddr>,
    revision: u64,
    is_doubted: bool,
}

impl Cluster {
    pub fn into_addon(self) -> Self {
        Self { addon: Some(Addon::default()), ..self }
    }

    /// Has every router probe the base again.
    pub fn doubt_base(&mut self) {
        self.addon.iter_mut().for_each(|addon| addon.is_doubted = true);
    }

    pub(super) fn addon_contents(&self) -> Vec<Change> {
        let Some(addon) = &self.addon else { return Vec::new() };
        let addresses = self.pods.addresses().map(|address| self.address_change(address));
        addresses.chain([Change::BaseRevision(addon.revision)]).collect()
    }

    pub(super) fn take_addon_news(&mut self) -> Vec<Change> {
        let Some(addon) = &mut self.addon else { return Vec::new() };
        let revision = take(&mut addon.is_doubted).then(|| {
            addon.revision += 1;
            Change::BaseRevision(addon.revision)
        });
        take(&mut addon.moved)
            .into_iter()
            .map(|address| self.address_change(address))
            .chain(revision)
            .collect()
    }

    fn address_change(&self, address: IpAddr) -> Change {
        Change::Address(address, self.pods.node_at(address).map(Into::into))
    }
}
