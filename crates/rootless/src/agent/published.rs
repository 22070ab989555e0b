//! Published ports. A client waits in its companion's queue, which outlives the agent, and for each that waits
//! a doorbell is rung at the container's own listener.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hostlane_kernel::diag::{SocketDiag, TcpListener};
use hostlane_kernel::netns;
use hostlane_kernel::socket::TcpInfo;
use hostlane_supervisor::accept::{Connection, accept};
use hostlane_supervisor::sockets::{self, name_of};
use hostlane_wire::address::Endpoint;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::EventFd;
use parking_lot::Mutex;
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::{self, SendFlags, Shutdown};

use super::connect::canonical;
use super::routes::Routes;
use super::{Network, relay};
use crate::ports::Publication;
use crate::report::{Direction, Reason};

const BACKLOG: i32 = 1024;
/// How often listeners are looked for, and how long a doorbell waits before it is.
const SWEEP: Duration = Duration::from_millis(250);
/// No port's number.
const WAKE: u64 = 0;

pub struct Published {
    state: Mutex<State>,
    epoll: Epoll,
    wake: EventFd,
}

struct State {
    /// By the container's port.
    ports: BTreeMap<u16, Port>,
    diag: SocketDiag,
    /// The cookies of the listeners that no doorbell can reach.
    ipv6_only: HashSet<u64>,
    fault: Option<String>,
}

#[derive(Default)]
struct Port {
    /// Each with its address on the host.
    companions: Vec<(SocketAddr, Arc<OwnedFd>)>,
    /// Its connections' address in the container. It stays after the listener has closed, as they may.
    listener: Option<Endpoint>,
    /// By their own addresses.
    doorbells: HashMap<SocketAddr, (OwnedFd, Instant)>,
    /// Those that the program could not be given.
    put_back: VecDeque<Connection>,
    /// Whether the listener takes no connection until it has data.
    defers: bool,
}

pub enum Claim {
    NoDoorbell,
    Nobody,
    PutBack(Connection),
    /// With the agent's end of the doorbell.
    Client(Connection, OwnedFd),
}

impl Published {
    pub fn new(diag: SocketDiag) -> io::Result<Self> {
        let (epoll, wake) = (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, EventFd::new()?);
        epoll.add(&wake, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, WAKE))?;
        let (ports, ipv6_only, fault) = Default::default();
        Ok(Self { state: Mutex::new(State { ports, diag, ipv6_only, fault }), epoll, wake })
    }

    pub fn add(&self, Publication { host, port }: Publication, companion: Arc<OwnedFd>) -> io::Result<()> {
        let mut state = self.state.lock();
        self.epoll
            .add(&companion, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, port.into()))?;
        state.ports.entry(port).or_default().companions.push((host, companion));
        Ok(self.wake.write(1).map(drop)?)
    }

    pub fn fault(&self) -> Option<String> {
        self.state.lock().fault.clone()
    }

    pub fn has_port(&self, port: u16) -> bool {
        self.state.lock().ports.contains_key(&port)
    }

    pub fn has_host_port(&self, port: u16) -> bool {
        self.state.lock().ports.values().flat_map(|it| &it.companions).any(|(host, _)| host.port() == port)
    }

    /// The container's address for a connection that came to this one on the host.
    pub fn listener_behind(&self, address: SocketAddr) -> Option<Endpoint> {
        let takes = |(host, _): &(SocketAddr, _)| {
            *host == address || (host.ip().is_unspecified() && host.port() == address.port())
        };
        self.state.lock().ports.values().find(|port| port.companions.iter().any(takes))?.listener
    }

    /// Has each companion listen if, and only if, the container does.
    pub fn follow_listeners(&self, routes: &Routes, ipv6_only: Option<u64>) {
        let state = &mut *self.state.lock();
        state.ipv6_only.extend(ipv6_only);
        state.follow_listeners(routes);
    }

    pub fn claim(&self, port: u16, from: SocketAddr, defers: impl Fn() -> bool) -> Claim {
        let mut state = self.state.lock();
        let Some(port) = state.ports.get_mut(&port) else { return Claim::NoDoorbell };
        let Some((doorbell, rung)) = port.doorbells.remove(&from) else { return Claim::NoDoorbell };
        port.defers = port.defers || (rung.elapsed() >= SWEEP && defers());
        let put_back = port.put_back.pop_front().map(Claim::PutBack);
        put_back.or_else(|| Some(Claim::Client(port.next_client()?, doorbell))).unwrap_or(Claim::Nobody)
    }

    pub fn put_back(&self, port: u16, connection: Connection) {
        self.state.lock().ports.entry(port).and_modify(|port| port.put_back.push_back(connection));
        let _ = self.wake.write(1);
    }
}

/// The thread that rings. It lives in the container's network namespace.
pub fn ring(network: &Network) -> io::Result<Infallible> {
    netns::enter(&network.namespace)?;
    let Published { state, epoll, .. } = &network.published;
    let (mut events, mut swept) = ([EpollEvent::empty(); 32], Instant::now());
    loop {
        let timeout = (!state.lock().ports.is_empty()).then_some(SWEEP.as_millis() as u16);
        let count = epoll.wait(&mut events, timeout).unwrap_or(0);
        let (state, mut numbers) =
            (&mut *state.lock(), Vec::from_iter(events[..count].iter().map(|it| it.data() as u16)));
        if swept.elapsed() >= SWEEP || numbers.contains(&(WAKE as u16)) {
            state.follow_listeners(&network.routes);
            state.sweep(network);
            (swept, numbers) = (Instant::now(), state.ports.keys().copied().collect());
        }
        let refused = numbers
            .iter()
            .filter(|it| state.ports.get_mut(it).is_some_and(|port| port.ring() == Err(Errno::CONNREFUSED)));
        if refused.count() > 0 {
            state.follow_listeners(&network.routes);
        }
    }
}

impl State {
    fn follow_listeners(&mut self, routes: &Routes) {
        let Ok(mut listeners) = self.diag.listeners() else { return };
        self.ipv6_only.retain(|cookie| listeners.iter().any(|it| it.cookie == *cookie));
        listeners.retain(|it| !self.ipv6_only.contains(&it.cookie));
        // A doorbell never comes from the loopback, which many servers trust.
        let reach = |it: &TcpListener| match it.address.to_canonical() {
            address if address.is_unspecified() => routes.own_address(false),
            address => Some(address).filter(|it| it.is_ipv4() && !it.is_loopback()),
        };
        self.fault = None;
        for (&number, port) in &mut self.ports {
            let found = listeners.iter().filter(|it| it.port == number).find_map(|it| {
                Some(Endpoint { ipv6: it.address.is_ipv6(), ..SocketAddr::new(reach(it)?, number).into() })
            });
            port.listener = found.or(port.listener);
            port.put_back.retain(|_| found.is_some());
            for (host, companion) in &port.companions {
                let changed = match (TcpInfo::of(companion).is_ok_and(|it| it.is_listening()), found) {
                    (false, Some(_)) => net::listen(companion, BACKLOG),
                    // It resets the clients that wait, and stays bound.
                    (true, None) => net::shutdown(companion, Shutdown::Read),
                    _ => Ok(()),
                };
                if let Err(error) = changed {
                    self.fault = Some(format!("cannot listen at {host}: {error}"));
                }
            }
        }
    }

    /// Looks at the doorbells that have gone unclaimed.
    fn sweep(&mut self, network: &Network) {
        for (&number, port) in &mut self.ports {
            let Some(listener) = port.listener.map(canonical) else { continue };
            let old = Vec::from_iter(port.doorbells.extract_if(|_, (_, rung)| rung.elapsed() >= SWEEP));
            for (from, (doorbell, rung)) in old {
                if TcpInfo::of(&doorbell).is_ok_and(|it| it.is_closed()) {
                    continue;
                }
                if !self.diag.is_accepted(listener, from).unwrap_or(false) {
                    if rung.elapsed() < 2 * SWEEP && !port.defers {
                        nudge(&doorbell);
                    }
                    port.doorbells.insert(from, (doorbell, rung));
                } else if let Some(client) = port.put_back.pop_front().or_else(|| port.next_client()) {
                    network.note(
                        Direction::In,
                        (canonical(client.peer).ip(), number).into(),
                        Some(Reason::Untrapped),
                    );
                    relay::start(client.socket, doorbell);
                }
            }
        }
    }
}

impl Port {
    fn ring(&mut self) -> Result<(), Errno> {
        let Some(listener) = self.listener.map(canonical) else { return Ok(()) };
        let queues = self.companions.iter().flat_map(|(_, it)| TcpInfo::of(it)).filter(TcpInfo::is_listening);
        for _ in
            self.doorbells.len()..self.put_back.len() + queues.map(|it| it.queued as usize).sum::<usize>()
        {
            let doorbell = sockets::tcp(false)?;
            ioctl_fionbio(&doorbell, true)?;
            relay::reset_on_close(&doorbell);
            // Within one namespace the answer comes at once, and the second call reports it.
            let _ = net::connect(&doorbell, &listener);
            net::connect(&doorbell, &listener)
                .or_else(|errno| if errno == Errno::ALREADY { Ok(()) } else { Err(errno) })?;
            if self.defers {
                nudge(&doorbell);
            }
            self.doorbells
                .insert(canonical(name_of(&doorbell).ok_or(Errno::NOTCONN)?), (doorbell, Instant::now()));
        }
        Ok(())
    }

    /// The companions take turns.
    fn next_client(&mut self) -> Option<Connection> {
        let (index, client) = self
            .companions
            .iter()
            .enumerate()
            .find_map(|(index, (_, it))| Some((index, accept(it).ok()?)))?;
        self.companions.rotate_left(index + 1);
        Some(client)
    }
}

/// An urgent byte ends `TCP_DEFER_ACCEPT`'s wait, and is no part of the stream if the doorbell is relayed.
fn nudge(doorbell: &OwnedFd) {
    let _ = net::send(doorbell, &[0], SendFlags::OOB | SendFlags::NOSIGNAL);
}
