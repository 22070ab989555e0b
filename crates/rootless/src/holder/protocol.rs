//! What the holder hears from runtimes, and what it tells its agents.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hostlane_kernel::passing;
use serde::{Deserialize, Serialize};

use crate::ports::Publication;

const MAX_BYTES: usize = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(1);

/// The OCI runtime's "container process state", which comes with a filter.
#[derive(Clone, Serialize, Deserialize)]
pub struct Container {
    pub state: State,
    /// The profile's `listenerMetadata`: the ports to publish.
    #[serde(default)]
    pub metadata: String,
    /// Only from an agent that hands a new holder what the last one gave it.
    #[serde(default)]
    pub handed: Option<Order>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct State {
    pub id: String,
    /// The container's first process.
    pub pid: u32,
}

/// The first two come with a descriptor.
#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
    Filter { journal: u64 },
    Companion(Publication),
    Fault(Option<String>),
}

impl Container {
    /// `None` if the caller says nothing.
    pub fn receive(caller: &UnixStream) -> Result<Option<(Self, OwnedFd)>> {
        caller.set_read_timeout(Some(TIMEOUT))?;
        let (mut text, mut descriptors, mut part) = (Vec::new(), Vec::new(), vec![0; 64 << 10]);
        loop {
            let length = passing::receive(caller, &mut part, &mut descriptors)?;
            text.extend(&part[..length]);
            ensure!(text.len() <= MAX_BYTES, "its message is larger than 1 MiB");
            match serde_json::from_slice(&text) {
                _ if text.is_empty() => return Ok(None),
                Err(error) if error.is_eof() && length > 0 => {}
                parsed => return Ok(Some((parsed?, descriptors.pop().context("it sent no filter")?))),
            }
        }
    }
}

impl Order {
    pub fn send(&self, agent: &OwnedFd, descriptor: Option<&dyn AsFd>) -> Result<()> {
        Ok(passing::send(agent, &serde_json::to_vec(self)?, descriptor.map(AsFd::as_fd)).map(drop)?)
    }

    /// `None` once the holder has gone.
    pub fn receive(holder: impl AsFd) -> Option<(Self, Option<OwnedFd>)> {
        let (mut bytes, mut descriptors) = ([0; 4096], Vec::new());
        let length = passing::receive(holder, &mut bytes, &mut descriptors).ok()?;
        Some((serde_json::from_slice(&bytes[..length]).ok()?, descriptors.pop()))
    }
}
