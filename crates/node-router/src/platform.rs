//! What a node's kernel and its other software leave of hostlane. Each function says what stands in the way, if anything.
//!
//! `root` is the node's file system.

use std::fs;
use std::path::Path;

use hostlane_kernel::legacy_iptables;
use hostlane_model::linux::{self, Version};
use hostlane_model::sandbox::{LINK_PREFIX, NETWORK};
use nix::net::if_::if_nametoindex;
use nix::sys::statvfs::{FsFlags, statvfs};

/// The extensions of the files that a container runtime takes for a network's configuration.
const CNI_EXTENSIONS: [&str; 3] = ["conf", "conflist", "json"];
pub const CONFLIST: &str = "10-hostlane.conflist";

/// IPVS delivers a Service's packets past the forward hook, where policy is enforced.
pub fn ipvs() -> Option<String> {
    let advice = "kube-proxy is in IPVS mode, under which NetworkPolicy would not hold: \
        switch it to iptables or nftables mode, then reboot the node or delete the link kube-ipvs0";
    if_nametoindex("kube-ipvs0").is_ok().then(|| advice.into())
}

/// The runtime uses the first file by name. One that names hostlane, as Multus' does, passes pods on to it.
pub fn rival_network(folder: &Path) -> Option<String> {
    let files = fs::read_dir(folder).ok()?.flatten().map(|entry| entry.path());
    let first = files
        .filter(|file| {
            file.is_file() && CNI_EXTENSIONS.iter().any(|it| file.extension() == Some(it.as_ref()))
        })
        .min()?;
    let name = first.file_name()?.to_string_lossy();
    (*name < *CONFLIST && !String::from_utf8_lossy(&fs::read(&first).ok()?).contains(NETWORK)).then(|| {
        format!(
            "the container runtime would use another plugin's {name}, and its pods would have no NetworkPolicy: \
            remove that plugin, and that file from the node's CNI configuration folder"
        )
    })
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
