//! Interleaved rounds, and what is made of them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::stage::{Network, Stage};
use crate::workloads::{FRESH_ROUNDS, Route, Workload};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Placement {
    Across,
    Local,
}

impl Placement {
    pub fn name(self) -> &'static str {
        if self == Self::Across { "across nodes" } else { "one node" }
    }
}

/// One turn of a workload, as its client reports it.
#[derive(Serialize, Deserialize)]
pub struct Sample {
    pub operations: f64,
    pub rate: f64,
    /// In seconds.
    pub p99: Option<f64>,
}

/// All turns of one network.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Series {
    pub rates: Vec<f64>,
    pub p99_seconds: Vec<f64>,
    pub operations: f64,
    pub cpu_seconds: f64,
    /// What the kernel counted in the client's own network namespace.
    pub interface_bytes: u64,
    pub connections: u64,
}

impl Series {
    pub fn median(&self) -> f64 {
        quantile(&self.rates, 0.5)
    }

    /// Half the interquartile range, as a share of the median.
    pub fn spread(&self) -> f64 {
        (quantile(&self.rates, 0.75) - quantile(&self.rates, 0.25)) / 2.0 / self.median()
    }

    pub fn cpu_per_operation(&self) -> f64 {
        self.cpu_seconds / self.operations
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Comparison {
    pub name: String,
    pub title: String,
    pub unit: String,
    pub placement: Placement,
    pub targets: Vec<(Network, f64)>,
    pub series: BTreeMap<Network, Series>,
}

impl Comparison {
    /// The median of the rounds' ratios, in which a machine that slows for a while cancels out.
    pub fn ratio(&self, network: Network, baseline: Network) -> Option<f64> {
        let pairs = self.series.get(&network)?.rates.iter().zip(&self.series.get(&baseline)?.rates);
        Some(quantile(&pairs.map(|(rate, baseline)| rate / baseline).collect::<Vec<_>>(), 0.5))
    }

    /// How much of the lane client's traffic bypassed its interface, going by what the overlay's sent through.
    pub fn lane_share(&self) -> f64 {
        let [lane, overlay] =
            [Network::Lane, Network::Overlay].map(|network| self.series[&network].interface_bytes);
        (1.0 - lane as f64 / overlay as f64).max(0.0)
    }
}

/// A measurement that is not a comparison of networks.
#[derive(Clone, Serialize, Deserialize)]
pub struct Figure {
    pub title: String,
    pub value: f64,
    pub unit: String,
    pub target: Bound,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

impl Figure {
    pub fn new(title: &str, value: f64, unit: &str, target: Bound) -> Self {
        eprintln!("  {title}: {value:.2} {unit}");
        Self { title: title.into(), value, unit: unit.into(), target }
    }
}

/// By nearest rank.
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}

/// Gives each network a turn per round, starting with a different one each time. Round 0 only warms up.
pub fn compare(stage: &Stage, workload: &Workload, placement: Placement, rounds: u16) -> Comparison {
    eprint!("{:48}", format!("{}, {}", workload.title, placement.name()));
    let (port, script) = workload.server;
    stage.serve(port, script);
    let address = |network| match (workload.route, network) {
        (Route::Direct | Route::Fresh, _) => Some(stage.casts[&network].server.at(port)),
        (Route::Service, Network::Routed) | (Route::OptedOut, Network::Host | Network::Routed) => None,
        (Route::Service, _) => Some(stage.service(network, port)),
        (Route::OptedOut, _) => Some(stage.casts[&Network::Overlay].server.at(port)),
    };
    let mut order: Vec<_> =
        stage.casts.keys().filter_map(|&network| Some((network, address(network)?))).collect();
    let mut all = BTreeMap::<Network, Series>::new();
    let rounds = if workload.route == Route::Fresh { rounds.min(FRESH_ROUNDS) } else { rounds };
    for round in 0..=rounds {
        for &(network, address) in &order {
            let client = &stage.casts[&network].clients[&placement];
            let (before, cpu_before) = (client.counters(), stage.cpu_seconds());
            let sample = (workload.turn)(client, address, round);
            let (cpu_after, after) = (stage.cpu_seconds(), client.counters());
            if round > 0 {
                let series = all.entry(network).or_default();
                series.rates.push(sample.rate);
                series.p99_seconds.extend(sample.p99);
                series.operations += sample.operations;
                series.cpu_seconds += cpu_after - cpu_before;
                series.interface_bytes += after.bytes - before.bytes;
                series.connections += after.connections - before.connections;
            }
        }
        order.rotate_left(1);
        eprint!(".");
    }
    let medians = all
        .iter()
        .map(|(network, series)| format!("{} {}", network.name(), crate::report::number(series.median())));
    eprintln!(" {} {}", medians.collect::<Vec<_>>().join(", "), workload.unit);
    Comparison {
        name: workload.name.into(),
        title: workload.title.into(),
        unit: workload.unit.into(),
        placement,
        targets: workload.targets.to_vec(),
        series: all,
    }
}
