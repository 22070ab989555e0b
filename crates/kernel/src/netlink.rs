//! Blocking netlink requests, in any protocol.

use std::{io, iter};

use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_REQUEST, NetlinkBuffer, NetlinkDeserializable, NetlinkHeader, NetlinkMessage,
    NetlinkPayload, NetlinkSerializable,
};
use netlink_sys::Socket;

/// The kernel sends nothing larger.
pub const DATAGRAM: usize = 64 * 1024;

/// Sees the network namespace that it was opened in.
pub struct Netlink {
    pub socket: Socket,
    /// Names this socket in the announcements of the changes that it makes.
    pub port: u32,
}

impl Netlink {
    pub fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        Ok(Self { port: socket.bind_auto()?.port_number(), socket })
    }

    /// Sends whole messages, and yields replies until a dump ends or the kernel acknowledges. Replies that are
    /// left unread would be taken for those to the next request.
    pub fn exchange(&self, request: &[u8]) -> impl Iterator<Item = io::Result<Vec<u8>>> + use<'_> {
        let mut unread = Vec::from_iter(self.socket.send(request, 0).err().map(Err)).into_iter();
        let (mut datagram, mut has_failed) = (Vec::with_capacity(DATAGRAM), false);
        iter::from_fn(move || {
            while unread.len() == 0 && !has_failed {
                datagram.clear();
                unread = match self.socket.recv(&mut datagram, 0) {
                    Ok(_) => Vec::from_iter(messages(&datagram).map(|message| Ok(message.to_vec()))),
                    Err(error) => vec![Err(error)],
                }
                .into_iter();
            }
            let reply = unread.next().filter(|_| !has_failed)?.and_then(unless_last).transpose()?;
            has_failed = reply.is_err();
            Some(reply)
        })
    }

    /// Passes each reply to `each`, but for those that the library cannot parse.
    pub fn call<M: NetlinkDeserializable>(&self, request: &[u8], mut each: impl FnMut(M)) -> io::Result<()> {
        self.exchange(request)
            .try_for_each(|reply| reply.map(|it| parse(&it).into_iter().for_each(&mut each)))
    }
}

/// An acknowledgement and the end of a dump both begin with an error's number, or zero.
fn unless_last(reply: Vec<u8>) -> io::Result<Option<Vec<u8>>> {
    let message = NetlinkBuffer::new(&reply);
    if ![libc::NLMSG_ERROR, libc::NLMSG_DONE].contains(&message.message_type().into()) {
        return Ok(Some(reply));
    }
    match message.payload().first_chunk().copied().map(i32::from_ne_bytes) {
        Some(code @ ..0) => Err(io::Error::from_raw_os_error(-code)),
        _ => Ok(None),
    }
}

pub fn request(message: &impl NetlinkSerializable, flags: u16) -> Vec<u8> {
    let mut payload = vec![0; message.buffer_len()];
    message.serialize(&mut payload);
    raw_request(message.message_type(), flags, &payload)
}

pub fn raw_request(kind: u16, flags: u16, payload: &[u8]) -> Vec<u8> {
    let mut header = NetlinkHeader::default();
    header.length = (header.buffer_len() + payload.len()) as u32;
    (header.message_type, header.flags) = (kind, NLM_F_REQUEST | flags);
    [&emitted(&header), payload].concat()
}

pub fn parse<M: NetlinkDeserializable>(message: &[u8]) -> Option<M> {
    let NetlinkPayload::InnerMessage(inner) = NetlinkMessage::deserialize(message).ok()?.payload else {
        return None;
    };
    Some(inner)
}

pub fn messages(mut datagram: &[u8]) -> impl Iterator<Item = &[u8]> {
    iter::from_fn(move || {
        let length = NetlinkBuffer::new_checked(datagram).ok()?.length() as usize;
        let message = &datagram[..length];
        datagram = datagram.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    emitted(&DefaultNla::new(kind, value.into()))
}

pub fn emitted(part: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; part.buffer_len()];
    part.emit(&mut bytes);
    bytes
}
