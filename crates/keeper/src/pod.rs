//! One pod's thread: answers its keeper socket, and tends its companions, doorbells and relays.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use hostlane_ebpf::guard::records::{Address, Slot};
use hostlane_ebpf::guard::{self, Guard};
use hostlane_keeper::control::{KeeperEvent, PodSpec};
use hostlane_kernel::passing;
use hostlane_wire::KEEPER_SOCKET;
use hostlane_wire::keeper::{NO, Request, YES};
use nix::sys::eventfd::{EfdFlags, EventFd};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SocketFlags, SocketType, accept_with, recv};

use crate::companion::Companion;
use crate::doorbell::{Doorbell, Doorbells};
use crate::placeholders::Connection;
use crate::poller::{Poller, Source};
use crate::relay::{Progress, Relay};
use crate::spares::{SocketFactory, Spares};

const TICK: Duration = Duration::from_millis(5);
/// Connections to the keeper socket that have yet to send their request, and how long they may take.
const MAX_SILENT_CALLERS: usize = 256;
const SILENCE: Duration = Duration::from_secs(1);
/// After this many requests that came to nothing, the thread rests, which caps them at 10,000 a second.
const REJECTED_BURST: u32 = 100;
const PAUSE: Duration = Duration::from_millis(10);
/// Longer than a lease. By then the router is back, or the listener's clients take the overlay.
const UNLISTED: Duration = Duration::from_secs(3);
pub const STACK: usize = 256 * 1024;

pub enum Order {
    Watch(Slot, Arc<OwnedFd>),
    Release(Slot),
    /// All of the pod's lane connections, and how many may have a placeholder.
    Show {
        connections: HashSet<Connection>,
        most: usize,
    },
    /// Take nothing new, and end after the last doorbell and relay.
    Drain,
    Stop,
}

pub struct PodThread {
    pub factory: Arc<SocketFactory>,
    pub mailbox: Mailbox,
    thread: JoinHandle<()>,
}

#[derive(Clone)]
pub struct Mailbox {
    orders: mpsc::Sender<Order>,
    alarm: Arc<EventFd>,
}

impl Mailbox {
    pub fn send(&self, order: Order) {
        if self.orders.send(order).is_ok() {
            let _ = self.alarm.write(1);
        }
    }
}

impl PodThread {
    pub fn start(
        spec: &PodSpec,
        factory: Arc<SocketFactory>,
        events: mpsc::Sender<KeeperEvent>,
    ) -> io::Result<Self> {
        let alarm = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let (orders, received) = mpsc::channel();
        let socket = passing::listen(&spec.directory.join(KEEPER_SOCKET), SocketType::SEQPACKET, 0o666)?;
        let poller = Poller::new()?;
        poller.watch(&*alarm, Source::Orders)?;
        poller.watch(&socket, Source::Socket)?;
        let pod = Pod {
            sandbox: spec.sandbox,
            spares: Spares::new(factory.clone()),
            doorbells: Doorbells::new(&spec.netns)?,
            guard: factory.guard.clone(),
            poller,
            events,
            socket: Some(socket),
            silent: HashMap::new(),
            companions: HashMap::new(),
            relays: HashMap::new(),
            interrupted: Vec::new(),
            next_id: 0,
            rejected: (0, Instant::now()),
        };
        let heard = alarm.clone();
        let thread = thread::Builder::new().stack_size(STACK).spawn(move || pod.run(&heard, &received))?;
        Ok(Self { factory, mailbox: Mailbox { orders, alarm }, thread })
    }

    pub fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }

    pub fn join(self) {
        let _ = self.thread.join();
    }
}

struct Pod {
    sandbox: u64,
    guard: Arc<Guard>,
    poller: Poller,
    events: mpsc::Sender<KeeperEvent>,
    /// `None` while draining.
    socket: Option<OwnedFd>,
    silent: HashMap<u32, (UnixStream, Instant)>,
    spares: Spares,
    companions: HashMap<Slot, Companion>,
    doorbells: Doorbells,
    relays: HashMap<u32, Relay>,
    interrupted: Vec<u32>,
    next_id: u32,
    /// How many, since when.
    rejected: (u32, Instant),
}

impl Pod {
    fn run(mut self, alarm: &EventFd, orders: &mpsc::Receiver<Order>) {
        let mut next_tick = Instant::now();
        while self.socket.is_some() || !self.doorbells.is_empty() || !self.relays.is_empty() {
            for source in self.poller.wait(self.timeout()) {
                match source {
                    Source::Orders => {
                        let _ = alarm.read();
                        if !orders.try_iter().all(|order| self.obey(order)) {
                            return;
                        }
                    }
                    source => self.on_event(source),
                }
            }
            std::mem::take(&mut self.interrupted).into_iter().for_each(|id| self.on_relay(id));
            let now = Instant::now();
            if now >= next_tick {
                next_tick = now + TICK;
                self.on_tick(now);
            }
            self.doorbells.unrung.drain(..).for_each(|slot| _ = self.events.send(KeeperEvent::Unrung(slot)));
        }
    }

    /// An idle pod costs no wake-ups.
    fn timeout(&self) -> Option<Duration> {
        if !self.interrupted.is_empty() {
            return Some(Duration::ZERO);
        }
        let watching = self.companions.values().any(Companion::is_watched);
        (watching || !self.doorbells.is_empty() || !self.silent.is_empty()).then_some(TICK)
    }

    /// `false` to stop.
    fn obey(&mut self, order: Order) -> bool {
        match order {
            Order::Watch(slot, socket) => {
                self.release(slot);
                if self.poller.watch(&socket, Source::Companion(slot)).is_ok() {
                    self.companions.insert(slot, Companion::new(slot, socket));
                }
            }
            Order::Release(slot) => self.release(slot),
            Order::Show { connections, most } => self.doorbells.show(connections, most),
            Order::Drain => {
                self.doorbells.show(HashSet::new(), 0);
                self.socket = None;
                self.spares.close();
                self.companions.drain().for_each(|(_, companion)| self.poller.forget(&companion.socket));
            }
            Order::Stop => return false,
        }
        true
    }

    fn release(&mut self, slot: Slot) {
        if let Some(companion) = self.companions.remove(&slot) {
            self.poller.forget(&companion.socket);
        }
    }

    fn on_event(&mut self, source: Source) {
        match source {
            Source::Socket => {
                let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
                match self.socket.as_ref().map(|socket| accept_with(socket, flags)) {
                    Some(Ok(caller)) => self.on_caller(caller.into()),
                    _ => self.note_rejected(),
                }
            }
            Source::Caller(id) => {
                if let Some((caller, _)) = self.silent.remove(&id) {
                    self.poller.forget(&caller);
                    self.on_caller(caller);
                }
            }
            Source::Queue { ipv6 } => {
                if !self.spares.on_request(ipv6) {
                    self.note_rejected();
                }
            }
            Source::Companion(slot) => {
                if let Some(companion) = self.companions.get_mut(&slot) {
                    companion.on_ready(&self.guard, &self.poller, &mut self.doorbells);
                    if std::mem::take(&mut companion.found_short_lived) {
                        let _ = self.events.send(KeeperEvent::ShortConnections(slot));
                    }
                }
            }
            Source::Relay(id) => self.on_relay(id),
            Source::Orders => {}
        }
    }

    fn on_caller(&mut self, caller: UnixStream) {
        let mut bytes = [0; Request::SIZE + 1];
        let request = match recv(&caller, &mut bytes, RecvFlags::empty()) {
            Err(Errno::AGAIN) if self.silent.len() < MAX_SILENT_CALLERS => {
                let id = self.take_id();
                if self.poller.watch(&caller, Source::Caller(id)).is_ok() {
                    self.silent.insert(id, (caller, Instant::now()));
                }
                return;
            }
            received => received.ok().and_then(|(length, _)| Request::decode(&bytes[..length])),
        };
        if !request.is_some_and(|request| self.grant(request, &caller).unwrap_or(false)) {
            let _ = passing::send(&caller, &[NO], None);
            self.note_rejected();
        }
    }

    /// Says yes to the request, if it can.
    fn grant(&mut self, request: Request, caller: &UnixStream) -> io::Result<bool> {
        match request {
            Request::Queue { ipv6 } => {
                passing::send(caller, &[YES], Some(self.spares.queue(ipv6, &self.poller)?))?;
                self.spares.fill(ipv6)?;
            }
            Request::Claim { client, client_port, port } => {
                let claimed = (Address(client).with_port(client_port), port);
                let Some(doorbell) = self.doorbells.claim(claimed) else { return Ok(false) };
                let slot = doorbell.slot;
                // A shim that gave up waiting has handed the program the doorbell itself.
                if passing::send(caller, &[YES], Some(doorbell.host.as_fd())).is_err() {
                    self.relay(doorbell);
                }
                if self.companions.get(&slot).is_some_and(Companion::is_held_back) {
                    self.on_event(Source::Companion(slot));
                }
            }
            Request::Direct { companion: cookie } => {
                let Some(companion) = self.companions.values_mut().find(|it| it.cookie == cookie) else {
                    return Ok(false);
                };
                companion.leave_to_program();
                passing::send(caller, &[YES], None)?;
            }
            Request::Unlisted => {
                let deadline = (guard::now() + UNLISTED).as_nanos() as u64;
                self.guard.unlisted.insert(&self.sandbox, &deadline)?;
                passing::send(caller, &[YES], None)?;
            }
        }
        Ok(true)
    }

    fn on_tick(&mut self, now: Instant) {
        self.silent.retain(|_, (_, since)| now - *since < SILENCE);
        for companion in self.companions.values_mut() {
            companion.on_tick(now, &self.guard, &self.poller, &mut self.doorbells);
        }
        for doorbell in self.doorbells.on_tick(now) {
            let _ = self.events.send(KeeperEvent::Relayed(doorbell.slot));
            self.relay(doorbell);
        }
    }

    fn relay(&mut self, doorbell: Doorbell) {
        let id = self.take_id();
        self.relays.extend(Relay::start(doorbell, id, &self.poller).map(|relay| (id, relay)));
    }

    fn on_relay(&mut self, id: u32) {
        let Some(relay) = self.relays.get_mut(&id) else { return };
        match relay.copy() {
            Ok(Progress::Blocked) => {}
            Ok(Progress::Interrupted) => self.interrupted.push(id),
            Ok(Progress::Finished) => self.relays.remove(&id).into_iter().for_each(Relay::finish),
            Err(_) => drop(self.relays.remove(&id)),
        }
    }

    fn note_rejected(&mut self) {
        let (count, since) = &mut self.rejected;
        *count += 1;
        if *count == REJECTED_BURST {
            thread::sleep(PAUSE.saturating_sub(since.elapsed()));
            self.rejected = (0, Instant::now());
        }
    }

    fn take_id(&mut self) -> u32 {
        self.next_id = self.next_id.wrapping_add(1);
        self.next_id
    }
}
