//! The flow table, and the programs that keep it. `bpf/flows/table.h` explains each record.
//!
//! Nothing is pinned: each router starts with an empty table.

use std::os::fd::{AsFd, OwnedFd};

use hostlane_kernel::host::GuardPaths;
use libbpf_rs::{Link, MapCore, MapFlags, MapHandle, ObjectBuilder, OpenObject};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::guard::load::{attach_all, beside_guard};
use crate::guard::map::{Map, handle_in, opener_of, program_in};
use crate::guard::records::{Address, records};

pub const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/flows.bpf.o"));
const LANE_OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/lane_flows.bpf.o"));
const MAPS: [&str; 3] = ["flows", "allowances", "losses"];
pub const CAPACITY: usize = 65_536;
const BATCH: u32 = 1024;

records! {
    #[derive(Hash)]
    pub struct FlowKey {
        pub owner: u64,
        pub peer: Address,
        pub local_port: u16,
        pub peer_port: u16,
        pub protocol: u32,
    }

    pub struct Flow {
        pub began: u64,
        pub ended: u64,
        pub bytes: [u64; 2],
        pub next_sequence: [u32; 2],
        pub backend: Address,
        pub backend_port: u16,
        pub is_server: u8,
        pub is_established: u8,
        pub took_shortcut: u8,
        pub has_finished: [u8; 2],
        pub reserved: u8,
    }

    pub struct Losses {
        pub flows: u64,
        pub bytes: [u64; 2],
    }
}

pub struct FlowTable {
    /// For the ingress of a pod's link, and then its egress.
    pub filters: [OwnedFd; 2],
    pub flows: Map<FlowKey, Flow>,
    /// By owner, as are the losses.
    pub allowances: Map<u64, i64>,
    pub losses: Map<u64, Losses>,
    /// Those of [`MAPS`].
    handles: [MapHandle; 3],
}

impl FlowTable {
    pub fn load() -> libbpf_rs::Result<Self> {
        let object = ObjectBuilder::default().open_memory(OBJECT)?.load()?;
        let ([flows, allowances, losses], maps) =
            (MAPS.map(|name| handle_in(&object, name)), &opener_of(&object));
        Ok(Self {
            filters: [program_in(&object, "record_sent")?, program_in(&object, "record_received")?],
            flows: Map::open(maps, "flows")?,
            allowances: Map::open(maps, "allowances")?,
            losses: Map::open(maps, "losses")?,
            handles: [flows?, allowances?, losses?],
        })
    }

    /// Takes in the lane's connections too, for as long as the link is kept. The guard must be loaded.
    pub fn follow_lane(&self, paths: &GuardPaths) -> libbpf_rs::Result<Vec<Link>> {
        let mut object = beside_guard(LANE_OBJECT, &paths.pins, &["tags"], &MAPS)?;
        Self::lend(Some(self), &mut object)?;
        attach_all(&object.load()?, &paths.cgroup)
    }

    /// Gives another object's programs this table, or else one in which they find nothing.
    pub(crate) fn lend(table: Option<&Self>, object: &mut OpenObject) -> libbpf_rs::Result<()> {
        object.maps_mut().try_for_each(|mut map| {
            match (MAPS.iter().position(|name| map.name() == *name), table) {
                (Some(index), Some(table)) => map.reuse_fd(table.handles[index].as_fd()),
                (Some(_), None) => map.set_max_entries(1),
                (None, _) => Ok(()),
            }
        })
    }

    /// Every flow, in few system calls.
    pub fn list(&self) -> libbpf_rs::Result<impl Iterator<Item = (FlowKey, Flow)>> {
        let entries = self.handles[0].lookup_batch(BATCH, MapFlags::ANY, MapFlags::ANY)?;
        Ok(entries.filter_map(|(key, flow)| {
            FlowKey::read_from_bytes(&key).ok().zip(Flow::read_from_bytes(&flow).ok())
        }))
    }
}
