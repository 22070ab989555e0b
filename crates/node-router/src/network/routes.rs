//! Routes, neighbours and the tunnel's forwarding entries: read from the kernel, compared, corrected.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use hostlane_model::address::tunnel_address;
use hostlane_model::sandbox::LINK_PREFIX;
use hostlane_model::wiring::{ENCRYPTED_LINK, Mac, TUNNEL, WIREGUARD, pod_mac};
use ipnet::IpNet;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use rtnetlink::{Handle, RouteMessageBuilder};

use super::rules::{TO_NODES, TO_WIREGUARD};
use super::topology::Topology;
use crate::netlink::routing::{destination_of, ip_of};
use crate::netlink::{Links, find};

/// Marks hostlane's routes: `ip route show proto 104`.
pub const PROTOCOL: u8 = 104;
const MAIN: u32 = RouteHeader::RT_TABLE_MAIN as u32;

/// A table and a destination.
type Place = (u32, IpNet);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Route {
    /// Keeps packets for unused pod addresses from leaving by the default route.
    Unreachable,
    Link {
        index: u32,
        gateway: Option<IpAddr>,
        source: Option<IpAddr>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Neighbour {
    /// An entry of the tunnel's forwarding database, which maps the other way: from a MAC to a node.
    forwarding: bool,
    index: u32,
    address: IpAddr,
    mac: Mac,
    /// The link by which the tunnel must reach that node.
    via: Option<u32>,
}

pub async fn reconcile(netlink: &Handle, topology: &Topology, tunnel: u32, links: &Links) -> Result<()> {
    let (mut routes, mut neighbours) = plan(topology, tunnel, links);
    // One bad entry must not keep the others out.
    let mut outcome = Ok(());
    let mut stale_routes = Vec::new();
    for message in own_routes(netlink).await? {
        match read_route(&message) {
            Some((place, route)) if routes.get(&place) == Some(&route) => _ = routes.remove(&place),
            Some((place, _)) if routes.contains_key(&place) => {}
            _ => stale_routes.push(message),
        }
    }
    for message in stale_routes {
        outcome = outcome
            .and(unless_gone(netlink.route().del(message).execute().await).context("removing a route"));
    }
    for family in [AddressFamily::Unspec, AddressFamily::Bridge] {
        let listing = netlink.neighbours().get().set_address_family(family).execute().try_collect::<Vec<_>>();
        for mut message in listing.await.context("listing neighbours")? {
            if read_neighbour(&message)
                .is_some_and(|present| !neighbours.remove(&present) && present.index == tunnel)
            {
                // By its MAC alone, since the kernel refuses the name of a link that has gone.
                if family == AddressFamily::Bridge {
                    message.attributes.retain(|it| matches!(it, NeighbourAttribute::LinkLayerAddress(_)));
                }
                let removed = unless_gone(netlink.neighbours().del(message).execute().await);
                outcome = outcome.and(removed.context("removing a neighbour"));
            }
        }
    }
    for neighbour in neighbours {
        let added = add_neighbour(netlink, neighbour).await;
        outcome = outcome.and(added.with_context(|| format!("adding the neighbour {}", neighbour.address)));
    }
    for (place @ (_, destination), route) in routes {
        let added = add_route(netlink, place, route).await;
        outcome = outcome.and(added.with_context(|| format!("adding the route to {destination}")));
    }
    outcome
}

/// Removes the tunnel, WireGuard, every pod's link and the routes that outlive them.
pub async fn remove(netlink: &Handle, links: &Links) -> Result<()> {
    let mut outcome = Ok(());
    for (name, link) in links {
        if name == TUNNEL || name.starts_with(LINK_PREFIX) || name.starts_with(WIREGUARD) {
            let removed = unless_gone(netlink.link().del(link.header.index).execute().await);
            outcome = outcome.and(removed.with_context(|| format!("removing {name}")));
        }
    }
    for route in own_routes(netlink).await? {
        outcome =
            outcome.and(unless_gone(netlink.route().del(route).execute().await).context("removing a route"));
    }
    outcome
}

fn plan(topology: &Topology, tunnel: u32, links: &Links) -> (HashMap<Place, Route>, HashSet<Neighbour>) {
    let (mut routes, mut neighbours) = (HashMap::new(), HashSet::new());
    for peer in &topology.peers {
        let via = links.get(ENCRYPTED_LINK).filter(|_| peer.is_encrypted).map(|link| link.header.index);
        if peer.is_encrypted && via.is_none() {
            continue;
        }
        let entry =
            Neighbour { forwarding: true, index: tunnel, address: peer.address.0, mac: peer.mac, via };
        neighbours.insert(entry);
        if let Some(index) = via {
            routes.insert(
                (TO_WIREGUARD, peer.address.0.into()),
                Route::Link { index, gateway: None, source: None },
            );
        }
        for &range in &peer.ranges {
            // A node that was replaced may still be listed with the range that is now this node's.
            if let Some(source) = topology.source_for(range.addr()).filter(|source| !range.contains(source)) {
                let address = tunnel_address(range);
                let route = Route::Link { index: tunnel, gateway: Some(address), source: Some(source) };
                let own = peer
                    .addresses
                    .iter()
                    .filter(|it| peer.is_encrypted && it.0.is_ipv4() == address.is_ipv4());
                routes.extend(own.map(|it| ((TO_NODES, it.0.into()), route)).chain([((MAIN, range), route)]));
                neighbours.insert(Neighbour { forwarding: false, address, via: None, ..entry });
            }
        }
    }
    routes.extend(topology.ranges.iter().map(|range| ((MAIN, *range), Route::Unreachable)));
    for &(id, address) in &topology.pods {
        let Some(link) = links.get(&id.link()) else { continue };
        let (index, address) = (link.header.index, address.0);
        routes.insert(
            (MAIN, address.into()),
            Route::Link { index, gateway: None, source: topology.source_for(address) },
        );
        neighbours.insert(Neighbour { forwarding: false, index, address, mac: pod_mac(id), via: None });
    }
    (routes, neighbours)
}

async fn own_routes(netlink: &Handle) -> Result<Vec<RouteMessage>> {
    let own = |route: &RouteMessage| std::future::ready(u8::from(route.header.protocol) == PROTOCOL);
    let listing = netlink.route().get(RouteMessage::default()).execute().try_filter(own);
    listing.try_collect().await.context("listing routes")
}

fn read_route(message: &RouteMessage) -> Option<(Place, Route)> {
    let address = |address: Option<&RouteAddress>| ip_of(address?);
    let route = match message.header.kind {
        RouteType::Unreachable => Route::Unreachable,
        _ => Route::Link {
            index: *find!(message.attributes, RouteAttribute::Oif)?,
            gateway: address(find!(message.attributes, RouteAttribute::Gateway)),
            source: address(find!(message.attributes, RouteAttribute::PrefSource)),
        },
    };
    Some(((*find!(message.attributes, RouteAttribute::Table)?, destination_of(message)?), route))
}

async fn add_route(netlink: &Handle, (table, destination): Place, route: Route) -> Result<()> {
    let base = RouteMessageBuilder::<IpAddr>::new().protocol(RouteProtocol::from(PROTOCOL)).table_id(table);
    let base = base.destination_prefix(destination.addr(), destination.prefix_len())?;
    let message = match route {
        Route::Unreachable => base.kind(RouteType::Unreachable),
        Route::Link { index, gateway, source } => {
            let mut message = base.output_interface(index);
            if let Some(source) = source {
                message = message.pref_source(source)?;
            }
            match gateway {
                Some(gateway) => message.gateway(gateway)?.onlink(),
                None => message.scope(RouteScope::Link),
            }
        }
    };
    unless_gone(netlink.route().add(message.build()).replace().execute().await)
}

fn read_neighbour(message: &NeighbourMessage) -> Option<Neighbour> {
    if u16::from(message.header.state) & u16::from(NeighbourState::Permanent) == 0 {
        return None;
    }
    let address = match find!(message.attributes, NeighbourAttribute::Destination)? {
        NeighbourAddress::Inet(address) => IpAddr::V4(*address),
        NeighbourAddress::Inet6(address) => IpAddr::V6(*address),
        NeighbourAddress::Other(bytes) => match <[u8; 4]>::try_from(&bytes[..]) {
            Ok(octets) => octets.into(),
            Err(_) => <[u8; 16]>::try_from(&bytes[..]).ok()?.into(),
        },
        _ => return None,
    };
    let mac = find!(message.attributes, NeighbourAttribute::LinkLayerAddress)?[..].try_into().ok()?;
    let forwarding = message.header.family == AddressFamily::Bridge;
    let via = find!(message.attributes, NeighbourAttribute::IfIndex).copied();
    Some(Neighbour { forwarding, index: message.header.ifindex, address, mac, via })
}

async fn add_neighbour(
    netlink: &Handle,
    Neighbour { forwarding, index, address, mac, via }: Neighbour,
) -> Result<()> {
    let mut request = if forwarding {
        netlink.neighbours().add_bridge(index, &mac).destination(address).flags(NeighbourFlags::Own)
    } else {
        netlink.neighbours().add(index, address).link_layer_address(&mac)
    };
    request.message_mut().attributes.extend(via.map(NeighbourAttribute::IfIndex));
    unless_gone(request.replace().execute().await)
}

/// The CNI plugin may remove a pod's link at any moment, and its entries go with it.
pub fn unless_gone(outcome: Result<(), rtnetlink::Error>) -> Result<()> {
    const GONE: [i32; 4] = [libc::ENODEV, libc::ENETDOWN, libc::ENOENT, libc::ESRCH];
    match outcome {
        Err(rtnetlink::Error::NetlinkError(error)) if GONE.contains(&-error.raw_code()) => Ok(()),
        outcome => Ok(outcome?),
    }
}
