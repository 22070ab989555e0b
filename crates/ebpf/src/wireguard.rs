//! The two tc filters that give the WireGuard device an Ethernet link. Each link that they hang on keeps them loaded.

use std::os::fd::OwnedFd;

use libbpf_rs::ObjectBuilder;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::guard::map::{Map, opener_of, program_in};
use crate::guard::records::records;

const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/wireguard.bpf.o"));

records! {
    pub struct Links {
        pub wireguard: u32,
        pub ethernet: u32,
    }
}

pub struct Filters {
    pub to_wireguard: OwnedFd,
    pub from_wireguard: OwnedFd,
    pub links: Map<u32, Links>,
}

impl Filters {
    pub fn load() -> libbpf_rs::Result<Self> {
        let object = ObjectBuilder::default().open_memory(OBJECT)?.load()?;
        Ok(Self {
            to_wireguard: program_in(&object, "to_wireguard")?,
            from_wireguard: program_in(&object, "from_wireguard")?,
            links: Map::open(&opener_of(&object), "links")?,
        })
    }
}
