//! Links, addresses and routes, for a caller that works in more than one namespace. Its calls block.

use std::io;
use std::net::IpAddr;

use hostlane_kernel::netlink::{Netlink, request};
use ipnet::IpNet;
use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REPLACE};
use netlink_sys::protocols::NETLINK_ROUTE;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::RouteNetlinkMessage::{self as Message, *};
use rtnetlink::packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope};
use rtnetlink::packet_route::link::{LinkAttribute, LinkMessage};
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteVia};
use rtnetlink::{LinkUnspec, RouteMessageBuilder};

use super::{Links, find};

/// Sees the network namespace that it was opened in.
pub struct Routing(Netlink);

impl Routing {
    pub fn open() -> io::Result<Self> {
        Netlink::open(NETLINK_ROUTE).map(Self)
    }

    pub fn links(&self) -> io::Result<Links> {
        let named = |link: LinkMessage| Some((find!(link.attributes, LinkAttribute::IfName)?.clone(), link));
        let all = self.ask(GetLink(LinkMessage::default()), NLM_F_DUMP)?;
        Ok(all.filter_map(|it| if let NewLink(link) = it { named(link) } else { None }).collect())
    }

    pub fn addresses(&self) -> io::Result<Vec<AddressMessage>> {
        let all = self.ask(GetAddress(AddressMessage::default()), NLM_F_DUMP)?;
        Ok(all.filter_map(|it| if let NewAddress(address) = it { Some(address) } else { None }).collect())
    }

    pub fn routes(&self) -> io::Result<Vec<RouteMessage>> {
        Ok(self.ask(GetRoute(RouteMessage::default()), NLM_F_DUMP)?.filter_map(as_route).collect())
    }

    /// The route that the kernel would give a packet. An error means that it has none.
    pub fn route(&self, source: IpAddr, destination: IpAddr) -> io::Result<RouteMessage> {
        let length = IpNet::from(destination).prefix_len();
        let query = RouteMessageBuilder::<IpAddr>::new().destination_prefix(destination, length);
        let query = query.and_then(|it| it.source_prefix(source, length)).map_err(io::Error::other)?;
        self.ask(GetRoute(query.build()), NLM_F_ACK)?.find_map(as_route).ok_or(io::ErrorKind::NotFound.into())
    }

    pub fn add_address(&self, link: u32, address: IpNet, scope: AddressScope) -> io::Result<()> {
        let (mut message, ip) = (AddressMessage::default(), address.addr());
        message.header.family = if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        (message.header.index, message.header.prefix_len) = (link, address.prefix_len());
        (message.header.flags, message.header.scope) = (AddressHeaderFlags::Nodad, scope);
        message.attributes = vec![AddressAttribute::Local(ip), AddressAttribute::Address(ip)];
        self.change(NewAddress(message), NLM_F_CREATE | NLM_F_REPLACE)
    }

    pub fn remove_link(&self, link: &LinkMessage) -> io::Result<()> {
        self.change(DelLink(LinkUnspec::new_with_index(link.header.index).build()), 0)
    }

    pub fn change(&self, message: Message, flags: u16) -> io::Result<()> {
        self.ask(message, flags | NLM_F_ACK).map(drop)
    }

    fn ask(&self, message: Message, flags: u16) -> io::Result<impl Iterator<Item = Message> + use<>> {
        let mut replies = Vec::new();
        self.0.call(&request(&message, flags), |reply| replies.push(reply))?;
        Ok(replies.into_iter())
    }
}

pub fn destination_of(route: &RouteMessage) -> Option<IpNet> {
    let address = ip_of(find!(route.attributes, RouteAttribute::Destination)?)?;
    IpNet::new(address, route.header.destination_prefix_length).ok()
}

/// The route's own, as opposed to its link's.
pub fn mtu_of(route: &RouteMessage) -> Option<u32> {
    find!(find!(route.attributes, RouteAttribute::Metrics)?, RouteMetric::Mtu).copied()
}

/// An IPv4 route may have an IPv6 one.
pub fn gateway_of(route: &RouteMessage) -> Option<IpAddr> {
    route.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(address) => ip_of(address),
        RouteAttribute::Via(RouteVia::Inet6(address)) => Some(IpAddr::V6(*address)),
        _ => None,
    })
}

pub fn ip_of(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(address) => Some(IpAddr::V4(*address)),
        RouteAddress::Inet6(address) => Some(IpAddr::V6(*address)),
        _ => None,
    }
}

fn as_route(message: Message) -> Option<RouteMessage> {
    if let NewRoute(route) = message { Some(route) } else { None }
}
