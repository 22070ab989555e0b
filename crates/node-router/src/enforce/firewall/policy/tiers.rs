//! A tier of ClusterNetworkPolicy as one flat chain, since `return`, which is its Pass, leaves only one.
//!
//! Pods share the chain, but each has a denial of its own. So a Deny marks the packet's priority, and returns too.

use hostlane_model::address::Family;
use hostlane_model::policy::{self, Action, Peer, Port};
use hostlane_model::sandbox::SandboxId;
use netlink_packet_netfilter::nftables::{MetaKey, Verdict};

use super::matches::{FEW, allowed_addresses, within};
use super::{Compiler, Governing};
use crate::enforce::firewall::base::{NEW, in_state, judged, rule};
use crate::enforce::firewall::ruleset::{Chain, Kind, set_name};
use crate::netlink::rule::{Field, Rule};

const DENIED: [u8; 4] = 0x686c_00de_u32.to_ne_bytes();

impl<'a> Compiler<'a> {
    /// The rules of a pod's chain that judge by these policies. What they pass, or do not match, goes on.
    pub(super) fn tier(&mut self, pod: SandboxId, policies: &[Governing<'a>]) -> Vec<Rule> {
        if policies.is_empty() {
            return Vec::new();
        }
        let names = Vec::from_iter(policies.iter().map(|(_, name, _)| name));
        let chain = self.name("tier", (names, self.direction, self.is_tracked));
        if !self.ruleset.chains.contains_key(&chain) {
            let rules = policies.iter().flat_map(|(.., rules)| *rules).flat_map(|it| self.flat(it)).collect();
            self.ruleset.chains.insert(chain.clone(), Chain { hook: None, rules });
            self.ruleset.has_tiers = true;
        }
        // A reset passes a denial, and needs its priority back to pass the failsafe.
        let denial = [judged()].into_iter().chain(self.denial(pod, "deny_silently")).collect();
        vec![rule().jump(&chain), rule().is(Field::Priority, DENIED).then(&self.jump("denied", denial))]
    }

    /// Each test of its ports with each test of its peers. The API allows 25 of either.
    fn flat(&mut self, policy::Rule { action, peers, ports, .. }: &policy::Rule) -> Vec<Rule> {
        // Without conntrack a named port cannot be told, and so fails closed.
        let is_blind = !self.is_tracked
            && *action != Action::Accept
            && ports.iter().any(|port| matches!(port, Port::Resolved(..)));
        let verdict = match action {
            Action::Accept => rule().accept(),
            Action::Pass if !is_blind => rule().verdict(Verdict::Return, None),
            _ => rule().set_meta(MetaKey::Priority, &DENIED).verdict(Verdict::Return, None),
        };
        let mut rules = Vec::new();
        for &family in self.families {
            let ports = if is_blind || ports.contains(&Port::Any) {
                vec![rule()]
            } else {
                self.ports(ports, &[family])
            };
            for peer in self.peer_tests(peers, family, ports.len()) {
                rules.extend(ports.iter().map(|port| port.clone().then(&peer).then(&verdict)));
            }
        }
        rules
    }

    /// Tests of which any one matches the peer. Each will be made so many `times`.
    fn peer_tests(&mut self, peers: &[Peer], family: Family, times: usize) -> Vec<Rule> {
        let (address, of_family) = (self.peer_address(family), self.of_family(family));
        let mut tests = Vec::new();
        for peer in peers {
            tests.push(match *peer {
                Peer::Any => rule(),
                Peer::Pods(group) => of_family.clone().in_set(&[address], &self.addresses(group, family)),
                Peer::Unknown(known) => {
                    let is_new = if self.is_tracked { in_state(NEW) } else { of_family.clone() };
                    let is_pod = is_new.in_set(&[address], &set_name("pod_ranges", family));
                    is_pod.not_in_set(address, &self.addresses(known, family))
                }
                Peer::Block { .. } => continue,
            });
        }
        let (blocks, kind) = (allowed_addresses(peers, family), Kind::AddressRanges(family));
        match blocks.len() > 1 && blocks.len() * times > FEW {
            true => tests.push(of_family.in_set(&[address], &self.ranges(kind, blocks))),
            false => tests.extend(blocks.iter().map(|it| of_family.clone().then(&within(address, kind, it)))),
        }
        tests
    }
}
