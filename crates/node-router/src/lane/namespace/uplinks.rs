//! How the node reaches each other node, and whether the lane may go the same way.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::net::IpAddr;

use hostlane_model::address::NodeIp;
use hostlane_model::sandbox::LINK_PREFIX;
use hostlane_model::view::Node;
use hostlane_model::wiring::{ENCRYPTED_LINK, MIN_IPV6_MTU, TUNNEL, tunnel_overhead};
use ipnet::IpNet;
use rtnetlink::packet_route::address::{AddressAttribute, AddressScope};
use rtnetlink::packet_route::link::{LinkAttribute, LinkLayerType, LinkMessage};
use rtnetlink::packet_route::route::RouteAttribute;

use crate::lane::rules::Obstacle;
use crate::netlink::routing::{Routing, gateway_of, mtu_of};
use crate::netlink::{LOOPBACK, Links, find, xfrm};
use crate::snapshot::Snapshot;

#[derive(Clone, Copy)]
pub struct Uplink {
    pub source: IpAddr,
    pub next_hop: IpAddr,
    pub link: u32,
    pub mtu: u32,
}

/// For every node of the snapshot, `own` included. An operator who has set `pod_mtu` knows of a narrow path.
pub fn find(
    routing: &Routing,
    links: &Links,
    own: &Node,
    snapshot: &Snapshot,
    pod_mtu: Option<u32>,
) -> io::Result<BTreeMap<NodeIp, Result<Uplink, Obstacle>>> {
    let by_index: HashMap<_, _> =
        links.iter().map(|(name, link)| (link.header.index, (name, link))).collect();
    let overhead = tunnel_overhead(own.addresses.first().is_none_or(|address| address.0.is_ipv4()));
    let path_mtu = pod_mtu.map_or(u32::MAX, |mtu| mtu + overhead);
    let protected = xfrm::protected()?;
    let way = |name: &str, node: &Node, source: IpAddr, destination: IpAddr| {
        if source == destination {
            return Ok(Uplink { source, next_hop: destination, link: LOOPBACK, mtu: 0 });
        }
        if snapshot.encrypts_to(name) {
            // Without the link, the node must stay known to the boundary, which then drops its packets.
            let link = links.get(ENCRYPTED_LINK);
            let mtu =
                link.and_then(|it| find!(it.attributes, LinkAttribute::Mtu).copied()).unwrap_or(MIN_IPV6_MTU);
            return Ok(Uplink {
                source,
                next_hop: destination,
                link: link.map_or(0, |it| it.header.index),
                mtu,
            });
        }
        // A redirect skips the node's policies, so the lane would send in clear what the overlay does not.
        if protected.iter().any(|(from, to)| covers(from, own) && covers(to, node)) {
            return Err(Obstacle::Ipsec);
        }
        let route = routing.route(source, destination).map_err(|_| Obstacle::NoRoute)?;
        let found = find!(route.attributes, RouteAttribute::Oif).and_then(|index| by_index.get(index));
        let (name, link) = found.ok_or(Obstacle::NoRoute)?;
        let link_mtu = find!(link.attributes, LinkAttribute::Mtu).copied().filter(|_| can_carry(name, link));
        let link_mtu = link_mtu.ok_or_else(|| Obstacle::NotEthernet(name.to_string()))?;
        let next_hop = gateway_of(&route).unwrap_or(destination);
        Ok(Uplink {
            source,
            next_hop,
            link: link.header.index,
            mtu: mtu_of(&route).unwrap_or(link_mtu).min(link_mtu).min(path_mtu),
        })
    };
    let ends = snapshot.machines().filter_map(|(name, node)| Some((name, node, own.lane_to(node)?)));
    Ok(ends.map(|(name, node, (from, to))| (to, way(name, node, from.0, to.0))).collect())
}

/// The links on which lane packets may arrive. An answer need not come back the way that its question left.
pub fn arrivals<'a>(
    routing: &Routing,
    links: &Links,
    uplinks: impl Iterator<Item = &'a Uplink>,
    snapshot: &Snapshot,
) -> io::Result<Vec<u32>> {
    // A base's bridge, tunnel and pods' links have addresses too.
    let is_the_nodes = |address: &IpAddr| {
        let mut own =
            snapshot.own_node().into_iter().flat_map(|it| it.addresses.iter().chain(&it.other_addresses));
        !snapshot.is_addon || own.any(|own| own.0 == *address)
    };
    let addressed = routing.addresses()?.into_iter().filter(|it| {
        it.header.scope == AddressScope::Universe
            && find!(it.attributes, AddressAttribute::Address).is_some_and(is_the_nodes)
    });
    let candidates =
        BTreeSet::from_iter(addressed.map(|it| it.header.index).chain(uplinks.map(|it| it.link)));
    let carriers = links.iter().filter(|(name, link)| can_carry(name, link));
    Ok(carriers.map(|(_, link)| link.header.index).filter(|index| candidates.contains(index)).collect())
}

/// Bonds, bridges and VLANs are Ethernet too.
fn can_carry(name: &str, link: &LinkMessage) -> bool {
    link.header.link_layer_type == LinkLayerType::Ether && name != TUNNEL && !name.starts_with(LINK_PREFIX)
}

fn covers(range: &IpNet, node: &Node) -> bool {
    node.addresses.iter().any(|address| range.contains(&address.0))
        || node.pod_cidrs.iter().any(|pods| range.contains(pods) || pods.contains(range))
}
