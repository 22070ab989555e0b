//! A packet socket on a pod's own interface, which sees all that is not on the lane.

use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use hostlane_kernel::netns;
use hostlane_kernel::socket::{option, set_option};
use hostlane_model::sandbox::Sandbox;
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::{
    self, AddressFamily, ControlMessageOwned, LinkAddr, MsgFlags, SockFlag, SockProtocol, SockType,
};
use nix::sys::time::TimeSpec;

/// The kernel doubles it.
const BUFFER: i32 = 4 << 20;
const LONGEST: usize = 65_575;

pub struct InterfaceTap {
    socket: OwnedFd,
    link: usize,
    packet: Vec<u8>,
    dropped: u64,
}

impl InterfaceTap {
    pub fn open(sandbox: &Sandbox) -> io::Result<Self> {
        netns::run_in(&sandbox.netns, || {
            let mut own = getifaddrs()?.filter(|it| it.interface_name == sandbox.interface);
            let link =
                own.find_map(|it| it.address?.as_link_addr().copied()).ok_or(io::ErrorKind::NotFound)?;
            let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
            let socket =
                socket::socket(AddressFamily::Packet, SockType::Datagram, flags, SockProtocol::EthAll)?;
            socket::bind(socket.as_raw_fd(), &link)?;
            set_option(&socket, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, BUFFER)?;
            set_option(&socket, libc::SOL_SOCKET, libc::SO_TIMESTAMPNS, 1)?;
            Ok(Self { socket, link: link.ifindex(), packet: vec![0; LONGEST], dropped: 0 })
        })?
    }

    /// The oldest packet that waits, with its time. It is empty unless it is the interface's, and IP.
    pub fn next(&mut self) -> Option<(u64, Vec<u8>)> {
        let (mut control, mut parts) = (nix::cmsg_space!(TimeSpec), [IoSliceMut::new(&mut self.packet)]);
        let message = socket::recvmsg::<LinkAddr>(
            self.socket.as_raw_fd(),
            &mut parts,
            Some(&mut control),
            MsgFlags::empty(),
        );
        let message = message.ok()?;
        let time = message.cmsgs().ok()?.find_map(|it| match it {
            ControlMessageOwned::ScmTimestampns(time) => Some(Duration::from(time).as_nanos() as u64),
            _ => None,
        });
        // Until it was bound, the socket heard every interface.
        let is_ip =
            |it: LinkAddr| [libc::ETH_P_IP, libc::ETH_P_IPV6].contains(&u16::from_be(it.protocol()).into());
        let length = if message.address.is_some_and(|it| it.ifindex() == self.link && is_ip(it)) {
            message.bytes
        } else {
            0
        };
        Some((time.unwrap_or(0), self.packet[..length].to_vec()))
    }

    /// How many have found the buffer full.
    pub fn dropped(&mut self) -> u64 {
        let [_, since_last_asked]: [u32; 2] =
            option(&self.socket, libc::SOL_PACKET, libc::PACKET_STATISTICS).unwrap_or_default();
        self.dropped += u64::from(since_last_asked);
        self.dropped
    }
}
