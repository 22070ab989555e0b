//! The routing rules of a node that encrypts. Any other has none, since they slow every route lookup.

use anyhow::{Context, Result};
use futures::TryStreamExt;
use hostlane_model::wiring::{ENCRYPTED_LINK, TO_NODE_MARK};
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::route::RouteProtocol;
use rtnetlink::packet_route::rule::RuleAttribute::{
    self, FwMark, FwMask, Oifname, Priority, Protocol, Table,
};
use rtnetlink::packet_route::rule::{RuleAction, RuleMessage};
use rtnetlink::{Handle, IpVersion};

use super::routes::{PROTOCOL, unless_gone};
use super::topology::Topology;

/// Leads the tunnel's packets to the link that their forwarding entry names. IPv6 would take that as a hint only.
pub const TO_WIREGUARD: u32 = 26733;
/// Leads pods' packets for other nodes' own addresses into the tunnel.
pub const TO_NODES: u32 = 26734;

/// With no topology, it removes them.
pub async fn reconcile(netlink: &Handle, topology: Option<&Topology>) -> Result<()> {
    let own = Protocol(RouteProtocol::from(PROTOCOL));
    let mut missing = topology.map(plan).unwrap_or_default();
    // Not every kernel has rules for both families.
    let mut listing = netlink.rule().get(IpVersion::V4);
    listing.message_mut().header.family = AddressFamily::Unspec;
    let present: Vec<RuleMessage> = listing.execute().try_collect().await.context("listing routing rules")?;
    for rule in present.into_iter().filter(|rule| rule.attributes.contains(&own)) {
        let is_it = |(family, wanted): &(_, Vec<_>)| {
            rule.header.family == *family && wanted.iter().all(|it| rule.attributes.contains(it))
        };
        match missing.iter().position(is_it) {
            Some(position) => _ = missing.swap_remove(position),
            None => {
                unless_gone(netlink.rule().del(rule).execute().await).context("removing a routing rule")?
            }
        }
    }
    for (family, attributes) in missing {
        let mut request = netlink.rule().add().action(RuleAction::ToTable);
        let rule = request.message_mut();
        (rule.header.family, rule.attributes) = (family, [attributes, vec![own.clone()]].concat());
        request.execute().await.context("adding a routing rule")?;
    }
    Ok(())
}

fn plan(topology: &Topology) -> Vec<(AddressFamily, Vec<RuleAttribute>)> {
    let family = |is_ipv4| if is_ipv4 { AddressFamily::Inet } else { AddressFamily::Inet6 };
    // In this order, since the tunnel's packet keeps the mark of the one inside it.
    let tunnel = vec![Priority(104), Oifname(ENCRYPTED_LINK.into()), Table(TO_WIREGUARD)];
    let pods = vec![Priority(105), FwMark(TO_NODE_MARK), FwMask(TO_NODE_MARK), Table(TO_NODES)];
    let of_pods = topology.ranges.iter().map(|range| (family(range.addr().is_ipv4()), pods.clone()));
    of_pods.chain([(family(topology.address.0.is_ipv4()), tunnel)]).collect()
}
