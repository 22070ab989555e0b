//! Where the user's files are.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};

/// Gone after a logout or a reboot.
pub struct Run(pub PathBuf);

impl Run {
    pub fn find() -> Result<Self> {
        let base = absolute("XDG_RUNTIME_DIR")
            .context("XDG_RUNTIME_DIR is not set: log in as the user, and not by su")?;
        Ok(Self(base.join("hostlane")))
    }

    /// The profile's `listenerPath`.
    pub fn socket(&self) -> PathBuf {
        self.0.join("agent.sock")
    }

    /// The text of the last peers file that was good.
    pub fn peers(&self) -> PathBuf {
        self.0.join("peers.v1")
    }

    pub fn reports(&self) -> PathBuf {
        self.0.join("containers")
    }

    pub fn report(&self, pid: u32) -> PathBuf {
        self.reports().join(format!("{pid}.v1.json"))
    }

    pub fn journal(&self, id: u64) -> PathBuf {
        self.0.join(format!("filter-{id:016x}.v1"))
    }
}

pub fn config() -> Result<PathBuf> {
    absolute("XDG_CONFIG_HOME").or_else(|| Some(env::home_dir()?.join(".config"))).context("HOME is not set")
}

pub fn peers() -> Result<PathBuf> {
    Ok(config()?.join("hostlane/peers"))
}

/// In one step, so that no reader sees half of it.
pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let write = || -> Result<()> {
        let folder = path.parent().context("it has no folder")?;
        fs::create_dir_all(folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(contents.as_ref())?;
        Ok(draft.persist(path).map(drop)?)
    };
    write().with_context(|| format!("writing {}", path.display()))
}

fn absolute(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute())
}
