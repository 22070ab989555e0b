//! NetworkPolicy as chains, rule for rule as the engine judges it.
//!
//! A pod's chain jumps to each policy that isolates it; a policy's chain matches peers and jumps to
//! their ports; a port that matches accepts. Pods share a policy's chains, and a change of membership
//! touches set elements only.
//!
//! The kernel follows every jump each time that it checks the table. So a rule jumps to its ports only a
//! few times, however many peers it has.
//!
//! Rules read conntrack's tuples, not the packet: the client is the original source, and the server is
//! the reply's source. That gives replies and related ICMP the verdict of their connection, after DNAT.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use hostlane_model::address::Family;
use hostlane_model::policy::{self, Direction, GroupId, Member, Peer, Port, Protocol, Rule};
use hostlane_model::sandbox::Sandbox;
use ipnet::IpNet;
use rangemap::RangeInclusiveSet;

use super::ruleset::{Chain, Element, Kind, Ruleset, Spelling, pod_chain};
use crate::audit::{direction_label, protocol_label};
use crate::overlay::denials::log_statement;
use crate::state::State;

/// More single ports than this go into a set. Each set makes the next one dearer to create.
const FEW_PORTS: usize = 16;

pub fn add(ruleset: &mut Ruleset, hasher: &RandomState, state: &State) {
    let families = state.sandboxes.values().flat_map(|sandbox| &sandbox.addresses).map(|own| own.family());
    let families = &Vec::from_iter(families.collect::<BTreeSet<_>>());
    for direction in [Direction::Ingress, Direction::Egress] {
        let mut compiler = Compiler { ruleset, hasher, state, families, direction, policies: HashMap::new() };
        let verdicts: Vec<_> = state.sandboxes.values().map(|sandbox| compiler.pod(sandbox)).collect();
        ruleset.set(direction_label(direction).into(), Kind::Verdicts).extend(verdicts);
    }
}

struct Compiler<'a> {
    ruleset: &'a mut Ruleset,
    hasher: &'a RandomState,
    state: &'a State,
    /// Those that the node's pods have.
    families: &'a [Family],
    direction: Direction,
    /// The jump to each policy that has been compiled.
    policies: HashMap<&'a str, String>,
}

impl<'a> Compiler<'a> {
    fn pod(&mut self, sandbox: &Sandbox) -> Element {
        let (id, state, direction) = (sandbox.id(), self.state, self.direction);
        let pod = state.pod_of(sandbox);
        let policies: Vec<_> =
            pod.into_iter().flat_map(|pod| policy::isolating(&state.view, pod, direction)).collect();
        let departed = sandbox.pod.is_some() && pod.is_none();
        if policies.is_empty() && !departed {
            return Element::Open(id);
        }
        let allowing = policies.into_iter().filter(|(_, allowed)| !allowed.is_empty());
        let mut rules: Vec<_> = allowing.map(|(name, allowed)| self.policy(name, allowed)).collect();
        // Through a Service, a pod may be its own peer.
        rules.extend(
            sandbox.addresses.iter().map(|own| format!("{} {own} accept", self.peer_address(own.family()))),
        );
        rules.extend([
            format!("ct state new {}", log_statement(direction, id)),
            // A destroyed socket's own reset is ignored if data was lost before it. This one is in sequence.
            format!(
                "oifname \"{}\" ct state established tcp flags & rst == 0 reject with tcp reset",
                id.link()
            ),
            "goto deny".into(),
        ]);
        self.ruleset.chains.insert(pod_chain(id, direction), Chain { hook: None, rules });
        Element::Isolated(id, direction)
    }

    /// The chain is named after the policy, so that an edit leaves the chains of its pods alone.
    fn policy(&mut self, name: &'a str, allowed: &[Rule]) -> String {
        if let Some(jump) = self.policies.get(name) {
            return jump.clone();
        }
        let rules = allowed.iter().flat_map(|rule| self.rule(rule)).collect();
        let chain = self.name("policy", (name, self.direction));
        let jump = format!("jump {chain}");
        self.ruleset.chains.insert(chain, Chain { hook: None, rules });
        self.policies.insert(name, jump.clone());
        jump
    }

    fn rule(&mut self, Rule { peers, ports }: &Rule) -> Vec<String> {
        let verdict = if ports.contains(&Port::Any) {
            "accept".into()
        } else {
            let accepts = self.ports(ports).into_iter().map(|test| test + " accept").collect();
            self.jump("ports", accepts)
        };
        if peers.contains(&Peer::Any) {
            return vec![verdict];
        }
        let mut rules = Vec::new();
        for &family in self.families {
            for peer in peers {
                let Peer::Pods(group) = peer else { continue };
                let element =
                    |member: &Member| (member.port == 0).then_some(Element::Address(member.address));
                let set = self.group("pods", *group, Kind::Addresses(family), family, element);
                rules.push(format!("{} @{set} {verdict}", self.peer_address(family)));
            }
            rules.extend(self.blocks(peers, family, &verdict));
        }
        rules
    }

    /// Matches the span of all the blocks, and turns back from each gap between them.
    fn blocks(&mut self, peers: &[Peer], family: Family, verdict: &str) -> Option<String> {
        let (allowed, address) = (allowed_addresses(peers, family), self.peer_address(family));
        let within = |range: RangeInclusive<u128>| {
            let spell = |number: u128| match family {
                Family::V4 => IpAddr::V4(Ipv4Addr::from_bits(number as u32)),
                Family::V6 => IpAddr::V6(Ipv6Addr::from_bits(number)),
            };
            format!("{address} {}", span(spell(*range.start()), spell(*range.end())))
        };
        let whole = *allowed.first()?.start()..=*allowed.last()?.end();
        let mut rules: Vec<_> = allowed.gaps(&whole).map(|gap| within(gap) + " return").collect();
        if rules.is_empty() {
            return Some(format!("{} {verdict}", within(whole)));
        }
        rules.push(verdict.into());
        Some(format!("{} {}", within(whole), self.jump("blocks", rules)))
    }

    /// Tests of which any one matches the protocol and port.
    fn ports(&mut self, ports: &[Port]) -> Vec<String> {
        let mut numbered = BTreeMap::<_, RangeInclusiveSet<_>>::new();
        let mut named = BTreeMap::<_, BTreeSet<_>>::new();
        let mut tests = Vec::new();
        for port in ports {
            match port {
                Port::Range(protocol, range) if !range.is_empty() => {
                    numbered.entry(*protocol).or_default().insert(range.clone());
                }
                Port::Named(protocol, name) => _ = named.entry(*protocol).or_default().insert(name),
                Port::Resolved(protocol, group) => {
                    for &family in self.families {
                        let element = |it: &Member| Some(Element::Endpoint((it.address, it.port).into()));
                        let set = self.group("named", *group, Kind::Endpoints(family), family, element);
                        let address = self.peer_address(family);
                        tests.push(format!("{} {address} . {SERVER_PORT} @{set}", speaks(family, *protocol)));
                    }
                }
                Port::Any | Port::Range(..) => {}
            }
        }
        for (protocol, ranges) in numbered {
            for port in self.numbered_ports(protocol, ranges) {
                let test = |&family| format!("{} {port}", speaks(family, protocol));
                tests.extend(self.families.iter().map(test));
            }
        }
        for (protocol, names) in named {
            for &family in self.families {
                let (set, address) = (self.own_ports(family, protocol, &names), self.own_address(family));
                tests.push(format!("{} {address} . {SERVER_PORT} @{set}", speaks(family, protocol)));
            }
        }
        tests
    }

    fn numbered_ports(&mut self, protocol: Protocol, ranges: RangeInclusiveSet<u16>) -> Vec<String> {
        let (mut single, mut wide): (Vec<_>, Vec<_>) =
            ranges.into_iter().partition(|it| it.start() == it.end());
        let mut tests = Vec::new();
        if single.len() > FEW_PORTS {
            let set = self.name("numbers", (protocol, &single));
            tests.push(format!("ct protocol . {SERVER_PORT} @{set}"));
            let elements = single.drain(..).map(|it| Element::Port(protocol, *it.start()));
            self.ruleset.set(set, Kind::Ports).extend(elements);
        }
        wide.append(&mut single);
        tests.extend(wide.into_iter().map(|it| format!("{SERVER_PORT} {}", span(it.start(), it.end()))));
        tests
    }

    /// The set of this node's pods that have a port of one of these names, each with its number.
    fn own_ports(&mut self, family: Family, protocol: Protocol, names: &BTreeSet<&String>) -> String {
        let set = self.name("own", (family, protocol, names));
        if !self.ruleset.sets.contains_key(&set) {
            let elements = self.ruleset.set(set.clone(), Kind::Endpoints(family));
            for sandbox in self.state.sandboxes.values() {
                let Some((pod, address)) = self.state.pod_of(sandbox).zip(sandbox.address(family)) else {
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

    fn peer_address(&self, family: Family) -> String {
        address_of(self.direction == Direction::Ingress, family)
    }

    fn own_address(&self, family: Family) -> String {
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
        let name = format!("{role}{}_{:x}", Spelling::of(family).version, group.0);
        if !self.ruleset.sets.contains_key(&name) {
            let members = self.state.view.groups.get(&group).into_iter().flatten();
            let members = members.filter(|member| Family::of(member.address) == family);
            self.ruleset.set(name.clone(), kind).extend(members.filter_map(element));
        }
        name
    }

    /// To a chain that is named after its rules, and so shared by all who have the same.
    fn jump(&mut self, role: &str, rules: Vec<String>) -> String {
        let chain = self.name(role, &rules);
        let jump = format!("jump {chain}");
        self.ruleset.chains.insert(chain, Chain { hook: None, rules });
        jump
    }

    fn name(&self, role: &str, content: impl Hash) -> String {
        format!("{role}_{:016x}", self.hasher.hash_one(content))
    }
}

const SERVER_PORT: &str = "ct reply proto-src";

fn address_of(client: bool, family: Family) -> String {
    format!("ct {} {} saddr", if client { "original" } else { "reply" }, Spelling::of(family).header)
}

/// nft knows the type of conntrack's port only after a family and a protocol.
fn speaks(family: Family, protocol: Protocol) -> String {
    format!("meta nfproto ipv{} ct protocol {}", Spelling::of(family).version, protocol_label(protocol))
}

fn span<T: PartialEq + std::fmt::Display>(first: T, last: T) -> String {
    if first == last { first.to_string() } else { format!("{first}-{last}") }
}

/// What a rule's blocks hold together. One block's exception does not cancel another block.
fn allowed_addresses(peers: &[Peer], family: Family) -> RangeInclusiveSet<u128> {
    let numbers = |range: &IpNet| match (range, family) {
        (IpNet::V4(it), Family::V4) => Some(it.network().to_bits().into()..=it.broadcast().to_bits().into()),
        (IpNet::V6(it), Family::V6) => Some(it.network().to_bits()..=it.broadcast().to_bits()),
        _ => None,
    };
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
