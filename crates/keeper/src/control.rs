//! What the router asks of the keeper: JSON messages on a SEQPACKET socket, each answered in turn.
//!
//! A router replaces a keeper of another build, so only `Hello`, `SendFilter` and `Retire` must stay as they are.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::{fs, io};

use hostlane_ebpf::guard::records::Slot;
use hostlane_ebpf::guard::sockets::CompanionSpec;
use hostlane_kernel::{host, passing};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// In the node's run directory.
pub const SOCKET: &str = "keeper.sock";
const MAX_MESSAGE: usize = 128 * 1024;

#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    Hello,
    /// Serve nothing new, and exit after the last doorbell and relay.
    Retire,
    /// For an uninstall: serve no pod, leave the guard's cgroup, and let trapped calls continue until no filter is left.
    Linger,
    /// For a pod that is served already, only its limits change.
    Serve(PodSpec),
    Dismiss {
        sandbox: u64,
    },
    /// Keep the companion that is sent along, or else the one in this slot, or else a new one; and send it.
    OpenCompanion(CompanionSpec),
    CloseCompanion {
        sandbox: u64,
        slot: Slot,
    },
    /// Send a tagged socket that no pod is to hold.
    Spare {
        sandbox: u64,
        ipv6: bool,
    },
    /// Answer the calls that the seccomp filter, which is sent along, traps.
    Supervise(FilterName),
    SendFilter(FilterName),
    /// What the pods' threads have noticed since the last time.
    Events,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FilterName {
    pub sandbox: u64,
    pub id: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PodSpec {
    pub sandbox: u64,
    pub directory: PathBuf,
    pub netns: PathBuf,
    pub max_sockets: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Hello { build: String, sandboxes: Vec<u64>, filters: Vec<FilterName> },
    Done,
    Events(Vec<KeeperEvent>),
    Failed(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum KeeperEvent {
    /// A program without the shim accepts from this slot's listener.
    Relayed(Slot),
    /// This slot's connections are too short to be worth their doorbells.
    ShortConnections(Slot),
    /// One of this slot's connections was reset, because no doorbell could be rung for it.
    Unrung(Slot),
}

/// Tells one keeper from another, by its program and the namespace that it works in. An installed program is
/// replaced, never rewritten.
pub fn build_of(program: &Path) -> io::Result<String> {
    let (file, netns) = (fs::metadata(program)?, host::lane_netns()?.ok_or(io::ErrorKind::NotFound)?);
    Ok(format!("{}-{}-{}-{}", file.ino(), file.len(), file.mtime(), netns.metadata()?.ino()))
}

pub struct Channel(pub UnixStream);

impl Channel {
    pub fn send(&self, message: &impl Serialize, descriptor: Option<BorrowedFd<'_>>) -> io::Result<()> {
        passing::send(&self.0, &serde_json::to_vec(message)?, descriptor).map(drop)
    }

    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Option<OwnedFd>)> {
        let (mut bytes, mut descriptors) = (vec![0; MAX_MESSAGE], Vec::new());
        match passing::receive(&self.0, &mut bytes, &mut descriptors)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            length => Ok((serde_json::from_slice(&bytes[..length])?, descriptors.pop())),
        }
    }
}
