//! Pods, and what in a pod's spec keeps it on the overlay.

use hostlane_model::policy::NamedPorts;
use hostlane_model::reason::Reason;
use k8s_openapi::api::core::v1::{Pod, PodSpec, SecurityContext};

use super::{Allowances, Object, address, port_number, protocol};
use crate::cluster::input::{self, Key, Mirrored};
use crate::cluster::{Cluster, Kind};

/// On a mirror pod: the UID of the static pod.
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";
const NETWORK_CAPABILITIES: [&str; 3] = ["ALL", "NET_ADMIN", "SYS_ADMIN"];
/// These hold on the lane too, or do not concern its sockets.
const FOLLOWED_SYSCTLS: [&str; 4] = [
    "net.ipv4.tcp_keepalive_",
    "net.core.somaxconn",
    "net.ipv4.ip_unprivileged_port_start",
    "net.ipv4.ping_group_range",
];

impl Object for Pod {
    type Input = input::Pod;
    const WATCHED_AS: Kind = Kind::Pod;
    const STORE: fn(&mut Cluster, Key, Option<Self::Input>) = Cluster::set_pod;

    fn reduce(self, allowances: &Allowances) -> Option<Self::Input> {
        let (metadata, spec, status) = (self.metadata, self.spec?, self.status.unwrap_or_default());
        // A finished pod's status keeps an address that may already be another's.
        if spec.host_network == Some(true) || matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"))
        {
            return None;
        }
        let mut annotations = metadata.annotations.unwrap_or_default();
        let claimed_at = metadata.creation_timestamp.map_or(i64::MAX, |time| time.0.as_second());
        let addresses: Vec<_> = match status.pod_ips {
            Some(all) => all.into_iter().map(|own| own.ip).collect(),
            None => status.pod_ip.into_iter().collect(),
        };
        Some(input::Pod {
            uid: metadata.uid?,
            mirrored: annotations.remove(MIRROR_ANNOTATION).map(|uid| Mirrored { uid, claimed_at }),
            labels: metadata.labels.unwrap_or_default().into(),
            annotations: allowances.annotations(&metadata.namespace?, &annotations),
            ports: named_ports(&spec),
            status_addresses: addresses.iter().filter_map(|own| address(own)).collect(),
            held_back: held_back(&spec, allowances),
            node: spec.node_name.filter(|node| !node.is_empty())?,
        })
    }
}

fn named_ports(spec: &PodSpec) -> NamedPorts {
    let sidecars =
        spec.init_containers.iter().flatten().filter(|init| init.restart_policy.as_deref() == Some("Always"));
    let mut named = NamedPorts::new();
    for port in spec.containers.iter().chain(sidecars).flat_map(|container| container.ports.iter().flatten())
    {
        if let Some(name) = &port.name
            && let Some(resolved) = protocol(port.protocol.as_deref()).zip(port_number(port.container_port))
        {
            named.entry(name.clone()).or_default().push(resolved);
        }
    }
    named
}

fn held_back(spec: &PodSpec, allowances: &Allowances) -> Option<Reason> {
    let ephemeral = spec.ephemeral_containers.iter().flatten().map(|container| &container.security_context);
    let lasting = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let mut sysctls = spec.security_context.iter().flat_map(|context| context.sysctls.iter().flatten());
    if lasting.map(|container| &container.security_context).chain(ephemeral).flatten().any(controls_network) {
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
