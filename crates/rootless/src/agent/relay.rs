//! Copies the bytes of a client whose socket the container may not have, as the engines' own port forwarders do.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::Duration;

use rustix::net::sockopt;

/// Further clients are reset.
const MAX_RELAYS: usize = 1024;
const STACK: usize = 128 << 10;

/// If the agent is killed, neither side takes what it has had for the whole.
pub fn reset_on_close(socket: impl AsFd) {
    let _ = sockopt::set_socket_linger(socket, Some(Duration::ZERO));
}

pub fn start(client: OwnedFd, doorbell: OwnedFd) {
    static COUNTED: LazyLock<Arc<()>> = LazyLock::new(Arc::default);
    let (ends, place) = ([client, doorbell].map(TcpStream::from), COUNTED.clone());
    ends.iter().for_each(reset_on_close);
    if Arc::strong_count(&place) <= MAX_RELAYS + 1 {
        let _ = thread::Builder::new().stack_size(STACK).spawn(move || drop((relay(&ends), place)));
    }
}

fn relay(ends @ [client, doorbell]: &[TcpStream; 2]) -> io::Result<()> {
    ends.iter().try_for_each(|end| end.set_nonblocking(false).and_then(|()| end.set_nodelay(true)))?;
    thread::scope(|scope| {
        let inbound =
            thread::Builder::new().stack_size(STACK).spawn_scoped(scope, || copy(client, doorbell))?;
        copy(doorbell, client).and(inbound.join().unwrap_or(Ok(())))
    })?;
    ends.iter().try_for_each(|end| Ok(sockopt::set_socket_linger(end, None)?))
}

fn copy(mut from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
    let copied = io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Write));
    // A reset wakes the other direction too, which a shutdown would tell that all is well.
    copied.inspect_err(|_| [from, to].into_iter().for_each(|end| _ = rustix::net::connect_unspec(end)))
}
