//! One verdict on a node that knows 1,000 policies, by how many of them select the pod.

use std::hint::black_box;
use std::net::{IpAddr, Ipv4Addr};

use criterion::{Criterion, criterion_group, criterion_main};
use hostlane_model::policy::{
    Attempt, Direction, GroupId, Member, Peer, Policy, Port, Protocol, Rule, judge,
};
use hostlane_model::view::{Change, LocalPod, NodeView, PolicyName, Update};

const POLICIES: u16 = 1000;
const MEMBERS: u8 = 100;

fn name(policy: u16) -> PolicyName {
    format!("namespace/policy-{policy:04}").into()
}

fn client(policy: u16, member: u8) -> IpAddr {
    let [high, low] = policy.to_be_bytes();
    Ipv4Addr::new(10, high, low, member).into()
}

/// Each policy admits a group of its own to the same port, so that no rule is dismissed by its port alone.
fn view(selecting: u16) -> NodeView {
    let policies = (0..POLICIES).flat_map(|policy| {
        let group = GroupId(policy.into());
        let added = (0..MEMBERS).map(|member| Member { address: client(policy, member), port: 0 }).collect();
        let rule = Rule { peers: vec![Peer::Pods(group)], ports: vec![Port::Range(Protocol::Tcp, 80..=80)] };
        [
            Change::Policy(name(policy), Some(Policy { ingress: Some(vec![rule]), egress: None })),
            Change::Members { group, added, removed: Vec::new() },
        ]
    });
    let pod = LocalPod { policies: (0..selecting).map(name).collect(), ..LocalPod::default() };
    let mut view = NodeView::default();
    view.apply(Update {
        changes: policies.chain([Change::Pod("pod".into(), Some(pod))]).collect(),
        ..Update::default()
    });
    view
}

fn verdicts(criterion: &mut Criterion) {
    for selecting in [1, 10, POLICIES] {
        let view = view(selecting);
        let pod = &view.pods["pod"];
        // Both are the worst of their kind: every policy of the pod is consulted.
        for (outcome, peer, allowed) in
            [("allowed", client(selecting - 1, 1), true), ("denied", client(POLICIES, 1), false)]
        {
            let attempt =
                Attempt { direction: Direction::Ingress, peer, protocol: Some(Protocol::Tcp), port: 80 };
            assert_eq!(judge(&view, pod, attempt).allows(), allowed);
            criterion.bench_function(
                &format!("verdict/{selecting}-of-{POLICIES}-select/{outcome}"),
                |bencher| {
                    bencher.iter(|| judge(black_box(&view), pod, black_box(attempt)));
                },
            );
        }
    }
}

criterion_group!(benches, verdicts);
criterion_main!(benches);
