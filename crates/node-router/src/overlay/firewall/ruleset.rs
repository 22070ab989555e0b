//! A whole table as a value, and the script that leads from one to the next.
//!
//! Rules and elements are made of addresses, numbers and hashes only: no name that a user chose.

use std::collections::{BTreeMap, HashSet};
use std::fmt::{self, Write};
use std::net::{IpAddr, SocketAddr};

use hostlane_model::address::Family;
use hostlane_model::policy::{Direction, Protocol};
use hostlane_model::sandbox::SandboxId;
use ipnet::IpNet;

use crate::audit::{direction_label, protocol_label};

pub const TABLE: &str = "hostlane";
/// Between one router and the next: see [`super::hand_over`].
pub const STANDBY_TABLE: &str = "hostlane-standby";

/// Adding it first makes the deletion succeed when there is none.
pub fn drop_table(name: &str) -> String {
    format!("add table inet {name}\ndelete table inet {name}\n")
}

#[derive(Debug, Default)]
pub struct Ruleset {
    pub chains: BTreeMap<String, Chain>,
    pub sets: BTreeMap<String, Set>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Chain {
    /// A base chain's type, hook and priority.
    pub hook: Option<String>,
    pub rules: Vec<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Set {
    kind: Kind,
    pub elements: HashSet<Element>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Addresses(Family),
    Ranges(Family),
    Endpoints(Family),
    Ports,
    Sources(Family),
    Steering(Family),
    Verdicts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    Address(IpAddr),
    Range(IpNet),
    Endpoint(SocketAddr),
    Port(Protocol, u16),
    Source(SandboxId, IpAddr),
    Steer { service: SocketAddr, ttl: u8, backend: SocketAddr },
    Open(SandboxId),
    Isolated(SandboxId, Direction),
}

/// How nft spells what differs between the families.
pub struct Spelling {
    pub family: Family,
    /// Ends the name of each set.
    pub version: u8,
    pub header: &'static str,
    pub ttl: &'static str,
}

pub const FAMILIES: [Spelling; 2] = [
    Spelling { family: Family::V4, version: 4, header: "ip", ttl: "ttl" },
    Spelling { family: Family::V6, version: 6, header: "ip6", ttl: "hoplimit" },
];

impl Spelling {
    pub fn of(family: Family) -> &'static Self {
        &FAMILIES[usize::from(family == Family::V6)]
    }
}

pub fn pod_chain(sandbox: SandboxId, direction: Direction) -> String {
    format!("{}_{sandbox}", direction_label(direction))
}

impl Ruleset {
    pub fn set(&mut self, name: String, kind: Kind) -> &mut HashSet<Element> {
        &mut self.sets.entry(name).or_insert_with(|| Set { kind, elements: HashSet::new() }).elements
    }

    pub fn rule_count(&self) -> usize {
        self.chains.values().map(|chain| chain.rules.len()).sum()
    }

    pub fn verdict_counts(&self) -> Vec<(String, usize)> {
        let maps = self.sets.iter().filter(|(_, set)| set.kind == Kind::Verdicts);
        maps.map(|(name, map)| (name.clone(), map.elements.len())).collect()
    }

    pub fn isolates(&self) -> bool {
        let verdicts = self.sets.values().filter(|set| set.kind == Kind::Verdicts);
        verdicts.flat_map(|set| &set.elements).any(|verdict| matches!(verdict, Element::Isolated(..)))
    }

    /// Rules only ever allow by membership, so it takes a new rule or a lost member to forbid more.
    pub fn may_forbid_more_than(&self, previous: &Self) -> bool {
        let shrank = |(name, set): (&String, &Set)| {
            matches!(set.kind, Kind::Addresses(_) | Kind::Endpoints(_))
                && previous.sets.get(name).is_some_and(|before| !before.elements.is_subset(&set.elements))
        };
        self.chains.iter().any(|(name, chain)| previous.chains.get(name) != Some(chain))
            || self.sets.iter().any(shrank)
    }

    /// Replaces whatever the kernel holds.
    pub fn script(&self) -> String {
        let (old, new) = (drop_table(TABLE), self.script_from(&Self::default()));
        format!("{old}add table inet {TABLE}\n{new}{}", drop_table(STANDBY_TABLE))
    }

    /// Changes only what differs; empty if nothing does. Whatever is referred to is added first and removed last.
    pub fn script_from(&self, present: &Self) -> String {
        let mut script = Script::default();
        for (name, set) in missing(&self.sets, &present.sets) {
            script.line(format_args!("add {}", set.kind.noun()), name, format_args!("{{ {} }}", set.kind));
        }
        for (name, chain) in missing(&self.chains, &present.chains) {
            script.line(
                "add chain",
                name,
                chain.hook.as_ref().map_or(String::new(), |hook| format!("{{ {hook}; }}")),
            );
        }
        for (name, chain) in &self.chains {
            match present.chains.get(name) {
                Some(before) if before == chain => continue,
                Some(_) => script.line("flush chain", name, ""),
                None => {}
            }
            chain.rules.iter().for_each(|rule| script.line("add rule", name, rule));
        }
        for (name, set) in &self.sets {
            script.update(name, set, present.sets.get(name));
        }
        missing(&present.chains, &self.chains).for_each(|(name, _)| script.line("flush chain", name, ""));
        missing(&present.chains, &self.chains).for_each(|(name, _)| script.line("delete chain", name, ""));
        for (name, set) in missing(&present.sets, &self.sets) {
            script.line(format_args!("delete {}", set.kind.noun()), name, "");
        }
        script.0
    }
}

/// The entries of `these` whose names `those` lacks.
fn missing<'a, T>(
    these: &'a BTreeMap<String, T>,
    those: &BTreeMap<String, T>,
) -> impl Iterator<Item = (&'a String, &'a T)> {
    these.iter().filter(|(name, _)| !those.contains_key(*name))
}

#[derive(Default)]
struct Script(String);

impl Script {
    fn line(&mut self, command: impl fmt::Display, name: &str, rest: impl fmt::Display) {
        writeln!(self.0, "{command} inet {TABLE} {name} {rest}").ok();
    }

    fn update(&mut self, name: &str, set: &Set, before: Option<&Set>) {
        match before {
            Some(before) if before == set => {}
            // nft handles the removal of single intervals poorly, and these change only with the nodes.
            Some(_) if matches!(set.kind, Kind::Ranges(_)) => {
                self.line("flush set", name, "");
                self.update(name, set, None);
            }
            Some(before) => {
                self.elements(
                    "delete element",
                    name,
                    before.elements.difference(&set.elements).map(Element::key),
                );
                self.elements(
                    "add element",
                    name,
                    set.elements.difference(&before.elements).map(Element::entry),
                );
            }
            None => self.elements("add element", name, set.elements.iter().map(Element::entry)),
        }
    }

    fn elements(&mut self, command: &str, name: &str, elements: impl Iterator<Item = String>) {
        // One netlink attribute holds no more than 64 KiB.
        for chunk in elements.collect::<Vec<_>>().chunks(500) {
            self.line(command, name, format_args!("{{ {} }}", chunk.join(", ")));
        }
    }
}

impl Kind {
    fn noun(self) -> &'static str {
        if matches!(self, Self::Steering(_) | Self::Verdicts) { "map" } else { "set" }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = |family| format!("ipv{}_addr", Spelling::of(family).version);
        match *self {
            Self::Addresses(family) => write!(formatter, "type {};", address(family)),
            Self::Ranges(family) => write!(formatter, "type {}; flags interval;", address(family)),
            Self::Endpoints(family) => write!(formatter, "type {} . inet_service;", address(family)),
            // For ports alone the kernel would choose a bitmap, which takes quadratic time to fill.
            Self::Ports => formatter.write_str("type inet_proto . inet_service;"),
            Self::Sources(family) => write!(formatter, "type ifname . {};", address(family)),
            Self::Steering(family) => {
                let Spelling { header: ip, ttl, .. } = Spelling::of(family);
                write!(formatter, "typeof {ip} daddr . tcp dport . {ip} {ttl} : {ip} daddr . tcp dport;")
            }
            Self::Verdicts => formatter.write_str("type ifname : verdict;"),
        }
    }
}

impl Element {
    fn key(&self) -> String {
        match self {
            Self::Address(address) => address.to_string(),
            Self::Range(range) => range.to_string(),
            Self::Endpoint(endpoint) => format!("{} . {}", endpoint.ip(), endpoint.port()),
            Self::Port(protocol, port) => format!("{} . {port}", protocol_label(*protocol)),
            Self::Source(sandbox, address) => format!("\"{}\" . {address}", sandbox.link()),
            Self::Steer { service, ttl, .. } => format!("{} . {ttl}", Self::Endpoint(*service).key()),
            Self::Open(sandbox) | Self::Isolated(sandbox, _) => format!("\"{}\"", sandbox.link()),
        }
    }

    fn entry(&self) -> String {
        let value = match *self {
            Self::Steer { backend, .. } => Self::Endpoint(backend).key(),
            Self::Open(_) => "accept".into(),
            Self::Isolated(sandbox, direction) => format!("goto {}", pod_chain(sandbox, direction)),
            _ => return self.key(),
        };
        format!("{} : {value}", self.key())
    }
}
