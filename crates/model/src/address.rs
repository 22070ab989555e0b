//! One type per address role, so that a pod's address cannot be passed as a node's.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// The next hop of every pod's default route. A permanent neighbour entry stands in for it.
    pub fn pod_gateway(self) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::new(169, 254, 1, 1).into(),
            Self::V6 => Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1).into(),
        }
    }
}

macro_rules! address_role {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub IpAddr);

        impl $name {
            pub fn family(self) -> Family {
                Family::of(self.0)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    };
}

address_role! {
    /// An address out of a node's podCIDR.
    PodIp
}

address_role! {
    /// An address of a node on the network between nodes.
    NodeIp
}

/// The node's own address on the overlay: the first of its podCIDR, which no pod is given.
pub fn tunnel_address(pod_cidr: IpNet) -> IpAddr {
    match pod_cidr.network() {
        IpAddr::V4(first) => first.into(),
        // The all-zero IPv6 host is the subnet-router anycast address.
        IpAddr::V6(first) => Ipv6Addr::from(first.to_bits() | 1).into(),
    }
}
