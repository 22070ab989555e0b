//! The failsafe's two tc filters. They have no state, and each link that they hang on keeps them loaded.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use libbpf_rs::ObjectBuilder;

const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/failsafe.bpf.o"));

pub struct Filters {
    pub from_pod: OwnedFd,
    pub to_pod: OwnedFd,
}

impl Filters {
    pub fn load() -> libbpf_rs::Result<Self> {
        let object = ObjectBuilder::default().open_memory(OBJECT)?.load()?;
        let program = |name| {
            let program = object.progs().find(|program| program.name() == name);
            program.ok_or(io::ErrorKind::NotFound)?.as_fd().try_clone_to_owned()
        };
        Ok(Self { from_pod: program("from_pod")?, to_pod: program("to_pod")? })
    }
}
