//! Conntrack sees only a few of a flow's packets, so it must not check their sequence numbers.
//!
//! Neither eBPF nor nftables can ask that for one flow. It stays so until an uninstall, since a connection that has
//! once taken the shortcut needs it to the end.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use hostlane_model::paths::RUN_DIR;

use crate::sysctl;

const NETFILTER: &str = "/proc/sys/net/netfilter";
const SWITCHES: [&str; 2] = ["nf_conntrack_tcp_be_liberal", "nf_conntrack_tcp_ignore_invalid_rst"];
/// Has an empty file for each switch that hostlane found off.
const FOUND_OFF: &str = "found-off.v1";

pub fn grant() -> Result<()> {
    let found_off = Path::new(RUN_DIR).join(FOUND_OFF);
    for name in SWITCHES {
        let switch = Path::new(NETFILTER).join(name);
        if !sysctl::holds(&switch, "1") {
            let noted = fs::create_dir_all(&found_off).and_then(|()| fs::write(found_off.join(name), ""));
            noted.with_context(|| format!("writing to {}", found_off.display()))?;
            sysctl::set(&switch, "1")?;
        }
    }
    Ok(())
}

pub fn withdraw(run: &Path) -> Result<()> {
    let mut changed = SWITCHES.into_iter().filter(|name| run.join(FOUND_OFF).join(name).exists());
    changed.try_for_each(|name| sysctl::set(&Path::new(NETFILTER).join(name), "0"))
}

/// How long the node remembers an idle connection.
pub fn tcp_timeout() -> Result<Duration> {
    let seconds = fs::read_to_string(Path::new(NETFILTER).join("nf_conntrack_tcp_timeout_established"));
    Ok(Duration::from_secs(seconds.context("reading conntrack's timeout")?.trim().parse()?))
}
