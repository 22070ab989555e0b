//! The keys and values of the guard's maps, as `bpf/maps.h` lays them out and explains them.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most listeners that share one lane port.
pub const MAX_SLOTS: u16 = 256;
/// Stands for "no pod": the sandbox of the routers' probes.
pub const PROBE_SANDBOX: u64 = 0;

macro_rules! records {
    ($($(#[$attribute:meta])* pub struct $name:ident $body:tt)*) => {$(
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name $body
    )*};
}
pub(crate) use records;

records! {
    pub struct Tag {
        pub sandbox: u64,
        pub port_id: u64,
        pub ticket: u64,
        pub local: Address,
        pub peer: Address,
        pub peer_pod: Address,
        pub local_port: u16,
        pub peer_port: u16,
        pub peer_pod_port: u16,
        pub role: Role,
        pub slot: Slot,
        pub reserved: u32,
        pub shadow: [i32; 6],
    }

    pub struct Pod {
        pub max_connections: u32,
        pub time_waits: u32,
    }

    pub struct CloseCounts {
        pub closed: u64,
        pub short_lived: u64,
    }

    pub struct AcceptCounts {
        pub arrived: u64,
        pub close_counts: CloseCounts,
    }

    pub struct Usage {
        pub dialed: u64,
        pub accepted: u64,
        pub closed: u64,
        pub released: u64,
        pub bytes_sent: u64,
        pub bytes_received: u64,
    }

    pub struct GrantKey {
        pub sandbox: u64,
        pub destination: Address,
        pub port: u16,
        pub reserved: [u16; 3],
    }

    pub struct Grant {
        pub id: u64,
        pub last_used: u64,
        pub close_counts: CloseCounts,
        pub source: Address,
        pub routes: u32,
        pub reserved: u32,
    }

    pub struct RouteKey {
        pub grant: u64,
        pub index: u64,
    }

    pub struct Route {
        pub lease: u64,
        pub ticket: u64,
        pub own_node: Address,
        pub node: Address,
        pub pod: Address,
        pub lane_port: u16,
        pub pod_port: u16,
        pub reserved: u32,
    }

    pub struct Ticket {
        pub port_id: u64,
        pub client_node: Address,
        pub client: Address,
        pub server: Address,
    }

    pub struct LanePort {
        pub id: u64,
        pub sandbox: u64,
        pub bound: Address,
        pub port: u16,
        pub slots: u16,
        pub ipv6: u16,
        pub ipv6_only: u16,
    }

    pub struct Namespace {
        pub cookie: u64,
        pub id: u32,
        pub link: u32,
        pub inner_link: u32,
        pub encrypted_link: u32,
    }

    pub struct Peer {
        pub own_node: Address,
        pub next_hop: Address,
        pub uplink: u32,
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Address(pub [u8; 16]);

impl Address {
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    pub fn with_port(self, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip(), port)
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        Self(match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        })
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ip().fmt(formatter)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Role(u16);

impl Role {
    pub const SPARE: Self = Self(1);
    pub const CLIENT: Self = Self(2);
    pub const COMPANION: Self = Self(3);
    pub const SERVER: Self = Self(4);
}

/// One listener's slot at a lane port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[repr(transparent)]
#[derive(FromBytes, IntoBytes, Immutable)]
pub struct Slot(u32);

impl Slot {
    pub fn new(lane_port: u16, index: u16) -> Self {
        Self(u32::from(lane_port) << 16 | u32::from(index))
    }

    pub fn lane_port(self) -> u16 {
        (self.0 >> 16) as u16
    }

    pub fn index(self) -> u16 {
        self.0 as u16
    }
}

impl GrantKey {
    pub fn new(sandbox: u64, destination: SocketAddr) -> Self {
        Self { sandbox, destination: destination.ip().into(), port: destination.port(), reserved: [0; 3] }
    }
}

impl CloseCounts {
    /// Whether connections are short is judged by about this many connections.
    pub const SAMPLE: u64 = 1000;

    pub fn since(self, before: Self) -> Self {
        Self {
            closed: self.closed.wrapping_sub(before.closed),
            short_lived: self.short_lived.wrapping_sub(before.short_lived),
        }
    }

    /// With some slack, since the counters are read while connections close.
    pub fn were_all_short_lived(self) -> bool {
        self.short_lived + 2 >= self.closed
    }
}

impl Usage {
    /// Connections that are open now.
    pub fn connections(&self) -> u64 {
        (self.dialed + self.accepted).saturating_sub(self.closed)
    }
}
