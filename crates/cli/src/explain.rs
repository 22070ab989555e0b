//! `explain`: the client's node judges egress, and each server's node ingress.

use std::net::SocketAddr;

use anyhow::{Context, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use hostlane_model::policy::Protocol;
use hostlane_model::reason::Reason;
use hostlane_model::report::{Explanation, Filter, Path, Question, Route, ServerSide, Verdict};

use crate::names::{self, Destination, Resolved};
use crate::routers::Routers;
use crate::table;

const CONCURRENT_QUESTIONS: usize = 8;
const HIDDEN: &str =
    "not shown: the server is in another namespace, which may yet deny it or keep it off the lane";
const NO_DNS: &str =
    "policy denies the pod's queries to kube-system/kube-dns, so it cannot look this name up there";

pub async fn explain(
    routers: &Routers,
    client: &str,
    destination: &Destination,
    protocol: Protocol,
) -> anyhow::Result<Explanation> {
    let name = names::client_pod(&routers.client, client).await?;
    let resolved = destination.resolve(&routers.client, protocol).await?;
    let mut explanation = judge(routers, &name, &resolved, protocol).await?;
    // A cluster may have no such Service, and a user no right to read it.
    if resolved.needs_dns
        && let Ok(dns) = Destination::cluster_dns().resolve(&routers.client, Protocol::Udp).await
        && let Ok(Explanation { routes, .. }) = judge(routers, &name, &dns, Protocol::Udp).await
        && routes.iter().any(|route| !route.allowed)
    {
        explanation.notes.push(NO_DNS.into());
    }
    Ok(explanation)
}

async fn judge(
    routers: &Routers,
    name: &str,
    resolved: &Resolved,
    protocol: Protocol,
) -> anyhow::Result<Explanation> {
    let (pod, node) = routers.pod(name).await?;
    let own = names::pod_addresses(pod);
    ensure!(!own.is_empty(), "pod {name} has no address yet");
    let backends = resolved.backends.as_deref().unwrap_or_default();
    ensure!(resolved.backends.is_none() || !backends.is_empty(), "the Service has no ready endpoints");
    let mut dialed = resolved.addresses.iter().chain(backends);
    let dialed = dialed.find(|it| own.iter().any(|own| own.is_ipv4() == it.is_ipv4()));
    let dialed = *dialed.context("the destination has no address of a family that the pod has")?;

    let ask = async |destination: SocketAddr| {
        let pod = Filter { namespace: Some(routers.namespace.clone()), name: Some(name.into()) };
        let question = Question::ClientSide { pod, destination, protocol };
        routers.ask::<Explanation>(&node, &question).await.with_context(|| format!("node {node}"))
    };
    let mut explanation = ask(dialed).await?;
    if resolved.backends.is_some() {
        let backends = backends.iter().copied().filter(|it| it.is_ipv4() == dialed.is_ipv4());
        let each: Vec<_> =
            stream::iter(backends).map(ask).buffered(CONCURRENT_QUESTIONS).try_collect().await?;
        explanation.routes = each.into_iter().flat_map(|it| it.routes).collect();
        (explanation.service, explanation.reason) = (resolved.service.clone(), None);
    }
    let client = explanation.source;
    let is_direct = resolved.addresses.is_empty() || explanation.service.is_none();
    let complete = async |route: &mut Route| {
        let question = Question::ServerSide { client, server: route.server, protocol };
        let mut server_side: Option<ServerSide> = match &route.node {
            Some(node) => routers.ask(node, &question).await.with_context(|| format!("node {node}"))?,
            None => None,
        };
        // What a pod sends to its own address never leaves it.
        if let Some(own) = server_side.as_mut().filter(|_| is_direct && route.server.ip() == client) {
            (route.egress, own.ingress) = (Verdict::Open, Verdict::Open);
        }
        route.complete(server_side);
        anyhow::Ok(())
    };
    stream::iter(&mut explanation.routes)
        .map(Ok)
        .try_for_each_concurrent(CONCURRENT_QUESTIONS, complete)
        .await?;
    // Only kube-proxy can give a backend that is off the lane its share.
    if resolved.backends.is_none() && explanation.routes.iter().any(|route| route.reason.is_some()) {
        for route in &mut explanation.routes {
            (route.path, route.reason) = (Path::Overlay, route.reason.or(Some(Reason::MixedService)));
        }
    }
    Ok(explanation)
}

pub fn describe(explanation: &Explanation) -> String {
    let Explanation { source, destination, service, reason, routes, notes } = explanation;
    let noted = |notes: &[String]| {
        String::from_iter(notes.iter().map(|it| format!("Note:     {}\n", table::printable(it))))
    };
    let service = service.as_ref().map(|name| format!(" (Service {name})")).unwrap_or_default();
    let mut text = format!("From {source} to {destination}{service}\n{}", noted(notes));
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
            route.ingress.as_ref().map_or(
                if route.hidden { HIDDEN } else { "not judged: the server is not a pod" }.into(),
                verdict
            ),
        );
        text += &noted(&route.notes);
    }
    text
}

pub fn verdict(verdict: &Verdict) -> String {
    match verdict {
        Verdict::Open => "open: no policy applies".into(),
        Verdict::Allowed { policy, rule: None } => format!("allowed by {policy}"),
        Verdict::Allowed { policy, rule: Some(rule) } => {
            format!("allowed by ClusterNetworkPolicy {policy}, rule {rule:?}")
        }
        Verdict::Denied { policies, rule: Some(rule) } => {
            format!("denied by ClusterNetworkPolicy {}, rule {rule:?}", policies.join(", "))
        }
        Verdict::Denied { policies, .. } if policies.is_empty() => {
            "denied: the pod has left the cluster".into()
        }
        Verdict::Denied { policies, .. } => {
            format!("denied: isolated by {}, and no rule allows it", policies.join(", "))
        }
    }
}
