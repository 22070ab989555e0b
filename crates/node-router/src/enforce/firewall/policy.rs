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
//! A node-local DNS cache has its packets skip conntrack, so egress has a second set of rules, which read the packet.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use hostlane_model::address::{Family, PodIp};
use hostlane_model::policy::{self, Direction, GroupId, Member, Peer, Port, Protocol};
use hostlane_model::sandbox::Sandbox;
use netlink_packet_netfilter::nftables::Verdict;
use rangemap::RangeInclusiveSet;

use super::base::{ESTABLISHED, NEW, TCP, UDP, UNTRACKED, in_state, rule, tcp_reset};
use super::ruleset::{Chain, Element, Kind, Ruleset, numbers, pod_chain, set_name};
use crate::enforce::denials;
use crate::netlink::rule::{Field, Rule, link, octets};
use crate::snapshot::Snapshot;

/// More ranges of ports or addresses than this go into a set. Each set makes the next one dearer to create.
const FEW: usize = 16;

type Ranges = RangeInclusiveSet<u128>;

pub fn add(ruleset: &mut Ruleset, hasher: &RandomState, snapshot: &Snapshot) {
    let families = snapshot.sandboxes.values().flat_map(|sandbox| &sandbox.addresses).map(|own| own.family());
    let families = &Vec::from_iter(families.collect::<BTreeSet<_>>());
    for direction in [Direction::Ingress, Direction::Egress] {
        let mut compiler = Compiler {
            ruleset,
            hasher,
            snapshot,
            families,
            direction,
            is_tracked: true,
            policies: HashMap::new(),
        };
        let verdicts: Vec<_> = snapshot.sandboxes.values().map(|sandbox| compiler.pod(sandbox)).collect();
        ruleset.set(direction.label().into(), Kind::Verdicts).extend(verdicts);
    }
}

struct Compiler<'a> {
    ruleset: &'a mut Ruleset,
    hasher: &'a RandomState,
    snapshot: &'a Snapshot,
    /// Those that the node's pods have.
    families: &'a [Family],
    direction: Direction,
    /// Which of the two sets of rules is being compiled.
    is_tracked: bool,
    /// The jump to each policy that has been compiled.
    policies: HashMap<(&'a str, bool), Option<Rule>>,
}

impl<'a> Compiler<'a> {
    fn pod(&mut self, sandbox: &Sandbox) -> Element {
        let (id, snapshot, direction) = (sandbox.id(), self.snapshot, self.direction);
        let pod = snapshot.pod_of(sandbox);
        let policies: Vec<_> =
            pod.into_iter().flat_map(|pod| policy::isolating(&snapshot.view, pod, direction)).collect();
        let departed = sandbox.pod.is_some() && pod.is_none();
        if policies.is_empty() && !departed {
            return Element::Open(id);
        }
        let mut jumps = |is_tracked| {
            self.is_tracked = is_tracked;
            Vec::from_iter(policies.iter().filter_map(|(name, allowed)| self.policy(name, allowed)))
        };
        let untracked = if direction == Direction::Egress { jumps(false) } else { Vec::new() };
        let mut rules = jumps(true);
        if !untracked.is_empty() {
            rules.push(in_state(UNTRACKED).then(&self.jump("untracked", untracked)));
        }
        // Through a Service, a pod may be its own peer.
        let from_itself = |own: &PodIp| rule().is(self.peer_address(own.family()), octets(own.0)).accept();
        rules.extend(sandbox.addresses.iter().map(from_itself));
        rules.extend([
            denials::log(in_state(NEW), direction, id),
            // A destroyed socket's own reset is ignored if data was lost before it. This one is in sequence.
            in_state(ESTABLISHED).is(Field::OutLink, link(&id.link())).then(&tcp_reset(false)).reset(),
            rule().goto("deny"),
        ]);
        self.ruleset.chains.insert(pod_chain(id, direction), Chain { hook: None, rules });
        Element::Isolated(id, direction)
    }

    /// The chain is named after the policy, so that an edit leaves the chains of its pods alone.
    fn policy(&mut self, name: &'a str, allowed: &[policy::Rule]) -> Option<Rule> {
        let key = (name, self.is_tracked);
        if let Some(jump) = self.policies.get(&key) {
            return jump.clone();
        }
        // Pods are always tracked, and only they have named ports.
        let is_tracked = self.is_tracked;
        let applies =
            |rule: &&policy::Rule| is_tracked || rule.peers.iter().any(|it| !matches!(it, Peer::Pods(_)));
        let allowed = Vec::from_iter(allowed.iter().filter(applies));
        let jump = (!allowed.is_empty()).then(|| {
            let rules = allowed.into_iter().flat_map(|rule| self.rule(rule)).collect();
            let chain = self.name("policy", (key, self.direction));
            self.ruleset.chains.insert(chain.clone(), Chain { hook: None, rules });
            rule().jump(&chain)
        });
        self.policies.insert(key, jump.clone());
        jump
    }

    fn rule(&mut self, policy::Rule { peers, ports }: &policy::Rule) -> Vec<Rule> {
        let verdict = if ports.contains(&Port::Any) {
            rule().accept()
        } else {
            let accepts = self.ports(ports).into_iter().map(Rule::accept).collect();
            self.jump("ports", accepts)
        };
        if peers.contains(&Peer::Any) {
            return vec![verdict];
        }
        let mut rules = Vec::new();
        for &family in self.families {
            for peer in peers {
                let (Peer::Pods(group), true) = (peer, self.is_tracked) else { continue };
                let element =
                    |member: &Member| (member.port == 0).then_some(Element::Address(member.address));
                let set = self.group("pods", *group, Kind::Addresses(family), family, element);
                rules.push(rule().in_set(&[self.peer_address(family)], &set).then(&verdict));
            }
            rules.extend(self.blocks(allowed_addresses(peers, family), family, &verdict));
        }
        rules
    }

    /// For a few blocks, matches them all as one range, and turns back from each gap between them.
    fn blocks(&mut self, allowed: Ranges, family: Family, verdict: &Rule) -> Option<Rule> {
        let (address, kind) = (self.peer_address(family), Kind::AddressRanges(family));
        // Conntrack's addresses know their own family, and a packet's do not.
        let of_family = if self.is_tracked { rule() } else { rule().ip(family) };
        let within = |range: &RangeInclusive<u128>| of_family.clone().then(&within(address, kind, range));
        if allowed.len() > FEW {
            return Some(of_family.in_set(&[address], &self.ranges(kind, allowed)).then(verdict));
        }
        let whole = *allowed.first()?.start()..=*allowed.last()?.end();
        let gaps = allowed.gaps(&whole).map(|gap| within(&gap).verdict(Verdict::Return, None));
        let rules: Vec<_> = gaps.chain([verdict.clone()]).collect();
        let verdict = if rules.len() == 1 { verdict } else { &self.jump("blocks", rules) };
        Some(within(&whole).then(verdict))
    }

    /// Tests of which any one matches the protocol and port.
    fn ports(&mut self, ports: &[Port]) -> Vec<Rule> {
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
                    for &family in self.families {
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
            for &family in self.families {
                let speaks = match self.is_tracked {
                    true => speaks(family, protocol),
                    false => rule().ip(family).is(Field::Transport, [number_of(protocol)]),
                };
                tests.extend(ports.iter().map(|port| speaks.clone().then(port)));
            }
        }
        for (protocol, names) in named {
            for &family in self.families {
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
            let elements = single.iter().map(|it| Element::Port(number_of(protocol), *it.start() as u16));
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
    fn ranges(&mut self, kind: Kind, ranges: Ranges) -> String {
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

    fn peer_address(&self, family: Family) -> Field {
        if self.is_tracked {
            address_of(self.direction == Direction::Ingress, family)
        } else {
            Field::Destination(family)
        }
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

    /// To a chain that is named after its rules, and so shared by all who have the same.
    fn jump(&mut self, role: &str, rules: Vec<Rule>) -> Rule {
        let chain = self.name(role, &rules);
        let jump = rule().jump(&chain);
        self.ruleset.chains.insert(chain, Chain { hook: None, rules });
        jump
    }

    fn name(&self, role: &str, content: impl Hash) -> String {
        format!("{role}_{:016x}", self.hasher.hash_one(content))
    }
}

fn address_of(client: bool, family: Family) -> Field {
    if client { Field::Client(family) } else { Field::Server(family) }
}

/// `nft` reads conntrack's port only after a family and a protocol, and leaves one test of the family out when
/// it lists a rule. With two, a saved ruleset can be loaded again.
fn speaks(family: Family, protocol: Protocol) -> Rule {
    rule().ip(family).ip(family).is(Field::Protocol, [number_of(protocol)])
}

fn number_of(protocol: Protocol) -> u8 {
    match protocol {
        Protocol::Tcp => TCP,
        Protocol::Udp => UDP,
        Protocol::Sctp => libc::IPPROTO_SCTP as u8,
    }
}

fn within(field: Field, kind: Kind, range: &RangeInclusive<u128>) -> Rule {
    rule()
        .within(field, [range.start(), range.end()].map(|it| it.to_be_bytes()[16 - kind.key().1..].to_vec()))
}

/// What a rule's blocks hold together. One block's exception does not cancel another block.
fn allowed_addresses(peers: &[Peer], family: Family) -> Ranges {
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
