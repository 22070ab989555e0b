//! A whole table as a value, and the batch that leads from one to the next.
//!
//! Rules and elements are made of addresses, numbers and hashes only: no name that a user chose.

use std::collections::{BTreeMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use hostlane_model::address::Family;
use hostlane_model::policy::Direction;
use hostlane_model::sandbox::SandboxId;
use ipnet::IpNet;
use netlink_packet_netfilter::nftables::{
    SetAttribute, SetElementAttribute, SetElementFlags, SetFlags, Verdict,
};

use crate::netlink::nftables::{Batch, Entry, Hook};
use crate::netlink::rule::{ACCEPT, Rule, data, link, octets, verdict};

#[derive(Debug, Default)]
pub struct Ruleset {
    pub chains: BTreeMap<String, Chain>,
    pub sets: BTreeMap<String, Set>,
    /// Whether any rule denies or passes by membership.
    pub has_tiers: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Chain {
    pub hook: Option<Hook>,
    pub rules: Vec<Rule>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Set {
    kind: Kind,
    pub elements: HashSet<Element>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Addresses(Family),
    AddressRanges(Family),
    /// With their protocol: for ports alone the kernel would choose a bitmap, which takes quadratic time to fill.
    Ports,
    PortRanges,
    Endpoints(Family),
    Sources(Family),
    Verdicts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    Address(IpAddr),
    /// The first and last of some addresses or ports, in big-endian order. No two in a set touch.
    Range([u8; 16], [u8; 16]),
    Port(u8, u16),
    Endpoint(SocketAddr),
    Source(SandboxId, IpAddr),
    Open(SandboxId),
    Isolated(SandboxId, Direction),
}

/// The name of a set that holds one family's addresses.
pub fn set_name(name: &str, family: Family) -> String {
    format!("{name}{}", if family == Family::V4 { 4 } else { 6 })
}

pub fn pod_chain(sandbox: SandboxId, direction: Direction) -> String {
    format!("{}_{sandbox}", direction.label())
}

/// The addresses of a range as numbers, if it is of that family.
pub fn numbers(range: &IpNet, family: Family) -> Option<RangeInclusive<u128>> {
    match (range, family) {
        (IpNet::V4(it), Family::V4) => Some(it.network().to_bits().into()..=it.broadcast().to_bits().into()),
        (IpNet::V6(it), Family::V6) => Some(it.network().to_bits()..=it.broadcast().to_bits()),
        _ => None,
    }
}

impl Ruleset {
    pub fn set(&mut self, name: String, kind: Kind) -> &mut HashSet<Element> {
        &mut self.sets.entry(name).or_insert_with(|| Set { kind, elements: HashSet::new() }).elements
    }

    pub fn rule_count(&self) -> usize {
        self.chains.values().map(|chain| chain.rules.len()).sum()
    }

    pub fn verdict_maps(&self) -> impl Iterator<Item = (&String, &Set)> {
        self.sets.iter().filter(|(_, set)| set.kind == Kind::Verdicts)
    }

    pub fn isolates(&self) -> bool {
        self.verdict_maps().flat_map(|(_, map)| &map.elements).any(|it| matches!(it, Element::Isolated(..)))
    }

    /// NetworkPolicy only ever allows by membership, so there it takes a new rule or a lost member to forbid more.
    pub fn may_forbid_more_than(&self, previous: &Self) -> bool {
        let forbids = |(name, set): (&String, &Set)| {
            let is_stricter = |before: &Set| match self.has_tiers {
                true => before != set,
                false => !before.elements.is_subset(&set.elements),
            };
            matches!(set.kind, Kind::Addresses(_) | Kind::Endpoints(_))
                && previous.sets.get(name).is_some_and(is_stricter)
        };
        self.chains.iter().any(|(name, chain)| previous.chains.get(name) != Some(chain))
            || self.sets.iter().any(forbids)
    }

    /// Changes only what differs. Whatever is referred to is added first and removed last.
    pub fn write<'a>(&self, present: &Self, mut batch: Batch<'a>) -> Batch<'a> {
        missing(&self.sets, &present.sets)
            .for_each(|(name, set)| batch.add_set(name, set.kind.description()));
        missing(&self.chains, &present.chains).for_each(|(name, chain)| batch.add_chain(name, chain.hook));
        for (name, chain) in &self.chains {
            match present.chains.get(name) {
                Some(before) if before == chain => continue,
                Some(_) => batch.delete_rules(name, None),
                None => {}
            }
            chain.rules.iter().for_each(|rule| batch.add_rule(name, rule, None));
        }
        self.sets.iter().for_each(|(name, set)| set.write(name, present.sets.get(name), &mut batch));
        missing(&present.chains, &self.chains).for_each(|(name, _)| batch.delete_rules(name, None));
        missing(&present.chains, &self.chains).for_each(|(name, _)| batch.delete_chain(name));
        missing(&present.sets, &self.sets).for_each(|(name, _)| batch.delete_set(name));
        batch
    }
}

/// The entries of `these` whose names `those` lacks.
fn missing<'a, T>(
    these: &'a BTreeMap<String, T>,
    those: &BTreeMap<String, T>,
) -> impl Iterator<Item = (&'a String, &'a T)> {
    these.iter().filter(|(name, _)| !those.contains_key(*name))
}

impl Set {
    fn write(&self, name: &str, before: Option<&Self>, batch: &mut Batch<'_>) {
        let entries = |element: &Element| element.entries(self.kind.key().1);
        match before {
            Some(before) if before == self => {}
            // Kernels differ in how they remove single intervals, and these change only with the nodes.
            Some(_) if matches!(self.kind, Kind::AddressRanges(_)) => {
                batch.flush_set(name);
                self.write(name, None, batch);
            }
            Some(before) => {
                let gone = before.elements.difference(&self.elements).flat_map(entries);
                batch.change_elements(name, false, gone.map(|entry| entry[..1].into()));
                batch.change_elements(
                    name,
                    true,
                    self.elements.difference(&before.elements).flat_map(entries),
                );
            }
            None => batch.change_elements(name, true, self.elements.iter().flat_map(entries)),
        }
    }
}

impl Kind {
    /// The type of a key, by which `nft` lists it, and its length.
    pub fn key(self) -> (u32, usize) {
        let (port, link) = ((13, 2), (41, libc::IFNAMSIZ));
        let address = |family| if family == Family::V4 { (7, 4) } else { (8, 16) };
        let pair =
            |first: (u32, usize), second: (u32, usize)| (first.0 << 6 | second.0, first.1 + second.1.max(4));
        match self {
            Self::Addresses(family) | Self::AddressRanges(family) => address(family),
            Self::Ports => pair((12, 4), port),
            Self::PortRanges => port,
            Self::Endpoints(family) => pair(address(family), port),
            Self::Sources(family) => pair(link, address(family)),
            Self::Verdicts => link,
        }
    }

    fn description(self) -> Vec<SetAttribute> {
        let mut description =
            vec![SetAttribute::KeyType(self.key().0), SetAttribute::KeyLen(self.key().1 as u32)];
        match self {
            Self::AddressRanges(_) | Self::PortRanges => {
                description.push(SetAttribute::Flags(SetFlags::Interval))
            }
            Self::Verdicts => description.extend([
                SetAttribute::Flags(SetFlags::Map),
                SetAttribute::DataType(libc::NFT_DATA_VERDICT),
                // Tells `nft` that the keys are in host order.
                SetAttribute::UserData([&[0, 4][..], &1u32.to_ne_bytes()].concat()),
            ]),
            _ => {}
        }
        description
    }
}

impl Element {
    pub fn range(range: RangeInclusive<u128>) -> Self {
        Self::Range(range.start().to_be_bytes(), range.end().to_be_bytes())
    }

    /// The key comes first in each.
    fn entries(&self, key_length: usize) -> Vec<Entry> {
        let key = |bytes: &[u8]| SetElementAttribute::Key(data(bytes));
        let maps = |id: SandboxId, to| vec![vec![key(&link(&id.link())), SetElementAttribute::Data(to)]];
        let only = |parts: &[&[u8]]| vec![vec![key(&parts.concat())]];
        match *self {
            Self::Address(address) => only(&[&octets(address)]),
            Self::Port(protocol, port) => only(&[&[protocol, 0, 0, 0], &port.to_be_bytes(), &[0; 2]]),
            Self::Endpoint(at) => only(&[&octets(at.ip()), &at.port().to_be_bytes(), &[0; 2]]),
            Self::Source(id, address) => only(&[&link(&id.link()), &octets(address)]),
            Self::Open(id) => maps(id, verdict(ACCEPT, None)),
            Self::Isolated(id, direction) => {
                maps(id, verdict(Verdict::Goto, Some(&pod_chain(id, direction))))
            }
            Self::Range(first, last) => {
                let mut entries = only(&[&first[16 - key_length..]]);
                let end = &u128::from_be_bytes(last).wrapping_add(1).to_be_bytes()[16 - key_length..];
                // A range that reaches the highest value has no end.
                if end.iter().any(|byte| *byte != 0) {
                    entries.push(vec![key(end), SetElementAttribute::Flags(SetElementFlags::IntervalEnd)]);
                }
                entries
            }
        }
    }
}
