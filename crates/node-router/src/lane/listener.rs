//! A listening socket that a pod has shown the router, and opening a companion for it.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use hostlane_kernel::socket::{self, Borrowed, TcpInfo};
use hostlane_model::sandbox::SandboxId;
use hostlane_wire::options::Socket;
use rustix::net::{self, ipproto, sockopt};

use super::Lane;
use super::doors::Place;

const SO_BINDTOIFINDEX: i32 = 62;

/// What the kernel says of the socket. The pod's word can only take a listener off the lane.
pub struct Listener {
    pub place: Place,
    pub cookie: u64,
    pub backlog: u32,
    netns_cookie: u64,
    /// Whether it is bound to a device, or has a key or a filter.
    is_restricted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NotOpened {
    /// Other pods cannot reach this listener, or not by the pod's address alone.
    Unreachable,
    NotNow,
}

impl Listener {
    /// `None` unless it is a listening TCP socket.
    fn inspect(socket: &OwnedFd) -> Option<Self> {
        if sockopt::socket_protocol(socket).ok()? != Some(ipproto::TCP) {
            return None;
        }
        let info = TcpInfo::of(socket).ok().filter(TcpInfo::is_listening)?;
        let bound = SocketAddr::try_from(net::getsockname(socket).ok()?).ok()?;
        Some(Self {
            place: Place { bound, ipv6_only: bound.is_ipv6() && sockopt::ipv6_v6only(socket).ok()? },
            cookie: sockopt::socket_cookie(socket).ok()?,
            backlog: info.backlog,
            netns_cookie: socket::netns_cookie(socket).ok()?,
            is_restricted: socket::option::<i32>(socket, libc::SOL_SOCKET, SO_BINDTOIFINDEX).ok()? != 0
                || Borrowed(socket.as_fd()).attached_bytes() > 0,
        })
    }
}

impl Lane {
    pub(super) fn open_companion(
        &self,
        id: SandboxId,
        socket: &OwnedFd,
        foreign_option: bool,
    ) -> Result<Arc<OwnedFd>, NotOpened> {
        let Some(listener) = &Listener::inspect(socket) else {
            // The kernel keeps a listener that was shut down, and not closed, in its seat.
            if let Ok(cookie) = sockopt::socket_cookie(socket) {
                self.ledger.lock().doors.unseat(id, cookie);
            }
            return Err(NotOpened::Unreachable);
        };
        let state = self.state.read();
        let ledger = &mut *self.ledger.lock();
        let pod = ledger.pods.get_mut(&id).ok_or(NotOpened::NotNow)?;
        let reachable = pod.sandbox.addresses.iter().any(|address| listener.place.rank(address.0).is_some());
        if !reachable || listener.netns_cookie != pod.netns_cookie {
            return Err(NotOpened::Unreachable);
        }
        if foreign_option || listener.is_restricted {
            if pod.foreign.add(listener.place.bound.port(), listener.cookie) {
                self.recheck_tickets(&state, ledger);
            }
            return Err(NotOpened::Unreachable);
        }
        // A router that has just started does not know the pod yet, but the shim in it shows what it was.
        if state.generation.is_some() {
            ledger.eligible(&state, id).map_err(|_| NotOpened::NotNow)?;
        }

        let opened = ledger.doors.seat(id, socket, listener, &mut ledger.keeper);
        let (companion, door_is_new) = opened.map_err(|error| {
            tracing::debug!(sandbox = %id, listener = %listener.place.bound, "no companion: {error:#}");
            NotOpened::NotNow
        })?;
        if door_is_new {
            self.recheck_tickets(&state, ledger);
            ledger.tickets.invite_reconsideration();
        }
        Ok(companion)
    }
}
