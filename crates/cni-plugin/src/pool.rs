//! Picks pod addresses round-robin, so that a freed address rests for as long as possible.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use hostlane_model::address::{PodIp, tunnel_address};
use ipnet::IpNet;

/// The addresses of a podCIDR after the node's own, less IPv4's broadcast address.
#[derive(Clone, Copy, Debug)]
pub struct Pool {
    range: IpNet,
    first: u128,
    last: u128,
}

impl Pool {
    pub fn new(range: IpNet) -> Option<Self> {
        let first = number(tunnel_address(range)).checked_add(1)?;
        let last = number(range.broadcast()).checked_sub(range.addr().is_ipv4().into())?;
        (first <= last).then_some(Self { range: range.trunc(), first, last })
    }

    pub fn range(&self) -> IpNet {
        self.range
    }

    /// The first free address after whichever of `recent` is in this pool, wrapping around.
    pub fn next_free(&self, recent: &[PodIp], taken: &HashSet<PodIp>) -> Option<PodIp> {
        let recent = recent.iter().find(|address| self.range.contains(&address.0));
        let previous = recent.map_or(self.last, |address| number(address.0).clamp(self.first, self.last));
        let after = (previous..=self.last).skip(1);
        after
            .chain(self.first..=previous)
            .map(|number| self.address(number))
            .find(|address| !taken.contains(address))
    }

    fn address(&self, number: u128) -> PodIp {
        PodIp(match self.range {
            IpNet::V4(_) => Ipv4Addr::from_bits(number as u32).into(),
            IpNet::V6(_) => Ipv6Addr::from_bits(number).into(),
        })
    }
}

fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}
