//! Nodes: their addresses, podCIDRs and zone, and whether they have the lane.

use hostlane_model::address::NodeIp;
use hostlane_model::reason::Reason;
use hostlane_model::view;
use k8s_openapi::api::core::v1::NodeAddress;
use serde::Deserialize;

use super::addresses::{address, prefix};
use super::{Allowances, Identity, Object, Tags};
use crate::availability;
use crate::cluster::input::{self, Key};
use crate::cluster::{Cluster, Kind};

#[derive(Deserialize)]
pub struct Node {
    metadata: Tags,
    spec: Option<Spec>,
    status: Option<Status>,
}

#[derive(Deserialize)]
struct Spec {
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
struct Status {
    addresses: Option<Vec<NodeAddress>>,
    conditions: Option<Vec<Condition>>,
}

#[derive(Deserialize)]
struct Condition {
    reason: Option<String>,
}

impl Object for Node {
    type Input = input::Node;
    const KIND: Kind = Kind::Node;
    const PATH: &str = "/api/v1/nodes";
    const STORE: fn(&mut Cluster, Key, Option<Self::Input>) = Cluster::set_node;
    const IF_REFUSED: &str = "Its pods cannot reach other nodes";

    fn reduce(self, _: &Identity, allowances: &Allowances) -> anyhow::Result<Option<Self::Input>> {
        let Status { addresses, conditions } = self.status.unwrap_or_default();
        let listed = addresses.unwrap_or_default();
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
        let cidrs = self.spec.and_then(|spec| spec.pod_cidrs).unwrap_or_default();
        network.pod_cidrs = cidrs.iter().filter_map(|cidr| prefix(cidr)).collect();
        let labels = self.metadata.labels.unwrap_or_default();
        let has = |label: &String| {
            label.split_once('=').is_some_and(|(key, it)| labels.get(key).is_some_and(|own| own == it))
        };
        let is_drained =
            allowances.annotations("", &self.metadata.annotations.unwrap_or_default()).is_drained();
        let is_excluded = !allowances.lane_node_labels.iter().all(has);
        Ok(Some(input::Node {
            network,
            labels: labels.into(),
            ineligible: is_excluded.then_some(Reason::NodeExcluded).or(is_drained.then_some(Reason::Drained)),
            is_unavailable: conditions
                .iter()
                .flatten()
                .find_map(|it| availability::read(it.reason.as_deref()?)),
        }))
    }
}
