//! The pods' devices, and the record of which pod has been given which device file.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use hostlane_kernel::netns;
use hostlane_model::paths::Paths;
use hostlane_model::report::RdmaUsage;
use hostlane_model::sandbox::{Sandbox, SandboxId};
use serde::{Deserialize, Serialize};

use crate::install;
use crate::netlink::rdma::{DeviceFile, Devices};

const RECORD: &str = "rdma.v1.json";

pub type Given = BTreeMap<SandboxId, Device>;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    pub name: String,
    pod: String,
    index: u32,
    pub(super) verbs: DeviceFile,
    pub(super) connection_manager: DeviceFile,
}

impl Device {
    /// It goes with the pod's link.
    pub fn exists(&self) -> bool {
        self.folder().exists()
    }

    pub fn usage(&self) -> Option<RdmaUsage> {
        let counter = |name| {
            let text = fs::read_to_string(self.folder().join("ports/1/hw_counters").join(name));
            text.ok()?.trim().parse().ok()
        };
        Some(RdmaUsage {
            device: self.name.clone(),
            queue_pairs: self.queue_pairs()? as u64,
            bytes: ["sent_bytes", "rcvd_bytes"].map(|name| counter(name).unwrap_or_default()).into(),
        })
    }

    pub(super) fn queue_pairs(&self) -> Option<usize> {
        Devices::open().and_then(|all| all.queue_pairs(self.index)).ok()
    }

    fn folder(&self) -> PathBuf {
        PathBuf::from("/sys/class/infiniband").join(&self.name)
    }
}

/// What an earlier router gave out since the node booted.
pub fn recall() -> Given {
    let json = fs::read(Paths::default().run.join(RECORD)).unwrap_or_default();
    let all: Vec<(u64, Device)> = serde_json::from_slice(&json).unwrap_or_default();
    all.into_iter().map(|(id, device)| (SandboxId(id), device)).collect()
}

fn record(given: &Given) -> Result<()> {
    let json = serde_json::to_vec(&Vec::from_iter(given.iter().map(|(id, device)| (id.0, device))))?;
    install::place(&Paths::default().run.join(RECORD), &json, 0o644)
}

pub fn add(sandbox: &Sandbox, given: &mut Given) -> Result<()> {
    let (id, all) = (sandbox.id(), Devices::open()?);
    let name = format!("rxe{:012x}", id.0 >> 16);
    if !all.list()?.contains_key(&name) {
        netns::run_in(&sandbox.netns, || Devices::open()?.add(&name, &sandbox.interface))?
            .context("adding it")?;
    }
    let index = *all.list()?.get(&name).context("it disappeared")?;
    let (verbs, connection_manager) = (all.verbs_file(index)?, all.connection_manager()?);
    if let Some(cause) = conflict(given, id, &verbs) {
        all.remove(index)?;
        bail!(cause);
    }
    let pod = sandbox.pod.as_ref().map(ToString::to_string).unwrap_or_default();
    let mut more = given.clone();
    more.insert(id, Device { name, pod, index, verbs, connection_manager });
    record(&more)?;
    *given = more;
    Ok(())
}

/// The kernel gives out a file's number again at once, though a pod that lost its device can still open it.
fn conflict(given: &Given, id: SandboxId, verbs: &DeviceFile) -> Option<String> {
    if let Some((_, other)) = given.iter().find(|(other, it)| **other != id && it.verbs == *verbs) {
        return Some(format!(
            "pod {} has lost its own device and could open this one, so delete that pod",
            other.pod
        ));
    }
    given
        .get(&id)
        .filter(|earlier| earlier.verbs != *verbs)
        .map(|_| "it was removed, so delete the pod".into())
}

/// One at a time, which the kernel is surer of than of many links that go at once.
pub fn remove_all_but(given: &mut Given, stays: impl Fn(&SandboxId) -> bool) {
    let gone = Vec::from_iter(given.extract_if(.., |id, _| !stays(id)));
    for (_, device) in &gone {
        // Otherwise it goes with the link.
        let _ = Devices::open().and_then(|all| all.remove(device.index));
    }
    if !gone.is_empty() {
        let _ = record(given);
    }
}
