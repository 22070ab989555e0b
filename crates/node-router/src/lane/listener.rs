//! A listening socket that a pod has shown the router, and opening a companion for it.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

use hostlane_kernel::socket::{self, Borrowed, TcpInfo};
use hostlane_model::sandbox::Sandbox;
use hostlane_wire::options::Socket;
use rustix::net::{self, ipproto, sockopt};
use tokio::runtime::Handle;

use super::handle::Lane;
use super::keeper_client::socket_in;
use super::rules::BindAddress;
use super::server::ports::Listener;

const SO_BINDTOIFINDEX: i32 = 62;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NotOpened {
    /// Other pods cannot reach this listener, or not by the pod's address alone.
    Unreachable,
    NotNow,
}

/// Blocks. All that counts is what the kernel says: the pod's word can only take a listener off the lane.
pub fn open_companion(
    lane: &Lane,
    pod: &(Arc<Sandbox>, u64),
    socket: &OwnedFd,
    foreign_option: bool,
) -> Result<Arc<OwnedFd>, NotOpened> {
    let ((sandbox, netns_cookie), id, borrowed) = (pod, pod.0.id(), Borrowed(socket.as_fd()));
    let cookie = sockopt::socket_cookie(socket).map_err(|_| NotOpened::Unreachable)?;
    let Some(listener) = inspect(socket, cookie) else {
        // The kernel keeps a listener that was shut down, and not closed, in its slot.
        lane.blocking_call(move |state| state.server.ports.unlist(id, cookie));
        return Err(NotOpened::Unreachable);
    };
    let is_reachable = sandbox.addresses.iter().any(|address| listener.bind.rank(address.0).is_some());
    if !is_reachable || borrowed.netns_cookie() != Some(*netns_cookie) {
        return Err(NotOpened::Unreachable);
    }
    let has_device = socket::option::<i32>(socket, libc::SOL_SOCKET, SO_BINDTOIFINDEX).ok() != Some(0);
    if foreign_option || has_device || borrowed.attached_bytes() > 0 {
        let port = listener.bind.address.port();
        lane.blocking_call(move |state| {
            state.update_pod(id, |pod| _ = pod.foreign_ports.insert(port, cookie))
        });
        return Err(NotOpened::Unreachable);
    }
    let opened = Handle::current().block_on(async {
        let (reserved, reply) = lane.call(move |state| state.listen(id, listener)).await?;
        let companion = socket_in(reply).await;
        let companion = lane.call(move |state| state.open_port(reserved, companion)).await?;
        // The program may have called `listen` again, to change its backlog.
        net::listen(&companion, listener.backlog.try_into()?)?;
        anyhow::Ok(companion)
    });
    opened.map_err(|error| {
        tracing::debug!(sandbox = %id, listener = %listener.bind.address, "no companion: {error:#}");
        NotOpened::NotNow
    })
}

/// `None` unless it is a listening TCP socket.
fn inspect(socket: &OwnedFd, cookie: u64) -> Option<Listener> {
    sockopt::socket_protocol(socket).ok().filter(|protocol| *protocol == Some(ipproto::TCP))?;
    let backlog = TcpInfo::of(socket).ok().filter(TcpInfo::is_listening)?.backlog;
    let address = SocketAddr::try_from(net::getsockname(socket).ok()?).ok()?;
    let bind = BindAddress { address, ipv6_only: address.is_ipv6() && sockopt::ipv6_v6only(socket).ok()? };
    Some(Listener { bind, cookie, backlog, descriptor: socket.as_raw_fd() as u64 })
}
