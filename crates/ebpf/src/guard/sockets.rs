//! Making host sockets. The guard sees only those made by a process in its cgroup, and lets them
//! connect only from the lane's namespace. The keeper lives in both.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use hostlane_kernel::socket::set_option;
use libbpf_rs::Program;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use serde::{Deserialize, Serialize};

use super::records::{AcceptCounts, Role, Slot, Tag};
use super::{Guard, SLOT_PROGRAM, program_path};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CompanionSpec {
    pub sandbox: u64,
    pub port_id: u64,
    pub slot: Slot,
    /// The address of the pod's listener, in its own family.
    pub bound: SocketAddr,
    pub backlog: u32,
}

impl Guard {
    /// An unconnected socket that can do nothing but connect under one of the sandbox's grants.
    pub fn spare(&self, sandbox: u64, ipv6: bool) -> io::Result<OwnedFd> {
        let socket = host_socket(ipv6, SocketFlags::empty())?;
        self.tags.insert(&socket.as_raw_fd(), &Tag { sandbox, role: Role::SPARE, ..Tag::default() })?;
        Ok(socket)
    }

    /// A listener on the slot's lane port, which admits only SYNs with a ticket for its lane port.
    pub fn companion(&self, spec: &CompanionSpec) -> io::Result<OwnedFd> {
        let socket = host_socket(spec.bound.is_ipv6(), SocketFlags::NONBLOCK)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        sockopt::set_socket_reuseport(&socket, true)?;
        net::bind(&socket, &any_address(spec.bound.is_ipv6(), spec.slot.lane_port()))?;
        net::listen(&socket, spec.backlog.try_into().unwrap_or(i32::MAX))?;
        // Only now: a socket that has a program of its own before it listens can join no other's port.
        // It is opened each time, because a newer router may have pinned a newer one.
        let program = Program::fd_from_pinned_path(program_path(&self.pins, SLOT_PROGRAM));
        let program = program.map_err(io::Error::other)?;
        set_option(&socket, libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_EBPF, program.as_raw_fd())?;

        let tag = Tag {
            sandbox: spec.sandbox,
            port_id: spec.port_id,
            local: spec.bound.ip().into(),
            local_port: spec.bound.port(),
            role: Role::COMPANION,
            slot: spec.slot,
            ..Tag::default()
        };
        self.tags.insert(&socket.as_raw_fd(), &tag)?;
        self.accept_counts.insert(&spec.slot, &AcceptCounts::default())?;
        self.companions.insert(&spec.slot, &(socket.as_raw_fd() as u64))?;
        Ok(socket)
    }

    pub fn tag_of(&self, socket: impl AsFd) -> Option<Tag> {
        self.tags.get(&socket.as_fd().as_raw_fd())
    }
}

/// Whether no socket in the caller's namespace is bound to `port`, not even a companion that a pod has shut down
/// and kept. `stranger` is a user who owns none, with whom only those in TIME_WAIT share a port.
pub fn is_free(port: u16, stranger: u32) -> bool {
    let try_bind = |ipv6| -> io::Result<()> {
        let socket = host_socket(ipv6, SocketFlags::empty())?;
        std::os::unix::fs::fchown(&socket, Some(stranger), None)?;
        sockopt::set_socket_reuseport(&socket, true)?;
        Ok(net::bind(&socket, &any_address(ipv6, port))?)
    };
    [true, false].into_iter().all(|ipv6| !try_bind(ipv6).is_err_and(|e| e.kind() == io::ErrorKind::AddrInUse))
}

fn host_socket(ipv6: bool, flags: SocketFlags) -> io::Result<OwnedFd> {
    let family = if ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
    let socket = net::socket_with(family, SocketType::STREAM, flags | SocketFlags::CLOEXEC, None)?;
    if ipv6 {
        // Whatever the pod's family, the nodes may speak IPv4.
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    // A pod can ask for a send timestamp per message, which would otherwise bring the packet's headers.
    set_option(&socket, libc::SOL_SOCKET, libc::SO_TIMESTAMPING, libc::SOF_TIMESTAMPING_OPT_TSONLY)?;
    Ok(socket)
}

fn any_address(ipv6: bool, port: u16) -> SocketAddr {
    let any: IpAddr = if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    SocketAddr::new(any, port)
}
