//! From the model's changes to chunks of bounded size.

use std::net::SocketAddr;

use hostlane_model::policy::{Member, is_cluster_wide};
use hostlane_model::{policy as model, service, view};
use ipnet::IpNet;
use prost::Message;

use super::change::Kind;
use super::*;
use crate::address;

/// An encoded [`Changes`]. Clones share their bytes.
pub type Part = prost::bytes::Bytes;

/// A part ends with the change that takes it past this size, and a chunk with such a part.
const TARGET_BYTES: usize = 64 << 10;
const MEMBERS_PER_CHANGE: usize = 2048;

pub fn parts<'a>(changes: impl IntoIterator<Item = &'a view::Change>) -> Vec<Part> {
    let mut parts = Vec::new();
    let mut part = Vec::new();
    for kind in changes.into_iter().flat_map(kinds) {
        // Concatenated messages decode as one, with their repeated fields joined.
        part.extend(Changes { changes: vec![Change { kind: Some(kind) }] }.encode_to_vec());
        if part.len() >= TARGET_BYTES {
            parts.push(std::mem::take(&mut part).into());
        }
    }
    parts.extend((!part.is_empty()).then(|| part.into()));
    parts
}

pub fn chunks(parts: Vec<Part>, end: End) -> Vec<Chunk> {
    let mut chunks = Vec::new();
    let (mut chunk, mut size) = (Chunk::default(), 0);
    for part in parts {
        if size >= TARGET_BYTES {
            chunks.push(std::mem::take(&mut chunk));
            size = 0;
        }
        size += part.len();
        chunk.parts.push(part);
    }
    chunks.push(Chunk { end: Some(end), ..chunk });
    chunks
}

fn kinds(change: &view::Change) -> Vec<Kind> {
    let kind = match change {
        view::Change::Node(name, node) => {
            Kind::Node(NodeChange { name: name.clone(), value: node.as_ref().map(Into::into) })
        }
        view::Change::Pod(uid, pod) => {
            Kind::Pod(PodChange { uid: uid.clone(), value: pod.as_ref().map(Into::into) })
        }
        view::Change::Policy(name, policy) => {
            let kind = if is_cluster_wide(name) { Kind::ClusterPolicy } else { Kind::Policy };
            kind(PolicyChange { name: name.to_string(), value: policy.as_ref().map(Into::into) })
        }
        view::Change::Members { group, added, removed } => return members(group.0, added, removed),
        view::Change::GroupRemoved(group) => Kind::GroupRemoved(group.0),
        view::Change::Address(pod, node) => Kind::Address(AddressChange {
            address: address::encode(*pod),
            node: node.as_deref().map(Into::into),
        }),
        view::Change::BaseRevision(revision) => Kind::BaseRevision(*revision),
        view::Change::Frontend(address) => Kind::Frontend((*address).into()),
        view::Change::Service(address, port) => Kind::Service(ServiceChange {
            address: Some((*address).into()),
            value: port.as_ref().map(Into::into),
        }),
    };
    vec![kind]
}

fn members(group: u64, added: &[Member], removed: &[Member]) -> Vec<Kind> {
    let change = |added: &[Member], removed: &[Member]| {
        let endpoint = |member: &Member| SocketAddr::new(member.address, member.port).into();
        Kind::Members(MembersChange {
            group,
            added: added.iter().map(endpoint).collect(),
            removed: removed.iter().map(endpoint).collect(),
        })
    };
    if added.len() + removed.len() <= MEMBERS_PER_CHANGE {
        return vec![change(added, removed)];
    }
    let removals = removed.chunks(MEMBERS_PER_CHANGE).map(|removed| change(&[], removed));
    removals.chain(added.chunks(MEMBERS_PER_CHANGE).map(|added| change(added, &[]))).collect()
}

impl From<SocketAddr> for Endpoint {
    fn from(endpoint: SocketAddr) -> Self {
        Self { address: address::encode(endpoint.ip()), port: endpoint.port().into() }
    }
}

impl From<&IpNet> for Prefix {
    fn from(prefix: &IpNet) -> Self {
        Self { address: address::encode(prefix.addr()), length: prefix.prefix_len().into() }
    }
}

impl From<&view::Node> for Node {
    fn from(node: &view::Node) -> Self {
        Self {
            addresses: node.addresses.iter().map(|own| address::encode(own.0)).collect(),
            other_addresses: node.other_addresses.iter().map(|own| address::encode(own.0)).collect(),
            pod_cidrs: node.pod_cidrs.iter().map(Into::into).collect(),
            encryption: match node.encryption {
                view::Encryption::Keyless => None,
                view::Encryption::Off => Some(node::Encryption::Off(Any {})),
                view::Encryption::On(wireguard) => Some(node::Encryption::Wireguard(wireguard.into())),
            },
        }
    }
}

impl From<view::Wireguard> for Wireguard {
    fn from(view::Wireguard { public_key, port }: view::Wireguard) -> Self {
        Self { public_key: public_key.into(), port: port.into() }
    }
}

impl From<&view::LocalPod> for Pod {
    fn from(pod: &view::LocalPod) -> Self {
        let ports = pod.ports.iter().flat_map(|(name, ports)| {
            ports.iter().map(|&(protocol, port)| NamedPort {
                name: name.clone(),
                protocol: Protocol::from(protocol).into(),
                port: port.into(),
            })
        });
        let (cluster_policies, policies) =
            pod.policies.iter().map(ToString::to_string).partition(|name| is_cluster_wide(name));
        let limits = pod.limits;
        Self {
            namespace: pod.namespace.clone(),
            name: pod.name.clone(),
            policies,
            cluster_policies,
            workload: pod.workload.clone(),
            ports: ports.collect(),
            ineligible: pod.ineligible.map(|reason| reason.label().into()),
            egress_bandwidth: limits.egress_bandwidth,
            ingress_bandwidth: limits.ingress_bandwidth,
            connection_bandwidth: limits.connection_bandwidth,
            dscp: limits.dscp.map(Into::into),
            max_connections: limits.max_connections,
            seccomp: pod.seccomp,
            rdma: match pod.rdma {
                view::Rdma::Unasked => Rdma::Unasked,
                view::Rdma::Asked => Rdma::Asked,
                view::Rdma::InvalidAnnotation => Rdma::InvalidAnnotation,
            } as i32,
            stopping: pod.stopping,
        }
    }
}

impl From<model::Protocol> for Protocol {
    fn from(protocol: model::Protocol) -> Self {
        match protocol {
            model::Protocol::Tcp => Self::Tcp,
            model::Protocol::Udp => Self::Udp,
            model::Protocol::Sctp => Self::Sctp,
        }
    }
}

impl From<&model::Policy> for Policy {
    fn from(policy: &model::Policy) -> Self {
        let rule = |rule: &model::Rule| Rule {
            peers: rule.peers.iter().map(Into::into).collect(),
            ports: rule.ports.iter().map(Into::into).collect(),
            action: match rule.action {
                model::Action::Accept => Action::Accept,
                model::Action::Deny => Action::Deny,
                model::Action::Pass => Action::Pass,
            }
            .into(),
            name: rule.name.clone(),
        };
        let rules = |rules: &[model::Rule]| Rules { rules: rules.iter().map(rule).collect() };
        let tier = match policy.tier {
            model::Tier::Admin(priority) => Some(policy::Tier::Admin(priority.into())),
            model::Tier::NetworkPolicy => None,
            model::Tier::Baseline(priority) => Some(policy::Tier::Baseline(priority.into())),
        };
        Self {
            tier,
            ingress: policy.ingress.as_deref().map(rules),
            egress: policy.egress.as_deref().map(rules),
        }
    }
}

impl From<&model::Peer> for Peer {
    fn from(peer: &model::Peer) -> Self {
        let kind = match peer {
            model::Peer::Any => peer::Kind::Any(Any {}),
            model::Peer::Pods(group) => peer::Kind::Group(group.0),
            model::Peer::Unknown(known) => peer::Kind::UnknownToGroup(known.0),
            model::Peer::Block { cidr, except } => peer::Kind::Block(Block {
                cidr: Some(cidr.into()),
                except: except.iter().map(Into::into).collect(),
            }),
        };
        Self { kind: Some(kind) }
    }
}

impl From<&model::Port> for Port {
    fn from(port: &model::Port) -> Self {
        let (protocol, kind) = match port {
            model::Port::Any => (Protocol::Unspecified, port::Kind::Any(Any {})),
            model::Port::Range(protocol, ports) => {
                let range = PortRange { first: (*ports.start()).into(), last: (*ports.end()).into() };
                ((*protocol).into(), port::Kind::Range(range))
            }
            model::Port::Named(protocol, name) => ((*protocol).into(), port::Kind::Name(name.clone())),
            model::Port::Resolved(protocol, group) => {
                ((*protocol).into(), port::Kind::ResolvedByGroup(group.0))
            }
        };
        Self { protocol: protocol.into(), kind: Some(kind) }
    }
}

impl From<&service::ServicePort> for ServicePort {
    fn from(port: &service::ServicePort) -> Self {
        Self {
            name: port.name.clone(),
            backends: port.backends.iter().flatten().map(|&backend| backend.into()).collect(),
            ineligible: port.backends.as_ref().err().map(|reason| reason.label().into()),
        }
    }
}
