//! The guard: eBPF programs that confine host sockets, and the pinned maps that instruct them.

pub mod boundary;
pub mod load;
pub mod map;
pub mod records;
pub mod sockets;

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hostlane_kernel::diag::{SocketDiag, Tagged};
use libbpf_rs::{MapCore, MapHandle};
use map::{Map, Opener};
use records::{
    Address, Grant, GrantKey, LanePort, Namespace, Peer, Pod, Route, RouteKey, Slot, Tag, Ticket, Usage,
};
use rustix::time::{ClockId, clock_gettime};

/// A host socket that a pod holds or held.
pub type LaneSocket = Tagged<Tag>;

/// The version of the maps' layout, and the name of the directory that they are pinned in.
const LAYOUT: &str = "v1";
/// The program that hangs on each companion and not on the cgroup.
const SLOT_PROGRAM: &str = "pick_slot";
/// The names under which this layout pins them.
const PINNED_AS: [(&str, &str); 3] =
    [("lane_ports", "doors"), ("accept_counts", "arrivals"), (SLOT_PROGRAM, "seat")];

pub struct Guard {
    /// By descriptor.
    pub tags: Map<i32, Tag>,
    pub pods: Map<u64, Pod>,
    pub usages: Map<u64, Usage>,
    pub grants: Map<GrantKey, Grant>,
    pub routes: Map<RouteKey, Route>,
    pub leases: Map<u64, u64>,
    pub tickets: Map<u64, Ticket>,
    /// By lane port.
    pub lane_ports: Map<u32, LanePort>,
    /// Takes a descriptor, and gives back the socket's cookie.
    pub listeners: Map<Slot, u64>,
    pub companions: Map<Slot, u64>,
    /// By sandbox, as a lease is.
    pub unlisted: Map<u64, u64>,
    pub accept_counts: Map<Slot, records::AcceptCounts>,
    /// Its only key is zero.
    pub namespace: Map<u32, Namespace>,
    pub peers: Map<Address, Peer>,
    pins: PathBuf,
}

impl Guard {
    /// Opens a guard that [`load::load`] has pinned below `pins`.
    pub fn open(pins: &Path) -> io::Result<Self> {
        Self::over(pins, &|name, sizes| {
            let map = open_map(pins, name)?;
            if [map.key_size(), map.value_size()].map(|size| size as usize) != sizes {
                return Err(io::Error::other(format!(
                    "the map {name} has another layout than this version's"
                )));
            }
            Ok(Box::new(map))
        })
    }

    pub fn over(pins: &Path, maps: Opener<'_>) -> io::Result<Self> {
        Ok(Self {
            tags: Map::open(maps, "tags")?,
            pods: Map::open(maps, "pods")?,
            usages: Map::open(maps, "usages")?,
            grants: Map::open(maps, "grants")?,
            routes: Map::open(maps, "routes")?,
            leases: Map::open(maps, "leases")?,
            tickets: Map::open(maps, "tickets")?,
            lane_ports: Map::open(maps, "lane_ports")?,
            listeners: Map::open(maps, "listeners")?,
            companions: Map::open(maps, "companions")?,
            unlisted: Map::open(maps, "unlisted")?,
            accept_counts: Map::open(maps, "accept_counts")?,
            namespace: Map::open(maps, "namespace")?,
            peers: Map::open(maps, "peers")?,
            pins: pins.into(),
        })
    }

    pub fn sockets(&self, diag: &mut SocketDiag) -> io::Result<Vec<LaneSocket>> {
        lane_sockets(&self.pins, diag)
    }
}

/// Those in the namespace of `diag`, which takes some milliseconds. A node that has had no guard since it booted has none.
pub fn lane_sockets(pins: &Path, diag: &mut SocketDiag) -> io::Result<Vec<LaneSocket>> {
    match map_path(pins, "tags").try_exists()? {
        true => diag.tagged(open_map(pins, "tags")?.as_fd()),
        false => Ok(Vec::new()),
    }
}

fn open_map(pins: &Path, name: &str) -> io::Result<MapHandle> {
    MapHandle::from_pinned_path(map_path(pins, name))
        .map_err(|error| io::Error::other(format!("opening the map {name}: {error}")))
}

/// The time by the clock of leases and grants.
pub fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

pub fn map_path(pins: &Path, name: &str) -> PathBuf {
    pins.join(LAYOUT).join("maps").join(pinned(name))
}

/// Where the program's link is pinned or, if it has none, the program itself.
pub fn program_path(pins: &Path, name: &str) -> PathBuf {
    pins.join(LAYOUT).join("programs").join(pinned(name))
}

fn pinned(name: &str) -> &str {
    PINNED_AS.iter().find(|(own, _)| *own == name).map_or(name, |(_, pinned)| pinned)
}
