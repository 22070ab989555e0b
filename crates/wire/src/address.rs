//! Internet socket addresses, as the kernel lays them out.

use core::ffi::c_int;
use core::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::pod::DialRequest;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// IPv6 or IPv4-mapped.
    pub address: Ipv6Addr,
    pub port: u16,
    /// The family of the socket address, which for a mapped address is not that of the packets.
    pub ipv6: bool,
}

impl Endpoint {
    pub const MAX_SIZE: usize = size_of::<libc::sockaddr_in6>();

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

    /// The reverse of [`Self::parse`]: the bytes, and how many of them count.
    pub fn encode(self) -> ([u8; Self::MAX_SIZE], usize) {
        let mut bytes = [0; Self::MAX_SIZE];
        let (family, size) = if self.ipv6 {
            bytes[8..24].copy_from_slice(&self.address.octets());
            (libc::AF_INET6, Self::MAX_SIZE)
        } else {
            bytes[4..8].copy_from_slice(&self.address.octets()[12..]);
            (libc::AF_INET, size_of::<libc::sockaddr_in>())
        };
        bytes[..2].copy_from_slice(&(family as u16).to_ne_bytes());
        bytes[2..4].copy_from_slice(&self.port.to_be_bytes());
        (bytes, size)
    }

    pub fn travels_as_ipv4(self) -> bool {
        self.address.to_ipv4_mapped().is_some()
    }

    pub fn is_unbound(self) -> bool {
        self.port == 0 && self.address.to_canonical().is_unspecified()
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        let (port, ipv6) = (address.port(), address.is_ipv6());
        match address {
            SocketAddr::V4(address) => Self { address: address.ip().to_ipv6_mapped(), port, ipv6 },
            SocketAddr::V6(address) => Self { address: *address.ip(), port, ipv6 },
        }
    }
}

impl From<Endpoint> for SocketAddr {
    fn from(Endpoint { address, port, ipv6 }: Endpoint) -> Self {
        Self::new(if ipv6 { address.into() } else { address.to_canonical() }, port)
    }
}

impl From<Endpoint> for DialRequest {
    fn from(Endpoint { address, port, .. }: Endpoint) -> Self {
        let bits = address.to_bits();
        Self { address_high: (bits >> 64) as u64, address_low: bits as u64, port: port.into() }
    }
}

#[cfg(test)]
mod tests {
    use core::net::IpAddr;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_address_survives_encoding_but_not_truncation(ip: IpAddr, port: u16, cut in 0..16usize) {
            let (bytes, size) = Endpoint::from(SocketAddr::new(ip, port)).encode();
            prop_assert_eq!(Endpoint::parse(&bytes[..size]).map(SocketAddr::from), Some((ip, port).into()));
            prop_assert_eq!(Endpoint::parse(&bytes[..cut]), None);
        }
    }
}
