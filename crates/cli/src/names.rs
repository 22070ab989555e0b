//! From the names that kubectl and DNS take to pods and addresses.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use anyhow::{Context, bail, ensure};
use hostlane_model::policy::Protocol;
use k8s_openapi::api::core::v1::{Pod, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::core::Selector;
use kube::{Api, Client};

use crate::routers::{checked, plainly};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    host: Host,
    port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Host {
    Address(IpAddr),
    /// Without a kind, a Service comes before a pod, as in DNS.
    Named(Option<Kind>, String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Service,
    Pod,
    /// With its API group and kind.
    Workload(&'static str, &'static str),
}

/// In every family that it has.
#[derive(Default)]
pub struct Resolved {
    /// What a client dials. A headless Service has none of its own.
    pub addresses: Vec<SocketAddr>,
    /// With its namespace.
    pub service: Option<String>,
    /// Those of a Service that the client's router does not know.
    pub backends: Option<Vec<SocketAddr>>,
    /// Whether a program would ask DNS for it.
    pub needs_dns: bool,
}

impl FromStr for Kind {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        Ok(match text.split('.').next().unwrap_or_default() {
            "svc" | "service" | "services" => Self::Service,
            "po" | "pod" | "pods" => Self::Pod,
            "deploy" | "deployment" | "deployments" => Self::Workload("apps", "Deployment"),
            "sts" | "statefulset" | "statefulsets" => Self::Workload("apps", "StatefulSet"),
            "ds" | "daemonset" | "daemonsets" => Self::Workload("apps", "DaemonSet"),
            "rs" | "replicaset" | "replicasets" => Self::Workload("apps", "ReplicaSet"),
            "job" | "jobs" => Self::Workload("batch", "Job"),
            _ => bail!(
                "{text:?} is not svc, pod or a kind of workload; another namespace is written NAME.NAMESPACE"
            ),
        })
    }
}

impl FromStr for Destination {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (host, port) = text.rsplit_once(':').context("expected a port, as in web:80")?;
        let port = port
            .parse()
            .ok()
            .filter(|port| *port != 0)
            .context("the port must be a number from 1 to 65535")?;
        let named = |kind, name| anyhow::Ok(Host::Named(kind, checked(name)?.into()));
        let host = match (text.parse::<SocketAddr>(), host.split_once('/')) {
            (Ok(address), _) => Host::Address(address.ip().to_canonical()),
            (_, Some((kind, name))) => named(Some(kind.parse()?), name)?,
            (_, None) if host.contains(':') => bail!("an IPv6 address goes in brackets, as in [fd00::1]:80"),
            (_, None) => named(None, host)?,
        };
        Ok(Self { host, port })
    }
}

impl Destination {
    pub fn cluster_dns() -> Self {
        Self { host: Host::Named(Some(Kind::Service), "kube-dns.kube-system".into()), port: 53 }
    }

    pub async fn resolve(&self, client: &Client, protocol: Protocol) -> anyhow::Result<Resolved> {
        let at = |addresses: Vec<IpAddr>| Resolved {
            addresses: addresses.into_iter().map(|address| (address, self.port).into()).collect(),
            ..Resolved::default()
        };
        let (kind, full_name) = match &self.host {
            Host::Address(address) => return Ok(at(vec![*address])),
            Host::Named(kind, name) => (*kind, name.as_str()),
        };
        let (own, labels) =
            (client.default_namespace(), full_name.split('.').take_while(|it| !["svc", ""].contains(it)));
        // In the order of a pod's search path: a pod's hostname, a Service, and a namespace.
        let readings = match Vec::from_iter(labels)[..] {
            [name] => vec![(None, name, own)],
            [first, second] if full_name.contains(".svc") => vec![(None, first, second)],
            [first, second] => vec![(Some(first), second, own), (None, first, second)],
            [host, name, namespace] => vec![(Some(host), name, namespace)],
            _ => Vec::new(),
        };
        for &(host, name, namespace) in readings.iter().filter(|_| kind.is_none_or(|it| it == Kind::Service))
        {
            let services = Api::<Service>::namespaced(client.clone(), namespace);
            if let Some(service) = services.get_opt(name).await.map_err(plainly)? {
                let resolved = self.in_service(client, service, host, protocol).await;
                if let Some(resolved) = resolved.with_context(|| format!("Service {name}"))? {
                    return Ok(Resolved { needs_dns: true, ..resolved });
                }
            }
        }
        let qualified = readings
            .iter()
            .filter(|(host, ..)| host.is_none())
            .map(|&(_, name, namespace)| (name, namespace));
        for (name, namespace) in
            [(full_name, own)].into_iter().chain(qualified).filter(|_| kind != Some(Kind::Service))
        {
            if let Some(pod) = find_pod(client, namespace, kind.unwrap_or(Kind::Pod), name).await? {
                return Ok(at(pod_addresses(pod)));
            }
        }
        bail!("found no Service or pod {full_name} from namespace {own}")
    }

    /// `None` if no backend has that hostname.
    async fn in_service(
        &self,
        client: &Client,
        service: Service,
        host: Option<&str>,
        protocol: Protocol,
    ) -> anyhow::Result<Option<Resolved>> {
        let (name, namespace) =
            (service.metadata.name.unwrap_or_default(), service.metadata.namespace.unwrap_or_default());
        let (spec, word) = (service.spec.unwrap_or_default(), protocol.label().to_uppercase());
        let cluster_ips =
            spec.cluster_ips.iter().flatten().filter(|_| host.is_none()).filter_map(|ip| ip.parse().ok());
        let addresses = Vec::from_iter(cluster_ips.map(|ip| SocketAddr::new(ip, self.port)));
        let ports =
            spec.ports.iter().flatten().filter(|own| own.protocol.as_deref().unwrap_or("TCP") == word);
        let port = ports.clone().find(|own| own.port == i32::from(self.port));
        ensure!(
            addresses.is_empty() || port.is_some(),
            "its {word} ports are {:?}",
            Vec::from_iter(ports.map(|it| it.port))
        );
        let mut resolved =
            Resolved { addresses, service: Some(format!("{namespace}/{name}")), ..Resolved::default() };
        if protocol == Protocol::Tcp && !resolved.addresses.is_empty() {
            return Ok(Some(resolved));
        }

        let selection = ListParams::default().labels(&format!("kubernetes.io/service-name={name}"));
        let slices = Api::<EndpointSlice>::namespaced(client.clone(), &namespace).list(&selection).await;
        let mut backends = Vec::new();
        for slice in slices.map_err(plainly)? {
            let port_name = port.and_then(|it| it.name.as_deref()).unwrap_or_default();
            let target =
                slice.ports.iter().flatten().find(|it| it.name.as_deref().unwrap_or_default() == port_name);
            // Without a ClusterIP, nothing translates the port.
            let target = if resolved.addresses.is_empty() {
                Some(self.port)
            } else {
                target.and_then(|it| it.port?.try_into().ok())
            };
            for endpoint in &slice.endpoints {
                let is_ready = endpoint.conditions.as_ref().and_then(|it| it.ready) != Some(false);
                if is_ready && host.is_none_or(|host| endpoint.hostname.as_deref() == Some(host)) {
                    backends.extend(
                        endpoint
                            .addresses
                            .first()
                            .and_then(|it| Some(SocketAddr::new(it.parse().ok()?, target?))),
                    );
                }
            }
        }
        resolved.backends = Some(backends);
        Ok(Some(resolved).filter(|it| host.is_none() || it.backends != Some(Vec::new())))
    }
}

/// The name of the pod that `NAME` or `KIND/NAME` stands for, in the user's namespace.
pub async fn client_pod(client: &Client, text: &str) -> anyhow::Result<String> {
    let Some((kind, name)) = text.split_once('/') else { return Ok(text.into()) };
    let (kind, namespace) = (kind.parse()?, client.default_namespace());
    ensure!(kind != Kind::Service, "the client must be a pod or a workload");
    let pod = find_pod(client, namespace, kind, checked(name)?).await?;
    pod.and_then(|pod| pod.metadata.name).with_context(|| format!("namespace {namespace} has no {text}"))
}

/// Of a workload, one that runs.
async fn find_pod(client: &Client, namespace: &str, kind: Kind, name: &str) -> anyhow::Result<Option<Pod>> {
    let pods = Api::<Pod>::namespaced(client.clone(), namespace);
    let Kind::Workload(group, kind) = kind else { return pods.get_opt(name).await.map_err(plainly) };
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind));
    let workloads = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource);
    let Some(mut workload) = workloads.get_opt(name).await.map_err(plainly)? else { return Ok(None) };
    let selector: LabelSelector = serde_json::from_value(workload.data["spec"]["selector"].take())?;
    let selection =
        ListParams::default().labels_from(&Selector::try_from(selector)?).fields("status.phase=Running");
    let mut running = pods.list(&selection).await.map_err(plainly)?.into_iter();
    let pod = running.find(|pod| pod.metadata.deletion_timestamp.is_none());
    pod.with_context(|| format!("{kind} {name} has no running pod")).map(Some)
}

pub fn pod_addresses(pod: Pod) -> Vec<IpAddr> {
    let listed = pod.status.and_then(|status| status.pod_ips).unwrap_or_default();
    listed.iter().filter_map(|own| own.ip.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn a_destination_is_an_address_or_a_name_with_a_port() {
        let host = |text: &str| text.parse::<Destination>().unwrap().host;
        assert_eq!(host("web.prod:80"), Host::Named(None, "web.prod".into()));
        assert_eq!(host("svc/web:80"), Host::Named(Some(Kind::Service), "web".into()));
        assert_eq!(host("pod/web-0:80"), Host::Named(Some(Kind::Pod), "web-0".into()));
        assert_eq!(host("[::ffff:10.0.0.1]:80"), host("10.0.0.1:80"));
    }

    #[test]
    fn a_bad_destination_is_told_what_is_wrong_with_it() {
        for (text, hint) in [
            ("web", "expected a port"),
            ("web:http", "must be a number"),
            ("web:0", "must be a number"),
            ("fd00::1:80", "brackets"),
            ("prod/web:80", "NAME.NAMESPACE"),
            ("pod/../secrets:80", "not a Kubernetes name"),
        ] {
            assert!(text.parse::<Destination>().unwrap_err().to_string().contains(hint), "{text}");
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_name_that_is_accepted_is_safe_in_a_url(text in "(svc/|pod/)?[a-z]?\\PC{0,2}[a-z./?%]{0,3}:80") {
            if let Ok(Destination { host: Host::Named(_, name), .. }) = text.parse() {
                prop_assert!(!name.starts_with('.') && name.is_ascii() && !name.contains(['/', '?', '%', '#', ' ']));
            }
        }
    }
}
