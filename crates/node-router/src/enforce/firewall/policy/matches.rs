//! The tests of a connection's peer and port, and the sets that they consult.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use hostlane_model::address::Family;
use hostlane_model::policy::{Direction, GroupId, Member, Peer, Port, Protocol};
use rangemap::RangeInclusiveSet;

use super::Compiler;
use crate::enforce::firewall::base::rule;
use crate::enforce::firewall::ruleset::{Element, Kind, numbers, set_name};
use crate::netlink::rule::{Field, Rule};

/// More ranges of ports or addresses than this go into a set. Each set makes the next one dearer to create.
pub const FEW: usize = 16;

pub type Ranges = RangeInclusiveSet<u128>;

impl Compiler<'_> {
    /// Tests of which any one matches the protocol and port.
    pub(super) fn ports(&mut self, ports: &[Port], families: &[Family]) -> Vec<Rule> {
        let mut numbered = BTreeMap::<_, Ranges>::new();
        let mut named = BTreeMap::<_, BTreeSet<_>>::new();
        let mut tests = Vec::new();
        for port in ports {
            match port {
                Port::Named(..) | Port::Resolved(..) if !self.is_tracked => {}
                Port::Range(protocol, range) if !range.is_empty() => {
                    numbered
                        .entry(*protocol)
                        .or_default()
                        .insert((*range.start()).into()..=(*range.end()).into());
                }
                Port::Named(protocol, name) => _ = named.entry(*protocol).or_default().insert(name),
                Port::Resolved(protocol, group) => {
                    for &family in families {
                        let element = |it: &Member| Some(Element::Endpoint((it.address, it.port).into()));
                        let set = self.group("named", *group, Kind::Endpoints(family), family, element);
                        let endpoint = [self.peer_address(family), Field::ServerPort];
                        tests.push(speaks(family, *protocol).in_set(&endpoint, &set));
                    }
                }
                Port::Any | Port::Range(..) => {}
            }
        }
        for (protocol, ranges) in numbered {
            let ports = self.numbered_ports(protocol, ranges);
            for &family in families {
                let speaks = match self.is_tracked {
                    true => speaks(family, protocol),
                    false => rule().ip(family).is(Field::Transport, [protocol.number()]),
                };
                tests.extend(ports.iter().map(|port| speaks.clone().then(port)));
            }
        }
        for (protocol, names) in named {
            for &family in families {
                let (set, own) = (self.own_ports(family, protocol, &names), self.own_address(family));
                tests.push(speaks(family, protocol).in_set(&[own, Field::ServerPort], &set));
            }
        }
        tests
    }

    fn numbered_ports(&mut self, protocol: Protocol, mut ranges: Ranges) -> Vec<Rule> {
        let (single, wide): (Ranges, Ranges) = ranges.iter().cloned().partition(|it| it.start() == it.end());
        let (protocol_field, port) = if self.is_tracked {
            (Field::Protocol, Field::ServerPort)
        } else {
            (Field::Transport, Field::Header(2, 2))
        };
        let mut tests = Vec::new();
        // A hash finds a single port sooner than a tree of ranges does.
        if single.len() > FEW {
            let set = self.name("numbers", (protocol, &single));
            tests.push(rule().in_set(&[protocol_field, port], &set));
            let elements = single.iter().map(|it| Element::Port(protocol.number(), *it.start() as u16));
            self.ruleset.set(set, Kind::Ports).extend(elements);
            ranges = wide;
        }
        match ranges.len() > FEW {
            true => tests.push(rule().in_set(&[port], &self.ranges(Kind::PortRanges, ranges))),
            false => tests.extend(ranges.iter().map(|it| within(port, Kind::PortRanges, it))),
        }
        tests
    }

    /// A set that is named after its content, and so never changes.
    pub(super) fn ranges(&mut self, kind: Kind, ranges: Ranges) -> String {
        let set = self.name("ranges", (kind, &ranges));
        self.ruleset.set(set.clone(), kind).extend(ranges.into_iter().map(Element::range));
        set
    }

    /// The set of this node's pods that have a port of one of these names, each with its number.
    fn own_ports(&mut self, family: Family, protocol: Protocol, names: &BTreeSet<&String>) -> String {
        let set = self.name("own", (family, protocol, names));
        if !self.ruleset.sets.contains_key(&set) {
            let elements = self.ruleset.set(set.clone(), Kind::Endpoints(family));
            for sandbox in self.snapshot.sandboxes.values() {
                let Some((pod, address)) = self.snapshot.pod_of(sandbox).zip(sandbox.address(family)) else {
                    continue;
                };
                let ports =
                    pod.ports.iter().filter(|(name, _)| names.contains(name)).flat_map(|(_, own)| own);
                let numbers = ports.filter(|(own, _)| *own == protocol).map(|(_, number)| *number);
                elements.extend(numbers.map(|number| Element::Endpoint(SocketAddr::new(address.0, number))));
            }
        }
        set
    }

    pub(super) fn peer_address(&self, family: Family) -> Field {
        if self.is_tracked {
            address_of(self.direction == Direction::Ingress, family)
        } else {
            Field::Destination(family)
        }
    }

    /// Conntrack's addresses know their own family, and a packet's do not.
    pub(super) fn of_family(&self, family: Family) -> Rule {
        if self.is_tracked { rule() } else { rule().ip(family) }
    }

    pub(super) fn addresses(&mut self, group: GroupId, family: Family) -> String {
        let element = |member: &Member| (member.port == 0).then_some(Element::Address(member.address));
        self.group("pods", group, Kind::Addresses(family), family, element)
    }

    fn own_address(&self, family: Family) -> Field {
        address_of(self.direction == Direction::Egress, family)
    }

    fn group(
        &mut self,
        role: &str,
        group: GroupId,
        kind: Kind,
        family: Family,
        element: impl Fn(&Member) -> Option<Element>,
    ) -> String {
        let name = format!("{}_{:x}", set_name(role, family), group.0);
        if !self.ruleset.sets.contains_key(&name) {
            let members = self.snapshot.view.groups.get(&group).into_iter().flatten();
            let members = members.filter(|member| Family::of(member.address) == family);
            self.ruleset.set(name.clone(), kind).extend(members.filter_map(element));
        }
        name
    }
}

fn address_of(client: bool, family: Family) -> Field {
    if client { Field::Client(family) } else { Field::Server(family) }
}

/// `nft` reads conntrack's port only after a family and a protocol, and leaves one test of the family out when
/// it lists a rule. With two, a saved ruleset can be loaded again.
fn speaks(family: Family, protocol: Protocol) -> Rule {
    rule().ip(family).ip(family).is(Field::Protocol, [protocol.number()])
}

pub fn within(field: Field, kind: Kind, range: &RangeInclusive<u128>) -> Rule {
    rule()
        .within(field, [range.start(), range.end()].map(|it| it.to_be_bytes()[16 - kind.key().1..].to_vec()))
}

/// What a rule's blocks hold together. One block's exception does not cancel another block.
pub fn allowed_addresses(peers: &[Peer], family: Family) -> Ranges {
    let numbers = |range| numbers(range, family);
    let mut allowed = RangeInclusiveSet::new();
    for peer in peers {
        if let Peer::Block { cidr, except } = peer
            && let Some(cidr) = numbers(cidr)
        {
            allowed.extend(except.iter().filter_map(numbers).collect::<RangeInclusiveSet<_>>().gaps(&cidr));
        }
    }
    allowed
}
