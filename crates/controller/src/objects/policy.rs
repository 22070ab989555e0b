//! NetworkPolicy's defaults and shorthands, spelt out. A peer or port that cannot be read allows nothing.

use std::collections::BTreeSet;

use hostlane_model::policy::{Direction, Peer, Port};
use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicyPeer, NetworkPolicyPort};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::{Allowances, Object, port_number, prefix, protocol};
use crate::cluster::input::{self, Key, Rule, Term};
use crate::cluster::selector::{Requirement, Scope, Selection, Selector};
use crate::cluster::{Cluster, Kind};

impl Object for NetworkPolicy {
    type Input = input::Policy;
    const WATCHED_AS: Kind = Kind::NetworkPolicy;
    const STORE: fn(&mut Cluster, Key, Option<Self::Input>) = Cluster::set_policy;

    fn reduce(self, _: &Allowances) -> Option<Self::Input> {
        let (namespace, spec) = (self.metadata.namespace?, self.spec.unwrap_or_default());
        let ingress = spec.ingress.into_iter().flatten();
        let ingress: Vec<_> =
            ingress.map(|it| rule(&namespace, Direction::Ingress, it.from, it.ports)).collect();
        let egress = spec.egress.into_iter().flatten();
        let egress: Vec<_> = egress.map(|it| rule(&namespace, Direction::Egress, it.to, it.ports)).collect();
        let (isolates_ingress, isolates_egress) = match spec.policy_types.unwrap_or_default().as_slice() {
            [] => (true, !egress.is_empty()),
            types => (types.iter().any(|it| it == "Ingress"), types.iter().any(|it| it == "Egress")),
        };
        Some(input::Policy {
            subjects: selector(spec.pod_selector.unwrap_or_default()),
            ingress: isolates_ingress.then_some(ingress),
            egress: isolates_egress.then_some(egress),
        })
    }
}

fn rule(
    namespace: &str,
    direction: Direction,
    peers: Option<Vec<NetworkPolicyPeer>>,
    ports: Option<Vec<NetworkPolicyPort>>,
) -> Rule {
    let peers = match peers.unwrap_or_default() {
        none if none.is_empty() => vec![Term::Literal(Peer::Any)],
        listed => listed.into_iter().filter_map(|listed| peer(namespace, listed)).collect(),
    };
    let ports = match ports.unwrap_or_default() {
        none if none.is_empty() => vec![Term::Literal(Port::Any)],
        listed => listed.into_iter().filter_map(|listed| port(direction, &peers, listed)).flatten().collect(),
    };
    Rule { peers, ports }
}

fn peer(namespace: &str, peer: NetworkPolicyPeer) -> Option<Term<Peer>> {
    if let Some(block) = peer.ip_block {
        let except = block.except.iter().flatten().map(|hole| prefix(hole)).collect::<Option<_>>()?;
        return Some(Term::Literal(Peer::Block { cidr: prefix(&block.cidr)?, except }));
    }
    let (scope, pods) = match peer.namespace_selector {
        Some(namespaces) => (Scope::Matching(selector(namespaces)), peer.pod_selector.unwrap_or_default()),
        None => (Scope::Namespace(namespace.into()), peer.pod_selector?),
    };
    Some(Term::Group(Selection { scope, pods: selector(pods), named_port: None }))
}

fn port(direction: Direction, peers: &[Term<Peer>], port: NetworkPolicyPort) -> Option<Vec<Term<Port>>> {
    let protocol = protocol(port.protocol.as_deref())?;
    let literal = match (port.port, direction) {
        (None, _) => Port::Range(protocol, 0..=u16::MAX),
        (Some(IntOrString::Int(first)), _) => {
            let range = port_number(first)?..=port_number(port.end_port.unwrap_or(first))?;
            Port::Range(protocol, Some(range).filter(|range| !range.is_empty())?)
        }
        (Some(IntOrString::String(name)), Direction::Ingress) => Port::Named(protocol, name),
        (Some(IntOrString::String(name)), Direction::Egress) => {
            let resolve = |selection| {
                Term::Group(Selection { named_port: Some((protocol, name.clone())), ..selection })
            };
            return Some(destinations(peers).into_iter().map(resolve).collect());
        }
    };
    Some(vec![Term::Literal(literal)])
}

/// The pods that an egress rule's peers may turn out to be.
fn destinations(peers: &[Term<Peer>]) -> Vec<Selection> {
    let selected = peers.iter().map(|peer| match peer {
        Term::Group(selection) => Some(selection.clone()),
        Term::Literal(_) => None,
    });
    selected.collect::<Option<_>>().unwrap_or_else(|| {
        vec![Selection {
            scope: Scope::Matching(Selector::default()),
            pods: Selector::default(),
            named_port: None,
        }]
    })
}

fn selector(selector: LabelSelector) -> Selector {
    let labels = selector.match_labels.into_iter().flatten();
    let labels = labels.map(|(key, value)| (key, Requirement::In([value].into())));
    let expressions = selector.match_expressions.into_iter().flatten().map(|expression| {
        let values = expression.values.into_iter().flatten().collect();
        let requirement = match expression.operator.as_str() {
            "In" => Requirement::In(values),
            "NotIn" => Requirement::NotIn(values),
            "Exists" => Requirement::Exists,
            "DoesNotExist" => Requirement::DoesNotExist,
            _ => Requirement::In(BTreeSet::new()),
        };
        (expression.key, requirement)
    });
    Selector(labels.chain(expressions).collect())
}
