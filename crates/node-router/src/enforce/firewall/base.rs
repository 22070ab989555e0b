//! The chains that never change, and the sets that they consult.
//!
//! Each hook has its own verdict, so `accept` in one chain leaves the others their say.

use std::ops::RangeInclusive;

use hostlane_model::address::Family;
use hostlane_model::sandbox::LINK_PREFIX as PODS;
use hostlane_model::view::Node;
use hostlane_model::wiring::TUNNEL;
use netlink_packet_netfilter::nftables::InetHookNumber::{
    Forward, LocalIn, LocalOut, PostRouting, PreRouting,
};
use netlink_packet_netfilter::nftables::{MetaKey, Verdict};
use rangemap::RangeInclusiveSet;

use super::ruleset::{Chain, Element, Kind, Ruleset, numbers, set_name};
use crate::config::{Config, DenyAction};
use crate::netlink::nftables::Hook;
use crate::netlink::rule::Field::{self, Destination, InLink, OutLink, Source, State, Transport};
use crate::netlink::rule::{Rule, link, port_bounds};
use crate::snapshot::Snapshot;

pub const FAMILIES: [Family; 2] = [Family::V4, Family::V6];
pub const TCP: u8 = libc::IPPROTO_TCP as u8;
pub const UDP: u8 = libc::IPPROTO_UDP as u8;
pub const RAW: i32 = libc::NF_IP_PRI_RAW;
const SYN_OPTION: u8 = 254;
const INVALID: u32 = 1;
pub const ESTABLISHED: u32 = 2;
pub const UNTRACKED: u32 = 64;
const RELATED: u32 = 4;
pub const NEW: u32 = 8;

pub type Chains = Vec<(&'static str, Option<Hook>, Vec<Rule>)>;

pub fn rule() -> Rule {
    Rule::default()
}

pub fn in_state(states: u32) -> Rule {
    rule().has(State, &states.to_ne_bytes(), true)
}

pub fn tcp_reset(is_one: bool) -> Rule {
    rule().is(Transport, [TCP]).has(Field::Header(13, 1), &[4], is_one)
}

/// Lets a packet from a pod past the failsafe. See `failsafe.bpf.c`.
fn as_unicast(rule: Rule) -> Rule {
    rule.set_meta(MetaKey::PacketType, &[libc::PACKET_HOST])
}

/// Lets a packet to a pod past the failsafe.
pub fn judged() -> Rule {
    rule().is(OutLink, PODS).set_meta(MetaKey::Priority, &0x686c_0001_u32.to_ne_bytes())
}

/// A table that does nothing but answer the failsafe.
pub fn standby() -> Ruleset {
    let mut ruleset = Ruleset::default();
    let mut chain =
        |name: &str, hook, rule| ruleset.chains.insert(name.into(), Chain { hook, rules: vec![rule] });
    chain("sources", Some(("filter", PreRouting, RAW)), as_unicast(rule().is(InLink, PODS)));
    chain("leave", Some(("filter", PostRouting, 0)), judged());
    ruleset
}

pub fn add_sets(ruleset: &mut Ruleset, snapshot: &Snapshot) {
    for family in FAMILIES {
        let ranges = |nodes: &mut dyn Iterator<Item = &Node>| {
            let ranges = nodes.flat_map(|node| &node.pod_cidrs).filter_map(|range| numbers(range, family));
            ranges.collect::<RangeInclusiveSet<_>>().into_iter().map(Element::range)
        };
        let mut fill = |name, kind: fn(Family) -> Kind, elements: &mut dyn Iterator<Item = Element>| {
            ruleset.set(set_name(name, family), kind(family)).extend(elements);
        };
        fill("pod_ranges", Kind::AddressRanges, &mut ranges(&mut snapshot.view.nodes.values()));
        fill("own_ranges", Kind::AddressRanges, &mut ranges(&mut snapshot.own_node().into_iter()));
        let nodes = snapshot.machines().flat_map(|(_, it)| it.addresses.iter().chain(&it.other_addresses));
        let nodes = nodes.filter(|node| node.family() == family);
        fill("nodes", Kind::Addresses, &mut nodes.map(|node| Element::Address(node.0)));
        let sources = snapshot.sandboxes.iter().filter_map(|(id, it)| Some((*id, it.address(family)?)));
        fill("sources", Kind::Sources, &mut sources.map(|(id, own)| Element::Source(id, own.0)));
    }
}

pub fn add_chains(ruleset: &mut Ruleset, config: &Config) {
    add_for_each_family(ruleset, |family| chains(config, family));
}

/// Of a rule that does not depend on the family, one copy is kept.
pub fn add_for_each_family(ruleset: &mut Ruleset, chains: impl Fn(Family) -> Chains) {
    let [v4, v6] = FAMILIES.map(chains);
    for ((name, hook, v4), (.., v6)) in v4.into_iter().zip(v6) {
        let mut rules: Vec<_> = v4.into_iter().zip(v6).flat_map(<[Rule; 2]>::from).collect();
        rules.dedup();
        ruleset.chains.insert(name.into(), Chain { hook, rules });
    }
}

fn chains(config: &Config, family: Family) -> Chains {
    let [nodes, sources, pod_ranges, own_ranges] =
        ["nodes", "sources", "pod_ranges", "own_ranges"].map(|name| set_name(name, family));
    let (source, destination, tunnel) = (Source(family), Destination(family), link(TUNNEL));
    let (from_pod, to_pod) = (|| rule().is(InLink, PODS), || rule().is(OutLink, PODS));
    let to_node = || rule().ip(family).in_set(&[destination], &nodes);
    let between_nodes = rule().ip(family).in_set(&[source], &nodes).in_set(&[destination], &nodes);
    let to_port = |protocol, port| rule().bound_for(protocol, &(port..=port));
    let vxlan = || to_port(UDP, config.vxlan_port);
    let (reply, dnat) =
        (|| rule().is(Field::Direction, [1]), || rule().has(Field::Status, &32u32.to_ne_bytes(), true));
    let from_pod_range = rule().ip(family).in_set(&[source], &pod_ranges);
    let from_own_pod = || rule().ip(family).in_set(&[source], &own_ranges);
    let free_ports = masquerade_ports(&config.lane_ports, [config.vxlan_port, config.peer_port]);
    let mut chains = Vec::new();
    let mut chain = |name, hook: Option<Hook>, rules: &[Rule]| chains.push((name, hook, rules.to_vec()));

    let untracked = || vxlan().then(&between_nodes).statement("notrack");
    chain("sources", Some(("filter", PreRouting, RAW)), &[from_pod().goto("from_pod"), untracked()]);
    chain("tunnel_out", Some(("filter", LocalOut, RAW)), &[untracked().jump("mark_tunnel")]);
    // Only a registered pod may send, and only from its own address.
    let to_loopback =
        rule().ip(Family::V4).within(Destination(Family::V4), [[127, 0, 0, 0], [127, 255, 255, 255]]);
    let registered = as_unicast(rule().ip(family).in_set(&[InLink, source], &sources));
    chain("from_pod", None, &[to_loopback.discard(), registered.accept(), rule().discard()]);
    // These two get a rule for each pod with a DSCP.
    chain("mark_pods", None, &[]);
    chain("mark_tunnel", None, &[]);

    let input = [
        from_pod().jump("node_ports"),
        rule().is(InLink, &tunnel).jump("node_ports"),
        dnat().jump("node_ports"),
        vxlan().then(&between_nodes).accept(),
        vxlan().then(&reply()).accept(),
        vxlan().discard(),
    ];
    chain("input", Some(("filter", LocalIn, -2)), &input);
    let forward = [
        from_pod().goto("forward_from_pod"),
        to_pod().then(&in_state(INVALID)).discard(),
        rule().is(InLink, &tunnel).accept(),
        // Nothing outside the overlay may pose as a pod.
        to_pod().then(&from_pod_range).discard(),
        rule().is(OutLink, &tunnel).then(&from_pod_range).discard(),
        dnat().then(&to_node()).jump("node_ports"),
    ];
    chain("forward", Some(("filter", Forward, -2)), &forward);
    // An invalid packet would leave without NAT.
    let onward = [in_state(INVALID).discard(), to_node().jump("node_ports"), rule().goto("mark_pods")];
    chain("forward_from_pod", None, &onward);
    // These ports trust a node's address, which masquerade or a Service would lend to anyone. A lane port
    // is the lane's only for a SYN with its option.
    let node_ports = [
        reply().verdict(Verdict::Return, None),
        rule().bound_for(TCP, &config.lane_ports).is(Field::HasOption(SYN_OPTION), [1]).discard(),
        to_port(TCP, config.peer_port).discard(),
        vxlan().discard(),
        // A router reaches a replica on its own node through the controller's Service.
        rule().differs(InLink, link("lo")).then(&to_port(TCP, config.replica_port)).discard(),
    ];
    chain("node_ports", None, &node_ports);

    // Every packet of a connection is judged, either way, so a new ruleset stops old connections too.
    let egress = [reply().by_map(OutLink, "egress"), reply().accept(), rule().by_map(InLink, "egress")];
    chain("forward_egress", Some(("filter", Forward, -1)), &egress);
    let (back, forth) = (reply().by_map(InLink, "ingress"), rule().by_map(OutLink, "ingress"));
    let ingress = [judged(), back, reply().accept(), forth, to_pod().discard()];
    chain("forward_ingress", Some(("filter", Forward, -1)), &ingress);
    // A node always reaches its pods, but their connections to it are egress like any other.
    let (others, invalid) = (rule().differs(InLink, PODS).accept(), in_state(INVALID).discard());
    let to_own_node = [others, reply().accept(), invalid, rule().by_map(InLink, "egress")];
    chain("input_egress", Some(("filter", LocalIn, -1)), &to_own_node);
    let from_own_node = judged().then(&reply()).then(&in_state(ESTABLISHED)).by_map(OutLink, "egress");
    chain("output_egress", Some(("filter", LocalOut, -1)), &[from_own_node]);
    // A reset tells the other end of a revoked connection.
    let reset = tcp_reset(true).then(&in_state(ESTABLISHED | RELATED)).accept();
    chain("deny_silently", None, &[reset.clone(), rule().discard()]);
    let mut deny = vec![reset];
    if config.deny_action == DenyAction::Reject {
        deny.extend([rule().is(Transport, [TCP]).reset(), rule().prohibit()]);
    }
    deny.push(rule().discard());
    chain("deny", None, &deny);

    let leave = [
        // The answer to a node's own address would come by another link, where a strict rp_filter drops it.
        rule().is(OutLink, &tunnel).ip(family).in_set(&[source], &nodes).goto("translate"),
        from_own_pod().in_set(&[destination], &pod_ranges).accept(),
        // A node would answer a pod's address through the tunnel, past this node's conntrack entry.
        from_own_pod().in_set(&[destination], &nodes).goto("translate"),
        from_own_pod().differs(OutLink, link("lo")).goto("translate"),
    ];
    chain("leave", Some(("nat", PostRouting, 99)), if config.masquerade { &leave } else { &leave[..3] });
    // A pod must not get a port that hostlane listens on, or its entry would capture the packets for it. Within a
    // range, masquerade keeps a port that is free; with none, it keeps one under 1024 there, as NFS servers demand.
    let from = |protocol, ports: &RangeInclusive<u16>| {
        rule().is(Transport, [protocol]).within(Field::Header(0, 2), port_bounds(ports))
    };
    let around_tunnel =
        [1024..=config.vxlan_port.saturating_sub(1), config.vxlan_port.saturating_add(1)..=u16::MAX];
    let kept = around_tunnel.iter().filter(|ports| !ports.is_empty() && *ports.start() >= 1024);
    let mut translate = Vec::from_iter([TCP, UDP].map(|it| from(it, &(0..=1023)).statement("masq")));
    translate.extend(kept.map(|ports| from(UDP, ports).masquerade(ports, false)));
    translate.extend([TCP, UDP].map(|it| rule().is(Transport, [it]).masquerade(&free_ports, it == TCP)));
    translate.push(rule().statement("masq"));
    chain("translate", None, &translate);
    chains
}

/// The longest run of ports that hostlane does not listen on: above the NodePorts, if there is room.
fn masquerade_ports(lane: &RangeInclusive<u16>, others: [u16; 2]) -> RangeInclusive<u16> {
    let mut taken = [(*lane.start(), *lane.end()), (others[0], others[0]), (others[1], others[1])];
    taken.sort_unstable();
    let longest_from = |mut first: u32| {
        let mut runs = Vec::new();
        for (start, end) in taken {
            runs.push(first..start.into());
            first = first.max(u32::from(end) + 1);
        }
        runs.push(first..65536);
        runs.into_iter().max_by_key(ExactSizeIterator::len).filter(|run| run.len() >= 512)
    };
    let run = [32768, 1024, 1].into_iter().find_map(longest_from).unwrap_or(1..512);
    run.start as u16..=(run.end - 1) as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masquerade_avoids_the_ports_that_hostlane_listens_on() {
        assert_eq!(masquerade_ports(&(61000..=64999), [4789, 9641]), 32768..=60999);
        assert_eq!(masquerade_ports(&(33000..=34000), [4789, 40000]), 40001..=65535);
        assert_eq!(masquerade_ports(&(30000..=65535), [4789, 9641]), 9642..=29999);
        assert_eq!(masquerade_ports(&(1024..=65535), [4789, 9641]), 1..=1023);
    }
}
