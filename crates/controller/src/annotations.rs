//! What the annotations of one pod or namespace say, and how the two combine.

use std::collections::BTreeMap;

use clap::ValueEnum;
use hostlane_model::limits::Limits;
use hostlane_model::reason::Reason;
use hostlane_model::report::DRAINED;
use hostlane_model::view::Rdma;

use crate::quantity;

const PREFIX: &str = "hostlane.io/";
const MODE: &str = "hostlane.io/mode";
const INTERCEPT: &str = "hostlane.io/intercept";
const RDMA: &str = "hostlane.io/rdma";
const EGRESS_BANDWIDTH: &str = "kubernetes.io/egress-bandwidth";
const INGRESS_BANDWIDTH: &str = "kubernetes.io/ingress-bandwidth";
const CONNECTION_BANDWIDTH: &str = "hostlane.io/connection-bandwidth";
const DSCP: &str = "hostlane.io/dscp";
const MAX_CONNECTIONS: &str = "hostlane.io/max-connections";
const ALLOW_LANE: &str = "hostlane.io/allow-lane";
const MAX_EGRESS_BANDWIDTH: &str = "hostlane.io/max-egress-bandwidth";
const MAX_INGRESS_BANDWIDTH: &str = "hostlane.io/max-ingress-bandwidth";
const OWN_KEYS: [&str; 10] = [
    MODE,
    DRAINED,
    INTERCEPT,
    RDMA,
    CONNECTION_BANDWIDTH,
    DSCP,
    MAX_CONNECTIONS,
    ALLOW_LANE,
    MAX_EGRESS_BANDWIDTH,
    MAX_INGRESS_BANDWIDTH,
];

/// Lower effort, CS1 and the default: none goes ahead of unmarked traffic.
const MODEST_DSCP: [u8; 3] = [1, 8, 0];
const QUOTED_CHARACTERS: usize = 64;
const MAX_WARNINGS: usize = 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    #[default]
    Lane,
    Overlay,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Intercept {
    Preload,
    Seccomp,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Value<T> {
    #[default]
    Absent,
    Good(T),
    Bad,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Annotations {
    mode: Value<Mode>,
    drained: Value<bool>,
    intercept: Value<Intercept>,
    rdma: Value<bool>,
    egress_bandwidth: Value<u64>,
    ingress_bandwidth: Value<u64>,
    connection_bandwidth: Value<u64>,
    dscp: Value<u8>,
    max_connections: Value<u32>,
    // The ceilings.
    allow_lane: Value<bool>,
    max_egress_bandwidth: Value<u64>,
    max_ingress_bandwidth: Value<u64>,
    /// What is wrong, each worded for a Warning Event.
    pub warnings: Vec<String>,
}

impl Annotations {
    pub fn parse(all: &BTreeMap<String, String>, may_raise_priority: bool) -> Self {
        const OVERLAY: &str = "Pods stay on the overlay";
        const IGNORED: &str = "It is ignored";
        let mut reader = Reader { all, warnings: Vec::new() };
        let mut annotations = Self {
            mode: reader.read(MODE, OVERLAY, mode),
            drained: reader.read(DRAINED, IGNORED, boolean),
            intercept: reader.read(INTERCEPT, "Go and static programs stay on the overlay", intercept),
            rdma: reader.read(RDMA, "Pods get no RDMA device", boolean),
            egress_bandwidth: reader.read(EGRESS_BANDWIDTH, IGNORED, bandwidth),
            ingress_bandwidth: reader.read(INGRESS_BANDWIDTH, IGNORED, bandwidth),
            connection_bandwidth: reader.read(CONNECTION_BANDWIDTH, IGNORED, bandwidth),
            dscp: reader.read(DSCP, IGNORED, |text| dscp(text, may_raise_priority)),
            max_connections: reader.read(MAX_CONNECTIONS, IGNORED, connections),
            allow_lane: reader.read(ALLOW_LANE, OVERLAY, boolean),
            max_egress_bandwidth: reader.read(MAX_EGRESS_BANDWIDTH, IGNORED, bandwidth),
            max_ingress_bandwidth: reader.read(MAX_INGRESS_BANDWIDTH, IGNORED, bandwidth),
            warnings: reader.warnings,
        };
        let unknown = all.keys().filter(|key| key.starts_with(PREFIX) && !OWN_KEYS.contains(&key.as_str()));
        let warn = |key: &String| {
            format!("{} is ignored: the known annotations are {}.", quote(key), OWN_KEYS.join(", "))
        };
        annotations.warnings.extend(unknown.map(warn).take(MAX_WARNINGS));
        annotations
    }

    /// A pod's limits, and why its annotations keep it on the overlay: pod over namespace over default.
    /// A ceiling on either holds whatever else they say.
    pub fn over(&self, namespace: &Self, default_mode: Mode) -> (Limits, Option<Reason>) {
        let allow_lane = [self.allow_lane, namespace.allow_lane];
        let ineligible = match self.mode.or(namespace.mode).or(Value::Good(default_mode)) {
            _ if allow_lane.contains(&Value::Good(false)) => Some(Reason::Forbidden),
            Value::Good(Mode::Overlay) => Some(Reason::OptedOut),
            mode if mode == Value::Bad || allow_lane.contains(&Value::Bad) => Some(Reason::InvalidAnnotation),
            _ => (self.is_drained() || namespace.is_drained()).then_some(Reason::Drained),
        };
        let capped = |limit: fn(&Self) -> Value<u64>, ceiling: fn(&Self) -> Value<u64>| {
            let asked = limit(self).good().or(limit(namespace).good());
            [asked, ceiling(self).good(), ceiling(namespace).good()].into_iter().flatten().min()
        };
        let limits = Limits {
            egress_bandwidth: capped(|it| it.egress_bandwidth, |it| it.max_egress_bandwidth),
            ingress_bandwidth: capped(|it| it.ingress_bandwidth, |it| it.max_ingress_bandwidth),
            connection_bandwidth: self.connection_bandwidth.good().or(namespace.connection_bandwidth.good()),
            dscp: self.dscp.good().or(namespace.dscp.good()),
            max_connections: self.max_connections.good().or(namespace.max_connections.good()),
        };
        (limits, ineligible)
    }

    pub fn is_drained(&self) -> bool {
        self.drained == Value::Good(true)
    }

    pub fn asks_for_seccomp(&self, namespace: &Self) -> bool {
        self.intercept.or(namespace.intercept) == Value::Good(Intercept::Seccomp)
    }

    pub fn rdma(&self, namespace: &Self) -> Rdma {
        match self.rdma.or(namespace.rdma) {
            Value::Absent | Value::Good(false) => Rdma::Unasked,
            Value::Good(true) => Rdma::Asked,
            Value::Bad => Rdma::InvalidAnnotation,
        }
    }
}

impl<T> Value<T> {
    fn or(self, fallback: Self) -> Self {
        if matches!(self, Self::Absent) { fallback } else { self }
    }

    fn good(self) -> Option<T> {
        if let Self::Good(value) = self { Some(value) } else { None }
    }
}

struct Reader<'a> {
    all: &'a BTreeMap<String, String>,
    warnings: Vec<String>,
}

type Parsed<T> = Result<T, &'static str>;

impl Reader<'_> {
    fn read<T>(&mut self, key: &str, consequence: &str, parse: impl Fn(&str) -> Parsed<T>) -> Value<T> {
        let Some(text) = self.all.get(key) else { return Value::Absent };
        parse(text.trim()).map(Value::Good).unwrap_or_else(|expected| {
            self.warnings.push(format!("{key} is {}: {expected}. {consequence}.", quote(text)));
            Value::Bad
        })
    }
}

fn quote(text: &str) -> String {
    format!("{:?}", text.chars().take(QUOTED_CHARACTERS).collect::<String>())
}

fn mode(text: &str) -> Parsed<Mode> {
    Mode::from_str(text, true).map_err(|_| "the valid values are lane and overlay")
}

fn boolean(text: &str) -> Parsed<bool> {
    text.to_ascii_lowercase().parse().map_err(|_| "the valid values are true and false")
}

fn intercept(text: &str) -> Parsed<Intercept> {
    Intercept::from_str(text, true).map_err(|_| "the valid values are preload and seccomp")
}

/// The bounds are those of the kubelet. Case matters here: `m` is a thousandth.
fn bandwidth(text: &str) -> Parsed<u64> {
    quantity::parse(text)
        .filter(|bits| (1_000..=1_000_000_000_000_000).contains(bits))
        .ok_or("expected bits per second as a quantity from 1k to 1P, such as 100M")
}

fn connections(text: &str) -> Parsed<u32> {
    text.parse().ok().filter(|&count| count <= 1_000_000).ok_or("expected a whole number from 0 to 1000000")
}

fn dscp(text: &str, may_raise_priority: bool) -> Parsed<u8> {
    let value = match text.to_ascii_uppercase().as_bytes() {
        b"EF" => Some(46),
        b"LE" => Some(1),
        &[b'C', b'S', class @ b'0'..=b'7'] => Some((class - b'0') << 3),
        &[b'A', b'F', class @ b'1'..=b'4', drop @ b'1'..=b'3'] => {
            Some((class - b'0') << 3 | (drop - b'0') << 1)
        }
        _ => text.parse().ok().filter(|&value| value < 64),
    };
    match value {
        None => Err("expected a number from 0 to 63, or a class such as EF, AF21, CS1 or LE"),
        Some(value) if may_raise_priority || MODEST_DSCP.contains(&value) => Ok(value),
        Some(_) => {
            Err("the operator has not allowed this namespace to raise its priority above 0, LE and CS1")
        }
    }
}
