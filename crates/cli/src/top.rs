//! `top`: workloads by their traffic, the share of it that is accelerated, and what to do about the rest.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use clap::Args;
use hostlane_model::flow::Traffic;
use hostlane_model::reason::Reason;
use hostlane_model::report::{Filter, PacketBytes, Question};
use serde::Serialize;

use crate::arguments::Pods;
use crate::cluster::parse_timeout;
use crate::routers::{Listing, Nodes, Routers};
use crate::table::{self, Row};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    pub pods: Pods,

    /// How long to measure.
    #[arg(long = "for", default_value = "2s", value_parser = parse_timeout)]
    time: Duration,

    /// Show all bytes of the pods that run now, instead of measuring.
    #[arg(long, conflicts_with = "time")]
    total: bool,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Workload {
    namespace: String,
    workload: String,
    pods: usize,
    /// Over which the bytes were counted. Null for totals.
    seconds: Option<f64>,
    /// Of payload, by path.
    paths: BTreeMap<&'static str, PacketBytes>,
    #[serde(flatten)]
    bytes: PacketBytes,
    /// Why most of the slow path's bytes did not take the lane.
    reason: Option<Reason>,
    advice: Option<&'static str>,
    #[serde(skip)]
    reasons: BTreeMap<Reason, u64>,
}

pub async fn measure(
    routers: &Routers,
    nodes: Nodes,
    pods: Filter,
    options: &Options,
) -> anyhow::Result<Listing<Workload>> {
    let (question, began) = (Question::Traffic(pods), Instant::now());
    let first = routers.ask_each::<Traffic>(nodes.clone(), &question).await?;
    if options.total {
        return Ok(Listing { items: rank(&[], first.items, None), errors: first.errors });
    }
    // What a node had not answered the first time would all look new.
    let mut nodes = routers.each(nodes)?;
    nodes.retain(|node| !first.errors.contains_key(node));
    tokio::time::sleep_until((began + options.time).into()).await;
    let seconds = began.elapsed().as_secs_f64();
    let Listing { items, mut errors } = routers.ask_each::<Traffic>(Some(nodes), &question).await?;
    errors.extend(first.errors);
    Ok(Listing { items: rank(&first.items, items, Some(seconds)), errors })
}

fn rank(before: &[Traffic], after: Vec<Traffic>, seconds: Option<f64>) -> Vec<Workload> {
    let (before, nothing) =
        (BTreeMap::from_iter(before.iter().map(|it| (it.pod.full_name(), it))), Traffic::default());
    let mut workloads = BTreeMap::<_, Workload>::new();
    for now in after {
        let then = before.get(&now.pod.full_name()).copied().unwrap_or(&nothing);
        let own = workloads.entry((now.pod.namespace.clone(), now.pod.workload.clone())).or_default();
        own.pods += 1;
        for ((path, now), (_, then)) in now.by_path().into_iter().zip(then.by_path()) {
            *own.paths.entry(path).or_default() += now.since(then);
            own.bytes += now.since(then);
        }
        for (reason, bytes) in now.reasons {
            *own.reasons.entry(reason).or_default() +=
                bytes.saturating_sub(then.reasons.get(&reason).copied().unwrap_or(0));
        }
    }
    let mut ranked = Vec::from_iter(workloads.into_iter().map(|((namespace, workload), own)| {
        let reason = own
            .reasons
            .iter()
            .filter(|(_, bytes)| **bytes > 0)
            .max_by_key(|(_, bytes)| **bytes)
            .map(|it| *it.0);
        Workload { namespace, workload, seconds, reason, advice: reason.map(advice), ..own }
    }));
    ranked.sort_by_key(|it| std::cmp::Reverse(it.bytes.both_ways()));
    ranked
}

fn advice(reason: Reason) -> &'static str {
    use Reason::*;
    match reason {
        OptedOut => "annotate it hostlane.io/mode=lane, and restart it",
        Forbidden => "ask whoever set hostlane.io/allow-lane on the namespace",
        NodeExcluded => "move it to a node that matches lane.nodeSelector",
        Drained => "run `kubectl hostlane undrain`",
        InvalidAnnotation => "correct the annotation that its Event names",
        Privileged => "drop its privilege, NET_ADMIN and SYS_ADMIN",
        Redirected => "take it out of the service mesh",
        SandboxedRuntime => "list its RuntimeClass in lane.runtimeClasses, if that shares the node's kernel",
        Sysctl => "set a socket option in place of its net.* sysctl",
        Limit => "remove its limit",
        NotInjected => "restart it",
        NoShim | NoListener => "annotate the program's pod hostlane.io/intercept=seccomp, and restart it",
        ListenerOption | MixedListeners => "give the port only plain listeners that have the shim",
        Socket => "let it connect without binding, sharing or tuning its socket first",
        ShortConnections => "have it keep its connections open",
        NotTcp => "have it reuse its UDP sockets, with no bandwidth limit, so that they take the shortcut",
        Client | PeerIneligible | MixedService => {
            "follow the advice for its peer, which `flows --path overlay` names"
        }
        Denied => "allow it by policy, at every backend",
        Quota => "raise hostlane.io/max-connections or lane.maxPodSockets",
        ServiceFeature => "drop the Service's session affinity, or whatever else only kube-proxy honours",
        Filtered => "remove the rule on either node or in either pod that drops its probes",
        Base => "ask `kubectl hostlane explain` about its busiest destination",
        NodeNotReady | PeerUnreachable | Certificate | ProbeFailed | Uplink | Encrypted | AddressFamily
        | ControllerAway | Unfetched => "have the cluster's operator run `kubectl hostlane check`",
        NotAPod | OwnPod | OwnInterface | NoEndpoints => "nothing: the lane does not go there",
        Unknown => "upgrade this CLI",
    }
}

impl Row for Workload {
    fn cells(&self) -> Vec<(&'static str, String)> {
        let amount = |bytes: u64| match self.seconds {
            Some(seconds) => table::bytes((bytes as f64 / seconds) as u64) + "/s",
            None => table::bytes(bytes),
        };
        let share = |paths: &[&str]| {
            table::share(paths.iter().map(|path| self.paths[path].both_ways()).sum(), self.bytes.both_ways())
        };
        vec![
            ("NAMESPACE", self.namespace.clone()),
            ("WORKLOAD", self.workload.clone()),
            ("PODS", self.pods.to_string()),
            ("SENT", amount(self.bytes.bytes_sent)),
            ("RECEIVED", amount(self.bytes.bytes_received)),
            ("ACCELERATED", share(&["lane", "shortcut"])),
            ("ON LANE", share(&["lane"])),
            ("UNRECORDED", share(&["unrecorded"])),
            ("REASON", self.reason.map(|it| it.to_string()).unwrap_or_default()),
            ("TO CHANGE", self.advice.unwrap_or_default().into()),
        ]
    }
}
