//! NetworkPolicy's defaults and shorthands, spelt out. A peer or port that cannot be read allows nothing.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::bail;
use hostlane_model::policy::{Direction, Peer, Port};
use k8s_openapi::api::networking::v1::{IPBlock, NetworkPolicyPeer, NetworkPolicyPort, NetworkPolicySpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::addresses::prefix;
use super::{Allowances, Identity, Object, port_number, protocol};
use crate::cluster::input::{self, Key, Rule};
use crate::cluster::selector::{PodSelector, Requirement, Scope, Selection, Selector};
use crate::cluster::{Cluster, Kind, Size};

#[derive(Deserialize)]
pub struct NetworkPolicy {
    #[serde(default)]
    spec: NetworkPolicySpec,
}

/// A policy whose fields can be read one by one.
#[derive(Default, Deserialize)]
struct Unread {
    spec: BTreeMap<String, Box<RawValue>>,
}

impl Object for NetworkPolicy {
    type Input = input::Policy;
    const KIND: Kind = Kind::NetworkPolicy;
    const PATH: &str = "/apis/networking.k8s.io/v1/networkpolicies";
    const STORE: fn(&mut Cluster, Key, Option<Self::Input>) = Cluster::set_policy;
    const IF_REFUSED: &str = "It isolates its pods and allows nothing";

    fn reduce(self, identity: &Identity, _: &Allowances) -> anyhow::Result<Option<Self::Input>> {
        let (spec, mut reader) =
            (self.spec, Reader { namespace: &identity.namespace, size: Size::default() });
        let ingress = spec.ingress.into_iter().flatten();
        let ingress: Vec<_> = ingress.map(|it| reader.rule(Direction::Ingress, it.from, it.ports)).collect();
        let egress = spec.egress.into_iter().flatten();
        let egress: Vec<_> = egress.map(|it| reader.rule(Direction::Egress, it.to, it.ports)).collect();
        let subjects = reader.selector(spec.pod_selector.unwrap_or_default());
        if let Some(excess) = reader.size.excess_over(Size::MAX_POLICY) {
            bail!("It has {excess}");
        }
        let [isolates_ingress, isolates_egress] = isolates(spec.policy_types, !egress.is_empty());
        Ok(Some(input::Policy {
            uid: identity.uid.clone(),
            created: identity.created(),
            size: reader.size,
            subjects,
            ingress: isolates_ingress.then_some(ingress),
            egress: isolates_egress.then_some(egress),
        }))
    }

    /// Where even the subjects or the directions cannot be read, it isolates all of them.
    fn stand_in(json: &str, identity: &Identity) -> Option<Self::Input> {
        let Unread { spec } = serde_json::from_str(json).unwrap_or_default();
        let field = |name| spec.get(name).map_or("", |value| value.get());
        let [ingress, egress] = isolates(serde_json::from_str(field("policyTypes")).ok(), true);
        Some(input::Policy {
            uid: identity.uid.clone(),
            created: identity.created(),
            size: Size::default(),
            subjects: selector(serde_json::from_str(field("podSelector")).unwrap_or_default()),
            ingress: ingress.then(Vec::new),
            egress: egress.then(Vec::new),
        })
    }
}

/// Ingress, and egress.
fn isolates(policy_types: Option<Vec<String>>, has_egress_rules: bool) -> [bool; 2] {
    match policy_types.unwrap_or_default().as_slice() {
        [] => [true, has_egress_rules],
        types => ["Ingress", "Egress"].map(|direction| types.iter().any(|it| it == direction)),
    }
}

/// Counts what it reads.
struct Reader<'a> {
    namespace: &'a str,
    size: Size,
}

impl Reader<'_> {
    fn rule(
        &mut self,
        direction: Direction,
        peers: Option<Vec<NetworkPolicyPeer>>,
        ports: Option<Vec<NetworkPolicyPort>>,
    ) -> Rule {
        let (peers, ports, mut rule) =
            (peers.unwrap_or_default(), ports.unwrap_or_default(), Rule::default());
        self.size.rules += 1;
        rule.base.peers.extend(peers.is_empty().then_some(Peer::Any));
        rule.base.ports.extend(ports.is_empty().then_some(Port::Any));

        let mut selectors = BTreeSet::new();
        for mut peer in peers {
            match peer.ip_block.take() {
                Some(block) => rule.base.peers.extend(self.block(block)),
                None => selectors.extend(self.pods(peer)),
            }
        }
        let mut resolved = BTreeMap::<_, BTreeSet<_>>::new();
        for port in ports.into_iter().filter_map(|port| self.port(port)) {
            match (port, direction) {
                (Port::Named(protocol, name), Direction::Egress) => {
                    _ = resolved.entry(protocol).or_default().insert(name)
                }
                (port, _) => rule.base.ports.push(port),
            }
        }
        for named_ports in resolved {
            // A block, or no peer at all, may turn out to be any pod.
            let any_of = if rule.base.peers.is_empty() {
                selectors.clone()
            } else {
                [PodSelector::every_pod()].into()
            };
            rule.groups.push(Selection { named_ports: Some(named_ports), ..Selection::of(any_of) });
        }
        rule.groups.extend((!selectors.is_empty()).then(|| Selection::of(selectors)));
        rule
    }

    fn block(&mut self, block: IPBlock) -> Option<Peer> {
        let except = block.except.unwrap_or_default();
        self.size.numbers += 1 + except.len();
        let except = except.iter().map(|hole| prefix(hole)).collect::<Option<_>>()?;
        Some(Peer::Block { cidr: prefix(&block.cidr)?, except })
    }

    fn pods(&mut self, peer: NetworkPolicyPeer) -> Option<PodSelector> {
        let (scope, pods) = match peer.namespace_selector {
            Some(namespaces) => {
                (Scope::Matching(self.selector(namespaces)), peer.pod_selector.unwrap_or_default())
            }
            None => (Scope::Namespace(self.namespace.into()), peer.pod_selector?),
        };
        Some(PodSelector { scope, pods: self.selector(pods) })
    }

    fn port(&mut self, port: NetworkPolicyPort) -> Option<Port> {
        let protocol = protocol(port.protocol.as_deref())?;
        let range = match port.port {
            Some(IntOrString::String(name)) => {
                self.size.named_ports += 1;
                return Some(Port::Named(protocol, name));
            }
            Some(IntOrString::Int(first)) => {
                port_number(first)?..=port_number(port.end_port.unwrap_or(first))?
            }
            None => 0..=u16::MAX,
        };
        self.size.numbers += 1;
        (!range.is_empty()).then_some(Port::Range(protocol, range))
    }

    fn selector(&mut self, written: LabelSelector) -> Selector {
        let selector = selector(written);
        let terms = selector.0.iter().map(|(_, requirement)| match requirement {
            Requirement::In(values) | Requirement::NotIn(values) => 1 + values.len(),
            Requirement::Exists | Requirement::DoesNotExist => 1,
        });
        self.size.terms += 1 + terms.sum::<usize>();
        selector
    }
}

pub(super) fn selector(selector: LabelSelector) -> Selector {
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
