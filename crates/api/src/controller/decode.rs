//! From chunks back to whole updates. What a later version adds is skipped, and allows nothing.

use std::net::SocketAddr;

use hostlane_model::address::NodeIp;
use hostlane_model::limits::Limits;
use hostlane_model::policy::{GroupId, Member, NamedPorts};
use hostlane_model::reason::Reason;
use hostlane_model::{policy as model, service, view};
use ipnet::IpNet;
use prost::Message;

use super::change::Kind;
use super::*;
use crate::address::{self, Malformed};

/// Gathers the chunks of one stream.
#[derive(Debug, Default)]
pub struct Assembler {
    changes: Vec<view::Change>,
}

impl Assembler {
    /// Returns the update that this chunk completes, if it does.
    pub fn push(&mut self, chunk: Chunk) -> Result<Option<(view::Update, End)>, Malformed> {
        for part in chunk.parts {
            let part = Changes::decode(part).map_err(|_| Malformed("part"))?;
            for kind in part.changes.into_iter().filter_map(|change| change.kind) {
                self.changes.push(change(kind)?);
            }
        }
        Ok(chunk.end.map(|end| {
            let changes = std::mem::take(&mut self.changes);
            (view::Update { generation: end.generation, snapshot: end.snapshot, changes }, end)
        }))
    }
}

fn change(kind: Kind) -> Result<view::Change, Malformed> {
    let member = |member| endpoint(member).map(|at| Member { address: at.ip(), port: at.port() });
    Ok(match kind {
        Kind::Node(change) => view::Change::Node(change.name, change.value.map(node).transpose()?),
        Kind::Pod(change) => view::Change::Pod(change.uid, change.value.map(pod).transpose()?),
        Kind::Policy(change) | Kind::ClusterPolicy(change) => {
            view::Change::Policy(change.name.into(), change.value.map(policy).transpose()?)
        }
        Kind::Members(change) => view::Change::Members {
            group: GroupId(change.group),
            added: each(change.added, member)?,
            removed: each(change.removed, member)?,
        },
        Kind::GroupRemoved(group) => view::Change::GroupRemoved(GroupId(group)),
        Kind::Address(change) => {
            view::Change::Address(address::decode(&change.address)?, change.node.map(Into::into))
        }
        Kind::BaseRevision(revision) => view::Change::BaseRevision(revision),
        Kind::Frontend(address) => view::Change::Frontend(endpoint(address)?),
        Kind::Service(change) => view::Change::Service(
            endpoint(change.address.unwrap_or_default())?,
            change.value.map(service_port).transpose()?,
        ),
    })
}

fn each<T, U>(items: Vec<T>, decode: impl Fn(T) -> Result<U, Malformed>) -> Result<Vec<U>, Malformed> {
    items.into_iter().map(decode).collect()
}

fn port_number(port: u32) -> Result<u16, Malformed> {
    port.try_into().map_err(|_| Malformed("port"))
}

pub fn endpoint(endpoint: Endpoint) -> Result<SocketAddr, Malformed> {
    Ok(SocketAddr::new(address::decode(&endpoint.address)?, port_number(endpoint.port)?))
}

impl End {
    pub fn replica_addresses(self) -> Result<Vec<SocketAddr>, Malformed> {
        each(self.replicas, endpoint)
    }
}

fn prefix(prefix: Prefix) -> Result<IpNet, Malformed> {
    let address = address::decode(&prefix.address)?;
    let length = u8::try_from(prefix.length).ok();
    length.and_then(|length| IpNet::new(address, length).ok()).ok_or(Malformed("prefix"))
}

fn protocol(protocol: Protocol) -> Option<model::Protocol> {
    match protocol {
        Protocol::Unspecified => None,
        Protocol::Tcp => Some(model::Protocol::Tcp),
        Protocol::Udp => Some(model::Protocol::Udp),
        Protocol::Sctp => Some(model::Protocol::Sctp),
    }
}

fn node(node: Node) -> Result<view::Node, Malformed> {
    let node_ip = |bytes: Vec<u8>| address::decode(&bytes).map(NodeIp);
    Ok(view::Node {
        addresses: each(node.addresses, node_ip)?,
        other_addresses: each(node.other_addresses, node_ip)?,
        pod_cidrs: each(node.pod_cidrs, prefix)?,
        encryption: match node.encryption {
            None => view::Encryption::Keyless,
            Some(node::Encryption::Off(_)) => view::Encryption::Off,
            Some(node::Encryption::Wireguard(it)) => view::Encryption::On(wireguard(it)?),
        },
    })
}

pub fn wireguard(Wireguard { public_key, port }: Wireguard) -> Result<view::Wireguard, Malformed> {
    let public_key = public_key[..].try_into().map_err(|_| Malformed("public key"))?;
    Ok(view::Wireguard { public_key, port: port_number(port)? })
}

fn pod(pod: Pod) -> Result<view::LocalPod, Malformed> {
    let mut ports = NamedPorts::new();
    for port in pod.ports {
        if let Some(protocol) = protocol(port.protocol()) {
            ports.entry(port.name).or_default().push((protocol, port_number(port.port)?));
        }
    }
    let limits = Limits {
        egress_bandwidth: pod.egress_bandwidth,
        ingress_bandwidth: pod.ingress_bandwidth,
        connection_bandwidth: pod.connection_bandwidth,
        dscp: pod.dscp.map(u8::try_from).transpose().map_err(|_| Malformed("DSCP"))?,
        max_connections: pod.max_connections,
    };
    let mut policies = Vec::from_iter(pod.policies.into_iter().chain(pod.cluster_policies).map(Into::into));
    policies.sort_unstable();
    Ok(view::LocalPod {
        namespace: pod.namespace,
        name: pod.name,
        workload: pod.workload,
        policies,
        ports,
        limits,
        seccomp: pod.seccomp,
        rdma: match Rdma::try_from(pod.rdma).unwrap_or_default() {
            Rdma::Unasked => view::Rdma::Unasked,
            Rdma::Asked => view::Rdma::Asked,
            Rdma::InvalidAnnotation => view::Rdma::InvalidAnnotation,
        },
        stopping: pod.stopping,
        ineligible: pod.ineligible.map(Reason::from),
    })
}

fn policy(policy: Policy) -> Result<model::Policy, Malformed> {
    let rules = |rules: Option<Rules>| rules.map(|rules| each(rules.rules, rule)).transpose();
    let priority = |number: u32| number.try_into().map_err(|_| Malformed("priority"));
    let tier = match policy.tier {
        Some(policy::Tier::Admin(number)) => model::Tier::Admin(priority(number)?),
        None => model::Tier::NetworkPolicy,
        Some(policy::Tier::Baseline(number)) => model::Tier::Baseline(priority(number)?),
    };
    Ok(model::Policy { tier, ingress: rules(policy.ingress)?, egress: rules(policy.egress)? })
}

fn rule(Rule { peers, ports, action, name }: Rule) -> Result<model::Rule, Malformed> {
    let sent = peers.len() + ports.len();
    let peers = each(peers.into_iter().filter_map(|peer| peer.kind).collect(), peer)?;
    let ports = Vec::from_iter(each(ports, port)?.into_iter().flatten());
    let action = match (Action::try_from(action), peers.len() + ports.len() == sent) {
        (Ok(Action::Accept), _) => model::Action::Accept,
        (Ok(Action::Deny), true) => model::Action::Deny,
        (Ok(Action::Pass), true) => model::Action::Pass,
        _ => return Ok(model::Rule::deny_all(name)),
    };
    Ok(model::Rule { name, action, peers, ports })
}

fn peer(kind: peer::Kind) -> Result<model::Peer, Malformed> {
    Ok(match kind {
        peer::Kind::Any(_) => model::Peer::Any,
        peer::Kind::Group(group) => model::Peer::Pods(GroupId(group)),
        peer::Kind::UnknownToGroup(known) => model::Peer::Unknown(GroupId(known)),
        peer::Kind::Block(block) => model::Peer::Block {
            cidr: prefix(block.cidr.unwrap_or_default())?,
            except: each(block.except, prefix)?,
        },
    })
}

fn port(port: Port) -> Result<Option<model::Port>, Malformed> {
    Ok(match (protocol(port.protocol()), port.kind) {
        (_, Some(port::Kind::Any(_))) => Some(model::Port::Any),
        (Some(protocol), Some(port::Kind::Range(range))) => {
            Some(model::Port::Range(protocol, port_number(range.first)?..=port_number(range.last)?))
        }
        (Some(protocol), Some(port::Kind::Name(name))) => Some(model::Port::Named(protocol, name)),
        (Some(protocol), Some(port::Kind::ResolvedByGroup(group))) => {
            Some(model::Port::Resolved(protocol, GroupId(group)))
        }
        (None, _) | (_, None) => None,
    })
}

fn service_port(port: ServicePort) -> Result<service::ServicePort, Malformed> {
    let backends = match port.ineligible {
        Some(label) => Err(Reason::from(label)),
        None => Ok(each(port.backends, endpoint)?),
    };
    Ok(service::ServicePort { name: port.name, backends })
}
