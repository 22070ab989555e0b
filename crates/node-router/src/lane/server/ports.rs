//! This node's lane ports, and the companions that listen on them.
//!
//! Every listener at a port's bind address has a slot there, with a companion of its own. A listener that
//! restarts takes a slot at the same port, so the grants that name it stay good.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hostlane_ebpf::guard::Guard;
use hostlane_ebpf::guard::records::{self, MAX_SLOTS, PROBE_SANDBOX, Slot};
use hostlane_ebpf::guard::sockets::CompanionSpec;
use hostlane_keeper::control::Command;
use hostlane_model::budget::Pool;
use hostlane_model::sandbox::SandboxId;

use crate::lane::keeper_client::{Keeper, Reply};
use crate::lane::random::random_id;
use crate::lane::rules::{BindAddress, LanePort};

const MAX_PORTS_PER_POD: usize = 32;
const MAX_COMPANIONS_PER_POD: usize = 512;
/// The guard's maps, less the probes' entry.
const SLOTS: Pool = Pool::of_pods(16_383);
/// For a companion made again when neither keeper nor router kept the first.
const DEFAULT_BACKLOG: u32 = 4096;

/// What the kernel says of a pod's listening socket.
#[derive(Clone, Copy)]
pub struct Listener {
    pub bind: BindAddress,
    pub cookie: u64,
    pub backlog: u32,
    /// Whoever shows the listener keeps this open meanwhile.
    pub descriptor: u64,
}

/// A slot whose companion the keeper has been asked for.
#[derive(Clone, Copy)]
pub struct Reserved {
    port: LanePort,
    pub slot: Slot,
    cookie: u64,
    keeper: u64,
}

struct Taken {
    cookie: u64,
    /// Also held here, so that it outlives the keeper.
    companion: Option<Arc<OwnedFd>>,
}

pub struct Ports {
    guard: Arc<Guard>,
    keeper: Keeper,
    /// An answer that an earlier keeper gave is of no use.
    pub keepers_lost: u64,
    numbers: RangeInclusive<u16>,
    /// Ports are handed out in turn, so that one comes round again as late as it can.
    last_number: u16,
    is_free: fn(u16) -> bool,
    ports: BTreeMap<(SandboxId, u16), LanePort>,
    slots: BTreeMap<Slot, Taken>,
    /// Closed ports. Each counts as its pod's until no socket is bound to it any more.
    held: BTreeMap<u16, SandboxId>,
}

impl Ports {
    /// Takes over those in the guard's map. Their companions come with [`Self::hand_over`].
    pub fn new(
        guard: Arc<Guard>,
        keeper: Keeper,
        numbers: RangeInclusive<u16>,
        is_free: fn(u16) -> bool,
    ) -> Self {
        let (mut ports, mut slots) = (BTreeMap::new(), BTreeMap::new());
        for (number, record) in guard.lane_ports.entries() {
            let (id, number, sandbox) = (record.id, number as u16, SandboxId(record.sandbox));
            let ip = if record.ipv6 == 0 { record.bound.ip() } else { Ipv6Addr::from(record.bound.0).into() };
            let bind =
                BindAddress { address: SocketAddr::new(ip, record.port), ipv6_only: record.ipv6_only != 0 };
            let port = LanePort { id, number, sandbox, bind, is_open: true, cooldown_until: Duration::ZERO };
            ports.insert((sandbox, number), port);
            for slot in (0..record.slots).map(|index| Slot::new(number, index)) {
                slots
                    .insert(slot, Taken { cookie: guard.listeners.get(&slot).unwrap_or(0), companion: None });
            }
        }
        let last_number = numbers.start() + (random_id() % numbers.len() as u64) as u16;
        let held = BTreeMap::new();
        let mut ports =
            Self { guard, keeper, keepers_lost: 0, numbers, last_number, is_free, ports, slots, held };
        // A firewall may no longer let through those of an earlier range. Their listeners will ask again.
        let numbers = ports.numbers.clone();
        ports.close(|port, is_listening| {
            port.sandbox.0 == PROBE_SANDBOX || !is_listening || !numbers.contains(&port.number)
        });
        ports
    }

    pub fn all(&self) -> impl Iterator<Item = &LanePort> {
        self.ports.values()
    }

    pub fn of(&self, sandbox: SandboxId) -> impl Iterator<Item = &LanePort> {
        self.ports.range((sandbox, 0)..=(sandbox, u16::MAX)).map(|(_, port)| port)
    }

    /// The cookies of the listeners at each of the sandbox's bind addresses.
    pub fn listeners(&self, sandbox: SandboxId) -> BTreeMap<SocketAddr, BTreeSet<u64>> {
        let cookies = |port: &LanePort| self.slots_of(port).map(|(_, taken)| taken.cookie).collect();
        self.of(sandbox).map(|port| (port.bind.address, cookies(port))).collect()
    }

    pub fn at(&mut self, slot: Slot) -> Option<&mut LanePort> {
        self.ports.values_mut().find(|port| port.number == slot.lane_port())
    }

    pub fn free_number(&mut self) -> Result<u16> {
        let later = self.numbers.clone().filter(|number| *number > self.last_number);
        let mut numbers = later.chain(*self.numbers.start()..=self.last_number);
        let free = numbers.find(|it| {
            !self.held.contains_key(it)
                && self.guard.lane_ports.get(&(*it).into()).is_none()
                && (self.is_free)(*it)
        });
        self.last_number = free.context("every lane port is in use")?;
        Ok(self.last_number)
    }

    /// Finds or takes the listener's slot, and asks the keeper for its companion.
    pub fn reserve(&mut self, sandbox: SandboxId, listener: Listener) -> Result<(Reserved, Reply)> {
        let companions = self.of(sandbox).flat_map(|it| self.slots_of(it)).count();
        let existing = self.of(sandbox).find(|port| port.bind == listener.bind).copied();
        let port = match existing {
            Some(port) => port,
            None => {
                self.release(|owner| owner == sandbox);
                let open = self.all().map(|port| (port.number, port.sandbox));
                let taken = BTreeSet::from_iter(
                    open.chain(self.held.iter().map(|(number, owner)| (*number, *owner))),
                );
                let ports = taken.iter().filter(|(_, owner)| *owner == sandbox).count();
                let has_room = Pool::of_pods(self.numbers.len()).allows(ports + 1, taken.len() + 1);
                ensure!(ports < MAX_PORTS_PER_POD && has_room, "the pod has {ports} lane ports already");
                let (id, number, bind) = (random_id(), self.free_number()?, listener.bind);
                LanePort { id, number, sandbox, bind, is_open: false, cooldown_until: Duration::ZERO }
            }
        };
        self.vacate(&port, |_, is_listening| !is_listening);
        let own =
            self.slots_of(&port).find(|(_, taken)| taken.cookie == listener.cookie).map(|(slot, _)| *slot);
        let mut free = (0..MAX_SLOTS)
            .map(|index| Slot::new(port.number, index))
            .filter(|it| !self.slots.contains_key(it));
        let slot = own.or_else(|| free.next()).context("the lane port has no free slot")?;
        if own.is_none() {
            let has_room = SLOTS.allows(companions + 1, self.slots.len() + 1);
            ensure!(
                companions < MAX_COMPANIONS_PER_POD && has_room,
                "the pod has {companions} companions already"
            );
            self.slots.insert(slot, Taken { cookie: listener.cookie, companion: None });
            self.ports.insert((sandbox, port.number), port);
            // The port's record first: it is how the next router would find the slot.
            self.publish(&port)?;
            self.guard.listeners.insert(&slot, &listener.descriptor)?;
        }
        Ok(self.ask(port, slot, listener.backlog))
    }

    /// Gives the keeper a pod's companions, with whatever waits in them, or has it make those that are missing.
    pub fn hand_over(&self, sandbox: SandboxId) -> Vec<(Reserved, Reply)> {
        let ask_all = |port: &LanePort| {
            Vec::from_iter(self.slots_of(port).map(|(it, _)| self.ask(*port, *it, DEFAULT_BACKLOG)))
        };
        self.of(sandbox).flat_map(ask_all).collect()
    }

    /// Takes the keeper's answer.
    pub fn fill(&mut self, reserved: Reserved, companion: Result<OwnedFd>) -> Result<Arc<OwnedFd>> {
        let Reserved { port, slot, cookie, keeper } = reserved;
        ensure!(keeper == self.keepers_lost, "the keeper was lost meanwhile");
        let taken =
            self.slots.get_mut(&slot).filter(|it| it.cookie == cookie).context("the listener has closed")?;
        match companion {
            Ok(companion) => Ok(taken.companion.insert(Arc::new(companion)).clone()),
            Err(error) => {
                if taken.companion.is_none() {
                    self.vacate(&port, |other, _| other == slot);
                }
                Err(error)
            }
        }
    }

    /// Has the guard treat the listener as closed.
    pub fn unlist(&self, sandbox: SandboxId, cookie: u64) {
        let slots =
            self.of(sandbox).flat_map(|port| self.slots_of(port)).filter(|(_, it)| it.cookie == cookie);
        slots.for_each(|(slot, _)| self.guard.listeners.remove(slot));
    }

    /// Frees each slot that `closes`, which is told whether its listener lives. Returns whether a port closed.
    pub fn close(&mut self, closes: impl Fn(&LanePort, bool) -> bool) -> bool {
        let before = self.ports.len();
        for port in Vec::from_iter(self.all().copied()) {
            self.vacate(&port, |_, is_listening| closes(&port, is_listening));
            if self.slots_of(&port).next().is_none() {
                self.guard.lane_ports.remove(&port.number.into());
                self.ports.remove(&(port.sandbox, port.number));
                self.held.insert(port.number, port.sandbox);
            }
        }
        self.ports.len() < before
    }

    /// Frees those closed ports of these pods that no socket is bound to.
    pub fn release(&mut self, is_meant: impl Fn(SandboxId) -> bool) {
        self.held.retain(|number, owner| !(is_meant(*owner) && (self.is_free)(*number)));
    }

    fn slots_of(&self, port: &LanePort) -> impl Iterator<Item = (&Slot, &Taken)> + use<'_> {
        self.slots.range(Slot::new(port.number, 0)..=Slot::new(port.number, u16::MAX))
    }

    fn ask(&self, port: LanePort, slot: Slot, backlog: u32) -> (Reserved, Reply) {
        let Taken { cookie, companion } = &self.slots[&slot];
        let spec = CompanionSpec {
            sandbox: port.sandbox.0,
            port_id: port.id,
            slot,
            bound: port.bind.address,
            backlog,
        };
        let reply = self.keeper.ask(Command::OpenCompanion(spec), companion.clone());
        (Reserved { port, slot, cookie: *cookie, keeper: self.keepers_lost }, reply)
    }

    fn vacate(&mut self, port: &LanePort, frees: impl Fn(Slot, bool) -> bool) {
        let slots = self.slots_of(port).map(|(slot, _)| *slot);
        for slot in
            Vec::from_iter(slots.filter(|slot| frees(*slot, self.guard.listeners.get(slot).is_some())))
        {
            self.guard.listeners.remove(&slot);
            self.guard.companions.remove(&slot);
            self.guard.accept_counts.remove(&slot);
            self.keeper.ask(Command::CloseCompanion { sandbox: port.sandbox.0, slot }, None);
            self.slots.remove(&slot);
        }
    }

    fn publish(&self, port: &LanePort) -> std::io::Result<()> {
        let BindAddress { address, ipv6_only } = port.bind;
        let record = records::LanePort {
            id: port.id,
            sandbox: port.sandbox.0,
            bound: address.ip().into(),
            port: address.port(),
            slots: self.slots_of(port).last().map_or(0, |(slot, _)| slot.index() + 1),
            ipv6: address.is_ipv6().into(),
            ipv6_only: ipv6_only.into(),
        };
        self.guard.lane_ports.insert(&port.number.into(), &record)
    }
}
