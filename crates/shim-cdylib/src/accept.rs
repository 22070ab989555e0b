//! `accept`: serve the companion beside the pod's own listener, and answer doorbells.

use core::ffi::c_int;
use core::sync::atomic::Ordering::Relaxed;

use hostlane_wire::DOORBELL_MARK;
use hostlane_wire::keeper::Request;
use hostlane_wire::options::Socket;

use crate::listener::Listener;
use crate::next::{Call, Outcome};
use crate::node::{self, Answer};
use crate::socket;
use crate::sys::{self, Errno, Fd};

pub fn accept(call: &Call) -> Outcome {
    let fd = call.fd(0);
    let Some(listener) = Listener::at(fd) else { return Outcome::Pass };
    listener.attach(fd);
    let result = match companion_with_turn(fd, listener).map(|companion| call.on(companion).run()) {
        // Another process was quicker, or the keeper has shut the companion down.
        None | Some(Err(Errno(libc::EAGAIN | libc::EINVAL))) => accept_in_pod(call, listener),
        Some(result) => result,
    };
    socket::note_accepted(result);
    result.into()
}

/// One poll costs less than an `accept` that finds nothing, which builds a socket before it looks.
fn companion_with_turn(fd: Fd, listener: &Listener) -> Option<Fd> {
    let companion = &listener.companion;
    let has_turn = match sys::poll([fd, companion.unchecked()?], 0).ok()? {
        [0, libc::POLLIN] => true,
        [libc::POLLIN, libc::POLLIN] => listener.companion_is_next.fetch_not(Relaxed),
        [_, events] => {
            if events & (libc::POLLHUP | libc::POLLNVAL) != 0 {
                companion.close();
                listener.ask_again();
            }
            false
        }
    };
    has_turn.then(|| companion.get())?
}

fn accept_in_pod(call: &Call, listener: &Listener) -> sys::Result<c_int> {
    let connection = Fd(call.run()?);
    if connection.int_option(libc::SOL_SOCKET, libc::SO_MARK) == Some(DOORBELL_MARK as c_int) {
        let flags = if call.number == libc::SYS_accept4 { call.int(3) } else { 0 };
        // Unclaimed, the doorbell is itself a working connection: the keeper relays it.
        let is_claimed = claim(connection, flags, listener).is_some();
        if !listener.companion.offer_direct(call.fd(0)) {
            listener.ask_again();
        }
        if !is_claimed {
            listener.keep_asking();
        }
    }
    Ok(connection.0)
}

/// Swaps a doorbell for the lane connection that it announces.
fn claim(doorbell: Fd, flags: c_int, listener: &Listener) -> Option<()> {
    let request = Request::claim(doorbell.peer_name()?, doorbell.local_name()?);
    let Answer::Yes(Some(connection)) = node::ask_keeper(request)? else { return None };
    let _ = connection.set_status_flags(flags & libc::SOCK_NONBLOCK);
    let _ = listener.options().inherited().copy(doorbell, *connection);
    doorbell.replace_with(*connection, flags & libc::SOCK_CLOEXEC != 0).ok()
}
