//! Random histories of small clusters, in which selectors often collide and overlap.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hostlane_controller::annotations::Mode;
use hostlane_model::policy::{Attempt, Direction, GroupId, Peer, Port, Protocol, judge, rejudge};
use hostlane_model::view::NodeView;
use proptest::collection::{btree_map, vec};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use serde_json::{Value, json};

use crate::naive::{self, Naive};
use crate::world::*;

const NAMESPACES: &[&str] = &["x", "y", "z"];
const KEYS: &[&str] = &["a", "b"];
const VALUES: &[&str] = &["1", "2"];
const PROTOCOLS: &[Option<&str>] = &[None, None, Some("TCP"), Some("UDP"), Some("SCTP")];
const PORT_NAMES: &[&str] = &["web", "dns"];
const BLOCKS: &[&str] = &["0.0.0.0/0", "10.0.0.0/16", "10.0.1.9/24", "10.0.0.0/30", "::/0", "fd00:2::7/64"];
const FRONTENDS: &[&str] = &["10.96.0.0:80", "10.96.0.0:81", "10.96.0.1:80", "10.96.0.1:81"];

#[derive(Clone, Debug)]
enum Step {
    /// Each object is stored or deleted, all in one commit.
    Commit(Vec<(Value, bool)>),
    Reconnect(&'static str),
    Use(&'static str, Vec<&'static str>),
}

fn labels() -> impl Strategy<Value = Value> {
    btree_map(select(KEYS), select(VALUES), 0..=2).prop_map(|labels| json!(labels))
}

fn selector() -> impl Strategy<Value = Value> {
    let operator = select(&["In", "NotIn", "Exists", "DoesNotExist"][..]);
    let expression = (select(KEYS), operator, subsequence(VALUES, 1..=2))
        .prop_map(|(key, operator, values)| json!({"key": key, "operator": operator, "values": operator.ends_with("In").then_some(values)}));
    prop_oneof![
        2 => Just(json!({})),
        2 => (select(KEYS), select(VALUES)).prop_map(|(key, value)| matching(key, value)),
        2 => vec(expression.clone(), 0..=2).prop_map(|all| json!({"matchExpressions": all})),
        1 => (labels(), expression).prop_map(|(labels, one)| json!({"matchLabels": labels, "matchExpressions": [one]})),
    ]
}

/// The rules of one direction, whose peers are listed under `field`.
fn rules(field: &'static str) -> impl Strategy<Value = Value> {
    let peer = prop_oneof![
        selector().prop_map(|pods| json!({"podSelector": pods})),
        (selector(), option::of(selector()))
            .prop_map(|(namespaces, pods)| json!({"namespaceSelector": namespaces, "podSelector": pods})),
        (select(BLOCKS), subsequence(BLOCKS, 0..=1))
            .prop_map(|(cidr, except)| json!({"ipBlock": {"cidr": cidr, "except": except}})),
    ];
    let number = prop_oneof![
        Just(json!({})),
        (80..=82).prop_map(|port| json!({"port": port})),
        (80..=81, 81..=82).prop_map(|(first, last)| json!({"port": first, "endPort": last})),
        select(PORT_NAMES).prop_map(|name| json!({"port": name})),
    ];
    let port =
        (number, select(PROTOCOLS)).prop_map(|(port, protocol)| port.with("protocol", json!(protocol)));
    let rule = (option::weighted(0.8, vec(peer, 0..=2)), option::weighted(0.7, vec(port, 0..=2)))
        .prop_map(move |(peers, ports)| json!({field: peers, "ports": ports}));
    option::weighted(0.8, vec(rule, 0..=2)).prop_map(|rules| json!(rules))
}

fn any_policy() -> impl Strategy<Value = Value> {
    let types = option::of(subsequence(&["Ingress", "Egress"][..], 0..=2));
    (select(NAMESPACES), 0..2, selector(), types, rules("from"), rules("to")).prop_map(
        |(namespace, number, subjects, types, ingress, egress)| {
            let spec =
                json!({"podSelector": subjects, "policyTypes": types, "ingress": ingress, "egress": egress});
            policy(&format!("{namespace}/policy-{number}"), spec)
        },
    )
}

fn pods_peer() -> impl Strategy<Value = Value> {
    prop_oneof![
        selector().prop_map(|namespaces| json!({"namespaces": namespaces})),
        (selector(), selector()).prop_map(
            |(namespaces, pods)| json!({"pods": {"namespaceSelector": namespaces, "podSelector": pods}})
        ),
    ]
}

/// Of one direction of a ClusterNetworkPolicy.
fn tiered_rules(field: &'static str) -> impl Strategy<Value = Value> {
    let beyond_pods = prop_oneof![
        selector().prop_map(|nodes| json!({"nodes": nodes})),
        subsequence(BLOCKS, 1..=2).prop_map(|networks| json!({"networks": networks})),
    ];
    let port = prop_oneof![
        (80..=82).prop_map(|number| json!({"number": number})),
        (80..=81, 82..=83).prop_map(|(start, end)| json!({"range": {"start": start, "end": end}})),
    ];
    let protocol = prop_oneof![
        2 => (select(&["tcp", "udp", "sctp"][..]), port).prop_map(|(name, port)| json!({name: {"destinationPort": port}})),
        1 => select(PORT_NAMES).prop_map(|name| json!({"destinationNamedPort": name})),
    ];
    let action = select(&["Accept", "Deny", "Pass"][..]);
    let rule =
        (action, vec(pods_peer(), 1..=2), vec(beyond_pods, 0..=2), any::<bool>(), vec(protocol, 0..=2))
            .prop_map(move |(action, mut peers, others, keeps_pods, protocols)| {
                if field == "to"
                    && !others.is_empty()
                    && protocols.iter().all(|it| it["destinationNamedPort"].is_null())
                {
                    peers.truncate(usize::from(keeps_pods));
                    peers.extend(others);
                }
                json!({"action": action, field: peers, "protocols": protocols})
            });
    vec(rule, 0..=3).prop_map(|rules| json!(rules))
}

fn any_cluster_policy() -> impl Strategy<Value = Value> {
    (0..5, select(&["Admin", "Baseline"][..]), 0..3, pods_peer(), tiered_rules("from"), tiered_rules("to")).prop_map(
        |(number, tier, priority, subject, ingress, egress)| {
            let spec = json!({"tier": tier, "priority": priority, "subject": subject, "ingress": ingress, "egress": egress});
            cluster_policy(&format!("policy-{number}"), spec)
        },
    )
}

fn any_pod() -> impl Strategy<Value = Value> {
    let port = (select(PORT_NAMES), select(PROTOCOLS), 80..=82).prop_map(
        |(name, protocol, port)| json!({"name": name, "protocol": protocol, "containerPort": port}),
    );
    (0..9usize, 0..NODES.len(), labels(), vec(port, 0..=2), 0..8).prop_map(
        |(number, node, labels, ports, stage)| {
            let addresses =
                json!([{"ip": format!("10.0.{node}.{number}")}, {"ip": format!("fd00:{node}::{number}")}]);
            pod(&format!("{}/pod-{number}", NAMESPACES[number % 3]), &format!("10.0.{node}.0"))
                .with("metadata.labels", labels)
                .with("spec.containers", json!([{"name": "main", "ports": ports}]))
                .with("status.podIPs", if stage == 0 { json!([]) } else { addresses })
                .with("status.phase", json!(if stage == 1 { "Succeeded" } else { "Running" }))
        },
    )
}

fn any_service_object() -> impl Strategy<Value = Value> {
    let service = (0..2, 80..=81, select(&["Cluster", "Local"][..])).prop_map(|(number, port, traffic)| {
        let spec = json!({"clusterIP": format!("10.96.0.{number}"), "ports": [{"port": port}], "internalTrafficPolicy": traffic});
        object("Service", &format!("x/service-{number}")).with("spec", spec)
    });
    let endpoint = (select(&NODES[..]), any::<bool>(), option::of(select(VALUES)));
    let slice = (0..3, 0..2, vec(endpoint, 0..=2)).prop_map(|(number, service, endpoints)| {
        let endpoints = endpoints.into_iter().enumerate().map(|(host, (node, ready, zone))| {
            let hints = zone.map(|zone| json!({"forZones": [{"name": zone}]}));
            json!({"addresses": [format!("10.1.{number}.{host}")], "nodeName": node, "conditions": {"ready": ready}, "hints": hints})
        });
        crate::services::slice(&format!("x/slice-{number}"), &format!("service-{service}"), 8080, endpoints.collect())
    });
    prop_oneof![service, slice]
}

fn step() -> impl Strategy<Value = Step> {
    let object = prop_oneof![
        5 => any_pod(),
        3 => any_policy(),
        4 => any_cluster_policy(),
        2 => (select(NAMESPACES), labels()).prop_map(|(name, labels)| namespace(name).with("metadata.labels", labels)),
        2 => any_service_object(),
        2 => (0..NODES.len(), labels(), select(VALUES)).prop_map(|(number, mut labels, zone)| {
            labels["topology.kubernetes.io/zone"] = json!(zone);
            node(number).with("metadata.labels", labels)
        }),
    ];
    prop_oneof![
        9 => vec((object, proptest::bool::weighted(0.85)), 1..=4).prop_map(Step::Commit),
        1 => select(&NODES[..]).prop_map(Step::Reconnect),
        2 => (select(&NODES[..]), subsequence(FRONTENDS, 0..=4)).prop_map(|(node, used)| Step::Use(node, used)),
    ]
}

/// Plays a history, and calls `check` after every few steps, with the objects that exist and the Services in use.
fn play(steps: Vec<Step>, check: impl Fn(&World, Vec<&Value>, &BTreeMap<&str, Vec<&str>>)) {
    let mut world = World::empty(Mode::Lane);
    NODES.into_iter().for_each(|node| world.connect(node));
    let (mut existing, mut used) = (BTreeMap::new(), BTreeMap::new());
    let start = Step::Commit(NAMESPACES.iter().map(|name| (namespace(name), true)).collect());
    for steps in [vec![start], steps].concat().chunks(6) {
        for step in steps.iter().cloned() {
            match step {
                Step::Reconnect(node) => world.connect(node),
                Step::Use(node, frontends) => {
                    world.uses(node, &frontends);
                    used.insert(node, frontends);
                }
                Step::Commit(objects) => world.hub.change(|cluster| {
                    for (object, exists) in objects {
                        let key = format!("{} {}", object["kind"], object["metadata"]["uid"]);
                        existing.remove(&key);
                        used.retain(|node, _| exists || object["metadata"]["uid"] != **node);
                        existing.extend(exists.then(|| (key, object.clone())));
                        store(cluster, object, exists);
                    }
                }),
            }
        }
        world.settle();
        check(&world, existing.values().collect(), &used);
    }
}

/// Renumbers the groups by their first mention, since their IDs depend on history.
fn canonical(view: &NodeView) -> NodeView {
    let mut renumbered = NodeView { groups: Default::default(), ..view.clone() };
    let mut seen = BTreeMap::new();
    let mut renumber = |group: &mut GroupId| {
        let next = GroupId(seen.len() as u64);
        let members = view.groups[group].clone();
        *group = *seen.entry(*group).or_insert(next);
        renumbered.groups.insert(*group, members);
    };
    for policy in renumbered.policies.iter_mut().collect::<BTreeMap<_, _>>().into_values() {
        let policy = Arc::make_mut(policy);
        for rule in policy.ingress.iter_mut().chain(&mut policy.egress).flatten() {
            rule.peers.iter_mut().for_each(|peer| {
                if let Peer::Pods(group) | Peer::Unknown(group) = peer {
                    renumber(group)
                }
            });
            rule.ports.iter_mut().for_each(|port| {
                if let Port::Resolved(_, group) = port {
                    renumber(group)
                }
            });
        }
    }
    assert_eq!(seen.len(), view.groups.len(), "the view holds a group that no policy names");
    renumbered
}

fn attempts(naive: &Naive<'_>) -> Vec<Attempt> {
    let others = ["198.51.100.1", "10.0.1.200", "192.0.2.1", "10.0.2.0", "fd00:2::1"].map(ip);
    let peers = naive.pods().flat_map(naive::addresses).chain(others);
    let protocols = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp];
    let ports = protocols.into_iter().flat_map(|protocol| (80..=83).map(move |port| (Some(protocol), port)));
    let mut attempts = Vec::new();
    for peer in peers {
        for (protocol, port) in ports.clone().chain([(None, 0)]) {
            attempts.extend([Direction::Ingress, Direction::Egress].map(|direction| Attempt {
                direction,
                peer,
                protocol,
                port,
            }));
        }
    }
    attempts
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn every_verdict_is_that_of_a_naive_reading_of_the_objects(steps in vec(step(), 0..30)) {
        play(steps, |world, objects, _| {
            let naive = Naive(objects);
            let attempts = attempts(&naive);
            for pod in naive.pods() {
                let view = &world.routers[pod["spec"]["nodeName"].as_str().unwrap()].view;
                let uid = pod["metadata"]["uid"].as_str().unwrap();
                for &attempt in &attempts {
                    let (new, open) = (judge(view, uid, attempt), rejudge(view, uid, attempt));
                    assert_eq!(open.allows(), naive.allows(pod, naive.pod_at(attempt.peer), attempt), "{attempt:?} at {pod}");
                    // Any pod may have come to a vacant address, unknown to this node.
                    match naive.is_vacant(attempt.peer) {
                        true => assert!(!new.allows() || naive.pods().all(|it| naive.allows(pod, Some(it), attempt))),
                        false => assert_eq!(new, open),
                    }
                }
            }
        });
    }

    #[test]
    fn following_every_change_ends_in_the_view_that_a_fresh_controller_gives(steps in vec(step(), 0..40)) {
        play(steps, |world, objects, used| {
            let mut fresh = World::empty(Mode::Lane);
            fresh.apply(objects.into_iter().cloned());
            assert_eq!(world.hub.cluster().census(), fresh.hub.cluster().census());
            for node in NODES {
                fresh.uses(node, used.get(node).map_or(&[], Vec::as_slice));
                fresh.connect(node);
                let view = &world.routers[node].view;
                assert_eq!(canonical(view), canonical(&fresh.routers[node].view));
                let needed: BTreeSet<_> = view.pods.values().flat_map(|pod| &pod.policies).collect();
                assert_eq!(view.policies.keys().collect::<BTreeSet<_>>(), needed);
            }
        });
    }
}
