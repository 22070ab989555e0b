//! The fixed chains, which `base.nft` spells out, and the sets that they consult.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use hostlane_model::address::Family;
use hostlane_model::sandbox::LINK_PREFIX;
use hostlane_model::view::Node;
use hostlane_wire::refusal::STEER_TTL_BASE;
use ipnet::IpNet;

use super::ruleset::{Chain, Element, FAMILIES, Kind, Ruleset, Spelling};
use crate::config::{Config, DenyAction};
use crate::overlay::TUNNEL;
use crate::state::State;

const TEMPLATE: &str = include_str!("base.nft");

pub fn add(ruleset: &mut Ruleset, config: &Config, state: &State) {
    add_chains(ruleset, config);
    for &Spelling { family, version, .. } in &FAMILIES {
        let ours = |address: IpAddr| Family::of(address) == family;
        let ranges = |nodes: &mut dyn Iterator<Item = &Node>| {
            let ranges = nodes.flat_map(|node| &node.pod_cidrs).filter(|range| ours(range.addr()));
            IpNet::aggregate(&ranges.copied().collect()).into_iter().map(Element::Range)
        };
        let mut fill = |name, kind, elements: &mut dyn Iterator<Item = Element>| {
            ruleset.set(format!("{name}{version}"), kind).extend(elements);
        };
        fill("pod_ranges", Kind::Ranges(family), &mut ranges(&mut state.view.nodes.values()));
        fill("own_ranges", Kind::Ranges(family), &mut ranges(&mut state.own_node().into_iter()));

        let nodes =
            state.view.nodes.values().flat_map(|node| node.addresses.iter().chain(&node.other_addresses));
        fill(
            "nodes",
            Kind::Addresses(family),
            &mut nodes.filter(|node| ours(node.0)).map(|node| Element::Address(node.0)),
        );

        let mut sources = state
            .sandboxes
            .iter()
            .filter_map(|(id, sandbox)| Some(Element::Source(*id, sandbox.address(family)?.0)));
        fill("sources", Kind::Sources(family), &mut sources);

        let services = state.steered.iter().filter(|(service, _)| ours(service.ip()));
        let mut steered = services.flat_map(|(&service, backends)| {
            let numbered =
                backends.iter().zip(STEER_TTL_BASE..=u8::MAX).filter(|(backend, _)| ours(backend.ip()));
            numbered.map(move |(&backend, ttl)| Element::Steer { service, ttl, backend })
        });
        fill("steered", Kind::Steering(family), &mut steered);
    }
}

fn add_chains(ruleset: &mut Ruleset, config: &Config) {
    let span = |ports: &RangeInclusive<u16>| format!("{}-{}", ports.start(), ports.end());
    // A line that begins with a false condition becomes a comment.
    let condition = |holds: bool| if holds { String::new() } else { "#".into() };
    let values = [
        ("$pods", format!("\"{LINK_PREFIX}*\"")),
        ("$tunnel", format!("\"{TUNNEL}\"")),
        ("$vxlan_port", config.vxlan_port.to_string()),
        ("$peer_port", config.peer_port.to_string()),
        ("$replica_port", config.replica_port.to_string()),
        ("$unicast", super::UNICAST.into()),
        ("$judged", super::JUDGED.into()),
        ("$lane_ports", span(&config.lane_ports)),
        (
            "$masquerade_ports",
            span(&masquerade_ports(&config.lane_ports, [config.vxlan_port, config.peer_port])),
        ),
        ("$if_reject", condition(config.deny_action == DenyAction::Reject)),
        ("$if_masquerade", condition(config.masquerade)),
    ];
    let text = values.iter().fold(TEMPLATE.to_owned(), |text, (name, value)| text.replace(name, value));

    let mut chains: Vec<(String, Chain)> = Vec::new();
    for line in text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')) {
        if let Some(heading) = line.strip_prefix("chain ") {
            let (name, hook) =
                heading.split_once(": ").map_or((heading, None), |(name, hook)| (name, Some(hook.into())));
            chains.push((name.into(), Chain { hook, rules: Vec::new() }));
        } else if let Some((_, chain)) = chains.last_mut() {
            chain.rules.extend(FAMILIES.iter().map(|Spelling { version, header, ttl, .. }| {
                line.replace("$ip", header).replace("$ttl", ttl).replace("$v", &version.to_string())
            }));
            chain.rules.dedup();
        }
    }
    ruleset.chains.extend(chains);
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
