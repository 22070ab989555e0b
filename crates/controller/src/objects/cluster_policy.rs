//! ClusterNetworkPolicy. A rule that cannot be read fails closed as the API asks: an Accept matches nothing,
//! and a Deny or a Pass denies everything.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use hostlane_model::policy::{self, Action, Direction, Peer, Port, Protocol, Tier};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, LabelSelectorRequirement};
use serde::Deserialize;
use serde_json::Value;

use super::addresses::prefix;
use super::policy::selector;
use super::{Allowances, Identity, Object};
use crate::cluster::input::{self, Key, Rule, TieredPolicy};
use crate::cluster::selector::{PodSelector, Scope, Selection, Selector};
use crate::cluster::{Cluster, Kind};
use crate::enforcement::CONDITION;

const PROTOCOLS: [Protocol; 3] = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp];

/// Its parts are read one by one, so that each fails alone.
#[derive(Deserialize)]
pub struct ClusterNetworkPolicy {
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Value,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenRule {
    #[serde(rename = "name")]
    _name: Option<String>,
    action: Action,
    #[serde(alias = "from", alias = "to")]
    peers: Vec<WrittenPeer>,
    #[serde(default)]
    protocols: Vec<WrittenProtocol>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum WrittenPeer {
    Namespaces(LabelSelector),
    Pods(Pods),
    Nodes(LabelSelector),
    Networks(Vec<String>),
    DomainNames(serde::de::IgnoredAny),
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Pods {
    #[serde(default)]
    namespace_selector: LabelSelector,
    pod_selector: LabelSelector,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum WrittenProtocol {
    Tcp(Attributes),
    Udp(Attributes),
    Sctp(Attributes),
    DestinationNamedPort(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Attributes {
    destination_port: WrittenPort,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum WrittenPort {
    Number(u16),
    Range { start: u16, end: u16 },
}

impl Object for ClusterNetworkPolicy {
    type Input = input::ClusterPolicy;
    const KIND: Kind = Kind::ClusterNetworkPolicy;
    const PATH: &str = "/apis/policy.networking.k8s.io/v1beta1/clusternetworkpolicies";
    const STORE: fn(&mut Cluster, Key, Option<Self::Input>) = Cluster::set_cluster_policy;
    const IF_REFUSED: &str = "It is not enforced";
    const IS_CUSTOM: bool = true;

    fn reduce(self, identity: &Identity, _: &Allowances) -> Result<Option<Self::Input>> {
        let (spec, mut reader) = (&self.spec, Reader::default());
        let (tier, subjects) = (reader.tier(spec), reader.subjects(&spec["subject"]));
        let [ingress, egress] = Direction::BOTH.map(|it| reader.rules(it, &spec[it.label()]));
        let conditions = self.status["conditions"].as_array().into_iter().flatten();
        let condition =
            conditions.filter(|it| it["type"] == CONDITION).flat_map(Condition::deserialize).next();
        let more = reader.faults.len().saturating_sub(1);
        let more = if more > 0 { format!(" It has {more} more such faults.") } else { String::new() };
        Ok(Some(input::ClusterPolicy {
            spec: TieredPolicy { tier, subjects, ingress, egress },
            shortfall: reader.faults.into_iter().next().map(|first| first + &more),
            generation: identity.generation,
            version: identity.resource_version.clone(),
            condition,
        }))
    }

    fn shortfall(input: &Self::Input) -> Option<String> {
        input.shortfall.clone()
    }
}

#[derive(Default)]
struct Reader {
    faults: Vec<String>,
    /// Whether the policy may reach further than it was meant to, and so must not allow anything.
    is_overreaching: bool,
}

impl Reader {
    fn note(&mut self, part: &str, cause: impl ToString, consequence: &str) {
        let cause: String = cause.to_string().chars().take(200).collect();
        self.faults.push(format!("In {part}: {cause}. {consequence}."));
    }

    fn overreach(&mut self, part: &str, cause: impl ToString, consequence: &str) {
        self.is_overreaching = true;
        self.note(
            part,
            cause,
            &format!("{consequence}, its Accept rules match nothing, and its Pass rules deny"),
        );
    }

    fn tier(&mut self, spec: &Value) -> Tier {
        match (spec["tier"].as_str(), u16::deserialize(&spec["priority"])) {
            (Some("Admin"), Ok(priority)) => Tier::Admin(priority),
            (Some("Baseline"), Ok(priority)) => Tier::Baseline(priority),
            _ => {
                let cause = format!("tier {} with priority {} is unknown", spec["tier"], spec["priority"]);
                self.overreach("spec", cause, "The policy comes first of all");
                Tier::Admin(0)
            }
        }
    }

    fn subjects(&mut self, subject: &Value) -> PodSelector {
        let Pods { namespace_selector, pod_selector } = match WrittenPeer::deserialize(subject) {
            Ok(WrittenPeer::Namespaces(namespace_selector)) => Pods { namespace_selector, ..Pods::default() },
            Ok(WrittenPeer::Pods(pods)) => pods,
            _ => {
                self.overreach(
                    "spec.subject",
                    "it is neither namespaces nor pods",
                    "The policy selects every pod",
                );
                Pods::default()
            }
        };
        let [namespaces, pods] = [namespace_selector, pod_selector].map(|mut written| {
            written.match_expressions.get_or_insert_default().retain(|it| {
                let note =
                    |cause| self.overreach("spec.subject", cause, "The policy selects without that test");
                validate(it).map_err(note).is_ok()
            });
            selector(written)
        });
        PodSelector { scope: Scope::Matching(namespaces), pods }
    }

    fn rules(&mut self, direction: Direction, list: &Value) -> Vec<Rule> {
        let mut rules = Vec::new();
        // Anything else in a list's place is read as one rule, and fails as that.
        let list = list.as_array().map_or_else(|| std::slice::from_ref(list), Vec::as_slice);
        for (index, written) in list.iter().enumerate().filter(|(_, it)| !it.is_null()) {
            let part = format!("spec.{}[{index}]", direction.label());
            let name = written["name"].as_str().filter(|name| !name.is_empty()).unwrap_or(&part).to_owned();
            match self.rule(direction, written, &part) {
                Ok(rule) if self.is_overreaching && rule.base.action == Action::Accept => {}
                Ok(Rule { base, groups }) => {
                    let action = if self.is_overreaching { Action::Deny } else { base.action };
                    rules.push(Rule { base: policy::Rule { name, action, ..base }, groups });
                }
                Err(cause) if written["action"] == "Accept" => {
                    self.note(&part, cause, "The rule matches nothing")
                }
                Err(cause) => {
                    self.note(&part, cause, "The rule denies everything");
                    rules.push(Rule { base: policy::Rule::deny_all(name), groups: Vec::new() });
                }
            }
        }
        rules
    }

    fn rule(&mut self, direction: Direction, written: &Value, part: &str) -> Result<Rule> {
        let WrittenRule { action, peers, protocols, .. } = WrittenRule::deserialize(written)?;
        ensure!(!peers.is_empty(), "it has no peers");
        let (mut rule, mut selection) =
            (policy::Rule { action, ..policy::Rule::default() }, Selection::default());
        for peer in peers {
            let pods = |namespaces, pods| {
                anyhow::Ok(PodSelector { scope: Scope::Matching(checked(namespaces)?), pods: checked(pods)? })
            };
            match peer {
                WrittenPeer::Namespaces(all) => {
                    _ = selection.any_of.insert(pods(all, LabelSelector::default())?)
                }
                WrittenPeer::Pods(it) => {
                    _ = selection.any_of.insert(pods(it.namespace_selector, it.pod_selector)?)
                }
                WrittenPeer::Nodes(nodes) => _ = selection.nodes.insert(checked(nodes)?),
                WrittenPeer::Networks(networks) => {
                    for network in networks {
                        let cidr = prefix(&network).with_context(|| format!("{network:?} is not a CIDR"))?;
                        rule.peers.push(Peer::Block { cidr, except: Vec::new() });
                    }
                }
                WrittenPeer::DomainNames(_) if action == Action::Accept => {
                    self.note(part, "hostlane does not support domainNames", "That peer matches nothing")
                }
                WrittenPeer::DomainNames(_) => bail!("hostlane does not support domainNames"),
            }
        }
        rule.ports.extend(protocols.is_empty().then_some(Port::Any));
        let mut names = BTreeSet::new();
        for written in protocols {
            match written {
                WrittenProtocol::Tcp(it) => rule.ports.push(it.port(Protocol::Tcp)?),
                WrittenProtocol::Udp(it) => rule.ports.push(it.port(Protocol::Udp)?),
                WrittenProtocol::Sctp(it) => rule.ports.push(it.port(Protocol::Sctp)?),
                WrittenProtocol::DestinationNamedPort(name) => _ = names.insert(name),
            }
        }
        let has_only_pods = rule.peers.is_empty() && selection.nodes.is_empty();
        ensure!(names.is_empty() || has_only_pods, "nodes and networks have no named ports");
        let mut groups = Vec::new();
        for protocol in PROTOCOLS.into_iter().filter(|_| !names.is_empty()) {
            match direction {
                Direction::Ingress => {
                    rule.ports.extend(names.iter().map(|it| Port::Named(protocol, it.clone())))
                }
                Direction::Egress => groups
                    .push(Selection { named_ports: Some((protocol, names.clone())), ..selection.clone() }),
            }
        }
        groups.extend((selection != Selection::default()).then_some(selection));
        Ok(Rule { base: rule, groups })
    }
}

impl Attributes {
    fn port(self, protocol: Protocol) -> Result<Port> {
        let (first, last) = match self.destination_port {
            WrittenPort::Number(number) => (number, number),
            WrittenPort::Range { start, end } => (start, end),
        };
        ensure!(first <= last, "the port range {first} to {last} is empty");
        Ok(Port::Range(protocol, first..=last))
    }
}

fn checked(written: LabelSelector) -> Result<Selector> {
    written.match_expressions.iter().flatten().try_for_each(validate)?;
    Ok(selector(written))
}

/// The API server checks this in a NetworkPolicy, but not in a custom resource.
fn validate(LabelSelectorRequirement { operator, values, .. }: &LabelSelectorRequirement) -> Result<()> {
    match (operator.as_str(), values.as_ref().is_some_and(|values| !values.is_empty())) {
        ("In" | "NotIn", true) | ("Exists" | "DoesNotExist", false) => Ok(()),
        ("In" | "NotIn", false) => bail!("the operator {operator} needs values"),
        ("Exists" | "DoesNotExist", true) => bail!("the operator {operator} takes no values"),
        _ => bail!("the operator {operator:?} is not one of In, NotIn, Exists and DoesNotExist"),
    }
}
