//! The steps of a trapped `connect`.
//!
//! The address is read once, and a host socket dials what was read. A program that rewrites it meanwhile
//! changes only where its own socket goes.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};

use hostlane_kernel::seccomp::Verdict;
use hostlane_kernel::socket::{self, Borrowed};
use hostlane_wire::address::Endpoint;
use hostlane_wire::options::Options;
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::Errno;
use rustix::net;

use crate::sockets::{OwnNetwork, is_tcp, name_of};
use crate::{Outcome, Trap};

pub struct Dial<'a> {
    trap: &'a Trap<'a>,
    /// What the program's descriptor holds.
    pub own: OwnedFd,
    pub destination: Endpoint,
    flags: OFlags,
}

impl<'a> Dial<'a> {
    pub fn read(trap: &'a Trap<'a>) -> Option<Self> {
        let [_, address, length, _] = trap.call.arguments;
        let mut bytes = [0; size_of::<libc::sockaddr_storage>()];
        let bytes = bytes.get_mut(..length as u32 as usize)?;
        trap.process.read(address, bytes)?;
        let (destination, own) = (Endpoint::parse(bytes)?, trap.socket()?);
        Some(Self { trap, destination, flags: fcntl_getfl(&own).ok()?, own })
    }

    /// Those that were set on the program's socket, if it is an unbound TCP socket of the address's family.
    pub fn options(&self, network: &impl OwnNetwork) -> Option<Options> {
        let ipv6 = self.destination.ipv6;
        name_of(&self.own).filter(|name| name.is_unbound() && name.ipv6 == ipv6 && is_tcp(&self.own))?;
        network.options_set_on(&self.own, ipv6)
    }

    pub fn raises_signals(&self) -> bool {
        self.flags.contains(OFlags::ASYNC) || socket::has_owner(&self.own)
    }

    /// Sends the SYN without waiting, and leaves the socket with the program's flags.
    pub fn begin(&self, socket: &OwnedFd, destination: Endpoint) -> Result<(), Errno> {
        fcntl_setfl(socket, self.flags | OFlags::NONBLOCK)?;
        let result = net::connect(socket, &SocketAddr::from(destination));
        if !self.flags.contains(OFlags::NONBLOCK) {
            fcntl_setfl(socket, self.flags)?;
        }
        result
    }

    /// A blocking call continues, and waits in the kernel for the handshake with its own signals and timeout.
    pub fn conclude(&self, begun: Result<(), Errno>) -> Outcome {
        Outcome::Answer(match begun {
            Err(errno) if errno != Errno::INPROGRESS || self.flags.contains(OFlags::NONBLOCK) => {
                Verdict::Fail(errno)
            }
            _ => Verdict::Continue,
        })
    }

    pub fn swap(&self, replacement: &OwnedFd) -> Option<()> {
        let Trap { filter, call, process, .. } = self.trap;
        filter.swap(call, replacement.as_fd(), process.closes_on_exec(self.trap.descriptor())?).ok()
    }

    /// Linux lets a socket dial again after a failure. This gives the program one of its own for a spent host socket.
    pub fn return_to(&mut self, network: &impl OwnNetwork) -> Result<(), Outcome> {
        let renew = || {
            let new = network.socket(self.destination.ipv6)?;
            Options::align(Borrowed(self.own.as_fd()), Borrowed(new.as_fd()));
            fcntl_setfl(&new, self.flags).ok()?;
            self.swap(&new).map(|()| new)
        };
        self.own = renew().ok_or(Outcome::Answer(Verdict::Fail(Errno::NOBUFS)))?;
        Ok(())
    }
}
