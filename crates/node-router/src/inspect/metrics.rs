//! The router's metrics. Their number is bounded by the node's pods: no label names an address, or any node but its neighbours.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, fs};

use hostlane_api::http::Metrics;
use hostlane_api::metrics::Scrape;
use hostlane_api::tls;
use hostlane_kernel::{host, netns};
use hostlane_model::flow::Traffic;
use hostlane_model::reason::Reason;
use hostlane_model::report::{Filter, NodeStatus, PodStatus, Tunnel};
use hostlane_model::sandbox::SandboxId;
use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::registry::Registry;

use super::router::Router;
use super::{checks, flows, node, pods};

/// The kernel is asked for its sockets no more often than this.
const FRESH_FOR: Duration = Duration::from_secs(1);

pub fn metrics(router: &Arc<Router>) -> Metrics {
    let [mut public, mut private] = ["hostlane"; 2].map(Registry::with_prefix);
    router.inputs.flows.register(&mut public);
    let lag = router.inputs.controller.lag();
    public.register("sync_lag_seconds", "From the controller's learning of a change to its arrival", lag);
    public.register_collector(Box::new(Readings { router: router.clone(), of_pods: None }));
    private.register_collector(Box::new(router.meter.clone()));
    private
        .register_collector(Box::new(Readings { router: router.clone(), of_pods: Some(Mutex::default()) }));
    Metrics { public, private, token_file: router.inputs.config.metrics_token_file.clone() }
}

struct Readings {
    router: Arc<Router>,
    /// Or else of the node as a whole.
    of_pods: Option<Mutex<Sample>>,
}

#[derive(Default)]
struct Sample {
    taken: Option<Instant>,
    pods: BTreeMap<SandboxId, PodStatus>,
}

impl Sample {
    fn refresh(&mut self, router: &Router) {
        if self.taken.is_some_and(|taken| taken.elapsed() < FRESH_FOR) {
            return;
        }
        let all = Filter::default();
        let mut pods = pods::with_live_bytes(router, &all).unwrap_or_else(|_| pods::statuses(router, &all));
        // A sample can miss a closing connection, and Prometheus would read the dip as a restart.
        for (id, pod) in &mut pods {
            let earlier = self.pods.get(id).map(|pod| pod.lane).unwrap_or_default();
            pod.lane.bytes_sent = pod.lane.bytes_sent.max(earlier.bytes_sent);
            pod.lane.bytes_received = pod.lane.bytes_received.max(earlier.bytes_received);
        }
        *self = Self { taken: Some(Instant::now()), pods };
    }
}

impl Collector for Readings {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut scrape = Scrape(encoder);
        let Some(sample) = &self.of_pods else { return encode_node(&mut scrape, &self.router) };
        let mut sample = sample.lock();
        sample.refresh(&self.router);
        // While one sandbox replaces another, two have the pod's name.
        let named: BTreeMap<_, _> =
            sample.pods.values().map(|pod| ((&pod.namespace, &pod.name), pod)).collect();
        encode_pods(&mut scrape, &named.into_values().collect::<Vec<_>>())?;
        encode_traffic(&mut scrape, flows::traffic(&self.router, &sample.pods).unwrap_or_default())
    }
}

fn encode_node(scrape: &mut Scrape<'_>, router: &Router) -> fmt::Result {
    let status = node::status(router);
    scrape.gauges("build_info", "The router's version", [([("version", &*status.version)], 1)])?;
    scrape.gauge("overlay_ready", "Whether the node can take pods", status.overlay_ready.into())?;
    scrape.gauge(
        "lane_ready",
        "Whether new pods and connections get the lane",
        status.lane_fault.is_none().into(),
    )?;
    scrape.gauge("shortcut_ready", "Whether the overlay has its shortcut", status.shortcut_ready.into())?;
    scrape.gauge(
        "controller_connected",
        "Whether policy is being kept current",
        status.controller_connected.into(),
    )?;
    if let Some(age) = status.policy_age_seconds {
        scrape.gauge("policy_age_seconds", "The node knows of every change that is older than this", age)?;
    }
    let is_limited = router.inputs.shaping.borrow().as_ref().is_none_or(|fault| !fault.on_overlay);
    scrape.gauge("limits_enforced", "Whether every pod's bandwidth limit holds", is_limited.into())?;
    scrape.gauge(
        "pods_without_network",
        "Pods that have lost their link or their route",
        router.lost.borrow().len() as u64,
    )?;
    encode_health(scrape, router, &status)?;
    if let Some(it) = &status.encryption {
        let nodes = [
            ("encrypted", it.encrypted),
            ("in-clear", it.in_clear.len()),
            ("without-key", it.without_key.len()),
        ];
        let nodes = nodes.map(|(state, count)| ([("state", state)], count as u64));
        scrape.gauges("encryption_peers", "Other nodes, by how pods' packets reach them", nodes)?;
    }
    let mut by_path = BTreeMap::from([([("path", "lane"), ("reason", "")], 0)]);
    for pod in pods::statuses(router, &Filter::default()).values() {
        let labels = [("path", pod.path.label()), ("reason", pod.reason.map_or("", Reason::label))];
        *by_path.entry(labels).or_default() += 1;
    }
    scrape.gauges("pods", "Pods, by their path and the reason for it", by_path)?;
    let failing = status.peers.values().flatten().count();
    let peers = [("ok", status.peers.len() - failing), ("failing", failing)];
    scrape.gauges(
        "peers",
        "Nodes dialed lately, by their probes",
        peers.map(|(state, count)| ([("state", state)], count as u64)),
    )
}

fn encode_health(scrape: &mut Scrape<'_>, router: &Router, status: &NodeStatus) -> fmt::Result {
    let snapshot = router.snapshot();
    let probes = snapshot.neighbours().into_iter().flat_map(|(peer, _)| {
        let tunnel = status.tunnels.get(peer);
        let outcomes = [
            ("tunnel", tunnel.map(|it| *it != Tunnel::NoAnswer)),
            ("mtu", tunnel.map(|it| *it != Tunnel::OnlySmallPackets)),
            ("lane", status.peers.get(peer).map(Option::is_none)),
        ];
        outcomes
            .into_iter()
            .filter_map(|(probe, passed)| Some(([("peer", &**peer), ("probe", probe)], passed?.into())))
    });
    scrape.gauges("probe_success", "Whether the last probe of a neighbour passed", probes)?;
    let forwards = checks::forwarding_fault(router).is_none();
    scrape.gauge(
        "forwarding_ready",
        "Whether iptables-legacy lets pods' packets through",
        forwards.into(),
    )?;
    scrape.gauge(
        "rollout_halted",
        "Whether this revision lost what worked",
        router.halt().is_some().into(),
    )?;
    if let Some(free) = node::free_addresses(router) {
        scrape.gauge("free_addresses", "How many more pods the podCIDR has room for", free)?;
    }
    if let Some(held) = router.inputs.controller.credentials().borrow().clone() {
        let left = [("node", &held.certificate), ("authority", &held.authority)].into_iter().filter_map(
            |(name, pem)| {
                let left = tls::expiry(pem)?.duration_since(SystemTime::now()).unwrap_or_default();
                Some(([("certificate", name)], left.as_secs()))
            },
        );
        scrape.gauges("certificate_expiry_seconds", "The time until a certificate expires", left)?;
    }
    let [sent, again] = lane_segments().unwrap_or_default();
    scrape.counter("lane_segments", "TCP segments that the node has sent on the lane", sent)?;
    scrape.counter("lane_retransmissions", "Those that it has sent again", again)
}

fn lane_segments() -> Option<[u64; 2]> {
    let read = || fs::read_to_string("/proc/thread-self/net/snmp");
    let table = netns::within(host::lane_netns().ok()??, read).flatten().ok()?;
    let mut rows = table.lines().filter(|row| row.starts_with("Tcp:")).map(str::split_whitespace);
    let counters = BTreeMap::from_iter(rows.next()?.zip(rows.next()?));
    Some([counters.get("OutSegs")?.parse().ok()?, counters.get("RetransSegs")?.parse().ok()?])
}

fn encode_pods(scrape: &mut Scrape<'_>, pods: &[&PodStatus]) -> fmt::Result {
    let open = pods.iter().map(|pod| ([("namespace", &*pod.namespace), ("pod", &*pod.name)], pod.lane.open));
    scrape.gauges("pod_lane_open_connections", "Lane connections that the pod holds", open)?;
    let opened =
        split(pods, "role", |pod| [("client", Some(pod.lane.dialed)), ("server", Some(pod.lane.accepted))]);
    scrape.counters("pod_lane_connections", "Lane connections that the pod has had", opened)?;
    let bytes = split(pods, "direction", |pod| {
        [("egress", Some(pod.lane.bytes_sent)), ("ingress", Some(pod.lane.bytes_received))]
    });
    scrape.counters("pod_lane_bytes", "Payload on the lane, which the kubelet does not count", bytes)?;
    let bytes = split(pods, "direction", |PodStatus { shortcut, .. }| {
        [("egress", Some(shortcut.bytes_sent)), ("ingress", Some(shortcut.bytes_received))]
    });
    scrape.counters(
        "pod_shortcut_bytes",
        "The part of the pod's overlay traffic that took the shortcut",
        bytes,
    )?;
    let queue_pairs = pods.iter().filter_map(|pod| {
        Some(([("namespace", &*pod.namespace), ("pod", &*pod.name)], pod.rdma.as_ref()?.queue_pairs))
    });
    scrape.gauges("pod_rdma_queue_pairs", "Queue pairs that the pod holds", queue_pairs)?;
    let bytes = split(pods, "direction", |pod| {
        let bytes = pod.rdma.as_ref().map(|it| it.bytes);
        [("egress", bytes.map(|it| it.bytes_sent)), ("ingress", bytes.map(|it| it.bytes_received))]
    });
    scrape.counters("pod_rdma_bytes", "What the pod's RDMA device has carried", bytes)?;
    let limits = split(pods, "limit", |PodStatus { limits, .. }| {
        [
            ("egress-bandwidth", limits.egress_bandwidth),
            ("ingress-bandwidth", limits.ingress_bandwidth),
            ("connection-bandwidth", limits.connection_bandwidth),
            ("max-connections", limits.max_connections.map(Into::into)),
            ("dscp", limits.dscp.map(Into::into)),
        ]
    });
    scrape.gauges("pod_limit", "The pod's limits, with bandwidths in bits per second", limits)
}

fn encode_traffic(scrape: &mut Scrape<'_>, pods: Vec<Traffic>) -> fmt::Result {
    let pods = BTreeMap::from_iter(pods.iter().map(|it| ((&it.pod.namespace, &it.pod.name), it)));
    let bytes = pods.values().flat_map(|traffic @ Traffic { pod, .. }| {
        let paths = traffic.by_path().into_iter();
        let sides = paths
            .flat_map(|(path, it)| [(path, "egress", it.bytes_sent), (path, "ingress", it.bytes_received)]);
        sides.map(|(path, direction, bytes)| {
            let labels = [
                ("namespace", &*pod.namespace),
                ("pod", &pod.name),
                ("workload", &pod.workload),
                ("path", path),
                ("direction", direction),
            ];
            (labels, bytes)
        })
    });
    scrape.counters("pod_bytes", "Payload, on every path", bytes)?;
    let slow = pods.values().flat_map(|Traffic { pod, reasons, .. }| {
        reasons.iter().map(|(reason, bytes)| {
            (
                [
                    ("namespace", &*pod.namespace),
                    ("pod", &pod.name),
                    ("workload", &pod.workload),
                    ("reason", reason.label()),
                ],
                *bytes,
            )
        })
    });
    scrape.counters("pod_slow_path_bytes", "Payload on the slow path, by why it did not take the lane", slow)
}

/// A label's value, and the number that goes with it, if there is one.
type Reading = (&'static str, Option<u64>);

/// For each pod, one series per value of a further label.
fn split<'a, const N: usize>(
    pods: &[&'a PodStatus],
    label: &'static str,
    values: fn(&PodStatus) -> [Reading; N],
) -> impl Iterator<Item = hostlane_api::metrics::Sample<'a, 3>> {
    pods.iter().flat_map(move |&pod| {
        let labels = move |kind| [("namespace", &*pod.namespace), ("pod", &*pod.name), (label, kind)];
        values(pod).into_iter().filter_map(move |(kind, value)| Some((labels(kind), value?)))
    })
}

impl fmt::Debug for Readings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Readings").finish_non_exhaustive()
    }
}
