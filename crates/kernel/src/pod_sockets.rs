//! The shim's calls on a pod's two sockets, for the launcher and the keeper's supervisors.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use hostlane_wire::grpc::{self, Progress};
use hostlane_wire::keeper::{self, Request};
use hostlane_wire::{KEEPER_SOCKET, ROUTER_SOCKET};
use prost::Message;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{self, AddressFamily, RecvFlags, SocketAddrUnix, SocketFlags, SocketType};

use crate::passing;

/// A connection to the router, good for one call.
pub struct Router(OwnedFd);

impl Router {
    /// `directory` is the pod's. No step waits for longer than `timeout`.
    pub fn connect(directory: &Path, timeout: Duration) -> io::Result<Self> {
        connect(&directory.join(ROUTER_SOCKET), SocketType::STREAM, timeout).map(Self)
    }

    pub fn call<R: Message + Default>(
        self,
        method: &str,
        message: &impl Message,
        attachment: Option<BorrowedFd<'_>>,
    ) -> Option<(R, Option<OwnedFd>)> {
        if attachment.is_some() {
            // The router speaks first. In a stalled one's queue, a listener would outlive its program.
            net::recv(&self.0, &mut [0], RecvFlags::PEEK).ok()?;
        }
        passing::send(&self.0, grpc::Request::new(method, message)?.as_bytes(), attachment).ok()?;
        let (mut reply, mut descriptors, mut buffer) = (grpc::Reply::default(), Vec::new(), [0; 256]);
        loop {
            let length =
                passing::receive(&self.0, &mut buffer, &mut descriptors).ok().filter(|it| *it > 0)?;
            match reply.feed(&buffer[..length]) {
                Progress::Incomplete => {}
                Progress::Complete(message) => return Some((R::decode(message).ok()?, descriptors.pop())),
                Progress::Failed => return None,
            }
        }
    }
}

/// `None` unless the keeper says yes.
pub fn ask_keeper(directory: &Path, request: Request, timeout: Duration) -> Option<Option<OwnedFd>> {
    let socket = connect(&directory.join(KEEPER_SOCKET), SocketType::SEQPACKET, timeout).ok()?;
    passing::send(&socket, &request.encode(), None).ok()?;
    let (mut answer, mut descriptors) = ([keeper::NO], Vec::new());
    passing::receive(&socket, &mut answer, &mut descriptors).ok()?;
    (answer == [keeper::YES]).then(|| descriptors.pop())
}

fn connect(path: &Path, kind: SocketType, timeout: Duration) -> io::Result<OwnedFd> {
    let socket = net::socket_with(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)?;
    for direction in [Timeout::Send, Timeout::Recv] {
        set_socket_timeout(&socket, direction, Some(timeout))?;
    }
    net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket)
}
