//! The settings of the node's network namespace that hostlane depends on.

use std::fs;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Context, Result};
use hostlane_model::sandbox::LINK_PREFIX;
use hostlane_model::wiring::TUNNEL;
use ipnet::IpNet;

const IPV6: &str = "/proc/sys/net/ipv6/conf";

pub fn enable_forwarding(ranges: &[IpNet]) -> Result<()> {
    for range in ranges {
        match range {
            IpNet::V4(_) => set(Path::new("/proc/sys/net/ipv4/ip_forward"), "1")?,
            IpNet::V6(_) => {
                let forwarding = Path::new(IPV6).join("all/forwarding");
                if !holds(&forwarding, "1") {
                    keep_accepting_advertisements()?;
                    set(&forwarding, "1")?;
                }
            }
        }
    }
    Ok(())
}

pub fn ephemeral_ports() -> Option<RangeInclusive<u16>> {
    let range = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    let mut bounds = range.split_whitespace().flat_map(str::parse);
    Some(bounds.next()?..=bounds.next()?)
}

pub fn enable_ipv6(link: &str) -> Result<()> {
    set(&Path::new(IPV6).join(link).join("disable_ipv6"), "0")
}

/// A kernel without IPv6 has no such setting.
pub fn disable_ipv6(link: &str) {
    let _ = set(&Path::new(IPV6).join(link).join("disable_ipv6"), "1");
}

/// For a link on which other nodes' own addresses arrive, though the node's route to them is another.
pub fn loosen_reverse_path(link: &str) -> Result<()> {
    set(&Path::new("/proc/sys/net/ipv4/conf").join(link).join("rp_filter"), "2")
}

/// Stops what the failsafe marks from reaching even the node's own UDP ports. IPv6 has the same setting,
/// but applies it before the firewall can clear the mark.
pub fn drop_unicast_in_broadcast(link: &str) -> Result<()> {
    set(&Path::new("/proc/sys/net/ipv4/conf").join(link).join("drop_unicast_in_l2_multicast"), "1")
}

/// A node that forwards ignores router advertisements by default, and would lose its default route.
fn keep_accepting_advertisements() -> Result<()> {
    for link in
        fs::read_dir(IPV6).context("the node has an IPv6 podCIDR, but its kernel has no IPv6")?.flatten()
    {
        let name = link.file_name().to_string_lossy().into_owned();
        let skipped = name.starts_with(LINK_PREFIX) || [TUNNEL, "all", "default", "lo"].contains(&&*name);
        let accept = link.path().join("accept_ra");
        if !skipped && holds(&accept, "1") {
            set(&accept, "2")?;
        }
    }
    Ok(())
}

pub fn holds(path: &Path, value: &str) -> bool {
    fs::read_to_string(path).is_ok_and(|present| present.trim() == value)
}

pub fn set(path: &Path, value: &str) -> Result<()> {
    if holds(path, value) {
        return Ok(());
    }
    fs::write(path, value).with_context(|| format!("setting {} to {value}", path.display()))
}
