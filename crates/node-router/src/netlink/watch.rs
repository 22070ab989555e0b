//! Notices when anything, this router included, changes routes or rules.

use std::collections::HashSet;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use hostlane_kernel::netlink::{DATAGRAM, Netlink, messages};
use netlink_packet_core::NetlinkBuffer;
use netlink_sys::Socket;
use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_ROUTE, NETLINK_XFRM};
use tokio::net::UnixDatagram;
use tokio::time::{Instant, sleep_until};

use super::nftables::TABLE;

/// However busy the node's other programs are, they cause no more inspections than one per this time.
const PAUSE: Duration = Duration::from_millis(250);

const XFRMNLGRP_POLICY: u32 = 4;
/// Ends every nftables transaction.
const NEW_GENERATION: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_NEWGEN) as u16;

pub struct Subscription {
    socket: UnixDatagram,
    quiet_until: Instant,
}

#[derive(Default)]
pub struct Changes {
    /// The netlink ports that changed hostlane's nftables table.
    pub table_writers: HashSet<u32>,
    /// Whether anything but that table changed.
    pub beyond_table: bool,
    /// There is no telling what was missed.
    pub overflowed: bool,
}

impl Subscription {
    pub fn to_rules() -> io::Result<Self> {
        Self::new(NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32])
    }

    pub fn to_routes() -> io::Result<Self> {
        let route_groups = [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_NEIGH,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV6_RULE,
        ];
        Self::new(NETLINK_ROUTE, &route_groups)
    }

    /// To all that is announced of what could stop a packet, on the node and in every namespace that it has a link to.
    pub fn to_filters_everywhere() -> io::Result<[Self; 2]> {
        let paths = [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_TC,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV6_RULE,
        ];
        let subscribe = |protocol, groups: &[u32]| {
            let socket = Netlink::open(protocol)?.socket;
            socket.set_listen_all_namespaces(true)?;
            Self::on(&socket, groups)
        };
        Ok([
            subscribe(NETLINK_ROUTE, &paths)?,
            subscribe(NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32])?,
        ])
    }

    pub fn to_ipsec_policies() -> io::Result<Self> {
        Self::new(NETLINK_XFRM, &[XFRMNLGRP_POLICY])
    }

    fn new(protocol: isize, groups: &[u32]) -> io::Result<Self> {
        Self::on(&Netlink::open(protocol)?.socket, groups)
    }

    fn on(socket: &Socket, groups: &[u32]) -> io::Result<Self> {
        groups.iter().try_for_each(|group| socket.add_membership(*group))?;
        Ok(Self { socket: asynchronous(socket)?, quiet_until: Instant::now() })
    }

    /// Waits for a change, and takes all that have been announced. Cancelling it loses none.
    pub async fn next(&mut self) -> Changes {
        sleep_until(self.quiet_until).await;
        let (mut changed, mut changes, mut datagram) =
            (false, Changes::default(), Vec::with_capacity(DATAGRAM));
        loop {
            datagram.clear();
            match self.socket.try_recv_buf(&mut datagram) {
                Ok(_) => {
                    for message in messages(&datagram).map(NetlinkBuffer::new) {
                        // Ordinary ARP and NDP announce neighbours all the time.
                        changed |= message.message_type() != libc::RTM_NEWNEIGH;
                        if is_about_table(&message) {
                            changes.table_writers.insert(message.port_number());
                        } else {
                            changes.beyond_table |= message.message_type() != NEW_GENERATION;
                        }
                    }
                }
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                    (changed, changes.beyond_table, changes.overflowed) = (true, true, true);
                }
                Err(_) if changed || self.socket.readable().await.is_err() => break,
                Err(_) => {}
            }
        }
        self.quiet_until = Instant::now() + PAUSE;
        changes
    }
}

/// Whatever nftables announces begins with its family, and then its table as the first attribute.
fn is_about_table(message: &NetlinkBuffer<&[u8]>) -> bool {
    let payload = message.payload();
    let name = payload.get(8..).and_then(|name| name.strip_prefix(TABLE.as_bytes()));
    payload.first() == Some(&(libc::NFPROTO_INET as u8)) && name.is_some_and(|rest| rest.starts_with(&[0]))
}

/// tokio has no netlink socket, but receiving on one is the same as on any datagram socket.
pub fn asynchronous(socket: &Socket) -> io::Result<UnixDatagram> {
    socket.set_non_blocking(true)?;
    UnixDatagram::from_std(socket.as_fd().try_clone_to_owned()?.into())
}
