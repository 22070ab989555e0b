//! Policy as chains, rule for rule as the engine judges it.
//!
//! A pod's chain jumps to its Admin tier, and then to each NetworkPolicy that isolates it or else to its Baseline tier.
//! A NetworkPolicy's chain matches peers and jumps to their ports; a port that matches accepts.
//! Pods share a policy's chains, and a change of membership
//! touches set elements only.
//!
//! The kernel follows every jump each time that it checks the table. So a rule jumps to its ports only a
//! few times, however many peers it has.
//!
//! Rules read conntrack's tuples, not the packet: the client is the original source, and the server is
//! the reply's source. That gives replies and related ICMP the verdict of their connection, after DNAT.
//! A node-local DNS cache has its packets skip conntrack, so egress has a second set of rules, which read the packet.

mod matches;
mod tiers;

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, Hash, RandomState};
use std::ops::RangeInclusive;

use hostlane_model::address::{Family, PodIp};
use hostlane_model::policy::{self, Direction, Peer, Port, Tier};
use hostlane_model::sandbox::{Sandbox, SandboxId};
use netlink_packet_netfilter::nftables::Verdict;

use self::matches::{FEW, Ranges, allowed_addresses, within};
use super::base::{ESTABLISHED, NEW, UNTRACKED, in_state, rule, tcp_reset};
use super::ruleset::{Chain, Element, Kind, Ruleset, pod_chain};
use crate::enforce::denials;
use crate::netlink::rule::{Field, Rule, link, octets};
use crate::snapshot::Snapshot;

/// A policy that has a say on a pod, with its name and its rules for one direction.
type Governing<'a> = (Tier, &'a str, &'a [policy::Rule]);

pub fn add(ruleset: &mut Ruleset, hasher: &RandomState, snapshot: &Snapshot) {
    let families = snapshot.sandboxes.values().flat_map(|sandbox| &sandbox.addresses).map(|own| own.family());
    let families = &Vec::from_iter(families.collect::<BTreeSet<_>>());
    for direction in Direction::BOTH {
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
        let policies = pod.into_iter().flat_map(|pod| policy::governing(&snapshot.view, pod, direction));
        let mut policies = Vec::from_iter(policies);
        policies.sort_by_key(|(tier, name, _)| (*tier, *name));
        if sandbox.pod.is_some() && pod.is_none() {
            // It has left the cluster.
            policies.push((Tier::NetworkPolicy, "", &[]));
        }
        if policies.is_empty() {
            return Element::Open(id);
        }
        let mut rules = Vec::new();
        if direction == Direction::Egress {
            let untracked = self.steps(sandbox, &policies, false);
            rules.push(in_state(UNTRACKED).then(&self.jump("untracked", untracked)));
        } else if policies.iter().any(|(tier, ..)| *tier != Tier::NetworkPolicy) {
            // No Deny could match them.
            rules.push(in_state(UNTRACKED).discard());
        }
        rules.extend(self.steps(sandbox, &policies, true));
        self.ruleset.chains.insert(pod_chain(id, direction), Chain { hook: None, rules });
        Element::Isolated(id, direction)
    }

    /// They end in a verdict. `policies` are in order.
    fn steps(&mut self, sandbox: &Sandbox, policies: &[Governing<'a>], is_tracked: bool) -> Vec<Rule> {
        self.is_tracked = is_tracked;
        let (admin, rest) = policies.split_at(policies.partition_point(|it| it.0 < Tier::NetworkPolicy));
        let (isolating, baseline) = rest.split_at(rest.partition_point(|it| it.0 == Tier::NetworkPolicy));
        let mut rules = self.tier(sandbox.id(), admin);
        if isolating.is_empty() {
            rules.extend(self.tier(sandbox.id(), baseline));
            rules.push(rule().accept());
            return rules;
        }
        rules.extend(isolating.iter().filter_map(|(_, name, allowed)| self.policy(name, allowed)));
        // Through a Service, a pod may be its own peer.
        let from_itself = |own: &PodIp| rule().is(self.peer_address(own.family()), octets(own.0)).accept();
        rules.extend(sandbox.addresses.iter().filter(|_| is_tracked).map(from_itself));
        rules.extend(self.denial(sandbox.id(), "deny"));
        rules
    }

    fn denial(&self, pod: SandboxId, last: &str) -> Vec<Rule> {
        let tracked = [
            denials::log(in_state(NEW), self.direction, pod),
            // A destroyed socket's own reset is ignored if data was lost before it. This one is in sequence.
            in_state(ESTABLISHED).is(Field::OutLink, link(&pod.link())).then(&tcp_reset(false)).reset(),
        ];
        tracked.into_iter().filter(|_| self.is_tracked).chain([rule().goto(last)]).collect()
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

    fn rule(&mut self, policy::Rule { peers, ports, .. }: &policy::Rule) -> Vec<Rule> {
        let verdict = if ports.contains(&Port::Any) {
            rule().accept()
        } else {
            let accepts = self.ports(ports, self.families).into_iter().map(Rule::accept).collect();
            self.jump("ports", accepts)
        };
        if peers.contains(&Peer::Any) {
            return vec![verdict];
        }
        let mut rules = Vec::new();
        for &family in self.families {
            for peer in peers {
                let (Peer::Pods(group), true) = (peer, self.is_tracked) else { continue };
                let set = self.addresses(*group, family);
                rules.push(rule().in_set(&[self.peer_address(family)], &set).then(&verdict));
            }
            rules.extend(self.blocks(allowed_addresses(peers, family), family, &verdict));
        }
        rules
    }

    /// For a few blocks, matches them all as one range, and turns back from each gap between them.
    fn blocks(&mut self, allowed: Ranges, family: Family, verdict: &Rule) -> Option<Rule> {
        let (address, kind) = (self.peer_address(family), Kind::AddressRanges(family));
        let of_family = self.of_family(family);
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
