//! Notices when anything, this router included, changes the node's routes or rules.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use netlink_sys::Socket;
use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE};
use tokio::net::UnixDatagram;
use tokio::time::{Instant, sleep_until};

/// However busy the node's other programs are, they cause no more inspections than one per this time.
const PAUSE: Duration = Duration::from_millis(250);

pub struct Disturbances {
    pub routes: Subscription,
    pub rules: Subscription,
}

pub struct Subscription {
    socket: UnixDatagram,
    /// Whether a datagram matters, by the type of its first message.
    matters: fn(u16) -> bool,
    quiet_until: Instant,
}

impl Disturbances {
    pub fn watch() -> io::Result<Self> {
        let route_groups = [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_NEIGH,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV6_ROUTE,
        ];
        Ok(Self {
            // Ordinary ARP and NDP announce neighbours all the time.
            routes: Subscription::new(NETLINK_ROUTE, &route_groups, |kind| kind != libc::RTM_NEWNEIGH)?,
            rules: Subscription::new(NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32], |_| true)?,
        })
    }
}

impl Subscription {
    fn new(protocol: isize, groups: &[u32], matters: fn(u16) -> bool) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        groups.iter().try_for_each(|group| socket.add_membership(*group))?;
        Ok(Self { socket: asynchronous(&socket)?, matters, quiet_until: Instant::now() })
    }

    /// Waits for a change. Cancelling it loses none.
    pub async fn next(&mut self) {
        sleep_until(self.quiet_until).await;
        let (mut changed, mut header) = (false, [0; 16]);
        loop {
            match self.socket.try_recv(&mut header) {
                Ok(_) => changed |= (self.matters)(u16::from_ne_bytes([header[4], header[5]])),
                // After an overflow there is no telling what was missed.
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => changed = true,
                Err(_) if changed || self.socket.readable().await.is_err() => break,
                Err(_) => {}
            }
        }
        self.quiet_until = Instant::now() + PAUSE;
    }
}

/// tokio has no netlink socket, but receiving on one is the same as on any datagram socket.
pub fn asynchronous(socket: &Socket) -> io::Result<UnixDatagram> {
    socket.set_non_blocking(true)?;
    UnixDatagram::from_std(socket.as_fd().try_clone_to_owned()?.into())
}
