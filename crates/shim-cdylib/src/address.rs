//! Internet socket addresses, as the kernel lays them out.

use core::ffi::{c_int, c_long};
use core::net::{Ipv4Addr, Ipv6Addr};

use crate::sys::{self, Fd};

#[derive(Clone, Copy)]
pub struct Endpoint {
    /// IPv6 or IPv4-mapped.
    pub address: Ipv6Addr,
    pub port: u16,
    /// The family of the socket address, which for a mapped address is not that of the packets.
    pub ipv6: bool,
}

impl Endpoint {
    /// Accepts the lengths that `connect` does.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (&[first, second, high, low], rest) = bytes.split_first_chunk()?;
        let (address, ipv6) = match c_int::from(u16::from_ne_bytes([first, second])) {
            libc::AF_INET if bytes.len() >= size_of::<libc::sockaddr_in>() => {
                (Ipv4Addr::from(*rest.first_chunk::<4>()?).to_ipv6_mapped(), false)
            }
            libc::AF_INET6 => (Ipv6Addr::from(*rest.get(4..)?.first_chunk::<16>()?), true),
            _ => return None,
        };
        Some(Self { address, port: u16::from_be_bytes([high, low]), ipv6 })
    }

    pub fn local(socket: Fd) -> Option<Self> {
        Self::ask(libc::SYS_getsockname, socket)
    }

    pub fn peer(socket: Fd) -> Option<Self> {
        Self::ask(libc::SYS_getpeername, socket)
    }

    fn ask(number: c_long, socket: Fd) -> Option<Self> {
        let mut bytes = [0; size_of::<libc::sockaddr_in6>()];
        let mut length = bytes.len() as libc::socklen_t;
        // SAFETY: the kernel writes at most `length` bytes.
        unsafe { sys::call(number, [socket.word(), sys::output(&mut bytes), sys::output(&mut length)]) }
            .ok()?;
        Self::parse(&bytes)
    }

    pub fn travels_as_ipv4(self) -> bool {
        self.address.to_ipv4_mapped().is_some()
    }

    pub fn is_unbound(self) -> bool {
        self.port == 0 && self.address.to_canonical().is_unspecified()
    }
}
