//! What a node's kernel and its other software leave of hostlane. Each function says what stands in the way, if anything.
//!
//! `root` is the node's file system.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use hostlane_kernel::legacy_iptables;
use hostlane_model::linux::{self, Version};
use hostlane_model::sandbox::{LINK_PREFIX, NETWORK};
use nix::net::if_::if_nametoindex;
use nix::sys::statvfs::{FsFlags, statvfs};
use serde_json::Value;

use crate::config::{CniFolders, Mode};

/// The extensions of the files that a container runtime takes for a network's configuration.
const CNI_EXTENSIONS: [&str; 3] = ["conf", "conflist", "json"];
pub const CONFLIST: &str = "10-hostlane.conflist";
/// Plugins that encrypt, if at all, by WireGuard or IPsec, both of which the router can see.
const KNOWN_BASES: [&str; 6] = ["aws-cni", "bridge", "calico", "cilium-cni", "flannel", "ptp"];

/// IPVS delivers a Service's packets past the forward hook, where policy is enforced.
pub fn ipvs() -> Option<String> {
    let advice = "kube-proxy is in IPVS mode, under which NetworkPolicy would not hold: \
        switch it to iptables or nftables mode, then reboot the node or delete the link kube-ipvs0";
    if_nametoindex("kube-ipvs0").is_ok().then(|| advice.into())
}

/// The runtime uses the first file by name. One that names hostlane, as Multus' does, passes pods on to it.
pub fn rival_network(folder: &Path) -> Option<String> {
    let (name, text) = networks(folder).pop_first()?;
    (*name < *CONFLIST && !text.contains(NETWORK)).then(|| {
        format!(
            "the container runtime would use another plugin's {name}, and its pods would have no NetworkPolicy: \
            remove that plugin, and that file from the node's CNI configuration folder"
        )
    })
}

/// Whether hostlane is, or has been, the node's network plugin.
pub fn is_standalone(folders: &CniFolders) -> bool {
    folders.cni_conf_dir.join(CONFLIST).exists() || folders.cni_bin_dir.join(NETWORK).exists()
}

/// What keeps a router from starting in this mode, before it has changed anything.
pub fn wrong_mode(mode: Mode, folders: &CniFolders) -> Option<String> {
    match (mode, is_standalone(folders)) {
        (Mode::Addon, true) => {
            Some("hostlane is this node's network plugin: uninstall it before you set mode=addon".into())
        }
        (Mode::Unset, false) => base_network(&folders.cni_conf_dir).map(|(name, _)| {
            format!(
                "this node has another plugin's {name}: set mode=addon to run on top of that plugin, \
                or mode=standalone to replace it"
            )
        }),
        _ => None,
    }
}

/// Why it cannot be told whether the base encrypts.
pub fn unknown_base(folder: &Path) -> Option<String> {
    match base_network(folder) {
        None => Some("no plugin's configuration is in paths.cniConf".into()),
        Some((_, plugin)) if KNOWN_BASES.contains(&&*plugin) => None,
        Some((name, plugin)) => Some(format!("hostlane does not know the plugin {plugin:?} of {name}")),
    }
}

/// The file and the first plugin of the network that the runtime would give pods, if that is not hostlane's.
fn base_network(folder: &Path) -> Option<(String, String)> {
    let mut all = networks(folder).into_iter().map(|(name, text)| {
        let network = serde_json::from_str::<Value>(&text).unwrap_or_default();
        let plugin = network["plugins"][0]["type"].as_str().or(network["type"].as_str());
        (name, plugin.unwrap_or_default().to_owned(), text.contains(NETWORK))
    });
    let (name, plugin, is_ours) = all.find(|(_, plugin, _)| plugin != "loopback")?;
    (!is_ours).then_some((name, plugin))
}

/// The text of each network's configuration, by the name of its file.
fn networks(folder: &Path) -> BTreeMap<String, String> {
    let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let files = files.filter(|file| CNI_EXTENSIONS.iter().any(|it| file.extension() == Some(it.as_ref())));
    let read = |file: PathBuf| {
        Some((
            file.file_name()?.to_string_lossy().into(),
            String::from_utf8_lossy(&fs::read(&file).ok()?).into(),
        ))
    };
    files.filter_map(read).collect()
}

/// Container policies deny pods a privileged process's sockets, and no runtime relabels an NRI mount.
pub fn selinux(root: &Path) -> Option<String> {
    let mode = fs::read_to_string(root.join("sys/fs/selinux/enforce")).ok()?;
    (mode.trim() == "1").then(|| "SELinux is enforcing, and would keep pods from using host sockets".into())
}

pub fn kernel(root: &Path) -> Option<String> {
    let read = |file| fs::read_to_string(root.join(file)).unwrap_or_default();
    if let Some(version) = version(root).filter(|version| *version < linux::OLDEST) {
        Some(format!("the guard needs Linux {}, and this is {version}", linux::OLDEST))
    } else if !root.join("sys/kernel/btf/vmlinux").exists() {
        Some("the guard needs a kernel with CONFIG_DEBUG_INFO_BTF".into())
    } else if read("sys/kernel/security/lockdown").contains("[confidentiality]") {
        Some("the guard cannot be loaded under lockdown=confidentiality".into())
    } else {
        None
    }
}

pub fn legacy_forwarding(ipv6: bool) -> Option<String> {
    let program = if ipv6 { "ip6tables-legacy" } else { "iptables-legacy" };
    legacy_iptables::drops_forwarded(ipv6, LINK_PREFIX)?.then(|| {
        format!(
            "the FORWARD chain of {program} drops by default, and has no rule for the links {LINK_PREFIX}+"
        )
    })
}

pub fn no_exec(folder: &Path) -> Option<String> {
    let is_barred = statvfs(folder).ok()?.flags().contains(FsFlags::ST_NOEXEC);
    is_barred.then(|| {
        "/var/lib is mounted noexec, which the keeper and the shim get past only under runc 1.2 or later"
            .into()
    })
}

pub fn seccomp(root: &Path) -> Option<String> {
    let version = version(root).filter(|version| !version.keeps_seccomp_answers())?;
    Some(format!(
        "on Linux {version} a signal can repeat a trapped call; seccomp needs 6.1.156, 6.6.112, 6.12.53, 6.17.3 or later"
    ))
}

/// The upstream release. Ubuntu and Debian 12 put a number of their own in `osrelease`.
pub fn version(root: &Path) -> Option<Version> {
    let read = |file| fs::read_to_string(root.join("proc").join(file)).ok();
    let ubuntu = || read("version_signature")?.split_whitespace().nth(2)?.parse().ok();
    let debian = || read("sys/kernel/version")?.split_once("Debian ")?.1.parse().ok();
    ubuntu().or_else(debian).or_else(|| read("sys/kernel/osrelease")?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), text).unwrap();
        }
        root
    }

    #[test]
    fn only_the_file_that_the_runtime_would_use_is_a_rival() {
        let rival = |files: &[_]| rival_network(tree(files).path());
        for name in ["05-cilium.conflist", "10-calico.conflist", "10-flannel.conf", "1.json"] {
            assert!(rival(&[(name, "{}"), (CONFLIST, "")]).unwrap().contains(name));
        }
        let multus = ("00-multus.conf", r#"{"clusterNetwork": "/etc/cni/net.d/10-hostlane.conflist"}"#);
        assert_eq!(rival(&[multus, ("05-cilium.conflist", "{}")]), None);
        assert_eq!(
            rival(&[("05-cilium.conflist.bak", ""), ("00.conf/x", ""), ("87-podman.conflist", "")]),
            None
        );
    }

    #[test]
    fn a_router_starts_beside_another_plugin_only_in_a_mode_that_was_chosen() {
        let flannel = ("10-flannel.conflist", r#"{"plugins": [{"type": "flannel"}]}"#);
        let (loopback, broken) = (("00-lo.conf", r#"{"type": "loopback"}"#), ("99.conf", "{"));
        for (files, stopped) in [
            (&[][..], None),
            (&[loopback], None),
            (&[loopback, flannel], Some(Mode::Unset)),
            (&[broken], Some(Mode::Unset)),
            (&[("00-multus.conf", r#"{"type": "multus", "clusterNetwork": "hostlane"}"#)], None),
            (&[flannel, (CONFLIST, "")], Some(Mode::Addon)),
            (&[flannel, (NETWORK, "")], Some(Mode::Addon)),
        ] {
            let root = tree(files);
            let folders = CniFolders { cni_bin_dir: root.path().into(), cni_conf_dir: root.path().into() };
            for mode in [Mode::Unset, Mode::Standalone, Mode::Addon] {
                assert_eq!(
                    wrong_mode(mode, &folders).is_some(),
                    stopped == Some(mode),
                    "{mode:?}, {files:?}"
                );
            }
        }
        assert_eq!(unknown_base(tree(&[loopback, flannel]).path()), None);
        assert!(unknown_base(tree(&[broken]).path()).is_some() && unknown_base(tree(&[]).path()).is_some());
    }

    #[test]
    fn selinux_counts_only_while_it_enforces() {
        let under = |mode| selinux(tree(&[("sys/fs/selinux/enforce", mode)]).path()).is_some();
        assert!(under("1") && !under("0") && selinux(tree(&[]).path()).is_none());
    }

    #[test]
    fn a_kernel_is_judged_by_its_upstream_release() {
        let (release, build, btf) =
            ("proc/sys/kernel/osrelease", "proc/sys/kernel/version", ("sys/kernel/btf/vmlinux", ""));
        for (files, has_lane, has_seccomp) in [
            (
                &[(release, "6.1.0-41-amd64\n"), (build, "#1 SMP Debian 6.1.158-1 (2025-11-09)"), btf][..],
                true,
                true,
            ),
            (
                &[(release, "6.1.0-40-amd64\n"), (build, "#1 SMP Debian 6.1.153-1 (2025-09-20)"), btf],
                true,
                false,
            ),
            (
                &[
                    (release, "6.17.0-8-generic"),
                    ("proc/version_signature", "Ubuntu 6.17.0-8.8-generic 6.17.4\n"),
                    btf,
                ],
                true,
                true,
            ),
            (&[(release, "5.15.0-91-generic"), btf], false, false),
            (&[(release, "6.8.12"), btf], true, false),
            (&[(release, "6.18-rc1"), btf], true, true),
            (&[(release, "6.12.53+")], false, true),
            (
                &[(release, "7.0.0"), btf, ("sys/kernel/security/lockdown", "none [confidentiality]")],
                false,
                true,
            ),
        ] {
            let root = tree(files);
            let found = (kernel(root.path()).is_none(), seccomp(root.path()).is_none());
            assert_eq!(found, (has_lane, has_seccomp), "{files:?}");
        }
    }
}
