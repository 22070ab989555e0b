//! The address records: one file per sandbox, which appears whole or not at all.
//!
//! Nothing is synced to disk, because a record means nothing after a reboot.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use hostlane_model::address::PodIp;
use hostlane_model::paths::Paths;
use hostlane_model::sandbox::{Sandbox, SandboxId};

use crate::call::Request;
use crate::error::{Code, OrFail, Result};
use crate::link::Node;
use crate::stage;

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

pub struct Records<'a>(pub &'a Paths);

impl Records<'_> {
    /// Writes the request's record, with a free address from each pool.
    pub async fn allocate(&self, request: &Request, node: &Node) -> Result<Sandbox> {
        let _lock = self.lock()?;
        let boot_id = boot_id()?;
        let taken = self.taken(request.id(), &boot_id, node).await?;
        let cursor = self.0.state.join("recent.v1.json");
        let recent = fs::read(&cursor)
            .ok()
            .and_then(|bytes| serde_json::from_slice::<Vec<_>>(&bytes).ok())
            .unwrap_or_default();
        let addresses = request.pools.iter().map(|pool| {
            let full = || Code::Exhausted.because(format!("every address of {} is in use", pool.range()));
            pool.next_free(&recent, &taken).ok_or_else(full)
        });
        let sandbox = Sandbox {
            version: Sandbox::VERSION,
            boot_id,
            container_id: request.container_id.clone(),
            interface: request.interface.clone(),
            netns: request.netns.clone(),
            addresses: addresses.collect::<Result<_>>()?,
            pod: request.pod.clone(),
        };
        self.write(&cursor, &sandbox.addresses)?;
        self.write(&self.0.record(sandbox.id()), &sandbox)?;
        Ok(sandbox)
    }

    pub fn read(&self, id: SandboxId) -> Result<Sandbox> {
        let path = self.0.record(id);
        let bytes = fs::read(&path).map_err(|cause| match cause.kind() {
            ErrorKind::NotFound => {
                Code::UnknownContainer.because("the container has no address on this node")
            }
            _ => Code::Io.because(format!("cannot read {}: {cause}", path.display())),
        })?;
        serde_json::from_slice(&bytes)
            .or_fail(Code::Io, format_args!("the address record {} is corrupt", path.display()))
    }

    pub fn ids(&self) -> Result<Vec<SandboxId>> {
        let folder = self.0.records();
        let names = match fs::read_dir(&folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            listing => listing.and_then(|listing| listing.map(|entry| Ok(entry?.file_name())).collect()),
        };
        let names = names.or_fail(Code::Io, format_args!("cannot list {}", folder.display()))?;
        let ids = names
            .iter()
            .filter_map(|name| u64::from_str_radix(name.to_str()?.strip_suffix(".json")?, 16).ok());
        Ok(ids.map(SandboxId).collect())
    }

    /// Removes the staged directory, and last of all the record that leads to it.
    pub fn release(&self, id: SandboxId) -> Result<()> {
        stage::remove(self.0, id)?;
        let path = self.0.record(id);
        unless_missing(fs::remove_file(&path))
            .or_fail(Code::Io, format_args!("cannot remove {}", path.display()))
    }

    /// The addresses of other sandboxes. Releases those that a reboot has left behind.
    async fn taken(&self, own: SandboxId, boot_id: &str, node: &Node) -> Result<HashSet<PodIp>> {
        // A pod's link carries a copy of its addresses, for when its record is damaged or gone.
        let links = node.labelled_addresses().await?;
        let mut taken: HashSet<_> = links.values().flatten().copied().collect();
        for id in self.ids()?.into_iter().filter(|id| *id != own) {
            match self.read(id) {
                Ok(sandbox) if sandbox.boot_id == boot_id => taken.extend(sandbox.addresses),
                Ok(_) => self.release(id)?,
                Err(error) if error.code == Code::UnknownContainer => {}
                Err(error) if links.contains_key(&id.link()) => eprintln!("hostlane: {error}"),
                Err(_) => self.release(id)?,
            }
        }
        Ok(taken)
    }

    /// The kernel releases it however the process ends.
    fn lock(&self) -> Result<File> {
        let folder = self.0.records();
        let locked = fs::create_dir_all(&folder)
            .and_then(|()| File::open(&folder))
            .and_then(|file| file.lock().map(|()| file));
        locked.or_fail(Code::Io, format_args!("cannot lock {}", folder.display()))
    }

    /// Only under the lock, which makes one draft enough: the next call overwrites what a crash left.
    fn write(&self, path: &Path, value: &impl serde::Serialize) -> Result<()> {
        let draft: PathBuf = self.0.state.join("draft");
        let written =
            serde_json::to_vec(value).map_err(io::Error::from).and_then(|bytes| fs::write(&draft, bytes));
        let placed =
            written.and_then(|()| fs::rename(&draft, path)).inspect_err(|_| drop(fs::remove_file(&draft)));
        placed.or_fail(Code::Io, format_args!("cannot write {}", path.display()))
    }
}

fn boot_id() -> Result<String> {
    Ok(fs::read_to_string(BOOT_ID).or_fail(Code::Io, format_args!("cannot read {BOOT_ID}"))?.trim().into())
}

pub fn unless_missing(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
