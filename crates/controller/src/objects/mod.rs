//! From the API server's JSON to the cluster's inputs.
//!
//! Only the fields that matter are decoded, so that nothing in the others can make an object unreadable.

mod addresses;
mod cluster_policy;
mod node;
mod pod;
mod policy;
mod service;

use std::collections::BTreeMap;

use anyhow::ensure;
use clap::Args;
pub use cluster_policy::ClusterNetworkPolicy;
use hostlane_model::policy::Protocol;
pub use node::Node;
pub use pod::Pod;
pub use policy::NetworkPolicy;
use serde::Deserialize;
use serde::de::DeserializeOwned;
pub use service::{EndpointSlice, Service};

use crate::annotations::Annotations;
use crate::cluster::input::{self, Created, Key};
use crate::cluster::selector::Labels;
use crate::cluster::{Cluster, Kind, Subject};

/// Of a pod or a namespace.
pub const MAX_LABELS: usize = 1000;

/// The operator's say in how objects are read.
#[derive(Args, Clone, Debug, Default)]
pub struct Allowances {
    /// The namespaces whose pods may raise their priority with hostlane.io/dscp.
    #[arg(long, value_delimiter = ',')]
    pub priority_namespaces: Vec<String>,

    /// The RuntimeClasses that run pods on the node's own kernel. Pods of any other stay on the overlay.
    #[arg(long, value_delimiter = ',', default_value = "runc,crun,nvidia")]
    pub native_runtime_classes: Vec<String>,

    /// KEY=VALUE. The pods of a node that lacks any of these labels stay on the overlay.
    #[arg(long = "lane-node-label")]
    pub lane_node_labels: Vec<String>,
}

impl Allowances {
    fn annotations(&self, namespace: &str, all: &BTreeMap<String, String>) -> Annotations {
        Annotations::parse(all, self.priority_namespaces.iter().any(|allowed| allowed == namespace))
    }
}

/// The part of an object's metadata that the API server writes.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Identity {
    namespace: String,
    name: String,
    uid: String,
    creation_timestamp: Option<Created>,
    generation: Option<i64>,
    pub resource_version: String,
}

/// The part that users write.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Tags {
    labels: Option<BTreeMap<String, String>>,
    annotations: Option<BTreeMap<String, String>>,
    deletion_grace_period_seconds: Option<i64>,
    owner_references: Option<Vec<Owner>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Owner {
    kind: String,
    name: String,
    controller: Option<bool>,
}

#[derive(Deserialize)]
pub struct Metadata<T> {
    pub metadata: T,
}

/// A kind of object that the controller watches.
pub trait Object: DeserializeOwned + 'static {
    type Input: Send;
    const KIND: Kind;
    /// Where the API server lists it.
    const PATH: &str;
    const STORE: fn(&mut Cluster, Key, Option<Self::Input>);
    /// What becomes of one that is refused, for its Event.
    const IF_REFUSED: &str;
    /// Whether it needs a CRD, which a cluster may lack.
    const IS_CUSTOM: bool = false;

    /// `None` if the object is of no concern. An error refuses it.
    fn reduce(self, identity: &Identity, allowances: &Allowances) -> anyhow::Result<Option<Self::Input>>;

    /// What of an object that was taken is not in force as it is written.
    fn shortfall(_input: &Self::Input) -> Option<String> {
        None
    }

    /// What stands for an object that is refused, where leaving it out would not fail closed.
    fn stand_in(_json: &str, _identity: &Identity) -> Option<Self::Input> {
        None
    }
}

/// What one event, or one item of a list, means for the cluster.
pub struct Reading<K: Object> {
    pub identity: Identity,
    input: Option<K::Input>,
    refusal: Option<String>,
}

impl<K: Object> Reading<K> {
    /// Fails only if the object cannot even be named.
    pub fn of(json: &str, allowances: &Allowances) -> serde_json::Result<Self> {
        let Self { identity, .. } = Self::deletion(json)?;
        let decoded = serde_json::from_str::<K>(json);
        let decoded = decoded.map_err(|error| anyhow::anyhow!("hostlane cannot read it: {error}"));
        let (input, refusal) = match decoded.and_then(|object| object.reduce(&identity, allowances)) {
            Ok(input) => {
                let shortfall = input.as_ref().and_then(K::shortfall);
                (input, shortfall)
            }
            Err(cause) => {
                let cause: String = cause.to_string().chars().take(200).collect();
                (K::stand_in(json, &identity), Some(format!("{cause}. {}.", K::IF_REFUSED)))
            }
        };
        Ok(Self { identity, input, refusal })
    }

    pub fn deletion(json: &str) -> serde_json::Result<Self> {
        let Metadata { metadata } = serde_json::from_str(json)?;
        Ok(Self { identity: metadata, input: None, refusal: None })
    }

    pub fn apply(self, cluster: &mut Cluster) {
        let subject = Subject { kind: K::KIND, key: self.identity.key(), uid: self.identity.uid };
        K::STORE(cluster, subject.key.clone(), self.input);
        cluster.set_refusal(subject, self.refusal);
    }

    /// Takes a whole list, and drops whatever it leaves out.
    pub fn replace_all(listed: Vec<Self>, cluster: &mut Cluster) {
        let kept: std::collections::HashSet<_> = listed.iter().map(|it| it.identity.key()).collect();
        for Key { namespace, name } in cluster.keys(K::KIND).into_iter().filter(|key| !kept.contains(key)) {
            let identity = Identity { namespace, name, ..Identity::default() };
            Self { identity, input: None, refusal: None }.apply(cluster);
        }
        listed.into_iter().for_each(|reading| reading.apply(cluster));
    }
}

impl Identity {
    fn key(&self) -> Key {
        Key { namespace: self.namespace.clone(), name: self.name.clone() }
    }

    fn created(&self) -> Created {
        self.creation_timestamp.clone().unwrap_or_default()
    }
}

#[derive(Deserialize)]
pub struct Namespace {
    metadata: Tags,
}

impl Object for Namespace {
    type Input = input::Namespace;
    const KIND: Kind = Kind::Namespace;
    const PATH: &str = "/api/v1/namespaces";
    const STORE: fn(&mut Cluster, Key, Option<Self::Input>) = Cluster::set_namespace;
    const IF_REFUSED: &str = "Its pods get no network";

    fn reduce(self, identity: &Identity, allowances: &Allowances) -> anyhow::Result<Option<Self::Input>> {
        Ok(Some(input::Namespace {
            uid: identity.uid.clone(),
            labels: labels(self.metadata.labels)?,
            annotations: allowances
                .annotations(&identity.name, &self.metadata.annotations.unwrap_or_default()),
        }))
    }
}

fn labels(labels: Option<BTreeMap<String, String>>) -> anyhow::Result<Labels> {
    let labels = labels.unwrap_or_default();
    ensure!(labels.len() <= MAX_LABELS, "It has more than {MAX_LABELS} labels");
    Ok(labels.into())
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
