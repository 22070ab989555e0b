//! Listing and destroying TCP sockets through the kernel's `sock_diag`.

mod ordinary;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP, Nla as _, NlasIterator};
use netlink_packet_sock_diag::SockDiagMessage;
use netlink_packet_sock_diag::constants::{
    AF_INET, AF_INET6, IPPROTO_TCP, SOCK_DESTROY, SOCK_DIAG_BY_FAMILY,
};
use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use zerocopy::FromBytes;

pub use self::ordinary::{TcpConnection, TcpListener};
use crate::netlink::{Netlink, attribute, emitted, raw_request};
use crate::socket::TcpInfo;
use crate::{host, netns};

const REQUEST_STORAGES: u16 = 2;
const REQUEST_STORAGE_MAP: u16 = 1;
const REPLY_STORAGES: u16 = 20;
const REPLY_STORAGE_VALUE: u16 = 3;
const NESTED: u16 = 1 << 15;
const ANY_COOKIE: [u8; 8] = [0xff; 8];
const OPEN: StateFlags = StateFlags::all().difference(StateFlags::TIME_WAIT).difference(StateFlags::CLOSE);

/// Sees the network namespace that it was opened in.
pub struct SocketDiag(Netlink);

/// A socket, with its entry in an eBPF map of socket storage.
#[derive(Clone, Debug)]
pub struct Tagged<T> {
    pub tag: T,
    /// Whether its SYN is still unanswered.
    pub connecting: bool,
    pub listening: bool,
    pub established: bool,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub round_trip: Duration,
    pub retransmissions: u32,
    /// The memory of what waits to be acknowledged or read, in bytes.
    pub buffered: u64,
    family: u8,
    id: SocketId,
}

impl<T> Tagged<T> {
    pub fn cookie(&self) -> u64 {
        u64::from_ne_bytes(self.id.cookie)
    }

    pub fn peer_node(&self) -> IpAddr {
        self.id.destination_address.to_canonical()
    }

    /// Its own address and its peer's, as its packets have them.
    pub fn ends(&self) -> [SocketAddr; 2] {
        let SocketId { source_address, source_port, destination_port, .. } = self.id;
        [(source_address.to_canonical(), source_port).into(), (self.peer_node(), destination_port).into()]
    }
}

impl SocketDiag {
    pub fn open() -> io::Result<Self> {
        Netlink::open(NETLINK_SOCK_DIAG).map(Self)
    }

    /// `None` if the node has no lane's namespace.
    pub fn of_lane() -> io::Result<Option<Self>> {
        host::lane_netns()?.map(|lane| netns::within(lane, Self::open)?).transpose()
    }

    /// Every socket with an entry in `tags` that is listening, connecting or connected.
    pub fn tagged<T: FromBytes>(&mut self, tags: BorrowedFd<'_>) -> io::Result<Vec<Tagged<T>>> {
        let map = attribute(REQUEST_STORAGE_MAP, &tags.as_raw_fd().to_ne_bytes());
        let (storages, mut sockets) = (attribute(REQUEST_STORAGES | NESTED, &map), Vec::new());
        self.dump(OPEN, ExtensionFlags::INFO | ExtensionFlags::SKMEMINFO, &storages, |response| {
            sockets.extend(tagged(response))
        })?;
        Ok(sockets)
    }

    /// Resets the connection, in every process that holds it. `false` if it was already gone.
    pub fn destroy<T>(&mut self, socket: &Tagged<T>) -> io::Result<bool> {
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

    /// The user whose socket would get a packet with these addresses.
    pub fn owner(&mut self, local: SocketAddr, remote: SocketAddr) -> io::Result<Option<u32>> {
        Ok(self.look_up(&request_for_tuple(local, remote))?.map(|found| found.header.uid))
    }

    fn find(&mut self, request: &InetRequest) -> io::Result<Option<InetResponse>> {
        Ok(self.look_up(request)?.filter(|found| found.header.socket_id.destination_port != 0))
    }

    fn look_up(&mut self, request: &InetRequest) -> io::Result<Option<InetResponse>> {
        let mut found = None;
        match self.call(SOCK_DIAG_BY_FAMILY, NLM_F_ACK, request, &[], |response| found = Some(response)) {
            Err(error) if !is_gone(&error) => Err(error),
            _ => Ok(found),
        }
    }

    fn destroy_request(&mut self, request: &InetRequest) -> io::Result<bool> {
        match self.call(SOCK_DESTROY, NLM_F_ACK, request, &[], drop) {
            Ok(()) => Ok(true),
            Err(error) if is_gone(&error) => Ok(false),
            Err(error) => Err(error),
        }
    }

    fn dump(
        &mut self,
        states: StateFlags,
        extensions: ExtensionFlags,
        attributes: &[u8],
        mut each: impl FnMut(InetResponse),
    ) -> io::Result<()> {
        for (family, socket_id) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
            let (extensions, states) = (extensions.clone(), states.clone());
            let request = InetRequest { extensions, states, ..request_for(family, socket_id) };
            let dump = self.call(SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, &request, attributes, &mut each);
            // A kernel without IPv6 has no such sockets to list.
            dump.or_else(|error| if family == AF_INET6 && is_gone(&error) { Ok(()) } else { Err(error) })?;
        }
        Ok(())
    }

    fn call(
        &mut self,
        message_type: u16,
        flags: u16,
        request: &InetRequest,
        attributes: &[u8],
        mut each: impl FnMut(InetResponse),
    ) -> io::Result<()> {
        let request = raw_request(message_type, flags, &[&emitted(request), attributes].concat());
        self.0.call(&request, |reply| {
            if let SockDiagMessage::InetResponse(response) = reply {
                each(*response);
            }
        })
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

fn tagged<T: FromBytes>(response: InetResponse) -> Option<Tagged<T>> {
    let (mut tag, mut info, mut buffered) = (None, TcpInfo::default(), 0);
    for attribute in &response.nlas {
        match attribute {
            Nla::TcpInfo(bytes) => info = TcpInfo::from_prefix(bytes),
            Nla::MemInfo(it) => buffered = u64::from(it.receive_queue) + u64::from(it.send_queue),
            Nla::Other(other) if other.kind() & !NESTED == REPLY_STORAGES => {
                let mut storages = vec![0; other.value_len()];
                other.emit_value(&mut storages);
                tag = first_storage(&storages);
            }
            _ => {}
        }
    }
    Some(Tagged {
        tag: tag?,
        connecting: 1 << response.header.state == StateFlags::SYN_SENT.bits(),
        bytes_sent: info.bytes_acked,
        bytes_received: info.bytes_received,
        round_trip: Duration::from_micros(info.round_trip_micros.into()),
        retransmissions: info.retransmissions,
        buffered,
        listening: 1 << response.header.state == StateFlags::LISTEN.bits(),
        established: 1 << response.header.state == StateFlags::ESTABLISHED.bits(),
        family: response.header.family,
        id: response.header.socket_id,
    })
}

fn first_storage<T: FromBytes>(storages: &[u8]) -> Option<T> {
    let storage = NlasIterator::new(storages).next()?.ok()?;
    let value =
        NlasIterator::new(storage.value()).flatten().find(|field| field.kind() == REPLY_STORAGE_VALUE)?;
    T::read_from_bytes(value.value()).ok()
}

fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESTALE))
}
