//! Pods, and what in a pod's spec keeps it on the overlay.

use anyhow::ensure;
use hostlane_model::policy::NamedPorts;
use hostlane_model::reason::Reason;
use k8s_openapi::api::core::v1::{ContainerPort, PodIP, PodSecurityContext, SecurityContext};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::addresses::address;
use super::{Allowances, Identity, Object, Owner, Tags, labels, port_number, protocol};
use crate::cluster::input::{self, Key, Mirrored};
use crate::cluster::{Cluster, Kind};

const MAX_NAMED_PORTS: usize = 500;
/// In seconds. The runtime kills a pod with no longer a grace period too soon for anyone to wait for it.
const SHORT_GRACE: i64 = 5;
/// On a mirror pod: the UID of the static pod.
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";
/// Set by the VPC controller of EKS.
const OWN_INTERFACE_ANNOTATION: &str = "vpc.amazonaws.com/pod-eni";
const NETWORK_CAPABILITIES: [&str; 3] = ["ALL", "NET_ADMIN", "SYS_ADMIN"];
/// These hold on the lane too, or do not concern its sockets.
const FOLLOWED_SYSCTLS: [&str; 4] = [
    "net.ipv4.tcp_keepalive_",
    "net.core.somaxconn",
    "net.ipv4.ip_unprivileged_port_start",
    "net.ipv4.ping_group_range",
];

#[derive(Deserialize)]
pub struct Pod {
    metadata: Tags,
    #[serde(default)]
    spec: PodSpec,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PodSpec {
    node_name: Option<String>,
    host_network: Option<bool>,
    runtime_class_name: Option<String>,
    security_context: Option<PodSecurityContext>,
    containers: Option<Vec<Container>>,
    init_containers: Option<Vec<Container>>,
    ephemeral_containers: Option<Vec<Container>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Container {
    name: Option<String>,
    ports: Option<Vec<ContainerPort>>,
    restart_policy: Option<String>,
    security_context: Option<SecurityContext>,
}

#[derive(Default, Deserialize)]
struct Status {
    phase: Option<String>,
    #[serde(rename = "podIPs")]
    pod_ips: Option<Vec<PodIP>>,
    #[serde(rename = "ephemeralContainerStatuses")]
    ephemeral: Option<Vec<ContainerStatus>>,
}

#[derive(Deserialize)]
struct ContainerStatus {
    name: Option<String>,
    state: Option<ContainerState>,
}

#[derive(Deserialize)]
struct ContainerState {
    terminated: Option<IgnoredAny>,
}

impl Object for Pod {
    type Input = input::Pod;
    const KIND: Kind = Kind::Pod;
    const PATH: &str = "/api/v1/pods";
    const STORE: fn(&mut Cluster, Key, Option<Self::Input>) = Cluster::set_pod;
    const IF_REFUSED: &str = "It gets no network";

    fn reduce(self, identity: &Identity, allowances: &Allowances) -> anyhow::Result<Option<Self::Input>> {
        let Self { metadata, mut spec, status } = self;
        // An ephemeral container is never restarted.
        for ended in status
            .ephemeral
            .iter()
            .flatten()
            .filter(|it| it.state.as_ref().is_some_and(|it| it.terminated.is_some()))
        {
            spec.ephemeral_containers.iter_mut().for_each(|all| all.retain(|it| it.name != ended.name));
        }
        // A finished pod's status keeps an address that may already be another's.
        let has_network = spec.host_network != Some(true)
            && !matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
        let Some(node) = spec.node_name.clone().filter(|node| has_network && !node.is_empty()) else {
            return Ok(None);
        };
        let workload = workload(&metadata);
        let (ports, mut annotations) = (named_ports(&spec), metadata.annotations.unwrap_or_default());
        ensure!(
            ports.values().flatten().count() <= MAX_NAMED_PORTS,
            "It has more than {MAX_NAMED_PORTS} named ports"
        );
        let mirrored = |uid| Mirrored { uid, claimed_at: identity.created() };
        Ok(Some(input::Pod {
            uid: identity.uid.clone(),
            mirrored: annotations.remove(MIRROR_ANNOTATION).map(mirrored),
            labels: labels(metadata.labels)?,
            annotations: allowances.annotations(&identity.namespace, &annotations),
            status_addresses: status.pod_ips.iter().flatten().filter_map(|own| address(&own.ip)).collect(),
            ineligible: ineligible(&spec, allowances)
                .or(annotations.contains_key(OWN_INTERFACE_ANNOTATION).then_some(Reason::OwnInterface)),
            stopping: metadata.deletion_grace_period_seconds > Some(SHORT_GRACE),
            ports,
            node,
            workload,
        }))
    }
}

/// By the names that Deployments and CronJobs give what they make, which spares watching those.
fn workload(Tags { owner_references, labels, .. }: &Tags) -> Option<String> {
    let Owner { kind, name, .. } =
        owner_references.iter().flatten().find(|it| it.controller == Some(true))?;
    let hash = labels.as_ref().and_then(|all| all.get("pod-template-hash"));
    // A CronJob's Job ends in its minute since 1970.
    let is_minute = |text: &str| text.len() == 8 && text.bytes().all(|it| it.is_ascii_digit());
    let (kind, name) = match (kind.as_str(), name.rsplit_once('-')) {
        ("Node", _) => return None,
        ("ReplicaSet", Some((stem, end))) if hash.is_some_and(|hash| hash == end) => ("Deployment", stem),
        ("Job", Some((stem, end))) if is_minute(end) => ("CronJob", stem),
        (kind, _) => (kind, name.as_str()),
    };
    // Whoever makes a pod can write anything there.
    let plain = |text: &str| {
        String::from_iter(
            text.chars().filter(|it| it.is_ascii_alphanumeric() || "-.".contains(*it)).take(253),
        )
    };
    Some(format!("{}/{}", plain(kind).to_lowercase(), plain(name)))
}

fn named_ports(spec: &PodSpec) -> NamedPorts {
    let sidecars =
        spec.init_containers.iter().flatten().filter(|init| init.restart_policy.as_deref() == Some("Always"));
    let mut named = NamedPorts::new();
    let containers = spec.containers.iter().flatten().chain(sidecars);
    for port in containers.flat_map(|container| container.ports.iter().flatten()) {
        if let Some(name) = &port.name
            && let Some(resolved) = protocol(port.protocol.as_deref()).zip(port_number(port.container_port))
        {
            named.entry(name.clone()).or_default().push(resolved);
        }
    }
    named
}

fn ineligible(spec: &PodSpec, allowances: &Allowances) -> Option<Reason> {
    let containers = [&spec.containers, &spec.init_containers, &spec.ephemeral_containers];
    let mut contexts = containers.into_iter().flatten().flatten().flat_map(|it| &it.security_context);
    let mut sysctls = spec.security_context.iter().flat_map(|context| context.sysctls.iter().flatten());
    if contexts.any(controls_network) {
        Some(Reason::Privileged)
    } else if spec.runtime_class_name.iter().any(|class| !allowances.native_runtime_classes.contains(class)) {
        Some(Reason::SandboxedRuntime)
    } else if sysctls.any(|sysctl| binds_pod_sockets_only(&sysctl.name)) {
        Some(Reason::Sysctl)
    } else {
        None
    }
}

fn controls_network(context: &SecurityContext) -> bool {
    let mut added = context.capabilities.iter().flat_map(|capabilities| capabilities.add.iter().flatten());
    context.privileged == Some(true)
        || added
            .any(|name| NETWORK_CAPABILITIES.contains(&name.to_ascii_uppercase().trim_start_matches("CAP_")))
}

fn binds_pod_sockets_only(sysctl: &str) -> bool {
    let name = sysctl.replace('/', ".");
    name.starts_with("net.") && !FOLLOWED_SYSCTLS.iter().any(|followed| name.starts_with(followed))
}
