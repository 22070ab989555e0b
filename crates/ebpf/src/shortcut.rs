//! The shortcut's tc filters, and the cache that they share. `bpf/shortcut/cache.h` explains each record.
//!
//! Nothing is pinned. The links keep a router's programs and maps alive until the next router replaces them.

use std::os::fd::OwnedFd;

use libbpf_rs::ObjectBuilder;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::flows::FlowTable;
use crate::guard::map::{Map, opener_of, program_in};
use crate::guard::records::{Address, records};

pub const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shortcut.bpf.o"));

records! {
    pub struct Settings {
        pub generation: u64,
        pub seed: [u64; 5],
        pub tcp_timeout: u32,
        pub vni: [u8; 4],
        pub port: [u8; 2],
        pub reserved: [u8; 6],
    }

    pub struct Tuple {
        pub source: Address,
        pub destination: Address,
        pub ports: [[u8; 2]; 2],
        pub protocol: u8,
        pub ipv6: u8,
        pub hops: u8,
        pub dscp: u8,
    }

    pub struct Origin {
        pub source: Address,
        pub destination: Address,
        pub link: u64,
    }

    pub struct Outcome {
        pub tuple: Tuple,
        pub wrapping: [u64; 11],
        pub link: u32,
        pub priority: u32,
        pub mark: u32,
        pub tunnel_size: u16,
        pub skips_link: u16,
    }

    pub struct Entry {
        pub lock: u32,
        pub nonce: u16,
        pub longest: u16,
        pub tuple: Tuple,
        pub origin: Origin,
        pub outcome: Outcome,
        pub generation: u64,
        pub began: u64,
        pub bytes: u64,
        pub has_left: u8,
        pub is_proven: u8,
        pub is_closed: u8,
        pub reserved: [u8; 5],
    }

    pub struct Usage {
        pub sent: u64,
        pub received: u64,
    }
}

pub struct Programs {
    /// For a link's ingress, and then its egress.
    pub on_pod: [OwnedFd; 2],
    pub on_uplink: [OwnedFd; 2],
    /// Its only key is zero.
    pub configuration: Map<u32, Settings>,
    pub cache: Map<u32, Entry>,
    /// By a pod's link.
    pub usages: Map<u32, Usage>,
}

impl Programs {
    /// Conntrack must be loaded.
    pub fn load(flows: Option<&FlowTable>) -> libbpf_rs::Result<Self> {
        let mut object = ObjectBuilder::default().open_memory(OBJECT)?;
        FlowTable::lend(flows, &mut object)?;
        let object = object.load()?;
        let (program, maps) = (|name| program_in(&object, name), &opener_of(&object));
        Ok(Self {
            on_pod: [program("from_pod")?, program("to_pod")?],
            on_uplink: [program("from_uplink")?, program("to_uplink")?],
            configuration: Map::open(maps, "configuration")?,
            cache: Map::open(maps, "cache")?,
            usages: Map::open(maps, "usages")?,
        })
    }
}
