//! The failsafe's two tc filters. They have no state, and each link that they hang on keeps them loaded.

use std::os::fd::OwnedFd;

use libbpf_rs::ObjectBuilder;

use crate::guard::map::program_in;

const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/failsafe.bpf.o"));

pub struct Filters {
    pub from_pod: OwnedFd,
    pub to_pod: OwnedFd,
}

impl Filters {
    pub fn load() -> libbpf_rs::Result<Self> {
        let object = ObjectBuilder::default().open_memory(OBJECT)?.load()?;
        Ok(Self { from_pod: program_in(&object, "from_pod")?, to_pod: program_in(&object, "to_pod")? })
    }
}
