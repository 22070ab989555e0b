//! What the CNI plugin and the routers must agree on to wire a pod, without asking each other.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::sandbox::{Sandbox, SandboxId};

/// hostlane's own fields in the CNI configuration, which the router writes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodNetwork {
    /// The node's podCIDRs, at most one per family.
    pub ranges: Vec<IpNet>,
    pub mtu: u32,
}

/// The name of the VXLAN device.
pub const TUNNEL: &str = "hostlane.vx";
pub const VNI: u32 = 26732;

/// The node's end of the link to the lane's namespace.
pub const LANE_LINK: &str = "hostlane.lane";
/// Of both its ends.
pub const LANE_MAC: Mac = [2, b'h', b'l', 0, 0, 1];

/// The WireGuard device. The names of the two links in front of it begin the same way.
pub const WIREGUARD: &str = "hostlane.wg";
/// The Ethernet link that stands in for the uplink, on the way to a node that encrypts.
pub const ENCRYPTED_LINK: &str = "hostlane.wg.eth";
/// The bit of the mark that sends a pod's packets for such a node's own address through the tunnel.
pub const TO_NODE_MARK: u32 = 0x1000;

/// Inner Ethernet, VXLAN and UDP.
const TUNNEL_HEADERS: u32 = 14 + 8 + 8;

/// In a pod, delivers a doorbell's packets there, though they bear a client's address.
pub const DOORBELL_TABLE: u32 = 26732;
/// Of the rule that leads there: ahead of those that other software adds, and after the local table's.
pub const DOORBELL_PRIORITY: u32 = 10;

/// IPv6 does not run on a link with a smaller MTU.
pub const MIN_IPV6_MTU: u32 = 1280;

pub type Mac = [u8; 6];

/// The MAC of every veth's node end, and so of every pod's gateway.
pub const GATEWAY_MAC: Mac = [0x0e, b'h', b'l', 0, 0, 1];

/// What the tunnel adds to a pod's packet.
pub const fn tunnel_overhead(over_ipv4: bool) -> u32 {
    TUNNEL_HEADERS + if over_ipv4 { 20 } else { 40 }
}

/// What WireGuard adds to that: IP, UDP, its own header and its tag.
pub const fn wireguard_overhead(over_ipv4: bool) -> u32 {
    8 + 16 + 16 + if over_ipv4 { 20 } else { 40 }
}

/// The switches under `/proc/sys/net` that give a pod's answers to a doorbell the doorbell's mark.
pub fn doorbell_sysctls(sandbox: &Sandbox) -> impl Iterator<Item = &'static str> {
    let ipv6 = sandbox.addresses.iter().any(|address| address.0.is_ipv6()).then_some("ipv6/fwmark_reflect");
    ["ipv4/tcp_fwmark_accept", "ipv4/fwmark_reflect"].into_iter().chain(ipv6)
}

pub fn pod_mac(sandbox: SandboxId) -> Mac {
    local_mac(sandbox.0)
}

pub fn tunnel_mac(node_name: &str) -> Mac {
    local_mac(stable_hash(node_name.bytes()))
}

/// A unicast, locally administered address with 46 bits of the hash.
fn local_mac(hash: u64) -> Mac {
    let [a, b, c, d, e, f, ..] = (hash ^ (hash >> 48)).to_le_bytes();
    [f & 0xfc | 0x02, e, d, c, b, a]
}

/// FNV-1a, which unlike the standard library's hash is the same in every version.
pub(crate) fn stable_hash(bytes: impl Iterator<Item = u8>) -> u64 {
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3))
}
