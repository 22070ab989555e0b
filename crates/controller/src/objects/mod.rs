//! From Kubernetes' objects to the cluster's inputs.

mod pod;
mod policy;
mod service;

use std::collections::BTreeMap;
use std::net::IpAddr;

use clap::Args;
use hostlane_model::address::NodeIp;
use hostlane_model::policy::Protocol;
use hostlane_model::view;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Namespace, Node};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::annotations::Annotations;
use crate::cluster::input::{self, Key};
use crate::cluster::{Cluster, Kind};

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

/// The operator's say in how objects are read.
#[derive(Args, Clone, Debug, Default)]
pub struct Allowances {
    /// The namespaces whose pods may raise their priority with hostlane.io/dscp.
    #[arg(long, value_delimiter = ',')]
    pub priority_namespaces: Vec<String>,

    /// The RuntimeClasses that run pods on the node's own kernel. Pods of any other stay on the overlay.
    #[arg(long, value_delimiter = ',', default_value = "runc,crun,nvidia")]
    pub native_runtime_classes: Vec<String>,
}

impl Allowances {
    fn annotations(&self, namespace: &str, all: &BTreeMap<String, String>) -> Annotations {
        Annotations::parse(all, self.priority_namespaces.iter().any(|allowed| allowed == namespace))
    }
}

/// A kind of object that the controller watches.
pub trait Object: k8s_openapi::Metadata<Ty = ObjectMeta> + Sized {
    type Input: Send;
    const WATCHED_AS: Kind;
    const STORE: fn(&mut Cluster, Key, Option<Self::Input>);

    /// `None` if the object is of no concern.
    fn reduce(self, allowances: &Allowances) -> Option<Self::Input>;

    fn key(&self) -> Key {
        let ObjectMeta { namespace, name, .. } = self.metadata();
        Key { namespace: namespace.clone().unwrap_or_default(), name: name.clone().unwrap_or_default() }
    }

    fn apply(self, allowances: &Allowances, cluster: &mut Cluster) {
        Self::STORE(cluster, self.key(), self.reduce(allowances));
    }
}

impl Object for Node {
    type Input = input::Node;
    const WATCHED_AS: Kind = Kind::Node;
    const STORE: fn(&mut Cluster, Key, Option<Self::Input>) = Cluster::set_node;

    fn reduce(self, _: &Allowances) -> Option<Self::Input> {
        let listed = self.status.and_then(|status| status.addresses).unwrap_or_default();
        let has_internal = listed.iter().any(|listed| listed.type_ == "InternalIP");
        let preferred = if has_internal { "InternalIP" } else { "ExternalIP" };
        let (first, rest): (Vec<_>, Vec<_>) = listed.iter().partition(|listed| listed.type_ == preferred);
        let mut network = view::Node::default();
        for listed in first.into_iter().chain(rest) {
            let Some(own) = address(&listed.address).map(NodeIp) else { continue };
            if listed.type_ == preferred
                && network.addresses.iter().all(|known| known.family() != own.family())
            {
                network.addresses.push(own);
            } else if !network.addresses.contains(&own) && !network.other_addresses.contains(&own) {
                network.other_addresses.push(own);
            }
        }
        let spec = self.spec.unwrap_or_default();
        let cidrs = spec.pod_cidrs.unwrap_or_else(|| spec.pod_cidr.into_iter().collect());
        network.pod_cidrs = cidrs.iter().filter_map(|cidr| prefix(cidr)).collect();
        Some(input::Node { network, zone: self.metadata.labels.and_then(|mut all| all.remove(ZONE_LABEL)) })
    }
}

impl Object for Namespace {
    type Input = input::Namespace;
    const WATCHED_AS: Kind = Kind::Namespace;
    const STORE: fn(&mut Cluster, Key, Option<Self::Input>) = Cluster::set_namespace;

    fn reduce(self, allowances: &Allowances) -> Option<Self::Input> {
        let ObjectMeta { name, uid, labels, annotations, .. } = self.metadata;
        Some(input::Namespace {
            uid: uid.unwrap_or_default(),
            labels: labels.unwrap_or_default().into(),
            annotations: allowances.annotations(&name?, &annotations.unwrap_or_default()),
        })
    }
}

/// Kubernetes has long accepted leading zeros in IPv4, and reads them as decimal.
fn address(text: &str) -> Option<IpAddr> {
    text.parse().ok().or_else(|| {
        let octet = |part: &str| part.parse().ok().filter(|_| !part.starts_with('+'));
        let octets: Vec<u8> = text.split('.').map(octet).collect::<Option<_>>()?;
        Some(<[u8; 4]>::try_from(octets).ok()?.into())
    })
}

/// Host bits may be set, and mean nothing.
fn prefix(text: &str) -> Option<IpNet> {
    let (network, length) = text.split_once('/')?;
    Some(IpNet::new(address(network)?, length.parse().ok()?).ok()?.trunc())
}

fn protocol(name: Option<&str>) -> Option<Protocol> {
    match name {
        None | Some("TCP") => Some(Protocol::Tcp),
        Some("UDP") => Some(Protocol::Udp),
        Some("SCTP") => Some(Protocol::Sctp),
        Some(_) => None,
    }
}

fn port_number(number: i32) -> Option<u16> {
    u16::try_from(number).ok().filter(|&number| number != 0)
}
