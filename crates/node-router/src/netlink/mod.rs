//! What the router asks of the kernel's routing, netfilter, traffic control and RDMA, and hears from them.

pub mod nftables;
pub mod rdma;
pub mod routing;
pub mod rule;
pub mod tc;
pub mod watch;
pub mod wireguard;
pub mod xfrm;

use hostlane_kernel::netlink;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};

/// The index of every namespace's loopback.
pub const LOOPBACK: u32 = 1;

/// By name.
pub type Links = std::collections::HashMap<String, rtnetlink::packet_route::link::LinkMessage>;

/// The value of the first netlink attribute of one variant.
macro_rules! find {
    ($attributes:expr, $variant:path) => {
        $attributes.iter().find_map(|attribute| match attribute {
            $variant(value) => Some(value),
            _ => None,
        })
    };
}
pub(crate) use find;

pub fn netfilter_request(
    family: NetfilterProtoFamily,
    body: impl Into<NetfilterMessageInner>,
    flags: u16,
) -> Vec<u8> {
    netlink::request(&NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), body), flags)
}
