//! The files that the router puts on its node. Each appears whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hostlane_model::paths::Paths;
use hostlane_model::sandbox::NETWORK;
use tracing::info;

use crate::config::{CniFolders, Config};
use crate::platform::CONFLIST;

const PLUGIN_SOURCE: &str = "hostlane-cni";
/// The CNI project's, which the runtime and the conflist call. They are the node's once it has them, so they
/// are neither replaced nor removed.
const STOCK_PLUGINS: [&str; 2] = ["loopback", "portmap"];

/// Copies the image's programs to the node. Running pods keep the versions that they have links to.
pub fn programs(config: &Config) -> Result<()> {
    copies(config)?.iter().try_for_each(|(source, target)| {
        place(target, &fs::read(source).with_context(|| format!("reading {}", source.display()))?, 0o755)
    })
}

/// Whether each program is on the node at its full size, which is far cheaper to tell than its content.
pub fn programs_look_whole(config: &Config) -> bool {
    let size = |path| fs::metadata(path).map(|file| file.len()).ok();
    copies(config).is_ok_and(|copies| copies.into_iter().all(|(source, target)| size(source) == size(target)))
}

/// Each program that the node is to get from the image, and its place there.
fn copies(config: &Config) -> Result<Vec<(PathBuf, PathBuf)>> {
    let (plugins, mut copies) = (&config.cni.cni_bin_dir, Vec::new());
    let listing = fs::read_dir(&config.programs_dir);
    for entry in listing.with_context(|| format!("listing {}", config.programs_dir.display()))? {
        let name = entry?.file_name();
        let is_stock = STOCK_PLUGINS.iter().any(|plugin| name == *plugin);
        let target = match &name {
            name if name == PLUGIN_SOURCE => plugins.join(NETWORK),
            name if is_stock => plugins.join(name),
            name => Paths::default().programs().join(name),
        };
        let is_spared = is_stock && is_present(&target) || config.is_addon() && target.starts_with(plugins);
        if !is_spared {
            copies.push((config.programs_dir.join(name), target));
        }
    }
    Ok(copies)
}

/// A link counts, since it may lead where only the node can follow.
pub fn is_present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Takes hostlane away from the container runtime.
pub fn remove(folders: &CniFolders) -> Result<()> {
    remove_path(&folders.cni_conf_dir.join(CONFLIST)).and(remove_path(&folders.cni_bin_dir.join(NETWORK)))
}

pub fn remove_path(path: &Path) -> Result<()> {
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome.with_context(|| format!("removing {}", path.display())),
    }
}

pub(crate) fn place(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    if fs::read(path).is_ok_and(|present| present == content) {
        return Ok(());
    }
    // The runtime reads only files with the extensions that it knows.
    let draft = path.with_added_extension("draft");
    let write = || -> io::Result<()> {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut file = File::options().write(true).create(true).truncate(true).mode(mode).open(&draft)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.write_all(content)?;
        file.sync_all()?;
        // A program that is still open for writing cannot be run.
        drop(file);
        fs::rename(&draft, path)
    };
    write()
        .inspect_err(|_| drop(fs::remove_file(&draft)))
        .with_context(|| format!("writing {}", path.display()))?;
    info!(path = %path.display(), "installed");
    Ok(())
}
