//! Services and EndpointSlices, read as kube-proxy reads them.

use anyhow::ensure;
use hostlane_model::address::Family;
use hostlane_model::policy::Protocol;
use hostlane_model::reason::Reason;
use k8s_openapi::api::core::v1::ServiceSpec;
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointPort};
use serde::Deserialize;

use super::addresses::address;
use super::{Allowances, Identity, Metadata, Object, Tags, port_number, protocol};
use crate::cluster::input::{self, Key};
use crate::cluster::{Cluster, Kind};

const MAX_PORTS: usize = 1000;
const SERVICE_LABEL: &str = "kubernetes.io/service-name";
/// Hands a Service to some proxy other than kube-proxy.
const PROXY_LABEL: &str = "service.kubernetes.io/service-proxy-name";
/// These change how Cilium chooses a backend.
const CILIUM_ANNOTATIONS: [&str; 2] = ["service.cilium.io/", "io.cilium/"];
const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";

#[derive(Deserialize)]
pub struct Service {
    metadata: Tags,
    #[serde(default)]
    spec: ServiceSpec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EndpointSlice {
    metadata: Tags,
    address_type: String,
    ports: Option<Vec<EndpointPort>>,
    endpoints: Option<Vec<Endpoint>>,
}

impl Object for Service {
    type Input = input::Service;
    const KIND: Kind = Kind::Service;
    const PATH: &str = "/api/v1/services";
    const STORE: fn(&mut Cluster, Key, Option<Self::Input>) = Cluster::set_service;
    const IF_REFUSED: &str = "It is left to kube-proxy";

    fn reduce(self, identity: &Identity, _: &Allowances) -> anyhow::Result<Option<Self::Input>> {
        let spec = self.spec;
        // Headless and ExternalName Services have none: their clients dial what DNS answers.
        let cluster_ips: Vec<_> = spec.cluster_ips.iter().flatten().filter_map(|ip| address(ip)).collect();
        if cluster_ips.is_empty() {
            return Ok(None);
        }
        let ports = spec.ports.unwrap_or_default();
        ensure!(ports.len() <= MAX_PORTS, "It has more than {MAX_PORTS} ports");
        let traffic_policy = spec.internal_traffic_policy.as_deref();
        let annotations = self.metadata.annotations.unwrap_or_default();
        let honoured = matches!(spec.session_affinity.as_deref(), None | Some("None"))
            && matches!(traffic_policy, None | Some("Cluster" | "Local"))
            && !self.metadata.labels.is_some_and(|labels| labels.contains_key(PROXY_LABEL))
            && !annotations.keys().any(|key| CILIUM_ANNOTATIONS.iter().any(|it| key.starts_with(it)));
        Ok(Some(input::Service {
            uid: identity.uid.clone(),
            cluster_ips,
            ports: ports.into_iter().filter_map(|it| tcp_port(it.name, it.protocol, it.port)).collect(),
            node_local: traffic_policy == Some("Local"),
            ineligible: (!honoured).then_some(Reason::ServiceFeature),
        }))
    }
}

impl Object for EndpointSlice {
    type Input = input::EndpointSlice;
    const KIND: Kind = Kind::EndpointSlice;
    const PATH: &str = "/apis/discovery.k8s.io/v1/endpointslices";
    const STORE: fn(&mut Cluster, Key, Option<Self::Input>) = Cluster::set_endpoint_slice;
    const IF_REFUSED: &str = "Its Service is left to kube-proxy";

    fn reduce(self, _: &Identity, _: &Allowances) -> anyhow::Result<Option<Self::Input>> {
        let family = match self.address_type.as_str() {
            "IPv4" => Family::V4,
            "IPv6" => Family::V6,
            _ => return Ok(None),
        };
        let ports =
            self.ports.into_iter().flatten().filter_map(|it| tcp_port(it.name, it.protocol, it.port?));
        Ok(service_of(self.metadata).map(|service| input::EndpointSlice {
            service,
            family,
            ports: ports.collect(),
            endpoints: Some(self.endpoints.into_iter().flatten().filter_map(endpoint).collect()),
        }))
    }

    /// Without it, the lane would choose among only some of the Service's backends.
    fn stand_in(json: &str, _: &Identity) -> Option<Self::Input> {
        let service = service_of(serde_json::from_str::<Metadata<Tags>>(json).ok()?.metadata)?;
        Some(input::EndpointSlice { service, family: Family::V4, ports: [].into(), endpoints: None })
    }
}

fn service_of(slice: Tags) -> Option<String> {
    let is_for_kube_proxy =
        [PROXY_LABEL, HEADLESS_LABEL].map(|it| slice.labels.as_ref()?.get(it)) == [None; 2];
    slice.labels?.remove(SERVICE_LABEL).filter(|_| is_for_kube_proxy)
}

fn tcp_port(name: Option<String>, speaks: Option<String>, number: i32) -> Option<(String, u16)> {
    let number = port_number(number).filter(|_| protocol(speaks.as_deref()) == Some(Protocol::Tcp))?;
    Some((name.unwrap_or_default(), number))
}

fn endpoint(endpoint: Endpoint) -> Option<input::Endpoint> {
    let (conditions, hints) = (endpoint.conditions.unwrap_or_default(), endpoint.hints.unwrap_or_default());
    Some(input::Endpoint {
        address: address(endpoint.addresses.first()?)?,
        ready: conditions.ready != Some(false),
        draining: conditions.serving != Some(false) && conditions.terminating == Some(true),
        node: endpoint.node_name,
        for_nodes: hints.for_nodes.into_iter().flatten().map(|node| node.name).collect(),
        for_zones: hints.for_zones.into_iter().flatten().map(|zone| zone.name).collect(),
    })
}
