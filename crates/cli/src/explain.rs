//! `explain`: the client's node judges egress, and each server's node ingress.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use anyhow::{Context, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use hostlane_model::policy::Protocol;
use hostlane_model::reason::Reason;
use hostlane_model::report::{Explanation, Filter, Path, Question, Route, Verdict};
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::Api;

use crate::routers::{Routers, checked, plainly};
use crate::table;

const CONCURRENT_QUESTIONS: usize = 8;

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
            (_, Some(("svc" | "service", name))) => named(Some(Kind::Service), name)?,
            (_, Some(("pod", name))) => named(Some(Kind::Pod), name)?,
            (_, Some((other, _))) => {
                bail!("{other:?} is not svc or pod; another namespace is written NAME.NAMESPACE")
            }
            (_, None) if host.contains(':') => bail!("an IPv6 address goes in brackets, as in [fd00::1]:80"),
            (_, None) => named(None, host)?,
        };
        Ok(Self { host, port })
    }
}

pub async fn explain(
    routers: &Routers,
    name: &str,
    destination: &Destination,
    protocol: Protocol,
) -> anyhow::Result<Explanation> {
    let (pod, node) = routers.pod(name).await?;
    let own = pod_addresses(pod);
    ensure!(!own.is_empty(), "pod {name} has no address yet");
    let mut addresses = resolve(routers, destination, protocol).await?.into_iter();
    let address = addresses.find(|address| own.iter().any(|own| own.is_ipv4() == address.is_ipv4()));
    let address = address.context("the destination has no address of a family that the pod has")?;

    let pod = Filter { namespace: Some(routers.namespace.clone()), name: Some(name.into()) };
    let question =
        Question::ClientSide { pod, destination: SocketAddr::new(address, destination.port), protocol };
    let mut explanation: Explanation =
        routers.ask(&node, &question).await.with_context(|| format!("node {node}"))?;
    let client = explanation.source;
    let complete = async |route: &mut Route| {
        let question = Question::ServerSide { client, server: route.server, protocol };
        route.complete(match &route.node {
            Some(node) => routers.ask(node, &question).await.with_context(|| format!("node {node}"))?,
            None => None,
        });
        anyhow::Ok(())
    };
    stream::iter(&mut explanation.routes)
        .map(Ok)
        .try_for_each_concurrent(CONCURRENT_QUESTIONS, complete)
        .await?;
    // Only kube-proxy can give a backend that is off the lane its share.
    if explanation.routes.iter().any(|route| route.reason.is_some()) {
        for route in &mut explanation.routes {
            (route.path, route.reason) = (Path::Overlay, route.reason.or(Some(Reason::MixedService)));
        }
    }
    Ok(explanation)
}

async fn resolve(
    routers: &Routers,
    destination: &Destination,
    protocol: Protocol,
) -> anyhow::Result<Vec<IpAddr>> {
    let (kind, full_name) = match &destination.host {
        Host::Address(address) => return Ok(vec![*address]),
        Host::Named(kind, name) => (*kind, name.as_str()),
    };
    let mut labels = full_name.split('.');
    let qualified = labels.next().zip(labels.next());
    for (name, namespace) in [(full_name, &*routers.namespace)].into_iter().chain(qualified) {
        let (services, pods) = (
            Api::namespaced(routers.client.clone(), checked(namespace)?),
            Api::namespaced(routers.client.clone(), namespace),
        );
        if kind != Some(Kind::Pod)
            && let Some(service) = services.get_opt(name).await.map_err(plainly)?
        {
            return cluster_ips(service, destination.port, protocol)
                .with_context(|| format!("Service {name}"));
        }
        if kind != Some(Kind::Service)
            && let Some(pod) = pods.get_opt(name).await.map_err(plainly)?
        {
            return Ok(pod_addresses(pod));
        }
    }
    bail!("found no Service or pod {full_name} from namespace {}", routers.namespace)
}

fn pod_addresses(pod: Pod) -> Vec<IpAddr> {
    let listed = pod.status.and_then(|status| status.pod_ips).unwrap_or_default();
    listed.iter().filter_map(|own| own.ip.parse().ok()).collect()
}

fn cluster_ips(service: Service, port: u16, protocol: Protocol) -> anyhow::Result<Vec<IpAddr>> {
    let spec = service.spec.unwrap_or_default();
    let addresses: Vec<_> = spec.cluster_ips.iter().flatten().filter_map(|ip| ip.parse().ok()).collect();
    ensure!(!addresses.is_empty(), "it has no ClusterIP, so its clients dial pods: name one of them");
    ensure!(
        protocol == Protocol::Tcp,
        "only kube-proxy picks its backends for this protocol: name one of its pods"
    );
    let ports =
        spec.ports.iter().flatten().filter(|own| own.protocol.as_deref().is_none_or(|name| name == "TCP"));
    let ports: Vec<_> = ports.map(|own| own.port).collect();
    ensure!(ports.contains(&port.into()), "its TCP ports are {ports:?}");
    Ok(addresses)
}

pub fn describe(explanation: &Explanation) -> String {
    let Explanation { source, destination, service, reason, routes } = explanation;
    let service = service.as_ref().map(|name| format!(" (Service {name})")).unwrap_or_default();
    let mut text = format!("From {source} to {destination}{service}\n");
    if let Some(reason) = *reason {
        text += &format!("\nPath:     overlay: {}\n", table::because(reason));
        if reason != Reason::NoEndpoints {
            text += "Verdict:  that of the backend which kube-proxy picks; explain one of its pods\n";
        }
    }
    for route in routes {
        let pod =
            route.pod.as_ref().zip(route.node.as_ref()).map(|(pod, node)| format!(" ({pod} on {node})"));
        let path = match route.reason {
            _ if !route.allowed => "none".into(),
            Some(reason) => format!("overlay: {}", table::because(reason)),
            None => "lane".into(),
        };
        text += &format!(
            "\nServer:   {}{}\nVerdict:  {}\nEgress:   {}\nIngress:  {}\nPath:     {path}\n",
            route.server,
            pod.unwrap_or_default(),
            if route.allowed { "allowed" } else { "denied" },
            verdict(&route.egress),
            route.ingress.as_ref().map_or("not judged: the server is not a pod".into(), verdict),
        );
    }
    text
}

fn verdict(verdict: &Verdict) -> String {
    match verdict {
        Verdict::Open => "open: no policy applies".into(),
        Verdict::Allowed { policy } => format!("allowed by {policy}"),
        Verdict::Denied { policies } if policies.is_empty() => "denied: the pod has left the cluster".into(),
        Verdict::Denied { policies } => {
            format!("denied: isolated by {}, and no rule allows it", policies.join(", "))
        }
    }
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
