//! NetworkPolicy as chains, rule for rule as the engine judges it.
//!
//! A pod's chain jumps to each policy that isolates it; a policy's chain matches peers and jumps to
//! their ports; a port that matches accepts. Policy and port chains are named after their content, so
//! pods share them and a change of membership touches set elements only.
//!
//! Rules read conntrack's tuples, not the packet: the client is the original source, and the server is
//! the reply's source. That gives replies and related ICMP the verdict of their connection, after DNAT.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;

use hostlane_model::address::Family;
use hostlane_model::policy::{self, Direction, GroupId, Member, NamedPorts, Peer, Port, Protocol, Rule};
use hostlane_model::sandbox::Sandbox;
use ipnet::IpNet;

use super::ruleset::{Chain, Element, FAMILIES, Kind, Ruleset, Spelling, pod_chain};
use crate::audit::{direction_label, protocol_label};
use crate::overlay::denials::log_statement;
use crate::state::State;

pub fn add(ruleset: &mut Ruleset, hasher: &RandomState, state: &State) {
    for direction in [Direction::Ingress, Direction::Egress] {
        let mut compiler = Compiler { ruleset, hasher, state, direction, policies: HashMap::new() };
        let verdicts: Vec<_> = state.sandboxes.values().map(|sandbox| compiler.pod(sandbox)).collect();
        ruleset.set(direction_label(direction).into(), Kind::Verdicts).extend(verdicts);
    }
}

struct Compiler<'a> {
    ruleset: &'a mut Ruleset,
    hasher: &'a RandomState,
    state: &'a State,
    direction: Direction,
    /// The chain of each policy that has been compiled, for pods with these named ports.
    policies: HashMap<(&'a str, &'a NamedPorts), String>,
}

impl<'a> Compiler<'a> {
    fn pod(&mut self, sandbox: &Sandbox) -> Element {
        let (id, state, direction) = (sandbox.id(), self.state, self.direction);
        let mut rules = Vec::new();
        if let Some(pod) = state.pod_of(sandbox) {
            for (name, allowed) in policy::isolating(&state.view, pod, direction) {
                rules.push(format!("jump {}", self.policy(name, allowed, &pod.ports)));
            }
        }
        let departed = sandbox.pod.is_some() && state.pod_of(sandbox).is_none();
        if rules.is_empty() && !departed {
            return Element::Open(id);
        }
        // Through a Service, a pod may be its own peer.
        rules.extend(
            sandbox.addresses.iter().map(|own| format!("{} {own} accept", self.peer_address(own.family()))),
        );
        rules.extend([format!("ct state new {}", log_statement(direction, id)), "goto deny".into()]);
        self.ruleset.chains.insert(pod_chain(id, direction), Chain { hook: None, rules });
        Element::Isolated(id, direction)
    }

    fn policy(&mut self, name: &'a str, allowed: &[Rule], own_ports: &'a NamedPorts) -> String {
        if let Some(chain) = self.policies.get(&(name, own_ports)) {
            return chain.clone();
        }
        let mut rules = Vec::new();
        for Rule { peers, ports } in allowed {
            let verdict = if ports.contains(&Port::Any) {
                "accept".into()
            } else {
                let accepts = ports
                    .iter()
                    .flat_map(|port| self.port(port, own_ports))
                    .map(|test| format!("{test} accept"))
                    .collect();
                format!("jump {}", self.chain("ports", accepts))
            };
            rules.extend(
                peers.iter().flat_map(|peer| self.peer(peer)).map(|test| format!("{test} {verdict}")),
            );
        }
        let chain = self.chain("policy", rules);
        self.policies.insert((name, own_ports), chain.clone());
        chain
    }

    /// Tests of which any one matches the peer.
    fn peer(&mut self, peer: &Peer) -> Vec<String> {
        match peer {
            Peer::Any => vec![String::new()],
            Peer::Pods(group) => {
                let test = |&Spelling { family, .. }| {
                    let element =
                        |member: &Member| (member.port == 0).then_some(Element::Address(member.address));
                    let set = self.group("pods", *group, Kind::Addresses(family), family, element);
                    format!("{} @{set}", self.peer_address(family))
                };
                FAMILIES.iter().map(test).collect()
            }
            Peer::Block { cidr, except } => {
                let family = Family::of(cidr.addr());
                let address = self.peer_address(family);
                let holes = except
                    .iter()
                    .filter(|hole| Family::of(hole.addr()) == family)
                    .map(IpNet::trunc)
                    .collect();
                let holes: Vec<_> = IpNet::aggregate(&holes).iter().map(IpNet::to_string).collect();
                let outside = if holes.is_empty() {
                    String::new()
                } else {
                    format!(" {address} != {{ {} }}", holes.join(", "))
                };
                vec![format!("{address} {}{outside}", cidr.trunc())]
            }
        }
    }

    /// Tests of which any one matches the protocol and port.
    fn port(&mut self, port: &Port, own_ports: &NamedPorts) -> Vec<String> {
        let mut tests = Vec::new();
        for &Spelling { family, version, .. } in &FAMILIES {
            // nft knows the type of conntrack's port only after a family and a protocol.
            let speaks = |protocol: &Protocol| {
                format!("meta nfproto ipv{version} ct protocol {}", protocol_label(*protocol))
            };
            let within = |protocol, first: u16, last: u16| {
                let ports = if first == last { first.to_string() } else { format!("{first}-{last}") };
                format!("{} ct reply proto-src {ports}", speaks(protocol))
            };
            match port {
                Port::Any => tests.push(String::new()),
                Port::Range(_, ports) if ports.is_empty() => {}
                Port::Range(protocol, ports) => tests.push(within(protocol, *ports.start(), *ports.end())),
                Port::Named(protocol, name) => {
                    let numbers =
                        own_ports.get(name).into_iter().flatten().filter(|(own, _)| own == protocol);
                    tests.extend(numbers.map(|&(_, number)| within(protocol, number, number)));
                }
                Port::Resolved(protocol, group) => {
                    let element = |member: &Member| {
                        Some(Element::Endpoint(SocketAddr::new(member.address, member.port)))
                    };
                    let set = self.group("named", *group, Kind::Endpoints(family), family, element);
                    tests.push(format!(
                        "{} {} . ct reply proto-src @{set}",
                        speaks(protocol),
                        self.peer_address(family)
                    ));
                }
            }
        }
        tests
    }

    fn peer_address(&self, family: Family) -> String {
        let tuple = if self.direction == Direction::Ingress { "original" } else { "reply" };
        format!("ct {tuple} {} saddr", Spelling::of(family).header)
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

    fn chain(&mut self, role: &str, rules: Vec<String>) -> String {
        let name = format!("{role}_{:016x}", self.hasher.hash_one(&rules));
        self.ruleset.chains.insert(name.clone(), Chain { hook: None, rules });
        name
    }
}
