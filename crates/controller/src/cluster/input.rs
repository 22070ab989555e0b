//! Kubernetes' objects, reduced to what the cluster reads. Two that compare equal change nothing.

use std::collections::BTreeMap;
use std::net::IpAddr;

use hostlane_model::address::Family;
use hostlane_model::policy::{self, NamedPorts};
use hostlane_model::reason::Reason;
use hostlane_model::view;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use super::policies::Size;
use super::selector::{Labels, PodSelector, Selection, Selector};
use crate::annotations::Annotations;

/// The namespace is empty for kinds that have none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    pub namespace: String,
    pub name: String,
}

impl std::fmt::Display for Key {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.name)
    }
}

/// An object's `creationTimestamp` as the API server wrote it, which sorts by time.
pub type Created = String;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub network: view::Node,
    pub labels: Labels,
    /// Why its pods stay on the overlay.
    pub ineligible: Option<Reason>,
    /// Its condition NetworkUnavailable, if hostlane set that.
    pub is_unavailable: Option<bool>,
}

impl Node {
    pub fn zone(&self) -> Option<&str> {
        self.labels.get("topology.kubernetes.io/zone")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Namespace {
    pub uid: String,
    pub labels: Labels,
    pub annotations: Annotations,
}

/// A pod that is scheduled, has not finished, and has a network of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    pub uid: String,
    pub mirrored: Option<Mirrored>,
    pub node: String,
    pub workload: Option<String>,
    pub labels: Labels,
    pub annotations: Annotations,
    pub ports: NamedPorts,
    pub status_addresses: Vec<IpAddr>,
    /// Why its spec keeps it on the overlay.
    pub ineligible: Option<Reason>,
    pub stopping: bool,
}

/// The static pod that a mirror pod claims to stand for. Whoever may create a pod can claim so.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mirrored {
    pub uid: String,
    pub claimed_at: Created,
}

impl Pod {
    pub fn runtime_uid(&self) -> &str {
        self.mirrored.as_ref().map_or(&self.uid, |mirrored| &mirrored.uid)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    pub uid: String,
    pub created: Created,
    pub size: Size,
    pub subjects: Selector,
    pub ingress: Option<Vec<Rule>>,
    pub egress: Option<Vec<Rule>>,
}

#[derive(Clone, Debug)]
pub struct ClusterPolicy {
    pub spec: TieredPolicy,
    /// What is not enforced as it is written.
    pub shortfall: Option<String>,
    pub generation: Option<i64>,
    pub version: String,
    /// What hostlane last said in its status.
    pub condition: Option<Condition>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TieredPolicy {
    pub tier: policy::Tier,
    pub subjects: PodSelector,
    pub ingress: Vec<Rule>,
    pub egress: Vec<Rule>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    pub base: policy::Rule,
    /// Further peers, and with named ports further ports, that wait for their group's ID.
    pub groups: Vec<Selection>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    pub uid: String,
    pub cluster_ips: Vec<IpAddr>,
    /// TCP ports, by name.
    pub ports: BTreeMap<String, u16>,
    /// `internalTrafficPolicy: Local`.
    pub node_local: bool,
    pub ineligible: Option<Reason>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EndpointSlice {
    pub service: String,
    pub family: Family,
    /// TCP ports, by name.
    pub ports: BTreeMap<String, u16>,
    /// `None` if they could not be read.
    pub endpoints: Option<Vec<Endpoint>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: IpAddr,
    pub ready: bool,
    /// Terminating, but still serving.
    pub draining: bool,
    pub node: Option<String>,
    pub for_nodes: Vec<String>,
    pub for_zones: Vec<String>,
}
