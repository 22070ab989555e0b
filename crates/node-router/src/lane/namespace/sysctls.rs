//! The sysctls of the lane's namespace: the node's for TCP, and a few of its own.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::Result;
use hostlane_kernel::diag::SocketDiag;
use hostlane_kernel::netns;

use crate::sysctl;

const ROOT: &str = "/proc/sys/net";
const OWN: [(&str, &str); 9] = [
    // A companion gets the backlog of its listener, to which the pod's own setting has applied.
    ("core/somaxconn", "65535"),
    // Below the ports of pods, so that no server sees one peer address twice, and below the node's.
    ("ipv4/ip_local_port_range", "1024\t32767"),
    ("ipv4/tcp_tw_reuse", "1"),
    ("ipv4/ip_forward", "0"),
    ("ipv4/conf/all/rp_filter", "0"),
    ("ipv4/conf/default/rp_filter", "0"),
    // The shaper sends packets back in that come from the namespace's own address.
    ("ipv4/conf/all/accept_local", "1"),
    ("ipv6/conf/default/disable_ipv6", "0"),
    // No link-local address.
    ("ipv6/conf/default/addr_gen_mode", "1"),
];

pub fn copy(namespace: &File, lane_ports: &RangeInclusive<u16>) -> Result<()> {
    let root = Path::new(ROOT);
    let tcp = fs::read_dir(root.join("ipv4"))?
        .flatten()
        .filter(|it| it.file_name().as_encoded_bytes().starts_with(b"tcp_"));
    let read = |path: PathBuf| fs::read_to_string(&path).ok().map(|value| (path, value));
    let mut copied = BTreeMap::from_iter(tcp.map(|it| it.path()).filter_map(read));
    copied.retain(|path, _| {
        !OWN.iter().any(|(own, _)| path.ends_with(own)) && !path.ends_with("tcp_fastopen_key")
    });

    // A connection from one of these could be taken for one to the node's own server.
    let served = SocketDiag::open()?.listeners()?.into_iter().map(|listener| listener.port..=listener.port);
    let reserved =
        served.chain([lane_ports.clone()]).map(|ports| format!("{}-{}", ports.start(), ports.end()));
    let reserved = Vec::from_iter(reserved).join(",");

    netns::within(namespace, || {
        // Some are the whole machine's, and cannot be set here.
        copied.iter().for_each(|(path, value)| drop(sysctl::set(path, value.trim())));
        let own = OWN.into_iter().chain([("ipv4/ip_local_reserved_ports", &*reserved)]);
        own.map(|(name, value)| (root.join(name), value))
            .filter(|(path, _)| path.exists())
            .try_for_each(|(path, value)| sysctl::set(&path, value))
    })?
}
