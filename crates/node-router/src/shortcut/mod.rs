//! The shortcut: tc filters that repeat, for a flow's next packets, what the node has just done to one of them.
//!
//! They learn everything from the slow path. The router only attaches them, and says when policy has changed.

mod leniency;
mod usage;

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use hostlane_ebpf::flows::FlowTable;
use hostlane_ebpf::shortcut::{Programs, Settings, Usage};
use hostlane_model::sandbox::SandboxId;
use hostlane_model::wiring::VNI;
use parking_lot::Mutex;

pub use self::usage::Flow;
use crate::config::Config;
use crate::netlink::Links;
use crate::netlink::tc::{Hook, Place, Tc};
use crate::shaping::Carriers;

#[derive(Clone, Default)]
pub struct Shortcut(Arc<Shared>);

#[derive(Default)]
struct Shared {
    flows: Option<Arc<FlowTable>>,
    programs: OnceLock<Programs>,
    settings: Mutex<Settings>,
    /// The links that are known to have the filters, or to be rid of them.
    settled: Mutex<HashMap<u32, bool>>,
    pods: Mutex<HashMap<u32, SandboxId>>,
    fault: Mutex<Option<String>>,
}

impl Shortcut {
    pub fn counting_in(flows: Option<Arc<FlowTable>>) -> Self {
        Self(Arc::new(Shared { flows, ..Shared::default() }))
    }

    /// Sends every flow back to the firewall. Call it after the rules have changed, and not before.
    pub fn void(&self) -> Result<()> {
        self.configure(|settings| settings.generation += 1)
    }

    /// Why some of the overlay's flows can only take the slow path.
    pub fn fault(&self) -> Option<String> {
        self.0.fault.lock().clone()
    }

    /// Has the next pass attach the filters again, in case something removed them.
    pub fn doubt(&self) {
        self.0.settled.lock().clear();
    }

    /// It blocks. A failure is only reported, since the overlay works without.
    pub fn reconcile(&self, config: &Config, pods: &[SandboxId], carriers: &Carriers, links: &Links) {
        let fault = self.apply(config, pods, carriers, links).err().map(|error| format!("{error:#}"));
        if fault.is_some() && fault != self.fault() {
            tracing::warn!(cause = fault, "the overlay lacks its shortcut, and is slower for it");
        }
        *self.0.fault.lock() = fault;
    }

    fn apply(&self, config: &Config, pods: &[SandboxId], carriers: &Carriers, links: &Links) -> Result<()> {
        let prepared = config.shortcut.then(|| self.prepare(config)).transpose();
        let programs = prepared.as_ref().ok().copied().flatten();
        let pods =
            HashMap::from_iter(pods.iter().filter_map(|id| Some((links.get(&id.link())?.header.index, *id))));
        if let Some(programs) = programs {
            self.meter(programs, pods.clone())?;
        }

        let (tc, mut settled, uplinks) = (Tc::open()?, self.0.settled.lock(), carriers.ethernet(links));
        let present = HashSet::<u32>::from_iter(links.values().map(|link| link.header.index));
        settled.retain(|link, _| present.contains(link));
        let mut outcome = Ok(());
        for (name, link) in links.iter().map(|(name, link)| (name, link.header.index)) {
            let filters = programs.and_then(|it| {
                pods.get(&link).map(|_| &it.on_pod).or(uplinks.contains(&link).then_some(&it.on_uplink))
            });
            if settled.get(&link) == Some(&filters.is_some()) {
                continue;
            }
            let changed = Hook::BOTH.into_iter().enumerate().try_for_each(|(index, hook)| match filters {
                Some(filters) => tc.attach_direct(link, hook, Place::Shortcut, &filters[index]),
                None => tc.detach(link, hook, Place::Shortcut),
            });
            match changed {
                Ok(()) => _ = settled.insert(link, filters.is_some()),
                // A pod may be deleted at any moment.
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {}
                Err(error) => outcome = Err(error).with_context(|| format!("changing the filters of {name}")),
            }
        }
        if prepared?.is_some() {
            let all_known = carriers.uplinks.iter().all(|link| uplinks.contains(link));
            ensure!(all_known, "the way to some nodes is not over Ethernet");
        }
        outcome
    }

    fn prepare(&self, config: &Config) -> Result<&Programs> {
        let programs = match self.0.programs.get() {
            Some(programs) => programs,
            None => {
                let loaded = Programs::load(self.0.flows.as_deref())
                    .context("loading its filters, which need conntrack's BTF")?;
                let secret = RandomState::new();
                self.0.settings.lock().seed = std::array::from_fn(|index| secret.hash_one(index));
                self.0.programs.get_or_init(|| loaded)
            }
        };
        leniency::grant()?;
        let tcp_timeout = leniency::tcp_timeout()?.as_millis().try_into().unwrap_or(u32::MAX);
        let (port, vni) = (config.vxlan_port.to_be_bytes(), (VNI << 8).to_be_bytes());
        self.configure(|settings| *settings = Settings { tcp_timeout, port, vni, ..*settings })?;
        Ok(programs)
    }

    fn configure(&self, change: impl FnOnce(&mut Settings)) -> Result<()> {
        let mut settings = self.0.settings.lock();
        change(&mut settings);
        let written = self.0.programs.get().map(|programs| programs.configuration.insert(&0, &settings));
        written.transpose().map(drop).context("instructing the shortcut")
    }

    /// Gives each pod's link its counters.
    fn meter(&self, programs: &Programs, pods: HashMap<u32, SandboxId>) -> Result<()> {
        let mut known = self.0.pods.lock();
        known.keys().filter(|link| !pods.contains_key(link)).for_each(|link| programs.usages.remove(link));
        for (link, _) in pods.iter().filter(|(link, id)| known.get(link) != Some(id)) {
            programs.usages.insert(link, &Usage::default()).context("adding a pod's counters")?;
        }
        *known = pods;
        Ok(())
    }
}

/// `run` is the node's folder of what lasts until it reboots.
pub fn remove(links: &Links, run: &Path) -> Result<()> {
    let tc = Tc::open()?;
    for link in links.values() {
        Hook::BOTH.into_iter().try_for_each(|hook| tc.detach(link.header.index, hook, Place::Shortcut))?;
    }
    leniency::withdraw(run)
}
