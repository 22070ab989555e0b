//! The links, addresses and routes inside the lane's namespace: read from the kernel, compared, corrected.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;

use hostlane_model::wiring::LANE_MAC;
use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use rtnetlink::packet_route::RouteNetlinkMessage::*;
use rtnetlink::packet_route::address::{AddressAttribute, AddressScope};
use rtnetlink::packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use rtnetlink::packet_route::route::{RouteAttribute, RouteHeader, RouteMetric, RouteProtocol};
use rtnetlink::{LinkUnspec, RouteMessageBuilder};

use super::uplinks::Uplink;
use crate::netlink::routing::{Routing, destination_of, mtu_of};
use crate::netlink::{LOOPBACK, Links, find};

pub const LINK: &str = "lane";
/// The most that a veth takes. Each route has its own, so this one counts only within the node.
const MTU: u32 = 65535;

/// Brings either end of the link, or the loopback, to its usual state.
pub fn raise(routing: &Routing, link: &LinkMessage) -> io::Result<()> {
    let (mut flags, mut attributes) = (LinkFlags::Up, vec![LinkAttribute::Mtu(MTU)]);
    if link.header.index != LOOPBACK {
        flags |= LinkFlags::Noarp | LinkFlags::Multicast;
        attributes.push(LinkAttribute::Address(LANE_MAC.into()));
    }
    attributes.retain(|wanted| !link.attributes.contains(wanted));
    if link.header.flags.contains(flags) && attributes.is_empty() {
        return Ok(());
    }
    let mut change = LinkUnspec::new_with_index(link.header.index).build();
    (change.header.flags, change.header.change_mask, change.attributes) = (flags, flags, attributes);
    routing.change(SetLink(change), 0)
}

pub fn tidy_links(routing: &Routing, links: &Links, own: u32) -> io::Result<()> {
    for link in links.values() {
        if [own, LOOPBACK].contains(&link.header.index) {
            raise(routing, link)?;
        } else {
            // Some tunnel modules put a link in every namespace, and refuse to let it go.
            let _ = routing.remove_link(link);
        }
    }
    Ok(())
}

pub fn address(routing: &Routing, link: u32, uplinks: &BTreeMap<IpAddr, Uplink>) -> io::Result<()> {
    let mut missing = BTreeSet::from_iter(uplinks.values().map(|uplink| IpNet::from(uplink.source)));
    for present in routing.addresses()? {
        let Some(&address) = find!(present.attributes, AddressAttribute::Address) else { continue };
        let is_wanted = match present.header.index {
            LOOPBACK => address.is_loopback(),
            _ => IpNet::new(address, present.header.prefix_len).is_ok_and(|it| missing.remove(&it)),
        };
        if !is_wanted {
            routing.change(DelAddress(present), 0)?;
        }
    }
    missing.into_iter().try_for_each(|address| routing.add_address(link, address, AddressScope::Universe))
}

pub fn route(routing: &Routing, link: u32, uplinks: &BTreeMap<IpAddr, Uplink>) -> io::Result<()> {
    let others = uplinks.iter().filter(|(_, uplink)| uplink.link != LOOPBACK);
    let mut missing = BTreeMap::from_iter(others.map(|(node, uplink)| (IpNet::from(*node), uplink.mtu)));
    for present in routing.routes()? {
        if present.header.table != RouteHeader::RT_TABLE_MAIN
            || present.header.protocol == RouteProtocol::Kernel
        {
            continue;
        }
        let own = destination_of(&present).filter(|_| present.header.protocol == RouteProtocol::Static);
        match own.and_then(|node| Some((node, *missing.get(&node)?))) {
            Some((node, mtu)) if mtu_of(&present) == Some(mtu) => drop(missing.remove(&node)),
            Some(_) => {}
            None => routing.change(DelRoute(present), 0)?,
        }
    }
    for (node, mtu) in missing {
        let route = RouteMessageBuilder::<IpAddr>::new().destination_prefix(node.addr(), node.prefix_len());
        let mut route = route.map_err(io::Error::other)?.output_interface(link).build();
        route.attributes.push(RouteAttribute::Metrics(vec![RouteMetric::Mtu(mtu)]));
        routing.change(NewRoute(route), NLM_F_CREATE | NLM_F_REPLACE)?;
    }
    Ok(())
}
