//! The firewall against the policy engine, and what becomes of connections when policy changes.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, UdpSocket};

use hostlane_model::address::Family;
use hostlane_model::policy::{
    Action, Attempt, Direction, GroupId, Member, NamedPorts, Peer, Policy, Port, Protocol, Rule, Tier,
};
use hostlane_router::snapshot::Snapshot;
use ipnet::IpNet;
use proptest::collection::{btree_map, hash_set, vec};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::{RngSeed, TestRunner};

use crate::cluster::{Cluster, FAMILIES, OUTSIDE, Pod, underlay};
use crate::namespace::{Namespace, TIMEOUT, eventually};
use crate::overlay::two_pods;
use crate::probe::{Probe, Servers};
use crate::shortcut::LAPSE;

const PROTOCOLS: [Protocol; 3] = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp];
const PORTS: [u16; 3] = [80, 81, 90];
/// Three of either kind, and one that is never defined. None may reach the firewall as text.
const POLICIES: [&str; 7] = ["a/b", "a/\"; flush ruleset", "c/$v\n", "one", "two", "3", "gone/gone"];

#[derive(Debug)]
struct Scenario {
    policies: Vec<Policy>,
    /// Two groups of pods, then two that resolve a named port.
    groups: Vec<Vec<Member>>,
    /// `None` for a pod that has left the cluster.
    pods: Vec<Option<(Vec<&'static str>, NamedPorts)>>,
}

fn scenario(addresses: Vec<IpAddr>) -> impl Strategy<Value = Scenario> {
    let (protocol, port, name) = (|| select(&PROTOCOLS[..]), || select(&PORTS[..]), || "http|dns");
    let around = |spans: &'static [u8]| {
        (select(addresses.clone()), select(spans)).prop_map(|(address, quarter)| {
            IpNet::new(address, IpNet::from(address).prefix_len() / 4 * quarter).unwrap()
        })
    };
    let peer = prop_oneof![
        Just(Peer::Any),
        (0..2u64).prop_map(|group| Peer::Pods(GroupId(group))),
        (around(&[0, 1, 2, 3, 4]), vec(around(&[3, 4]), 0..3))
            .prop_map(|(cidr, except)| Peer::Block { cidr, except }),
    ];
    let ports = prop_oneof![
        Just(Port::Any),
        protocol().prop_map(|protocol| Port::Range(protocol, 0..=u16::MAX)),
        (protocol(), port(), 0..11u16)
            .prop_map(|(protocol, first, more)| Port::Range(protocol, first..=first + more)),
        (protocol(), name()).prop_map(|(protocol, name)| Port::Named(protocol, name)),
        (protocol(), 2..5u64).prop_map(|(protocol, group)| Port::Resolved(protocol, GroupId(group))),
    ];
    // Enough single ports, or ranges, to make a set of them.
    let crowd = (protocol(), subsequence(&PORTS[..], 0..3), 0..2u16).prop_map(|(protocol, ports, more)| {
        let all = ports.into_iter().chain((100..160).step_by(3));
        all.map(|port| Port::Range(protocol, port..=port + more)).collect()
    });
    // And enough blocks, with the lowest and the highest address among them.
    let far = (0..20).flat_map(|it| [format!("198.51.{it}.1/32"), format!("2001:db8:{it}::1/128")]);
    let far = far.chain(["0.0.0.0/8", "255.0.0.0/8", "::/8", "ff00::/8"].map(Into::into));
    let far: Vec<_> =
        far.map(|cidr| Peer::Block { cidr: cidr.parse().unwrap(), except: Vec::new() }).collect();
    let peers = (vec(peer, 0..4), any::<bool>())
        .prop_map(move |(near, many)| [&near[..], &far[..far.len() * usize::from(many)]].concat());
    let rule = (peers, prop_oneof![6 => vec(ports, 0..4), 1 => crowd])
        .prop_map(|(peers, ports)| Rule::accept(peers, ports))
        .boxed();
    let rules = || option::weighted(0.6, vec(rule.clone(), 0..4));
    let policy =
        (rules(), rules()).prop_map(|(ingress, egress)| Policy { ingress, egress, ..Policy::default() });
    let tiered = (rule.clone(), select(&[Action::Accept, Action::Deny, Action::Pass][..]));
    let tiered = prop_oneof![
        9 => tiered.prop_map(|(rule, action)| Rule { action, ..rule }),
        1 => Just(Rule { peers: vec![Peer::Unknown(GroupId(1))], ..Rule::deny_all(String::new()) }),
    ];
    let tier = prop_oneof![(0..2u16).prop_map(Tier::Admin), (0..2u16).prop_map(Tier::Baseline)];
    let tiered = || option::weighted(0.8, vec(tiered.clone(), 1..6));
    let cluster_policy =
        (tier, tiered(), tiered()).prop_map(|(tier, ingress, egress)| Policy { tier, ingress, egress });
    let policies = (vec(policy, 3), vec(cluster_policy, 3)).prop_map(|(own, tiered)| [own, tiered].concat());
    let group = |ports: &'static [u16]| {
        let member =
            (select(addresses.clone()), select(ports)).prop_map(|(address, port)| Member { address, port });
        hash_set(member, 0..8 * ports.len()).prop_map(Vec::from_iter)
    };
    let selected = (subsequence(&POLICIES[..3], 0..3), subsequence(&POLICIES[3..6], 0..=3));
    let selected = selected.prop_map(|(own, tiered)| [own, tiered].concat());
    let selected = prop_oneof![9 => selected, 1 => subsequence(&POLICIES[..], 3)];
    let pod = option::weighted(0.95, (selected, btree_map(name(), vec((protocol(), port()), 1..4), 0..3)));
    (policies, vec![group(&[0]), group(&[0]), group(&PORTS), group(&PORTS)], vec(pod, 4))
        .prop_map(|(policies, groups, pods)| Scenario { policies, groups, pods })
}

impl Scenario {
    fn apply(&self, state: &mut Snapshot, pods: &[Pod]) {
        let view = &mut state.view;
        *view.policies =
            POLICIES.map(Into::into).into_iter().zip(self.policies.iter().cloned().map(Into::into)).collect();
        *view.groups = (0..)
            .map(GroupId)
            .zip(self.groups.iter().map(|members| members.iter().copied().collect()))
            .collect();
        view.pods.clear();
        for (pod, spec) in pods.iter().zip(&self.pods) {
            if let Some((policies, ports)) = spec {
                let local = view.pods.entry(pod.name.clone()).or_default();
                (local.policies, local.ports) =
                    (policies.iter().map(|name| (*name).into()).collect(), ports.clone());
            }
        }
    }
}

/// What the engine says on every node that has a pod at either end.
fn engine_allows(cluster: &Cluster, client: IpAddr, server: SocketAddr, protocol: Option<Protocol>) -> bool {
    let sides = [(Direction::Egress, client, server.ip()), (Direction::Ingress, server.ip(), client)];
    cluster.nodes.iter().all(|node| {
        let state = node.state.read();
        sides.iter().all(|&(direction, own, peer)| {
            let attempt = Attempt { direction, peer, protocol, port: server.port() };
            state.sandbox_at(own).is_none_or(|sandbox| state.judge(sandbox, attempt).allows())
        })
    })
}

#[test]
fn the_firewall_passes_exactly_what_the_engine_allows() {
    let cluster = Cluster::new(2);
    let pods: Vec<_> = (0..4).map(|index| cluster.nodes[index / 2].pod(&format!("p{index}"))).collect();
    let mut hosts: Vec<(&Namespace, [IpAddr; 2])> =
        pods.iter().map(|pod| (&pod.host, FAMILIES.map(|family| pod.address(family)))).collect();
    for (host, index) in [(&*cluster.outside, OUTSIDE), (&cluster.nodes[0].host, 0)] {
        hosts.push((host, FAMILIES.map(|family| underlay(index, family))));
    }
    let mut servers = Servers::default();
    hosts.iter().for_each(|(host, addresses)| servers.add(host, addresses, &PORTS));
    let kinds: Vec<_> = PROTOCOLS
        .iter()
        .flat_map(|protocol| PORTS.map(|port| (Some(*protocol), port)))
        .chain([(None, 0)])
        .collect();

    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(3),
        cases: 60,
        max_shrink_iters: 0,
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let verdicts = std::cell::RefCell::new([0, 0]);
    // Each scenario is an update of the one before, so this tests the differences between rulesets too.
    let outcome =
        TestRunner::new(config).run(&scenario(hosts.iter().flat_map(|host| host.1).collect()), |scenario| {
            cluster.change(|state| scenario.apply(state, &pods));
            // A probe that drew an earlier one's port would count as an open flow, which some rules spare.
            cluster.nodes.iter().for_each(|node| drop(node.host.sh("conntrack --flush")));
            // People save and restore their rules, so `nft` must be able to read what it lists.
            cluster.nodes[0].host.sh("nft list ruleset | unshare --net nft -f -");
            let mut probes = Vec::new();
            for &(from, sources) in &hosts[..5] {
                let others = hosts.iter().filter(|(_, addresses)| *addresses != sources);
                for (source, address) in others.flat_map(|(_, addresses)| sources.into_iter().zip(*addresses))
                {
                    probes.extend(kinds.iter().map(|&(protocol, port)| {
                        let to = SocketAddr::new(address, port);
                        Probe {
                            from,
                            source: Some(source),
                            to,
                            protocol,
                            passes: engine_allows(&cluster, source, to, protocol),
                        }
                    }));
                }
            }
            probes.iter().for_each(|probe| verdicts.borrow_mut()[usize::from(probe.passes)] += 1);
            prop_assert_eq!(servers.surprises(&probes), Vec::<String>::new());
            Ok(())
        });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    assert!(verdicts.take().iter().all(|count| *count > 5000), "the scenarios are one-sided");
    // A table that had to be replaced would have a later handle.
    assert!(cluster.nodes[0].host.sh("nft -a list table inet hostlane | head -1").ends_with("handle 2"));
}

/// Isolates `pod` in one direction, but for `rules`.
pub fn isolate(cluster: &Cluster, pod: &Pod, direction: Direction, rules: Vec<Rule>) {
    govern(cluster, pod, Tier::NetworkPolicy, direction, rules);
}

pub fn govern(cluster: &Cluster, pod: &Pod, tier: Tier, direction: Direction, rules: Vec<Rule>) {
    let only = |side| (direction == side).then(|| rules.clone());
    let name = match tier {
        Tier::NetworkPolicy => format!("{}/{direction:?}", pod.name),
        _ => format!("{}-{tier:?}-{direction:?}", pod.name),
    };
    cluster.change(|state| {
        let policy = Policy { tier, ingress: only(Direction::Ingress), egress: only(Direction::Egress) };
        state.view.policies.insert((*name).into(), policy.into());
        state.view.pods.entry(pod.name.clone()).and_modify(|pod| pod.policies.push((*name).into()));
    });
}

pub fn allow(peer: Peer, protocol: Protocol, port: u16) -> Rule {
    Rule::accept(vec![peer], vec![Port::Range(protocol, port..=port)])
}

fn wait_for_metric(cluster: &Cluster, node: usize, line: &str) {
    eventually(line, || cluster.nodes[node].router.as_ref().unwrap().metrics().contains(line));
}

/// The destroyed socket's own reset is then out of sequence, and the other end ignores it.
#[test]
fn a_connection_that_has_lost_data_to_the_new_rules_is_reset_at_the_other_end_too() {
    for (direction, node) in [(Direction::Egress, 0), (Direction::Ingress, 1)] {
        let cluster = Cluster::new(2);
        let pods = two_pods(&cluster);
        let listener = pods[1].host.listen(80);
        let client = pods[0].host.connect((pods[1].address(Family::V4), 80)).unwrap();
        let mut ends = [client, listener.accept().unwrap().0];
        let lose = "table ip lossy { chain c { type filter hook forward priority 0; tcp flags psh drop; }; }";
        cluster.nodes[node].host.sh(&format!("nft '{lose}'"));
        std::thread::sleep(LAPSE);
        ends[node].write_all(b"lost").unwrap();
        isolate(&cluster, &pods[node], direction, Vec::new());
        for mut end in ends {
            end.set_read_timeout(Some(TIMEOUT)).unwrap();
            let error = end.read(&mut [0]).unwrap_err().kind();
            assert!(matches!(error, ErrorKind::ConnectionReset | ErrorKind::ConnectionAborted), "{error}");
        }
    }
}

#[test]
fn a_change_cuts_both_ends_of_forbidden_connections_and_no_others() {
    for (direction, node, label) in [(Direction::Egress, 0, "egress"), (Direction::Ingress, 1, "ingress")] {
        let cluster = Cluster::new(2);
        let pods = two_pods(&cluster);
        let members = FAMILIES.map(|family| Member { address: pods[1 - node].address(family), port: 0 });
        cluster.change(|state| drop(state.view.groups.insert(GroupId(1), members.into())));
        let rules =
            vec![allow(Peer::Pods(GroupId(1)), Protocol::Tcp, 80), allow(Peer::Any, Protocol::Tcp, 81)];
        isolate(&cluster, &pods[node], direction, rules);
        let [doomed, spared] = [80, 81].map(|port| {
            let listener = pods[1].host.listen(port);
            FAMILIES.map(|family| {
                [pods[0].host.connect((pods[1].address(family), port)).unwrap(), listener.accept().unwrap().0]
            })
        });

        let rules = || cluster.nodes[node].host.sh("nft -a -t list table inet hostlane");
        let before = rules();
        cluster.change(|state| state.view.groups.clear());
        assert_eq!(rules(), before, "a change of membership rewrote rules");
        for mut end in doomed.into_iter().flatten() {
            end.set_read_timeout(Some(TIMEOUT)).unwrap();
            let error = end.read(&mut [0]).unwrap_err();
            assert!(
                matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset),
                "{error}"
            );
        }
        for [mut client, mut server] in spared {
            server.write_all(b"!").unwrap();
            client.read_exact(&mut [0]).unwrap();
        }
        wait_for_metric(
            &cluster,
            node,
            &format!(r#"policy_revocations_total{{path="overlay",direction="{label}"}} 2"#),
        );
    }
}

#[test]
fn an_established_udp_flow_stops_in_both_directions() {
    let cluster = Cluster::new(2);
    let [a, b] = two_pods(&cluster);
    for (host, address) in
        [(&b.host, b.address(Family::V4)), (&cluster.nodes[0].host, underlay(0, Family::V4))]
    {
        let ends = [(&a.host, a.address(Family::V4)), (host, address)]
            .map(|(host, own)| host.enter(|| UdpSocket::bind((own, 0)).unwrap()));
        let send =
            |from: usize, byte| drop(ends[from].send_to(&[byte], ends[1 - from].local_addr().unwrap()));
        let exchange = |byte| {
            for from in [0, 1] {
                send(from, byte);
                let mut received = [0];
                ends[1 - from].recv(&mut received).unwrap();
                assert_eq!(received, [byte]);
            }
        };
        exchange(1);
        isolate(&cluster, &a, Direction::Egress, Vec::new());
        send(0, 2);
        send(1, 2);
        std::thread::sleep(LAPSE);
        cluster.change(|state| state.view.pods.values_mut().for_each(|pod| pod.policies.clear()));
        exchange(3);
    }
}

#[test]
fn a_servers_late_answer_does_not_reopen_a_forbidden_udp_flow_and_a_peer_can_still_begin_its_own() {
    let cluster = Cluster::new(2);
    let [a, b] = two_pods(&cluster);
    let flow = |ports: [u16; 2]| {
        let ends = [0, 1].map(|end| {
            let pod = [&a, &b][end];
            pod.host.enter(|| UdpSocket::bind((pod.address(Family::V4), ports[end])).unwrap())
        });
        for from in [0, 1] {
            ends[from].connect(ends[1 - from].local_addr().unwrap()).unwrap();
            ends[from].set_read_timeout(Some(LAPSE)).unwrap();
        }
        ends
    };
    let passes = |ends: &[UdpSocket; 2], from: usize| {
        ends[from].send(b"!").and_then(|_| ends[1 - from].recv(&mut [0])).is_ok()
    };
    let (query, gossip) = (flow([0, 53]), flow([7946, 7946]));
    [&query, &gossip].iter().for_each(|ends| eventually("both ways", || passes(ends, 0) && passes(ends, 1)));
    isolate(&cluster, &b, Direction::Ingress, Vec::new());
    eventually("the peer's own flow passes", || passes(&gossip, 1));
    assert!(!passes(&query, 1) && !passes(&query, 0));
}

#[test]
fn reject_fails_a_denied_connection_at_once_and_the_denial_is_counted() {
    let cluster = Cluster::with(2, Family::V4, &["--deny-action", "reject"]);
    let [a, b] = two_pods(&cluster);
    let _listener = b.host.listen(80);
    for (pod, direction, node, label) in
        [(&b, Direction::Ingress, 1, "ingress"), (&a, Direction::Egress, 0, "egress")]
    {
        isolate(&cluster, pod, direction, Vec::new());
        for family in FAMILIES {
            assert_eq!(
                a.host.connect((b.address(family), 80)).unwrap_err().kind(),
                ErrorKind::ConnectionRefused
            );
        }
        wait_for_metric(
            &cluster,
            node,
            &format!(r#"policy_denials_total{{path="overlay",direction="{label}"}} 2"#),
        );
    }
}

#[test]
fn icmp_errors_reach_an_isolated_pod_about_its_allowed_flows() {
    let cluster = Cluster::new(2);
    let pods = two_pods(&cluster);
    for (pod, open, closed) in
        [(&pods[0], Direction::Egress, Direction::Ingress), (&pods[1], Direction::Ingress, Direction::Egress)]
    {
        isolate(&cluster, pod, open, vec![allow(Peer::Any, Protocol::Udp, 53)]);
        isolate(&cluster, pod, closed, Vec::new());
    }
    for family in FAMILIES {
        let socket = pods[0].host.enter(|| UdpSocket::bind((pods[0].address(family), 0)).unwrap());
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        socket.connect((pods[1].address(family), 53)).unwrap();
        socket.send(b"?").unwrap();
        assert_eq!(socket.recv(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }
}

#[test]
fn services_are_judged_by_their_backend_and_a_pod_is_open_to_itself_and_its_node() {
    let cluster = Cluster::new(2);
    let ([a, b], node) = (two_pods(&cluster), &cluster.nodes[0].host);
    let [own, backend] = [&a, &b].map(|pod| pod.address(Family::V4));
    node.sh(&format!(
        "iptables-nft -t nat -A PREROUTING -d 10.96.0.1 -j DNAT --to {own}
         iptables-nft -t nat -A POSTROUTING -s {own} -d {own} -j MASQUERADE
         iptables-nft -t nat -A PREROUTING -d 10.96.0.2 -p tcp --dport 80 -j DNAT --to {backend}:81
         iptables-nft -t nat -A PREROUTING -d 10.96.0.2 -p tcp --dport 81 -j DNAT --to {backend}:80"
    ));
    let mut servers = Servers::default();
    [&a, &b].iter().for_each(|pod| servers.add(&pod.host, &[], &PORTS));
    isolate(&cluster, &a, Direction::Ingress, Vec::new());
    let to_backend = Peer::Block { cidr: backend.into(), except: Vec::new() };
    isolate(&cluster, &a, Direction::Egress, vec![allow(to_backend, Protocol::Tcp, 81)]);
    servers.expect(&[
        Probe::new(&a.host, Protocol::Tcp, ([10, 96, 0, 2], 81), false),
        Probe::new(&cluster.nodes[1].host, Protocol::Tcp, (own, 80), false),
        Probe::new(&a.host, Protocol::Tcp, ([10, 96, 0, 2], 80), true),
        Probe::new(&a.host, Protocol::Tcp, ([10, 96, 0, 1], 80), true),
        Probe::new(node, Protocol::Tcp, (own, 80), true),
    ]);
}
