//! Placeholders: sockets in a pod's own namespace that stand for its lane connections in `ss` and `/proc/net/tcp`.
//!
//! A socket under repair is established as soon as it connects, and sends nothing, even as it closes.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;

use hostlane_kernel::socket::{attach_filter, set_option};
use rustix::net::{self, sockopt};

use crate::pod_network::PodNetwork;

/// Leaves the pod's thread free for its spares and doorbells. The rest follow with the next census.
const MAX_NEW_AT_ONCE: usize = 256;
const DROP_ALL: libc::sock_filter = libc::sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: 0 };

/// As the program sees it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Connection {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub is_accepted: bool,
}

#[derive(Default)]
pub struct Placeholders(HashMap<Connection, OwnedFd>);

impl Placeholders {
    pub fn follow(&mut self, connections: &HashSet<Connection>, most: usize, network: &mut PodNetwork) {
        self.0.retain(|connection, _| connections.contains(connection));
        let room = most.saturating_sub(self.0.len()).min(MAX_NEW_AT_ONCE);
        for connection in Vec::from_iter(connections.iter().filter(|it| !self.0.contains_key(it)).take(room))
        {
            self.0.extend(open(connection, network).ok().map(|socket| (*connection, socket)));
        }
    }

    pub fn remove(&mut self, connection: Connection) {
        self.0.remove(&connection);
    }
}

fn open(connection: &Connection, network: &mut PodNetwork) -> io::Result<OwnedFd> {
    let socket = network.socket_for(connection.local)?;
    attach_filter(&socket, &[DROP_ALL])?;
    set_option(&socket, libc::IPPROTO_TCP, libc::TCP_REPAIR, 1)?;
    // A client's gets a port from the pod's own range, since the program may yet listen on the lane's.
    if connection.is_accepted {
        // Like a socket that its listener had accepted, it lets the listener's user bind the port again.
        sockopt::set_socket_reuseport(&socket, true)?;
        fchown(&socket, network.sockets.owner(connection.local, connection.peer)?, None)?;
        net::bind(&socket, &connection.local)?;
    }
    net::connect(&socket, &connection.peer)?;
    Ok(socket)
}
