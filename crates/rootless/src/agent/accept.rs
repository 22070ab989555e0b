//! `listen` and `accept` at a published port.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use hostlane_kernel::seccomp::Verdict;
use hostlane_kernel::socket::{self, Borrowed, TcpInfo};
use hostlane_supervisor::accept::{Connection, is_in_time};
use hostlane_supervisor::sockets::{is_tcp, name_of};
use hostlane_supervisor::{Outcome, Trap, process};
use hostlane_wire::address::Endpoint;
use hostlane_wire::options::Options;
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;
use rustix::net::{self, sockopt};

use super::connect::{canonical, like, pin};
use super::published::Claim;
use super::{Network, relay};
use crate::report::{Direction, Reason};

/// The companions listen by the time that the call returns. It then continues, and the kernel gives its own answer.
pub fn listen(network: &Network, trap: &Trap) -> Option<Outcome> {
    let own = trap.socket()?;
    if network.is_hosts(&own) && is_tcp(&own) {
        return Some(Outcome::Answer(Verdict::Fail(Errno::INVAL)));
    }
    name_of(&own)
        .filter(|name| network.is_own(&own) && (name.port == 0 || network.published.has_port(name.port)))?;
    net::listen(&own, trap.call.arguments[1] as i32).ok()?;
    let is_ipv6_only = sockopt::ipv6_v6only(&own) == Ok(true);
    network
        .published
        .follow_listeners(&network.routes, sockopt::socket_cookie(&own).ok().filter(|_| is_ipv6_only));
    None
}

/// The call is not left to the kernel even when nothing waits, since it could then take a doorbell unseen.
pub fn serve(network: &Network, trap: &Trap) -> Option<Outcome> {
    let own = trap.accept_flags().and_then(|_| trap.socket())?;
    let name = name_of(&own).filter(|name| network.published.has_port(name.port) && network.is_own(&own))?;
    TcpInfo::of(&own).ok().filter(TcpInfo::is_listening)?;
    let (blocks, began) = (!fcntl_getfl(&own).ok()?.contains(OFlags::NONBLOCK), Instant::now());
    if blocks && !trap.may_wait {
        return Some(Outcome::MustWait);
    }
    // Closed only after the program has its answer.
    let mut spent = Vec::new();
    loop {
        match network.turns.accept(&own, blocks).map(|it| resolve(network, &own, name, it, &mut spent)) {
            Ok(Some(connection)) => {
                // The program may close the listener and bind again as soon as it has its answer.
                drop(own);
                return Some(deliver(network, trap, name.port, connection));
            }
            Ok(None) => {}
            Err(Errno::AGAIN) if blocks && is_in_time(&own, began) => trap.await_connection(&own, None)?,
            Err(Errno::AGAIN) => return Some(Outcome::Answer(Verdict::Fail(Errno::AGAIN))),
            Err(_) => return None,
        }
    }
}

/// A signal can end the call after the program has its descriptor, and before it has the number. It is then
/// made to call again, and told.
fn deliver(network: &Network, trap: &Trap, port: u16, connection: Connection) -> Outcome {
    let (process, peer, inode) =
        (trap.process, connection.peer, process::inode(&connection.socket).unwrap_or_default());
    let untold = network.untold.lock().remove(&inode).filter(|number| process.holds(*number, inode));
    let delivered = match untold {
        Some(number) => trap.write_peer(peer).map(|()| Outcome::Answer(Verdict::Return(number))),
        None => trap.deliver(&connection),
    };
    let (left, number, outcome) = match delivered {
        Ok(Outcome::Answer(verdict @ Verdict::Return(number))) => {
            drop(connection);
            let left =
                (!trap.filter.try_answer(trap.call.id, verdict)).then(|| process.copy_of(number)).flatten();
            (left.filter(|it| process::inode(it) == Some(inode)), Some(number), Outcome::Answered)
        }
        Ok(outcome) => return outcome,
        Err(errno) => (Some(connection.socket), untold, Outcome::Answer(Verdict::Fail(errno))),
    };
    if let Some(socket) = left {
        network.untold.lock().extend(number.map(|number| (inode, number)));
        network.published.put_back(port, Connection { socket, peer });
    }
    outcome
}

/// What the program gets for a connection to its listener. `None` for a doorbell behind which nothing waits.
fn resolve(
    network: &Network,
    listener: &OwnedFd,
    name: Endpoint,
    taken: Connection,
    spent: &mut Vec<OwnedFd>,
) -> Option<Connection> {
    let defers =
        || socket::option::<i32>(listener, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT).is_ok_and(|it| it > 0);
    let (client, doorbell) = match network.published.claim(name.port, canonical(taken.peer), defers) {
        Claim::NoDoorbell => return Some(taken),
        Claim::Nobody => return None,
        Claim::PutBack(connection) => return Some(connection),
        Claim::Client(client, doorbell) => (client, doorbell),
    };
    let (address, is_ipv6) = (canonical(client.peer), client.peer.ipv6);
    // Nothing keeps an accepted IPv6 socket from being bound again, which would move its pin.
    let route = if is_ipv6 { Err(Reason::Ipv6Client) } else { network.routes.to_other_machine(address.ip()) };
    let pinned = route.and_then(|route| pin(&client.socket, route).ok_or(Reason::NoSocket));
    network.note(Direction::In, (address.ip(), name.port).into(), pinned.err());
    if pinned.is_err() {
        relay::start(client.socket, doorbell);
        return Some(taken);
    }
    spent.extend([doorbell, taken.socket]);
    Options::pass_on(Borrowed(listener.as_fd()), Borrowed(client.socket.as_fd()));
    // Without it, the port could not be published again while any of its connections lasts.
    let _ = sockopt::set_socket_reuseaddr(&client.socket, true);
    Some(Connection { socket: client.socket, peer: like(name, address) })
}
