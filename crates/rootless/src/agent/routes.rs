//! Where a host socket may go, by the host's routes and the container's.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use hostlane_kernel::netlink::{Netlink, request};
use ipnet::{IpNet, Ipv4Net};
use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP};
use netlink_packet_route::link::{LinkLayerType, LinkMessage};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteType};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use netlink_sys::protocols::NETLINK_ROUTE;
use parking_lot::Mutex;

use crate::report::Reason;

const LIFETIME: Duration = Duration::from_secs(1);
const MAX_KNOWN: usize = 4096;
/// Where Podman and nerdctl make networks by default. A container reaches those through its gateway.
const ENGINES: [Ipv4Net; 2] = [
    Ipv4Net::new_assert(Ipv4Addr::new(10, 88, 0, 0), 15),
    Ipv4Net::new_assert(Ipv4Addr::new(10, 4, 0, 0), 16),
];
/// These stand for any address that takes the default route.
const ELSEWHERE: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1)), IpAddr::V6(Ipv6Addr::new(0x3fff, 0, 0, 0, 0, 0, 0, 1))];

pub struct Routes(Mutex<State>);

struct State {
    host: Table,
    container: Table,
    known: HashMap<IpAddr, Ways>,
    since: Instant,
}

#[derive(Clone, Copy)]
struct Ways {
    host: Option<Route>,
    container: Option<Route>,
    /// Whether the container's packets would go on from the host as they are.
    leaves: bool,
}

#[derive(Clone, Copy)]
pub struct Route {
    pub link: u32,
    pub source: IpAddr,
    is_own: bool,
    has_gateway: bool,
}

/// Sees the network namespace that it was opened in.
pub struct Table(Netlink);

pub fn is_local(address: IpAddr) -> bool {
    let is_link_local = match address {
        IpAddr::V4(address) => address.is_link_local() || address.is_broadcast(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    is_link_local || address.is_loopback() || address.is_unspecified() || address.is_multicast()
}

impl Routes {
    pub fn new(host: Table, container: Table) -> Self {
        Self(Mutex::new(State { host, container, known: HashMap::new(), since: Instant::now() }))
    }

    /// The host's way to a destination that the container would reach just the same.
    pub fn outbound(&self, destination: IpAddr) -> Result<Route, Reason> {
        let (route, ways) = (self.to_other_machine(destination)?, self.ways(destination));
        ways.container.ok_or(Reason::NoRoute)?;
        ways.leaves.then_some(route).ok_or(Reason::ContainerNetwork)
    }

    pub fn to_other_machine(&self, address: IpAddr) -> Result<Route, Reason> {
        Some(self.to_machine(address)?).filter(|route| !route.is_own).ok_or(Reason::Host)
    }

    /// The host's way to any machine, itself included.
    pub fn to_machine(&self, address: IpAddr) -> Result<Route, Reason> {
        if is_local(address) {
            return Err(Reason::Local);
        }
        let route = self.ways(address).host.ok_or(Reason::NoRoute)?;
        // A pin to the loopback would confine nothing.
        Some(route).filter(|route| route.link != 1).ok_or(Reason::Host)
    }

    /// The container's.
    pub fn own_address(&self, ipv6: bool) -> Option<IpAddr> {
        Some(self.ways(ELSEWHERE[usize::from(ipv6)]).container?.source)
    }

    fn ways(&self, address: IpAddr) -> Ways {
        let state = &mut *self.0.lock();
        if state.since.elapsed() > LIFETIME || state.known.len() >= MAX_KNOWN {
            (state.known, state.since) = (HashMap::new(), Instant::now());
        }
        if let Some(ways) = state.known.get(&address) {
            return *ways;
        }
        let (host, container) = (state.host.route(address), state.container.route(address));
        let leaves = host.zip(container).is_some_and(|(host, own)| {
            // pasta gives the container the host's address and subnet, and may give the gateway's address a meaning.
            let is_beyond =
                own.has_gateway || (own.source == host.source && !state.container.is_gateway(address));
            let is_engines = ENGINES.iter().any(|range| IpNet::V4(*range).contains(&address));
            // Any other kind of link is a VPN of the container's own.
            is_beyond && !own.is_own && !is_engines && state.container.is_ethernet(own.link)
        });
        let ways = Ways { host, container, leaves };
        // A container's network can come up after its first call.
        state.known.extend(container.map(|_| (address, ways)));
        ways
    }
}

impl Table {
    pub fn open() -> io::Result<Self> {
        Netlink::open(NETLINK_ROUTE).map(Self)
    }

    fn route(&self, destination: IpAddr) -> Option<Route> {
        let look_up = |flags| {
            let mut query = RouteMessage::default();
            query.header.address_family =
                if destination.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
            (query.header.destination_prefix_length, query.header.flags) =
                (IpNet::from(destination).prefix_len(), flags);
            query.attributes.push(RouteAttribute::Destination(destination.into()));
            self.routes(query, NLM_F_ACK).pop()
        };
        let found = look_up(RouteFlags::empty())?;
        let is_own = found.header.kind == RouteType::Local;
        // The table's own entry names the link that has the address.
        let found = if is_own { look_up(RouteFlags::FibMatch)? } else { found };
        let (mut link, mut source, mut has_gateway) = (None, is_own.then_some(destination), false);
        for attribute in &found.attributes {
            match attribute {
                RouteAttribute::Oif(index) => link = Some(*index),
                RouteAttribute::PrefSource(address) => source = source.or(ip_of(address)),
                RouteAttribute::Gateway(_) | RouteAttribute::Via(_) => has_gateway = true,
                _ => {}
            }
        }
        (is_own || found.header.kind == RouteType::Unicast).then_some(Route {
            link: link?,
            source: source?,
            is_own,
            has_gateway,
        })
    }

    fn is_gateway(&self, address: IpAddr) -> bool {
        let mut attributes =
            self.routes(RouteMessage::default(), NLM_F_DUMP).into_iter().flat_map(|it| it.attributes);
        attributes.any(|it| it == RouteAttribute::Gateway(address.into()))
    }

    fn is_ethernet(&self, index: u32) -> bool {
        let mut query = LinkMessage::default();
        query.header.index = index;
        let is_ethernet = |it: &Message| matches!(it, Message::NewLink(link) if link.header.link_layer_type == LinkLayerType::Ether);
        self.ask(Message::GetLink(query), NLM_F_ACK).iter().any(is_ethernet)
    }

    fn routes(&self, query: RouteMessage, flags: u16) -> Vec<RouteMessage> {
        let replies = self.ask(Message::GetRoute(query), flags).into_iter();
        replies.filter_map(|it| if let Message::NewRoute(route) = it { Some(route) } else { None }).collect()
    }

    /// An error means that there is none.
    fn ask(&self, message: Message, flags: u16) -> Vec<Message> {
        let mut replies = Vec::new();
        let _ = self.0.call(&request(&message, flags), |reply| replies.push(reply));
        replies
    }
}

fn ip_of(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(address) => Some((*address).into()),
        RouteAddress::Inet6(address) => Some((*address).into()),
        _ => None,
    }
}
