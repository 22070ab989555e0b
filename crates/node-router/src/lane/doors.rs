//! Doors: the lane ports of this node, each standing for one address and port of one pod.
//!
//! Every listener at that place has a seat in the door, with a companion of its own. A listener that
//! restarts takes a seat in the same door, so the grants that name it stay good.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, ensure};
use hostlane_kernel::control::{Command, CompanionSpec};
use hostlane_kernel::guard::records::{self, MAX_SEATS, Seat};
use hostlane_kernel::guard::{Guard, sockets};
use hostlane_model::sandbox::SandboxId;

use super::keeper::Keeper;
use super::listener::Listener;
use super::{REST, probe, random_id};

const MAX_DOORS_PER_POD: usize = 32;
const MAX_COMPANIONS_PER_POD: usize = 512;
/// For a companion made again when neither keeper nor router kept the first.
const DEFAULT_BACKLOG: u32 = 4096;

/// Where in its pod a listener is bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub bound: SocketAddr,
    pub ipv6_only: bool,
}

impl Place {
    /// Whether a connection to `address` can reach this place. Among several, the kernel picks the highest.
    pub fn rank(self, address: IpAddr) -> Option<u8> {
        let bound = self.bound.ip().to_canonical();
        let wildcard = bound.is_unspecified()
            && (bound.is_ipv4() == address.is_ipv4() || (address.is_ipv4() && !self.ipv6_only));
        (bound == address || wildcard).then(|| 2 * u8::from(!wildcard) + u8::from(self.bound.is_ipv4()))
    }
}

pub struct Door {
    pub id: u64,
    pub lane_port: u16,
    pub sandbox: SandboxId,
    pub place: Place,
    /// A program without the shim accepts here, so new connections take the overlay.
    pub withdrawn: bool,
    found_brief: Option<Instant>,
    seats: BTreeMap<u16, Occupant>,
}

struct Occupant {
    listener_cookie: u64,
    /// Also held here, so that it outlives the keeper.
    companion: Arc<OwnedFd>,
}

pub struct Doors {
    guard: Arc<Guard>,
    lane_ports: RangeInclusive<u16>,
    /// Ports are handed out in turn, so that one comes round again as late as it can.
    last_port: u16,
    by_port: BTreeMap<u16, Door>,
}

impl Doors {
    pub fn new(guard: Arc<Guard>, lane_ports: RangeInclusive<u16>) -> Self {
        let last_port = lane_ports.start() + (random_id() % lane_ports.len() as u64) as u16;
        Self { guard, lane_ports, last_port, by_port: BTreeMap::new() }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Door> {
        self.by_port.values()
    }

    /// The door of the listener that a connection to `server` would reach on the overlay.
    pub fn leading_to(&self, sandbox: SandboxId, server: SocketAddr) -> Option<&Door> {
        let doors =
            self.iter().filter(|door| door.sandbox == sandbox && door.place.bound.port() == server.port());
        let ranked = doors.filter_map(|door| Some((door.place.rank(server.ip())?, door)));
        ranked.max_by_key(|(rank, _)| *rank).map(|(_, door)| door).filter(|door| !door.withdrawn)
    }

    pub fn free_port(&mut self) -> anyhow::Result<u16> {
        let later = self.lane_ports.clone().filter(|port| *port > self.last_port);
        let mut ports = later.chain(*self.lane_ports.start()..=self.last_port);
        let free =
            ports.find(|port| self.guard.doors.get(&(*port).into()).is_none() && sockets::is_free(*port));
        self.last_port = free.context("every lane port is in use")?;
        Ok(self.last_port)
    }

    /// The listener's companion, and whether its door has only now begun to admit.
    pub fn seat(
        &mut self,
        sandbox: SandboxId,
        socket: &OwnedFd,
        listener: &Listener,
        keeper: &mut Keeper,
    ) -> anyhow::Result<(Arc<OwnedFd>, bool)> {
        let own = || self.iter().filter(|door| door.sandbox == sandbox);
        let (doors, companions) = (own().count(), own().map(|door| door.seats.len()).sum::<usize>());
        let existing = own().find(|door| door.place == listener.place).map(|door| door.lane_port);
        ensure!(existing.is_some() || doors < MAX_DOORS_PER_POD, "the pod has {doors} lane ports already");
        let lane_port = existing.map_or_else(|| self.free_port(), Ok)?;
        let door = self.by_port.entry(lane_port).or_insert_with(|| Door {
            id: random_id(),
            lane_port,
            sandbox,
            place: listener.place,
            withdrawn: true,
            found_brief: None,
            seats: BTreeMap::new(),
        });

        door.vacate_closed(&self.guard, keeper);
        let seated = door.seats.values().find(|occupant| occupant.listener_cookie == listener.cookie);
        let companion = match seated {
            Some(occupant) => {
                // The program has called `listen` again, perhaps to change its backlog.
                rustix::net::listen(&occupant.companion, listener.backlog.try_into()?)?;
                occupant.companion.clone()
            }
            None => {
                ensure!(companions < MAX_COMPANIONS_PER_POD, "the pod has {companions} companions already");
                let index = (0..MAX_SEATS)
                    .find(|index| !door.seats.contains_key(index))
                    .context("the door is full")?;
                let companion = door.occupy(index, listener.cookie, listener.backlog, keeper)?;
                self.guard.listeners.insert(&Seat::new(lane_port, index), &(socket.as_raw_fd() as u64))?;
                door.publish(&self.guard)?;
                companion
            }
        };
        Ok((companion, std::mem::take(&mut door.withdrawn)))
    }

    /// Has the guard treat the listener as closed.
    pub fn unseat(&self, sandbox: SandboxId, listener_cookie: u64) {
        for door in self.iter().filter(|door| door.sandbox == sandbox) {
            let seats = door.seats.iter().filter(|(_, occupant)| occupant.listener_cookie == listener_cookie);
            seats.for_each(|(index, _)| self.guard.listeners.remove(&Seat::new(door.lane_port, *index)));
        }
    }

    pub fn withdraw(&mut self, lane_port: u16) -> Option<&Door> {
        let door = self.by_port.get_mut(&lane_port).filter(|door| !door.withdrawn)?;
        door.withdrawn = true;
        Some(door)
    }

    pub fn rest(&mut self, lane_port: u16) {
        self.by_port.entry(lane_port).and_modify(|door| door.found_brief = Some(Instant::now()));
    }

    /// Closes the companions of listeners that have closed, and returns the doors that this left empty.
    pub fn close_vacant(&mut self, keeper: &mut Keeper) -> Vec<u64> {
        self.by_port.values_mut().for_each(|door| door.vacate_closed(&self.guard, keeper));
        self.close(|door| door.seats.is_empty())
    }

    /// The keeper closes its copies when it dismisses the pod.
    pub fn close_all(&mut self, sandbox: SandboxId) -> Vec<u64> {
        self.close(|door| door.sandbox == sandbox)
    }

    /// Takes over the doors in the guard's map, of the pods that remain.
    pub fn restore(&mut self, remains: impl Fn(SandboxId) -> bool, keeper: &mut Keeper) {
        for (lane_port, record) in self.guard.doors.entries().filter(|(_, it)| it.sandbox != probe::SANDBOX) {
            let address =
                if record.ipv6 == 0 { record.bound.ip() } else { Ipv6Addr::from(record.bound.0).into() };
            let mut door = Door {
                id: record.id,
                lane_port: lane_port as u16,
                sandbox: SandboxId(record.sandbox),
                place: Place {
                    bound: SocketAddr::new(address, record.port),
                    ipv6_only: record.ipv6_only != 0,
                },
                withdrawn: false,
                found_brief: None,
                seats: BTreeMap::new(),
            };
            for index in 0..record.seats {
                let seat = Seat::new(door.lane_port, index);
                let cookie = self.guard.listeners.get(&seat).filter(|_| remains(door.sandbox));
                if cookie.is_none_or(|cookie| door.occupy(index, cookie, DEFAULT_BACKLOG, keeper).is_err()) {
                    door.vacate(index, &self.guard, keeper);
                }
            }
            self.by_port.insert(door.lane_port, door);
        }
    }

    /// Gives the keeper a pod's companions, with whatever waits in them.
    pub fn hand_over(&self, sandbox: SandboxId, keeper: &mut Keeper) -> anyhow::Result<()> {
        for door in self.iter().filter(|door| door.sandbox == sandbox) {
            for (index, occupant) in &door.seats {
                keeper
                    .fetch(&door.open_command(*index, DEFAULT_BACKLOG), Some(occupant.companion.as_fd()))?;
            }
        }
        Ok(())
    }

    fn close(&mut self, mut closes: impl FnMut(&Door) -> bool) -> Vec<u64> {
        let unpublish = |(lane_port, door): (u16, Door)| {
            door.seats.keys().for_each(|index| clear_seat(&self.guard, Seat::new(lane_port, *index)));
            self.guard.doors.remove(&lane_port.into());
            door.id
        };
        self.by_port.extract_if(.., |_, door| closes(door)).map(unpublish).collect()
    }
}

impl Door {
    pub fn is_resting(&self) -> bool {
        self.found_brief.is_some_and(|when| when.elapsed() < REST)
    }

    fn occupy(
        &mut self,
        index: u16,
        cookie: u64,
        backlog: u32,
        keeper: &mut Keeper,
    ) -> anyhow::Result<Arc<OwnedFd>> {
        let companion = Arc::new(keeper.fetch(&self.open_command(index, backlog), None)?);
        self.seats.insert(index, Occupant { listener_cookie: cookie, companion: companion.clone() });
        Ok(companion)
    }

    fn open_command(&self, index: u16, backlog: u32) -> Command {
        let seat = Seat::new(self.lane_port, index);
        let (sandbox, door, bound) = (self.sandbox.0, self.id, self.place.bound);
        Command::OpenCompanion(CompanionSpec { sandbox, door, seat, bound, backlog })
    }

    fn vacate_closed(&mut self, guard: &Guard, keeper: &mut Keeper) {
        let is_closed = |index: &u16| guard.listeners.get(&Seat::new(self.lane_port, *index)).is_none();
        let closed: Vec<u16> = self.seats.keys().copied().filter(is_closed).collect();
        closed.into_iter().for_each(|index| self.vacate(index, guard, keeper));
    }

    fn vacate(&mut self, index: u16, guard: &Guard, keeper: &mut Keeper) {
        let seat = Seat::new(self.lane_port, index);
        clear_seat(guard, seat);
        keeper.tell(&Command::CloseCompanion { sandbox: self.sandbox.0, seat });
        self.seats.remove(&index);
    }

    fn publish(&self, guard: &Guard) -> std::io::Result<()> {
        let record = records::Door {
            id: self.id,
            sandbox: self.sandbox.0,
            bound: self.place.bound.ip().into(),
            port: self.place.bound.port(),
            seats: self.seats.keys().next_back().map_or(0, |last| last + 1),
            ipv6: self.place.bound.is_ipv6().into(),
            ipv6_only: self.place.ipv6_only.into(),
        };
        guard.doors.insert(&self.lane_port.into(), &record)
    }
}

pub fn clear_seat(guard: &Guard, seat: Seat) {
    guard.listeners.remove(&seat);
    guard.companions.remove(&seat);
    guard.arrivals.remove(&seat);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(bound: &str, ipv6_only: bool, address: &str) -> Option<u8> {
        Place { bound: bound.parse().unwrap(), ipv6_only }.rank(address.parse().unwrap())
    }

    #[test]
    fn a_listener_is_reached_only_at_the_addresses_that_it_is_bound_to() {
        assert_eq!(rank("127.0.0.1:80", false, "10.0.0.2"), None);
        assert_eq!(rank("0.0.0.0:80", false, "fd00::2"), None);
        assert_eq!(rank("[::]:80", true, "10.0.0.2"), None);
        assert_eq!(rank("[::ffff:0.0.0.0]:80", false, "fd00::2"), None);
        assert!(rank("[::]:80", true, "fd00::2").is_some());
    }

    #[test]
    fn a_specific_address_beats_a_wildcard_and_ipv4_beats_dual_stack() {
        let ranks = ["[::]:80", "0.0.0.0:80", "[::ffff:10.0.0.2]:80", "10.0.0.2:80"];
        assert_eq!(ranks.map(|bound| rank(bound, false, "10.0.0.2")), [0, 1, 2, 3].map(Some));
    }
}
