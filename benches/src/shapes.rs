//! A tenant's objects, grown in one or two dimensions at a time up to the controller's limits.

use hostlane_controller::cluster::Size;
use hostlane_controller::objects::MAX_LABELS;
use serde_json::{Map, Value, json};

use self::Dimension::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dimension {
    Rules,
    Peers,
    Requirements,
    PodValues,
    NamespaceValues,
    Ports,
    PortRanges,
    Blocks,
    Exceptions,
    NamedPorts,
    PodLabels,
    NamespaceLabels,
}

const ALL: [Dimension; 12] = [
    Rules,
    Peers,
    Requirements,
    PodValues,
    NamespaceValues,
    Ports,
    PortRanges,
    Blocks,
    Exceptions,
    NamedPorts,
    PodLabels,
    NamespaceLabels,
];

impl Dimension {
    /// The limit that it counts against, and the most that fit there beside the rest of the objects.
    fn room(self) -> (&'static str, usize) {
        let Size { rules, terms, numbers, named_ports } = Size::MAX_POLICY;
        let (terms, numbers) = (terms - 3 * rules - 50, numbers - rules - 10);
        match self {
            Rules => ("rules", rules - 1),
            Peers => ("terms", terms / 3),
            Requirements | PodValues | NamespaceValues => ("terms", terms),
            Ports | PortRanges | Blocks | Exceptions => ("numbers", numbers),
            NamedPorts => ("named ports", named_ports),
            PodLabels => ("pod labels", MAX_LABELS - 5),
            NamespaceLabels => ("namespace labels", MAX_LABELS - 5),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Shape(Vec<(Dimension, usize)>);

impl Shape {
    /// Each dimension alone, and each pair. Two that share a limit have half of it each.
    pub fn at_the_limits() -> Vec<Self> {
        let alone = ALL.map(|it| Self(vec![(it, it.room().1)]));
        let pairs = (1..).zip(ALL).flat_map(|(next, first)| {
            ALL[next..].iter().map(move |&second| {
                let sharers = if first.room().0 == second.room().0 { 2 } else { 1 };
                Self([first, second].map(|it| (it, it.room().1 / sharers)).into())
            })
        });
        alone.into_iter().chain(pairs).collect()
    }

    pub fn name(&self) -> String {
        self.0.iter().map(|(it, count)| format!("{count} {it:?}")).collect::<Vec<_>>().join(" and ")
    }

    pub fn divided_by(&self, divisor: usize) -> Self {
        Self(self.0.iter().map(|&(it, count)| (it, count / divisor)).collect())
    }

    fn each(&self, dimension: Dimension) -> std::ops::Range<usize> {
        0..self.0.iter().find(|(it, _)| *it == dimension).map_or(1, |(_, count)| *count)
    }

    /// `PodLabels` or `NamespaceLabels`. The policy's selectors match both.
    pub fn labels(&self, dimension: Dimension) -> Map<String, Value> {
        self.each(dimension).map(|n| (format!("l{n}"), json!("v0"))).collect()
    }

    /// One wide rule holds every dimension but the number of rules, so that any two can multiply.
    pub fn policy(&self) -> Value {
        let one_of = |dimension| {
            let values: Vec<_> = self.each(dimension).map(|n| format!("v{n}")).collect();
            json!({"key": "l0", "operator": "In", "values": values})
        };
        let absent =
            self.each(Requirements).map(|n| json!({"key": format!("r{n}"), "operator": "DoesNotExist"}));
        let requirements: Vec<_> = absent.chain([one_of(PodValues)]).collect();
        let host = |first: u8, n: usize| format!("{first}.{}.{}.0/32", n / 256, n % 256);
        let holes: Vec<_> = self.each(Exceptions).map(|n| host(11, n)).collect();
        let pods = |prefix, n| json!({"podSelector": {"matchLabels": {"app": format!("{prefix}{n}")}}});

        let mut peers = vec![json!({
            "namespaceSelector": {"matchExpressions": [one_of(NamespaceValues)]},
            "podSelector": {"matchExpressions": requirements},
        })];
        peers.extend(self.each(Peers).map(|n| pods("a", n)));
        // A block would make the rule's named ports resolve among all pods, whatever its selectors are.
        if self.each(Blocks).len() + self.each(Exceptions).len() > 2 {
            peers.extend(self.each(Blocks).map(|n| json!({"ipBlock": {"cidr": host(12, n)}})));
            peers.push(json!({"ipBlock": {"cidr": "11.0.0.0/8", "except": holes}}));
        }
        let ports = (self.each(Ports).map(|n| json!({"port": 1 + 2 * n})))
            .chain(self.each(PortRanges).map(|n| json!({"port": 30_000 + 3 * n, "endPort": 30_001 + 3 * n})))
            .chain(self.each(NamedPorts).map(|n| json!({"port": format!("p{n}")})));
        let narrow = self.each(Rules).map(|n| json!({"to": [pods("b", n)], "ports": [{"port": 1 + n}]}));
        let rules: Vec<_> =
            narrow.chain([json!({"to": peers, "ports": ports.collect::<Vec<_>>()})]).collect();
        json!({"podSelector": {}, "policyTypes": ["Egress"], "egress": rules})
    }
}

/// A container with every port that a policy here can name.
pub fn container_ports() -> Value {
    (0..Size::MAX_POLICY.named_ports)
        .map(|n| json!({"name": format!("p{n}"), "containerPort": n + 1}))
        .collect()
}
