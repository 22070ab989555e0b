//! Where hostlane keeps things on a node. The router's container mounts each at the same path.

use std::path::PathBuf;

use crate::sandbox::SandboxId;

/// Survives a reboot, and allows executables.
pub const STATE_DIR: &str = "/var/lib/hostlane";
/// Gone after a reboot.
pub const RUN_DIR: &str = "/run/hostlane";

pub const SHIM_FILE: &str = "libhostlane.so";
pub const LAUNCHER_FILE: &str = "hostlane-launch";

#[derive(Clone, Debug)]
pub struct Paths {
    pub state: PathBuf,
    pub run: PathBuf,
}

impl Default for Paths {
    fn default() -> Self {
        Self { state: STATE_DIR.into(), run: RUN_DIR.into() }
    }
}

impl Paths {
    /// Address records, each named `<sandbox ID>.json`.
    pub fn records(&self) -> PathBuf {
        self.state.join("records")
    }

    pub fn record(&self, id: SandboxId) -> PathBuf {
        self.records().join(format!("{id}.json"))
    }

    /// The current shim, launcher and keeper, which the router installs.
    pub fn programs(&self) -> PathBuf {
        self.state.join("bin")
    }

    pub fn staging(&self) -> PathBuf {
        self.state.join("pods")
    }

    /// The directory that is mounted, read-only, into a pod's containers.
    pub fn staged(&self, id: SandboxId) -> PathBuf {
        self.staging().join(id.to_string())
    }

    /// What the running keeper has written to its standard error.
    pub fn keeper_log(&self) -> PathBuf {
        self.run.join("keeper.log")
    }

    /// The router's socket for the CNI plugin and the CLI. Only root may use it.
    pub fn node_socket(&self) -> PathBuf {
        self.run.join("node.sock")
    }
}
