//! The guard: eBPF programs that confine host sockets, and the pinned maps that instruct them.

pub mod load;
pub mod map;
pub mod records;
pub mod sockets;

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use map::Map;
use records::{Door, Grant, GrantKey, Pod, Route, RouteKey, Seat, Tag, Ticket, Usage};
use rustix::time::{ClockId, clock_gettime};

/// The version of the maps' layout, and the name of the directory that they are pinned in.
const LAYOUT: &str = "v1";
/// The program that hangs on each companion and not on the cgroup.
const SEAT_PROGRAM: &str = "seat";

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
    pub doors: Map<u32, Door>,
    /// Takes a descriptor, and gives back the socket's cookie.
    pub listeners: Map<Seat, u64>,
    pub companions: Map<Seat, u64>,
    pub arrivals: Map<Seat, records::Arrivals>,
    seat_program: PathBuf,
}

impl Guard {
    /// Opens a guard that [`load::load`] has pinned below `pins`.
    pub fn open(pins: &Path) -> io::Result<Self> {
        let pinned = |name| map_path(pins, name);
        Ok(Self {
            tags: open_tags(pins)?,
            pods: Map::open(&pinned("pods"))?,
            usages: Map::open(&pinned("usages"))?,
            grants: Map::open(&pinned("grants"))?,
            routes: Map::open(&pinned("routes"))?,
            leases: Map::open(&pinned("leases"))?,
            tickets: Map::open(&pinned("tickets"))?,
            doors: Map::open(&pinned("doors"))?,
            listeners: Map::open(&pinned("listeners"))?,
            companions: Map::open(&pinned("companions"))?,
            arrivals: Map::open(&pinned("arrivals"))?,
            seat_program: program_path(pins, SEAT_PROGRAM),
        })
    }

    /// Opened at each use, because a newer router may have pinned a newer program.
    fn seat_program(&self) -> io::Result<OwnedFd> {
        map::open_pinned(&self.seat_program)
    }
}

/// The one map that it takes to list lane sockets.
pub fn open_tags(pins: &Path) -> io::Result<Map<i32, Tag>> {
    Map::open(&map_path(pins, "tags"))
}

/// The time by the clock of leases and grants.
pub fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

pub fn map_path(pins: &Path, name: &str) -> PathBuf {
    pins.join(LAYOUT).join("maps").join(name)
}

/// Where the program's link is pinned or, if it has none, the program itself.
pub fn program_path(pins: &Path, name: &str) -> PathBuf {
    pins.join(LAYOUT).join("programs").join(name)
}
