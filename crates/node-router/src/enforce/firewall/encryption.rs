//! Drops whatever would pass in clear between two nodes that encrypt, should a link, a route or a routing rule be missing.

use hostlane_model::address::Family;
use hostlane_model::sandbox::LINK_PREFIX as PODS;
use hostlane_model::wiring::{ENCRYPTED_LINK, TO_NODE_MARK, TUNNEL, WIREGUARD};
use netlink_packet_netfilter::nftables::InetHookNumber::{LocalOut, PostRouting, PreRouting};

use super::base::{Chains, FAMILIES, RAW, UDP, add_for_each_family, rule};
use super::ruleset::{Element, Kind, Ruleset, set_name};
use crate::config::Config;
use crate::netlink::rule::Field::{self, Destination, InLink, OutLink, Source, Transport};
use crate::netlink::rule::link;
use crate::snapshot::Snapshot;

const ICMP_HEADER: u32 = 8;

pub fn add(ruleset: &mut Ruleset, config: &Config, snapshot: &Snapshot) {
    if !snapshot.encrypts {
        return;
    }
    for family in FAMILIES {
        let nodes = snapshot.machines().filter(|(name, _)| snapshot.encrypts_to(name));
        let addresses = nodes.flat_map(|(_, node)| &node.addresses).filter(|it| it.family() == family);
        let set = ruleset.set(set_name("encrypted", family), Kind::Addresses(family));
        set.extend(addresses.map(|it| Element::Address(it.0)));
    }
    add_for_each_family(ruleset, |family| chains(config, family));
}

fn chains(config: &Config, family: Family) -> Chains {
    let [encrypted, pod_ranges] = ["encrypted", "pod_ranges"].map(|name| set_name(name, family));
    let [from_peer, to_peer] =
        [Source(family), Destination(family)].map(|side| rule().ip(family).in_set(&[side], &encrypted));
    let [vxlan, wireguard] =
        [config.vxlan_port, config.wireguard_port].map(|it| rule().bound_for(UDP, &(it..=it)));
    let (icmp, unreachable, quoted_protocol, quoted_udp) = match family {
        Family::V4 => (libc::IPPROTO_ICMP, 3, 9, 20),
        Family::V6 => (libc::IPPROTO_ICMPV6, 1, 6, 40),
    };
    // With the tunnel's port closed, the node would quote what it has just decrypted.
    let quotes_vxlan = (rule().is(Transport, [icmp as u8]).is(Field::Header(0, 1), [unreachable]))
        .is(Field::Header(ICMP_HEADER + quoted_protocol, 1), [UDP])
        .is(Field::Header(ICMP_HEADER + quoted_udp + 2, 2), config.vxlan_port.to_be_bytes());

    let arriving = vec![
        rule().is(InLink, link(ENCRYPTED_LINK)).then(&vxlan).accept(),
        rule().is(InLink, WIREGUARD).discard(),
        vxlan.clone().then(&from_peer).discard(),
        // Or an entry that a pod has made could capture these.
        wireguard.clone().then(&from_peer).statement("notrack"),
    ];
    let sent = vec![wireguard.then(&to_peer).statement("notrack"), quotes_vxlan.then(&to_peer).discard()];
    let to_node = rule().is(InLink, PODS).is(Field::Direction, [0]).then(&to_peer).add_to_mark(TO_NODE_MARK);
    let safe = [link(ENCRYPTED_LINK), link(TUNNEL), PODS.into(), link("lo")];
    let mut leaving = Vec::from(safe.map(|name| rule().is(OutLink, name).accept()));
    leaving.extend([
        rule().ip(family).in_set(&[Destination(family)], &pod_ranges).discard(),
        vxlan.then(&to_peer).discard(),
        rule().has(Field::Mark, &TO_NODE_MARK.to_ne_bytes(), true).then(&to_peer).discard(),
    ]);
    vec![
        ("encrypted_in", Some(("filter", PreRouting, RAW)), arriving),
        ("encrypted_out", Some(("filter", LocalOut, RAW)), sent),
        // After a Service has chosen its backend.
        ("to_encrypted_node", Some(("filter", PreRouting, 0)), vec![to_node]),
        ("nothing_in_clear", Some(("filter", PostRouting, 0)), leaving),
    ]
}
