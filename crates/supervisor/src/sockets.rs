//! The sockets of the program's own network namespace.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;

use hostlane_kernel::socket::Borrowed;
use hostlane_wire::address::Endpoint;
use hostlane_wire::options::{Defaults, Options};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, ipproto, sockopt};

/// For `AF_INET`, then `AF_INET6`. Read at first use, after the runtime has written the sysctls.
pub type KnownDefaults = [OnceLock<Option<Defaults>>; 2];

pub trait OwnNetwork {
    /// A new TCP socket in it.
    fn socket(&self, ipv6: bool) -> Option<OwnedFd>;
    fn defaults(&self) -> &KnownDefaults;

    fn options_set_on(&self, socket: &OwnedFd, ipv6: bool) -> Option<Options> {
        let read = || self.socket(ipv6).map(|new| Defaults::of(Borrowed(new.as_fd())));
        Some(
            self.defaults()[usize::from(ipv6)]
                .get_or_init(read)
                .as_ref()?
                .changed_on(Borrowed(socket.as_fd())),
        )
    }
}

/// In the calling thread's namespace.
pub fn tcp(ipv6: bool) -> rustix::io::Result<OwnedFd> {
    let family = if ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
    net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)
}

pub fn is_tcp(socket: &OwnedFd) -> bool {
    sockopt::socket_protocol(socket) == Ok(Some(ipproto::TCP))
}

pub fn name_of(socket: &OwnedFd) -> Option<Endpoint> {
    Some(SocketAddr::try_from(net::getsockname(socket).ok()?).ok()?.into())
}
