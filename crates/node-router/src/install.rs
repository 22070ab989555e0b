//! The files that the router puts on its node. Each appears whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use hostlane_model::paths::Paths;
use hostlane_model::wiring::PodNetwork;
use serde_json::json;
use tracing::info;

use crate::config::Config;

const PLUGIN_SOURCE: &str = "hostlane-cni";
const PLUGIN: &str = "hostlane";
const CONFLIST: &str = "10-hostlane.conflist";
/// Every plugin in a chain must speak the list's version, and portmap before 1.0 stops at this one.
const CNI_VERSION: &str = "0.4.0";

/// Copies the image's programs to the node. Running pods keep the versions that they have links to.
pub fn programs(config: &Config) -> Result<()> {
    let listing = fs::read_dir(&config.programs_dir);
    for entry in listing.with_context(|| format!("listing {}", config.programs_dir.display()))? {
        let entry = entry?;
        let target = match entry.file_name() {
            name if name == PLUGIN_SOURCE => config.cni_bin_dir.join(PLUGIN),
            name => Paths::default().programs().join(name),
        };
        let program =
            fs::read(entry.path()).with_context(|| format!("reading {}", entry.path().display()))?;
        place(&target, &program, 0o755)?;
    }
    Ok(())
}

/// Tells the container runtime that the node has a network.
pub(crate) fn conflist(config: &Config, network: &PodNetwork) -> Result<()> {
    let mut own = json!(network);
    own["type"] = PLUGIN.into();
    let mut plugins = vec![own];
    if config.cni_bin_dir.join("portmap").exists() {
        plugins.push(json!({"type": "portmap", "capabilities": {"portMappings": true}}));
    }
    let list = json!({"cniVersion": CNI_VERSION, "name": PLUGIN, "plugins": plugins});
    place(&config.cni_conf_dir.join(CONFLIST), format!("{list:#}\n").as_bytes(), 0o644)
}

/// Removes all that it can, and reports the first failure.
pub fn remove(config: &Config) -> Result<()> {
    let mut paths = vec![config.cni_conf_dir.join(CONFLIST), config.cni_bin_dir.join(PLUGIN)];
    // The folder itself is a mount point here.
    paths.extend(
        fs::read_dir(Paths::default().state).into_iter().flatten().flatten().map(|entry| entry.path()),
    );
    let remove =
        |path: &Path| match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome.with_context(|| format!("removing {}", path.display())),
        };
    paths.iter().map(|path| remove(path)).fold(Ok(()), Result::and)
}

fn place(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    if fs::read(path).is_ok_and(|present| present == content) {
        return Ok(());
    }
    // The runtime reads only files with the extensions that it knows.
    let draft = path.with_added_extension("draft");
    let write = || -> io::Result<()> {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut file = File::create(&draft)?;
        file.write_all(content)?;
        file.set_permissions(Permissions::from_mode(mode))?;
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
