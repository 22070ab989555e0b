//! Listing and destroying TCP sockets through the kernel's `sock_diag`.

mod ordinary;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NetlinkHeader, NetlinkMessage,
    NetlinkPayload, Nla as _, NlasIterator,
};
use netlink_packet_sock_diag::SockDiagMessage;
use netlink_packet_sock_diag::constants::{
    AF_INET, AF_INET6, IPPROTO_TCP, SOCK_DESTROY, SOCK_DIAG_BY_FAMILY,
};
use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use zerocopy::FromBytes;

pub use self::ordinary::{TcpConnection, TcpListener};
use crate::guard::map::Map;
use crate::guard::records::Tag;
use crate::socket::TcpInfo;

const REQUEST_STORAGES: u16 = 2;
const REQUEST_STORAGE_MAP: u16 = 1;
const REPLY_STORAGES: u16 = 20;
const REPLY_STORAGE_VALUE: u16 = 3;
const NESTED: u16 = 1 << 15;
const ANY_COOKIE: [u8; 8] = [0xff; 8];
const HEADER_LENGTH: usize = 16;

/// Sees the network namespace that it was opened in.
pub struct SocketDiag {
    socket: Socket,
}

/// A host socket that a pod holds or held.
#[derive(Clone, Debug)]
pub struct LaneSocket {
    pub tag: Tag,
    /// Whether its SYN is still unanswered.
    pub connecting: bool,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub round_trip: Duration,
    family: u8,
    id: SocketId,
}

impl LaneSocket {
    pub fn cookie(&self) -> u64 {
        u64::from_ne_bytes(self.id.cookie)
    }

    pub fn peer_node(&self) -> IpAddr {
        self.id.destination_address.to_canonical()
    }
}

impl SocketDiag {
    pub fn open() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_SOCK_DIAG)?;
        socket.bind_auto()?;
        socket.connect(&netlink_sys::SocketAddr::new(0, 0))?;
        Ok(Self { socket })
    }

    /// Every tagged socket that is listening, connecting or connected.
    pub fn lane_sockets(&mut self, tags: &Map<i32, Tag>) -> io::Result<Vec<LaneSocket>> {
        let map = DefaultNla::new(REQUEST_STORAGE_MAP, tags.as_fd().as_raw_fd().to_ne_bytes().into());
        let storages = emitted(&DefaultNla::new(REQUEST_STORAGES | NESTED, emitted(&map)));
        let mut sockets = Vec::new();
        for (family, socket_id) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
            let request = InetRequest {
                extensions: ExtensionFlags::INFO,
                states: StateFlags::all() - StateFlags::TIME_WAIT - StateFlags::CLOSE,
                ..request_for(family, socket_id)
            };
            let dump = self.call(SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, &request, &storages, |response| {
                sockets.extend(lane_socket(response));
            });
            // A kernel without IPv6 has no such sockets to list.
            dump.or_else(|error| if family == AF_INET6 && is_gone(&error) { Ok(()) } else { Err(error) })?;
        }
        Ok(sockets)
    }

    /// Resets the connection, in every process that holds it. `false` if it was already gone.
    pub fn destroy(&mut self, socket: &LaneSocket) -> io::Result<bool> {
        self.destroy_request(&request_for(socket.family, socket.id.clone()))
    }

    /// As [`Self::destroy`], by addresses. IPv4 addresses also find an `AF_INET6` socket that maps them.
    pub fn destroy_tuple(&mut self, local: SocketAddr, remote: SocketAddr) -> io::Result<bool> {
        let request = request_for_tuple(local, remote);
        // With no such connection, the kernel's lookup would settle for the listener on that port.
        match self.find(&request)? {
            Some(found) => self.destroy_request(&request_for(found.header.family, found.header.socket_id)),
            None => Ok(false),
        }
    }

    /// Whether a program has accepted this connection, as opposed to leaving it in the listener's queue.
    pub fn is_accepted(&mut self, local: SocketAddr, remote: SocketAddr) -> io::Result<bool> {
        Ok(self.find(&request_for_tuple(local, remote))?.is_some_and(|found| found.header.inode != 0))
    }

    fn find(&mut self, request: &InetRequest) -> io::Result<Option<InetResponse>> {
        let mut found = None;
        match self.call(SOCK_DIAG_BY_FAMILY, NLM_F_ACK, request, &[], |response| found = Some(response)) {
            Err(error) if !is_gone(&error) => Err(error),
            _ => Ok(found.filter(|found| found.header.socket_id.destination_port != 0)),
        }
    }

    fn destroy_request(&mut self, request: &InetRequest) -> io::Result<bool> {
        match self.call(SOCK_DESTROY, NLM_F_ACK, request, &[], drop) {
            Ok(()) => Ok(true),
            Err(error) if is_gone(&error) => Ok(false),
            Err(error) => Err(error),
        }
    }

    fn call(
        &mut self,
        message_type: u16,
        flags: u16,
        request: &InetRequest,
        attributes: &[u8],
        mut each: impl FnMut(InetResponse),
    ) -> io::Result<()> {
        let mut header = NetlinkHeader::default();
        header.length = (HEADER_LENGTH + request.buffer_len() + attributes.len()) as u32;
        header.message_type = message_type;
        header.flags = NLM_F_REQUEST | flags;
        self.socket.send(&[&emitted(&header), &emitted(request), attributes].concat(), 0)?;

        let mut datagram = Vec::with_capacity(32 * 1024);
        loop {
            datagram.clear();
            self.socket.recv(&mut datagram, 0)?;
            let mut rest = &datagram[..];
            while !rest.is_empty() {
                let length = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?.length() as usize;
                match NetlinkMessage::deserialize(&rest[..length]).map_err(io::Error::other)?.payload {
                    NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(response)) => each(*response),
                    NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                    NetlinkPayload::Done(done) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(-done.code));
                    }
                    NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(()),
                    _ => {}
                }
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

fn request_for(family: u8, socket_id: SocketId) -> InetRequest {
    let (extensions, states) = (ExtensionFlags::empty(), StateFlags::all());
    InetRequest { family, protocol: IPPROTO_TCP, extensions, states, socket_id }
}

fn request_for_tuple(local: SocketAddr, remote: SocketAddr) -> InetRequest {
    let id = SocketId {
        source_port: local.port(),
        destination_port: remote.port(),
        source_address: local.ip(),
        destination_address: remote.ip(),
        interface_id: 0,
        cookie: ANY_COOKIE,
    };
    request_for(if local.is_ipv4() { AF_INET } else { AF_INET6 }, id)
}

fn lane_socket(response: InetResponse) -> Option<LaneSocket> {
    let (mut tag, mut info) = (None, TcpInfo::default());
    for attribute in &response.nlas {
        match attribute {
            Nla::TcpInfo(bytes) => info = TcpInfo::from_prefix(bytes),
            Nla::Other(other) if other.kind() & !NESTED == REPLY_STORAGES => {
                let mut storages = vec![0; other.value_len()];
                other.emit_value(&mut storages);
                tag = first_storage(&storages);
            }
            _ => {}
        }
    }
    Some(LaneSocket {
        tag: tag?,
        connecting: 1 << response.header.state == StateFlags::SYN_SENT.bits(),
        bytes_sent: info.bytes_acked,
        bytes_received: info.bytes_received,
        round_trip: Duration::from_micros(info.round_trip_micros.into()),
        family: response.header.family,
        id: response.header.socket_id,
    })
}

fn first_storage(storages: &[u8]) -> Option<Tag> {
    let storage = NlasIterator::new(storages).next()?.ok()?;
    let value =
        NlasIterator::new(storage.value()).flatten().find(|field| field.kind() == REPLY_STORAGE_VALUE)?;
    Tag::read_from_bytes(value.value()).ok()
}

fn emitted(part: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; part.buffer_len()];
    part.emit(&mut bytes);
    bytes
}

fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESTALE))
}
