//! Services and EndpointSlices, read as kube-proxy reads them.

use hostlane_model::address::Family;
use hostlane_model::policy::Protocol;
use hostlane_model::reason::Reason;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};

use super::{Allowances, Object, address, port_number, protocol};
use crate::cluster::input::{self, Key};
use crate::cluster::{Cluster, Kind};

const SERVICE_LABEL: &str = "kubernetes.io/service-name";
/// Hands a Service to some proxy other than kube-proxy.
const PROXY_LABEL: &str = "service.kubernetes.io/service-proxy-name";

impl Object for Service {
    type Input = input::Service;
    const WATCHED_AS: Kind = Kind::Service;
    const STORE: fn(&mut Cluster, Key, Option<Self::Input>) = Cluster::set_service;

    fn reduce(self, _: &Allowances) -> Option<Self::Input> {
        let spec = self.spec?;
        let listed = spec.cluster_ips.unwrap_or_else(|| spec.cluster_ip.into_iter().collect());
        // Headless and ExternalName Services have none: their clients dial what DNS answers.
        let cluster_ips: Vec<_> = listed.iter().filter_map(|ip| address(ip)).collect();
        let ports = spec.ports.into_iter().flatten().filter_map(|it| tcp_port(it.name, it.protocol, it.port));
        let traffic_policy = spec.internal_traffic_policy.as_deref();
        let honoured = matches!(spec.session_affinity.as_deref(), None | Some("None"))
            && matches!(traffic_policy, None | Some("Cluster" | "Local"))
            && !self.metadata.labels.is_some_and(|labels| labels.contains_key(PROXY_LABEL));
        (!cluster_ips.is_empty()).then(|| input::Service {
            cluster_ips,
            ports: ports.collect(),
            node_local: traffic_policy == Some("Local"),
            held_back: (!honoured).then_some(Reason::ServiceFeature),
        })
    }
}

impl Object for EndpointSlice {
    type Input = input::EndpointSlice;
    const WATCHED_AS: Kind = Kind::EndpointSlice;
    const STORE: fn(&mut Cluster, Key, Option<Self::Input>) = Cluster::set_endpoint_slice;

    fn reduce(self, _: &Allowances) -> Option<Self::Input> {
        let family = match self.address_type.as_str() {
            "IPv4" => Family::V4,
            "IPv6" => Family::V6,
            _ => return None,
        };
        let ports =
            self.ports.into_iter().flatten().filter_map(|it| tcp_port(it.name, it.protocol, it.port?));
        Some(input::EndpointSlice {
            service: self.metadata.labels?.remove(SERVICE_LABEL)?,
            family,
            ports: ports.collect(),
            endpoints: self.endpoints.into_iter().filter_map(endpoint).collect(),
        })
    }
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
