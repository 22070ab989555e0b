//! The pod's own directory, which the router mounts into its containers.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;

use hostlane_model::paths::{LAUNCHER_FILE, Paths, SHIM_FILE};
use hostlane_model::sandbox::SandboxId;

use crate::error::{Code, OrFail, Result};
use crate::records::unless_missing;

/// A hard link takes no space, and keeps a pod on the version that it started with.
/// Without a shim to link, the pod still works, on the overlay.
pub fn create(paths: &Paths, id: SandboxId) -> Result<()> {
    remove(paths, id)?;
    let folder = paths.staged(id);
    let create = || -> io::Result<()> {
        fs::create_dir_all(&folder)?;
        // On the node, only root may reach the pods' sockets.
        fs::set_permissions(paths.staging(), Permissions::from_mode(0o700))?;
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        let link = |name| unless_missing(fs::hard_link(paths.programs().join(name), folder.join(name)));
        [SHIM_FILE, LAUNCHER_FILE].into_iter().try_for_each(link)
    };
    create().or_fail(Code::Io, format_args!("cannot stage {}", folder.display()))
}

pub fn remove(paths: &Paths, id: SandboxId) -> Result<()> {
    let folder = paths.staged(id);
    unless_missing(fs::remove_dir_all(&folder))
        .or_fail(Code::Io, format_args!("cannot remove {}", folder.display()))
}
