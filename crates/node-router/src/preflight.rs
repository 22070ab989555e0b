//! What would work on this node, found out before hostlane is installed. It leaves nothing behind.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hostlane_kernel::diag::SocketDiag;
use hostlane_kernel::host::{self, on_node};
use hostlane_kernel::netns;
use hostlane_model::report::Outcome::{Fail, Warn};
use hostlane_model::report::{Check, Outcome};
use nix::sched::{CloneFlags, unshare};
use rtnetlink::{LinkUnspec, LinkVeth, LinkVxlan};
use toml::Value;

use crate::config::{CniFolders, Config, Mode};
use crate::enforce::firewall::Firewall;
use crate::platform;
use crate::snapshot::Snapshot;

const CONTAINERD_CONFIGS: [&str; 4] = [
    "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
    "/etc/k0s/containerd.toml",
    "/etc/containerd/config.toml",
];
/// Each of the chart's values, its default, and containerd's names for it.
const PATHS: [(&str, &str, &[&str]); 3] = [
    ("paths.cniBin", "/opt/cni/bin", &["bin_dirs", "bin_dir"]),
    ("paths.cniConf", "/etc/cni/net.d", &["conf_dir"]),
    ("paths.nriSocket", "/var/run/nri/nri.sock", &["socket_path"]),
];

/// Call it in the node's network and PID namespaces, from a thread that has nothing else to do.
pub fn run(config: &Config) -> Result<Vec<Check>> {
    let (root, mut checks) = (Path::new(host::ROOT), Vec::new());
    let mut check = |name: &str, good: &str, severity: Outcome, trouble: Option<String>| {
        checks.push(Check::new(&config.node_name, name, good, severity, trouble.as_deref()));
    };
    let no_lane =
        |cause: Option<String>| cause.map(|cause| format!("pods would stay on the overlay: {cause}"));
    let failure = |outcome: Result<()>| outcome.err().map(|error| format!("{error:#}"));

    let containerd = CONTAINERD_CONFIGS.iter().find_map(|file| fs::read_to_string(on_node(file)).ok());
    let paths =
        runtime_paths(&containerd.unwrap_or_default()).context("reading containerd's configuration")?;
    let moved = PATHS.iter().zip(&paths).filter(|(usual, found)| usual.1 != *found);
    let values = Vec::from_iter(moved.map(|(usual, found)| format!("--set {}={found}", usual.0))).join(" ");
    check(
        "paths",
        "the chart's defaults fit",
        Warn,
        (!values.is_empty()).then(|| format!("install with {values}")),
    );
    let [cni_bin_dir, cni_conf_dir, nri] = paths.map(on_node);
    let folders = CniFolders { cni_bin_dir, cni_conf_dir };
    if let base @ Some(_) = platform::wrong_mode(Mode::Unset, &folders) {
        check("network", "", Warn, base);
    } else {
        check(
            "network",
            "no other plugin comes before hostlane",
            Fail,
            platform::rival_network(&folders.cni_conf_dir),
        );
        check("proxy", "kube-proxy is not in IPVS mode", Fail, platform::ipvs());
        let dropped = [false, true].into_iter().find_map(platform::legacy_forwarding);
        check("forwarding", "iptables-legacy drops no pod's packets", Fail, dropped);
    }

    let (overlay, revocation) = in_scratch_namespace(|| (try_overlay(config), try_revocation()))?;
    check("overlay", "the kernel has veth, VXLAN and nftables", Fail, failure(overlay));
    let obstacle = platform::kernel(root)
        .or(failure(revocation))
        .or(failure(host::unified_cgroups().map(drop).map_err(Into::into)));
    check("guard", "the kernel has what the lane needs", Warn, no_lane(obstacle));
    check("selinux", "not enforcing", Warn, no_lane(platform::selinux(root)));
    let no_nri = (!nri.exists()).then(|| "the container runtime has no NRI socket: turn NRI on".into());
    check("nri", "the container runtime offers NRI", Warn, no_lane(no_nri));
    check("programs", "/var/lib allows programs", Warn, platform::no_exec(&on_node("/var/lib")));
    check("seccomp", "pods may ask for hostlane.io/intercept", Warn, platform::seccomp(root));
    Ok(checks)
}

fn in_scratch_namespace<T>(work: impl FnOnce() -> T) -> Result<T> {
    // `within` brings the thread back.
    let work = || unshare(CloneFlags::CLONE_NEWNET).map(|()| work());
    netns::within(File::open("/proc/thread-self/ns/net")?, work)?.context("making a network namespace")
}

fn try_overlay(config: &Config) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (connection, netlink, _) = rtnetlink::new_connection()?;
        tokio::spawn(connection);
        netlink.link().set(LinkUnspec::new_with_name("lo").up().build()).execute().await?;
        netlink
            .link()
            .add(LinkVeth::new("one", "other").down().build())
            .execute()
            .await
            .context("making a veth")?;
        netlink
            .link()
            .add(LinkVxlan::new("tunnel", 1).down().build())
            .execute()
            .await
            .context("making a VXLAN device")
    })?;
    Firewall::open().context("opening nftables")?.apply(config, &Snapshot::default()).map(drop)
}

fn try_revocation() -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let client = TcpStream::connect(listener.local_addr()?)?;
    let destroyed = SocketDiag::open()?.destroy_tuple(client.local_addr()?, client.peer_addr()?);
    ensure!(destroyed.unwrap_or(false), "revoking connections needs CONFIG_INET_DIAG_DESTROY");
    Ok(())
}

/// In the order of [`PATHS`].
fn runtime_paths(containerd: &str) -> Result<[String; 3]> {
    let config = Value::Table(toml::from_str(containerd)?);
    Ok(PATHS
        .map(|(_, usual, keys)| keys.iter().find_map(|key| setting(&config, key)).unwrap_or(usual).into()))
}

/// The tables around it differ between versions of containerd.
fn setting<'a>(table: &'a Value, key: &str) -> Option<&'a str> {
    table.as_table()?.iter().find_map(|(name, inner)| {
        let value = inner.get(key).filter(|_| name == "cni" || name.starts_with("io.containerd.nri."));
        let text = value.and_then(|value| value.get(0).unwrap_or(value).as_str());
        text.filter(|text| !text.is_empty()).or_else(|| setting(inner, key))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_folders_are_found_in_each_version_of_containerds_configuration() {
        let usual = PATHS.map(|it| it.1);
        assert_eq!(runtime_paths("").unwrap(), usual);
        let second = "\u{feff}[plugins.\"io.containerd.grpc.v1.cri\".cni]\r\n  bin_dir = \"/home/kubernetes/bin\" # GKE\r\n\
            [plugins.other]\r\nsocket_path = '/other'";
        assert_eq!(runtime_paths(second).unwrap(), ["/home/kubernetes/bin", usual[1], usual[2]]);
        let third = "[plugins.'io.containerd.cri.v1.runtime'.cni]\nbin_dir = ''\nbin_dirs = ['/a', '/b']\nconf_dir = '/c'\n\
            [plugins.'io.containerd.nri.v1.nri']\nsocket_path = '/d'";
        assert_eq!(runtime_paths(third).unwrap(), ["/a", "/c", "/d"]);
        assert!(runtime_paths("[plugins").is_err());
    }
}
