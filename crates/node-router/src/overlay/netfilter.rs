//! Reading from netfilter over netlink, which costs far less than starting `nft` or `conntrack`.

use std::io;
use std::iter;

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NetlinkMessage, NetlinkPayload};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_NETFILTER;

/// The kernel sends nothing larger.
pub const DATAGRAM: usize = 64 * 1024;

pub fn open() -> io::Result<Socket> {
    let mut socket = Socket::new(NETLINK_NETFILTER)?;
    socket.bind_auto()?;
    Ok(socket)
}

/// Sends a request, and passes each answer to `each` until the dump ends or the kernel acknowledges.
pub fn call(
    socket: &Socket,
    mut request: NetlinkMessage<NetfilterMessage>,
    mut each: impl FnMut(NetfilterMessage),
) -> io::Result<()> {
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    socket.send(&bytes, 0)?;
    let mut datagram = Vec::with_capacity(DATAGRAM);
    loop {
        datagram.clear();
        socket.recv(&mut datagram, 0)?;
        for payload in payloads(&datagram) {
            match payload {
                NetlinkPayload::InnerMessage(message) => each(message),
                NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                NetlinkPayload::Done(done) if done.code < 0 => {
                    return Err(io::Error::from_raw_os_error(-done.code));
                }
                NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(()),
                _ => {}
            }
        }
    }
}

/// Blocks until the kernel has listed everything.
pub fn dump(
    family: NetfilterProtoFamily,
    request: impl Into<NetfilterMessageInner>,
    each: impl FnMut(NetfilterMessage),
) -> io::Result<()> {
    let mut request =
        NetlinkMessage::from(NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), request));
    request.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    call(&open()?, request, each)
}

/// Leaves out messages that the library cannot parse, such as other programs' unusual rules.
pub fn payloads(datagram: &[u8]) -> impl Iterator<Item = NetlinkPayload<NetfilterMessage>> {
    messages(datagram).filter_map(|message| Some(NetlinkMessage::deserialize(message).ok()?.payload))
}

pub fn messages(mut datagram: &[u8]) -> impl Iterator<Item = &[u8]> {
    iter::from_fn(move || {
        let length = NetlinkBuffer::new_checked(datagram).ok()?.length() as usize;
        let message = &datagram[..length];
        datagram = datagram.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}
