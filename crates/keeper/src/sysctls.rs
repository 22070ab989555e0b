//! A host socket follows the lane's sysctls, which are the node's. Where the pod's differ, it gets the pod's as socket options.

use std::fs;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::OnceLock;

use hostlane_kernel::{netns, socket};

const SYSCTLS: [(&str, i32); 4] = [
    ("tcp_keepalive_time", libc::TCP_KEEPIDLE),
    ("tcp_keepalive_intvl", libc::TCP_KEEPINTVL),
    ("tcp_keepalive_probes", libc::TCP_KEEPCNT),
    ("tcp_syn_retries", libc::TCP_SYNCNT),
];

pub struct PodSysctls {
    netns: PathBuf,
    /// Read at first use: the runtime writes a pod's sysctls after its network is set up.
    options: OnceLock<Vec<(i32, i32)>>,
}

impl PodSysctls {
    pub fn of(netns: PathBuf) -> Self {
        Self { netns, options: OnceLock::new() }
    }

    pub fn apply(&self, host_socket: impl AsFd) {
        for &(option, value) in self.options.get_or_init(|| self.differences()) {
            // The sysctls take values that the options refuse. The node's value then stands.
            let _ = socket::set_option(&host_socket, libc::IPPROTO_TCP, option, value);
        }
    }

    fn differences(&self) -> Vec<(i32, i32)> {
        let node = read();
        netns::run_in(&self.netns, read)
            .unwrap_or_default()
            .into_iter()
            .filter(|pod| !node.contains(pod))
            .collect()
    }
}

fn read() -> Vec<(i32, i32)> {
    let value = |name| fs::read_to_string(format!("/proc/sys/net/ipv4/{name}")).ok()?.trim().parse().ok();
    SYSCTLS.iter().filter_map(|&(name, option)| Some((option, value(name)?))).collect()
}
