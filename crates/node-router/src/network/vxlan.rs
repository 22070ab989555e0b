//! The VXLAN device, and the MTU that it leaves to pods.

use std::net::IpAddr;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use hostlane_model::address::tunnel_address;
use hostlane_model::wiring::{MIN_IPV6_MTU, TUNNEL, VNI, tunnel_overhead, wireguard_overhead};
use ipnet::IpNet;
use rtnetlink::packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope};
use rtnetlink::packet_route::link::{InfoData, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo, LinkMessage};
use rtnetlink::packet_route::route::RouteAttribute;
use rtnetlink::{Handle, LinkUnspec, LinkVxlan, RouteMessageBuilder};
use tracing::info;

use super::topology::Topology;
use crate::config::Config;
use crate::netlink::{Links, find};
use crate::shaping::Carriers;
use crate::sysctl;

/// The most that VXLAN over either family allows.
const MAX_MTU: u32 = 65535 - tunnel_overhead(false);
/// Nodes reach their peers over few links, so in a large cluster a sample finds them all.
const PEERS_SAMPLED: usize = 32;

pub struct Device {
    pub index: u32,
    pub mtu: u32,
    pub carriers: Carriers,
}

pub async fn links(netlink: &Handle) -> Result<Links> {
    let links: Vec<LinkMessage> =
        netlink.link().get().execute().try_collect().await.context("listing links")?;
    let named = links
        .into_iter()
        .filter_map(|link| Some((find!(link.attributes, LinkAttribute::IfName)?.clone(), link)));
    Ok(named.collect())
}

pub async fn ensure(netlink: &Handle, config: &Config, topology: &Topology, links: &Links) -> Result<Device> {
    let addresses: Vec<_> =
        netlink.address().get().execute().try_collect().await.context("listing addresses")?;
    let uplinks = uplinks(netlink, topology, &addresses).await?;
    // While the uplink is away, the MTU stays as it was.
    let present = || find!(links.get(TUNNEL)?.attributes, LinkAttribute::Mtu).copied();
    let mtu = config.mtu.or_else(|| detect_mtu(topology, links, &uplinks));
    let overhead = if config.encryption { wireguard_overhead(topology.address.0.is_ipv4()) } else { 0 };
    let mtu = mtu.map(|it| it.saturating_sub(overhead).max(least_mtu(topology).min(it))).or_else(present);
    let mtu = mtu.with_context(|| format!("no link has the node's address, {}", topology.address))?;
    let link = match links.get(TUNNEL) {
        Some(link) if fits(link, &settings(config, topology)) => link.clone(),
        unfit => {
            create(netlink, config, topology, unfit).await.with_context(|| format!("creating {TUNNEL}"))?
        }
    };
    let index = link.header.index;
    let wanted = [LinkAttribute::Mtu(mtu), LinkAttribute::Address(topology.mac.into())];
    if !link.header.flags.contains(LinkFlags::Up)
        || !wanted.iter().all(|wanted| link.attributes.contains(wanted))
    {
        let change = LinkUnspec::new_with_index(index).mtu(mtu).address(topology.mac.into()).up().build();
        netlink.link().set(change).execute().await.with_context(|| {
            format!("bringing {TUNNEL} up with MTU {mtu} on UDP port {}", config.vxlan_port)
        })?;
        info!(mtu, address = %topology.address, "the tunnel is up");
    }
    let global = addresses.iter().filter(|address| address.header.scope == AddressScope::Universe);
    let addressed = global.map(|address| address.header.index).filter(|other| *other != index).collect();
    assign_addresses(netlink, topology, index, addresses)
        .await
        .with_context(|| format!("addressing {TUNNEL}"))?;
    Ok(Device { index, mtu, carriers: Carriers { uplinks, addressed } })
}

fn settings(config: &Config, topology: &Topology) -> Vec<InfoVxlan> {
    let mut settings =
        vec![InfoVxlan::Id(VNI), InfoVxlan::Port(config.vxlan_port), InfoVxlan::Learning(false)];
    match topology.address.0 {
        // The outer checksum lets network cards verify and merge the inner packets.
        IpAddr::V4(local) => settings.extend([InfoVxlan::Local(local), InfoVxlan::UDPCsum(true)]),
        IpAddr::V6(local) => settings.push(InfoVxlan::Local6(local)),
    }
    settings
}

fn fits(link: &LinkMessage, settings: &[InfoVxlan]) -> bool {
    let data = find!(link.attributes, LinkAttribute::LinkInfo).and_then(|info| find!(info, LinkInfo::Data));
    matches!(data, Some(InfoData::Vxlan(present)) if settings.iter().all(|setting| present.contains(setting)))
}

async fn create(
    netlink: &Handle,
    config: &Config,
    topology: &Topology,
    unfit: Option<&LinkMessage>,
) -> Result<LinkMessage> {
    if let Some(unfit) = unfit {
        netlink.link().del(unfit.header.index).execute().await?;
    }
    // With a MAC from the start, udev leaves it alone.
    let device = LinkVxlan::new(TUNNEL, VNI).address(topology.mac.into()).down();
    let device = device.set_info_data(InfoData::Vxlan(settings(config, topology)));
    netlink.link().add(device.build()).execute().await?;
    netlink.link().get().match_name(TUNNEL).execute().try_next().await?.context("it disappeared")
}

async fn assign_addresses(
    netlink: &Handle,
    topology: &Topology,
    index: u32,
    all: Vec<AddressMessage>,
) -> Result<()> {
    let mut missing: Vec<_> = topology.ranges.iter().copied().map(tunnel_address).collect();
    for present in all {
        if present.header.index != index || present.header.scope != AddressScope::Universe {
            continue;
        }
        match missing.iter().position(|wanted| holds(&present, *wanted)) {
            Some(position) => _ = missing.swap_remove(position),
            None => netlink.address().del(present).execute().await?,
        }
    }
    for address in missing {
        let mut request = netlink.address().add(index, address, IpNet::from(address).prefix_len()).replace();
        if address.is_ipv6() {
            sysctl::enable_ipv6(TUNNEL)?;
            request.message_mut().header.flags = AddressHeaderFlags::Nodad;
        }
        request.execute().await?;
    }
    Ok(())
}

fn holds(message: &AddressMessage, address: IpAddr) -> bool {
    message.attributes.contains(&AddressAttribute::Address(address))
        || message.attributes.contains(&AddressAttribute::Local(address))
}

/// On a lone node, the link with its address.
async fn uplinks(netlink: &Handle, topology: &Topology, addresses: &[AddressMessage]) -> Result<Vec<u32>> {
    let mut uplinks = Vec::new();
    for peer in topology.peers.iter().step_by(topology.peers.len().div_ceil(PEERS_SAMPLED).max(1)) {
        let host = IpNet::from(peer.address.0);
        let query =
            RouteMessageBuilder::<IpAddr>::new().destination_prefix(host.addr(), host.prefix_len())?;
        // A peer with no route has no say.
        if let Ok(Some(route)) = netlink.route().get(query.build()).execute().try_next().await {
            uplinks.extend(find!(route.attributes, RouteAttribute::Oif).copied());
        }
    }
    if uplinks.is_empty() {
        uplinks.extend(
            addresses.iter().filter(|own| holds(own, topology.address.0)).map(|own| own.header.index),
        );
    }
    Ok(uplinks)
}

fn detect_mtu(topology: &Topology, links: &Links, uplinks: &[u32]) -> Option<u32> {
    let used = links.iter().filter(|(name, link)| *name != TUNNEL && uplinks.contains(&link.header.index));
    let smallest = used.filter_map(|(_, link)| find!(link.attributes, LinkAttribute::Mtu)).min()?;
    Some(
        smallest
            .saturating_sub(tunnel_overhead(topology.address.0.is_ipv4()))
            .clamp(least_mtu(topology), MAX_MTU),
    )
}

/// Where the link leaves less than this, the tunnel fragments, which is slow but works.
fn least_mtu(topology: &Topology) -> u32 {
    if topology.ranges.iter().any(|range| range.addr().is_ipv6()) { MIN_IPV6_MTU } else { 576 }
}
