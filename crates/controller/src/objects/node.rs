//! Nodes: their addresses, podCIDRs and zone.

use hostlane_model::address::NodeIp;
use hostlane_model::view;
use k8s_openapi::api::core::v1::NodeAddress;
use serde::Deserialize;

use super::addresses::{address, prefix};
use super::{Allowances, Identity, Object, Tags};
use crate::cluster::input::{self, Key};
use crate::cluster::{Cluster, Kind};

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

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

#[derive(Deserialize)]
struct Status {
    addresses: Option<Vec<NodeAddress>>,
}

impl Object for Node {
    type Input = input::Node;
    const KIND: Kind = Kind::Node;
    const PATH: &str = "/api/v1/nodes";
    const STORE: fn(&mut Cluster, Key, Option<Self::Input>) = Cluster::set_node;
    const IF_REFUSED: &str = "Its pods cannot reach other nodes";

    fn reduce(self, _: &Identity, _: &Allowances) -> anyhow::Result<Option<Self::Input>> {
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
        let cidrs = self.spec.and_then(|spec| spec.pod_cidrs).unwrap_or_default();
        network.pod_cidrs = cidrs.iter().filter_map(|cidr| prefix(cidr)).collect();
        let zone = self.metadata.labels.and_then(|mut all| all.remove(ZONE_LABEL));
        Ok(Some(input::Node { network, zone }))
    }
}
