//! The shaper: eBPF classifiers for tc, and the programs that pace lane connections.
//!
//! Its maps are not pinned. tc filters keep a router's programs and maps alive until the next router
//! replaces each of them with its own.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use hostlane_kernel::host::GuardPaths;
use libbpf_rs::{Iter, Link, MapCore, MapFlags, MapHandle, Object};
use zerocopy::{Immutable, IntoBytes};

use crate::guard::load::attach;
use crate::guard::load::beside_guard;
use crate::guard::{map_path, program_path};

const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shaper.bpf.o"));
/// These hang on sockets or are the boundary's too, so they last as long as the guard.
const SHARED_MAPS: [&str; 4] = ["tags", "paced", "namespace", "shaped"];
const OWN_MAPS: [&str; 3] = ["limits", "link_limits", "discard_class"];
const PACE_NEW: &str = "pace_new";

/// As `bpf/shaper.bpf.c` lays it out. Zero means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(C)]
pub struct Limit {
    /// In bytes per second.
    pub connection_rate: u32,
    pub egress_class: u32,
    pub ingress_class: u32,
    pub dscp: u32,
    /// If the pod has an RDMA device: one RoCE packet in so many asks for an acknowledgement.
    pub egress_ack_spacing: u16,
    pub ingress_ack_spacing: u16,
    /// The link that has the classes.
    pub device: u32,
    pub probes_repaid: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Classifier {
    // Each of these gives a packet that it matches the priority that names its HTB class.
    FromPod,
    ToPod,
    LaneOut,
    LaneIn,
    // These two redirect packets by themselves.
    HairpinOut,
    HairpinIn,
}

pub struct Shaper {
    paths: GuardPaths,
    object: Object,
    pace_all: Link,
    /// The rates that live connections are known to have.
    paced: Option<HashMap<u64, u32>>,
}

impl Shaper {
    /// Packets beyond a connection's own limit are sorted into `discard_class`.
    pub fn load(paths: GuardPaths, discard_class: u32) -> libbpf_rs::Result<Self> {
        for directory in [map_path(&paths.pins, ""), program_path(&paths.pins, "")] {
            fs::create_dir_all(directory)?;
        }
        let object = beside_guard(OBJECT, &paths.pins, &SHARED_MAPS, &OWN_MAPS)?;
        let object = object.load()?;
        let pace_all = program(&object, "pace_all")?.attach()?;
        let shaper = Self { paths, object, pace_all, paced: None };
        shaper.set_only_entry("discard_class", discard_class)?;
        Ok(shaper)
    }

    pub fn classifier(&self, classifier: Classifier) -> libbpf_rs::Result<OwnedFd> {
        let name = match classifier {
            Classifier::FromPod => "from_pod",
            Classifier::ToPod => "to_pod",
            Classifier::LaneOut => "lane_out",
            Classifier::LaneIn => "lane_in",
            Classifier::HairpinOut => "hairpin_out",
            Classifier::HairpinIn => "hairpin_in",
        };
        Ok(program(&self.object, name)?.as_fd().try_clone_to_owned()?)
    }

    /// Replaces all limits, by sandbox and by the index of its veth.
    pub fn set(&self, pods: &HashMap<u64, Limit>, links: &HashMap<u64, Limit>) -> libbpf_rs::Result<()> {
        for (name, limits) in [("limits", pods), ("link_limits", links)] {
            let map = self.map(name)?;
            limits
                .iter()
                .try_for_each(|(key, limit)| map.update(key.as_bytes(), limit.as_bytes(), MapFlags::ANY))?;
            let stale: Vec<_> =
                map.keys().filter(|key| !limits.keys().any(|kept| kept.as_bytes() == key)).collect();
            stale.iter().try_for_each(|key| map.delete(key))?;
        }
        self.set_only_entry("shaped", pods.values().any(|limit| limit.ingress_class != 0).into())
    }

    /// Has new and live lane connections keep to the rates that were set. The caller is in their namespace.
    pub fn pace(&mut self, pods: &HashMap<u64, Limit>) -> libbpf_rs::Result<()> {
        let rates = pods.iter().map(|(sandbox, limit)| (*sandbox, limit.connection_rate));
        let rates: HashMap<_, _> = rates.filter(|(_, rate)| *rate != 0).collect();
        if self.paced.as_ref() != Some(&rates) {
            let pin = program_path(&self.paths.pins, PACE_NEW);
            if !rates.is_empty() {
                attach(&program(&self.object, PACE_NEW)?, &self.paths.cgroup, &pin)?;
            } else if pin.exists() {
                fs::remove_file(pin)?;
            }
            // Reading the iterator runs its program on every TCP socket there.
            io::copy(&mut Iter::new(&self.pace_all)?, &mut io::sink())?;
            self.paced = Some(rates);
        }
        Ok(())
    }

    fn set_only_entry(&self, array: &str, value: u32) -> libbpf_rs::Result<()> {
        self.map(array)?.update(0u32.as_bytes(), value.as_bytes(), MapFlags::ANY)
    }

    fn map(&self, name: &str) -> libbpf_rs::Result<MapHandle> {
        MapHandle::try_from(&self.object.maps().find(|map| map.name() == name).ok_or_else(|| missing(name))?)
    }
}

fn program<'a>(object: &'a Object, name: &str) -> io::Result<libbpf_rs::ProgramMut<'a>> {
    object.progs_mut().find(|program| program.name() == name).ok_or_else(|| missing(name))
}

fn missing(name: &str) -> io::Error {
    io::Error::other(format!("the shaper has no {name}"))
}
