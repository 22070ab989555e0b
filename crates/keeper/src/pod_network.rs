//! A pod's network namespace, as its thread reaches into it.

use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::Path;

use hostlane_kernel::diag::SocketDiag;
use hostlane_kernel::netns;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

pub struct PodNetwork {
    lane: File,
    pod: File,
    pub sockets: SocketDiag,
}

impl PodNetwork {
    pub fn open(netns: &Path) -> io::Result<Self> {
        let (lane, pod) = (File::open("/proc/thread-self/ns/net")?, netns::open(netns)?);
        Ok(Self { lane, sockets: netns::within(&pod, SocketDiag::open)??, pod })
    }

    /// A non-blocking TCP socket of the pod's.
    pub fn socket_for(&self, address: SocketAddr) -> io::Result<OwnedFd> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        netns::enter(&self.pod)?;
        let socket =
            net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None);
        netns::enter(&self.lane).expect("a pod's thread must make spares in the lane's namespace");
        Ok(socket?)
    }
}
