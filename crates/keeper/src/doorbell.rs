//! Doorbells: for a lane connection that the program will not accept from the companion, a connection
//! to its own listener, from the client's pod address. The shim swaps it for the host socket.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use hostlane_ebpf::guard::Guard;
use hostlane_ebpf::guard::records::Slot;
use hostlane_kernel::diag::SocketDiag;
use hostlane_kernel::socket::set_option;
use hostlane_wire::DOORBELL_MARK;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, sockopt};

use crate::placeholders::{Connection, Placeholders};
use crate::pod_network::PodNetwork;

/// Past this many unanswered doorbells, connections wait in their companions.
const MAX_RINGING: usize = 1024;
const FIRST_LOOK: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// Between `accept` and its claim, a throttled program can lose this much time.
const CLAIM_TIMEOUT: Duration = Duration::from_millis(300);
const PREVIEW: usize = 4096;

/// The client's address, and the listener's port.
pub type DoorbellKey = (SocketAddr, u16);

pub struct Doorbells {
    network: PodNetwork,
    /// Kept here, because one would take its doorbell's packets.
    placeholders: Placeholders,
    ringing: HashMap<DoorbellKey, Doorbell>,
    /// The slot of each connection that has been reset for want of one, until the router is told.
    pub unrung: Vec<Slot>,
}

pub struct Doorbell {
    pub slot: Slot,
    /// Both reset when they close, so that if the keeper dies, neither side takes that for the stream's end.
    pub host: OwnedFd,
    pub bell: OwnedFd,
    /// What `host` inherited from the program's listener.
    linger: Option<Duration>,
    /// How many of the client's bytes went to `bell` while staying unread in `host`.
    pub previewed: usize,
    server: SocketAddr,
    rung: Instant,
    due: Instant,
    accepted: Option<Instant>,
}

enum DoorbellState {
    Ringing,
    Unclaimed,
    Failed,
}

impl Doorbells {
    pub fn new(pod_netns: &Path) -> io::Result<Self> {
        let (placeholders, ringing, unrung) = Default::default();
        Ok(Self { network: PodNetwork::open(pod_netns)?, placeholders, ringing, unrung })
    }

    /// Gives these a placeholder each, unless a doorbell shows them already.
    pub fn show(&mut self, mut connections: HashSet<Connection>, most: usize) {
        connections.retain(|it| !(it.is_accepted && self.ringing.contains_key(&(it.peer, it.local.port()))));
        self.placeholders.follow(&connections, most, &mut self.network);
    }

    pub fn is_empty(&self) -> bool {
        self.ringing.is_empty()
    }

    /// Whether the listener has as many doorbells as its backlog holds. Further connections wait in its companion,
    /// which then fills up too, so that clients of a stuck server time out as they would on the overlay.
    pub fn is_full(&self, slot: Slot, backlog: impl FnOnce() -> usize) -> bool {
        let waiting = self.ringing.values().filter(|it| it.slot == slot && it.accepted.is_none()).count();
        self.ringing.len() >= MAX_RINGING || (waiting > 0 && waiting > backlog())
    }

    pub fn ring(&mut self, guard: &Guard, host: OwnedFd) {
        let linger = sockopt::socket_linger(&host).ok().flatten();
        reset_on_close(&host);
        let Some(tag) = guard.tag_of(&host) else { return };
        let (client, server) = (tag.peer.with_port(tag.peer_port), tag.local.with_port(tag.local_port));
        // The client has reused its port, so the connection that waited under that name is over.
        self.ringing.remove(&(client, server.port()));
        self.placeholders.remove(Connection { local: server, peer: client, is_accepted: true });
        let Ok(bell) = self.connect(client, server) else { return self.unrung.push(tag.slot) };

        let (slot, rung) = (tag.slot, Instant::now());
        let mut doorbell = Doorbell {
            slot,
            host,
            bell,
            linger,
            previewed: 0,
            server,
            rung,
            due: rung + FIRST_LOOK,
            accepted: None,
        };
        // A listener with TCP_DEFER_ACCEPT hears nothing until bytes arrive.
        if doorbell.preview(1).is_ok() {
            self.ringing.insert((client, server.port()), doorbell);
        }
    }

    pub fn claim(&mut self, key: DoorbellKey) -> Option<Doorbell> {
        let doorbell = self.ringing.remove(&key)?;
        let _ = sockopt::set_socket_linger(&doorbell.host, doorbell.linger);
        Some(doorbell)
    }

    /// Takes out the doorbells that a program accepted and no shim claimed, and ends those that failed.
    pub fn on_tick(&mut self, now: Instant) -> Vec<Doorbell> {
        let due: Vec<DoorbellKey> =
            self.ringing.iter().filter(|(_, it)| it.due <= now).map(|(key, _)| *key).collect();
        let mut unclaimed = Vec::new();
        for key in due {
            let Some(mut doorbell) = self.ringing.remove(&key) else { continue };
            match doorbell.look(now, key.0, &mut self.network.sockets) {
                DoorbellState::Ringing => drop(self.ringing.insert(key, doorbell)),
                DoorbellState::Unclaimed => unclaimed.push(doorbell),
                DoorbellState::Failed => {}
            }
        }
        unclaimed
    }

    /// The mark makes the pod route its replies to this socket, and not to the real client.
    fn connect(&self, client: SocketAddr, server: SocketAddr) -> io::Result<OwnedFd> {
        let (level, transparent) = match client {
            SocketAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_TRANSPARENT),
            SocketAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_TRANSPARENT),
        };
        let bell = self.network.socket_for(client)?;
        set_option(&bell, level, transparent, 1)?;
        set_option(&bell, libc::SOL_SOCKET, libc::SO_MARK, DOORBELL_MARK)?;
        sockopt::set_socket_linger(&bell, Some(Duration::ZERO))?;
        // The pod may itself listen on the client's port. Only a socket under repair can be bound in spite of that.
        set_option(&bell, libc::IPPROTO_TCP, libc::TCP_REPAIR, 1)?;
        net::bind(&bell, &client)?;
        set_option(&bell, libc::IPPROTO_TCP, libc::TCP_REPAIR, 0)?;
        sockopt::set_socket_reuseaddr(&bell, true)?;
        match net::connect(&bell, &server) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(bell),
            Err(error) => Err(error.into()),
        }
    }
}

impl Doorbell {
    fn look(&mut self, now: Instant, client: SocketAddr, pod_sockets: &mut SocketDiag) -> DoorbellState {
        match net::recv(&self.bell, &mut [0], RecvFlags::PEEK) {
            // A shim would have claimed the connection before the program could answer or close it.
            Ok(_) => return DoorbellState::Unclaimed,
            Err(Errno::AGAIN) if self.preview(PREVIEW).is_ok() => {}
            Err(_) => return DoorbellState::Failed,
        }
        if self.accepted.is_none() && pod_sockets.is_accepted(self.server, client).unwrap_or(false) {
            self.accepted = Some(now);
        }
        self.due = now + (now - self.rung).min(LONGEST_PAUSE);
        match self.accepted {
            Some(accepted) if now - accepted >= CLAIM_TIMEOUT => DoorbellState::Unclaimed,
            _ => DoorbellState::Ringing,
        }
    }

    /// Shows the program the client's first bytes, so that one without the shim need not wait for them.
    fn preview(&mut self, limit: usize) -> Result<(), Errno> {
        let mut bytes = [0; PREVIEW];
        let shown = net::recv(&self.host, &mut bytes[..limit], RecvFlags::PEEK | RecvFlags::DONTWAIT)
            .and_then(|(length, _)| match bytes.get(self.previewed..length) {
                None | Some([]) => Ok(0),
                Some(fresh) => net::send(&self.bell, fresh, SendFlags::NOSIGNAL),
            });
        self.previewed += shown.or_else(|error| if error == Errno::AGAIN { Ok(0) } else { Err(error) })?;
        Ok(())
    }
}

pub fn reset_on_close(socket: &OwnedFd) {
    let _ = sockopt::set_socket_linger(socket, Some(Duration::ZERO));
}
