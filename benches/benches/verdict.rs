//! One verdict on a node that knows 1,000 policies, by how many of them select the pod and by what they name.

use std::hint::black_box;
use std::net::{IpAddr, Ipv4Addr};

use criterion::{Criterion, criterion_group, criterion_main};
use hostlane_model::policy::{
    Attempt, Direction, GroupId, Member, Peer, Policy, Port, Protocol, Rule, Tier, judge,
};
use hostlane_model::view::{Change, LocalPod, NodeView, PolicyName, Update};

const POLICIES: u16 = 1000;
const MEMBERS: u8 = 100;

/// What sets one policy's rule apart from the others'.
#[derive(Clone, Copy, Debug)]
enum Shape {
    Groups,
    Blocks,
    /// Groups, in ClusterNetworkPolicies.
    Admin,
    /// Every policy names the client, each by a group of its own. The index can dismiss none of them.
    Ports,
}

fn name(policy: u16) -> PolicyName {
    format!("namespace/policy-{policy:04}").into()
}

fn client(policy: u16, member: u8) -> IpAddr {
    let [high, low] = policy.to_be_bytes();
    Ipv4Addr::new(10, high, low, member).into()
}

/// The connection that only this policy allows.
fn attempt(shape: Shape, policy: u16) -> Attempt {
    match shape {
        Shape::Ports => Attempt::tcp(Direction::Ingress, client(0, 1), 80 + policy),
        _ => Attempt::tcp(Direction::Ingress, client(policy, 1), 80),
    }
}

fn view(shape: Shape, selecting: u16) -> NodeView {
    let policies = (0..POLICIES).flat_map(|policy| {
        let (group, Attempt { peer, port, .. }) = (GroupId(policy.into()), attempt(shape, policy));
        let addresses = (2..=MEMBERS).map(|member| client(policy, member)).chain([peer]);
        let added = addresses.map(|address| Member { address, port: 0 }).collect();
        let peer = match shape {
            Shape::Blocks => Peer::Block { cidr: format!("{peer}/24").parse().unwrap(), except: Vec::new() },
            _ => Peer::Pods(group),
        };
        let rules = vec![Rule::accept(vec![peer], vec![Port::Range(Protocol::Tcp, port..=port)])];
        let tier = if let Shape::Admin = shape { Tier::Admin(policy) } else { Tier::NetworkPolicy };
        [
            Change::Policy(name(policy), Some(Policy { tier, ingress: Some(rules), egress: None })),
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
    let shapes = [Shape::Groups, Shape::Blocks, Shape::Admin, Shape::Ports].map(|shape| (shape, POLICIES));
    for (shape, selecting) in [(Shape::Groups, 1)].into_iter().chain(shapes) {
        let view = view(shape, selecting);
        for (outcome, policy) in [("last-matches", selecting - 1), ("none-matches", POLICIES)] {
            let attempt = attempt(shape, policy);
            let is_allowed = policy < POLICIES || matches!(shape, Shape::Admin);
            assert_eq!(judge(&view, "pod", attempt).allows(), is_allowed);
            criterion.bench_function(&format!("verdict/{shape:?}/{selecting}-select/{outcome}"), |bencher| {
                bencher.iter(|| judge(black_box(&view), "pod", black_box(attempt)));
            });
        }
    }
    let view = view(Shape::Groups, POLICIES);
    criterion.bench_function("verdict/first-after-a-change", |bencher| {
        bencher.iter(|| {
            let view = NodeView { index: Default::default(), ..view.clone() };
            judge(&view, "pod", attempt(Shape::Groups, 0)).allows()
        });
    });
}

criterion_group!(benches, verdicts);
criterion_main!(benches);
