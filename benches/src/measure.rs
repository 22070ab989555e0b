//! Interleaved turns, and what is kept of them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::ratio::{Ratio, quantile};
use crate::stage::{Network, Stage};
use crate::workloads::{Route, Turn, Workload};

const ROUNDS: std::ops::RangeInclusive<u16> = 30..=1000;
/// Rounds end early once every ratio is known this well.
const MARGIN: f64 = 0.0225;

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
    pub rate: f64,
    /// In seconds.
    pub p99: Option<f64>,
}

/// All turns of one network.
#[derive(Clone, Serialize, Deserialize)]
pub struct Series {
    pub median: f64,
    pub p99_seconds: Option<f64>,
    /// Against each other network.
    pub ratios: BTreeMap<Network, Ratio>,
    /// What the kernel counted on the client's own interface.
    pub interface_bytes: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Comparison {
    pub name: String,
    pub title: String,
    pub unit: String,
    pub placement: Placement,
    pub rounds: usize,
    pub targets: Vec<(Network, f64)>,
    pub series: BTreeMap<Network, Series>,
}

impl Comparison {
    pub fn ratio(&self, network: Network, baseline: Network) -> Option<Ratio> {
        self.series.get(&network)?.ratios.get(&baseline).copied()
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
    /// Half the 95% confidence interval.
    pub margin: Option<f64>,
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
        Self { title: title.into(), value, margin: None, unit: unit.into(), target }
    }

    pub fn of_ratio(title: &str, ratio: Ratio, target: Bound) -> Self {
        Self { margin: Some(ratio.value * ratio.margin), ..Self::new(title, ratio.value, "x", target) }
    }
}

/// Gives each contestant a turn per round, in a new order each time, until the ratios to the first are
/// precise or the time is up. Round 0 only warms up. Returns each contestant's rates.
pub fn take_turns(count: usize, time: Duration, mut turn: impl FnMut(usize, u16) -> f64) -> Vec<Vec<f64>> {
    let (mut order, mut random) = (Vec::from_iter(0..count), fastrand::Rng::with_seed(1));
    let mut rates = vec![Vec::new(); count];
    (0..count).for_each(|contestant| _ = turn(contestant, 0));
    let began = Instant::now();
    for round in 1..=*ROUNDS.end() {
        random.shuffle(&mut order);
        order.iter().for_each(|&contestant| rates[contestant].push(turn(contestant, round)));
        let precise = || rates.iter().all(|each| Ratio::of(each, &rates[0]).margin <= MARGIN);
        if ROUNDS.contains(&round) && (began.elapsed() > time || precise()) {
            break;
        }
    }
    rates
}

pub fn compare(stage: &Stage, workload: &Workload, placement: Placement, time: Duration) -> Comparison {
    eprint!("{:58}", format!("{}, {}", workload.title, placement.name()));
    let (port, script) = workload.server;
    stage.serve(port, script);
    let _offload = (workload.route == Route::WithoutOffload).then(|| stage.disable_tunnel_offload());
    let address = |network| match (workload.route, network) {
        (Route::Service, Network::Routed) => None,
        (Route::Service, _) => Some(stage.service(network, port)),
        (Route::OptedOut, Network::Lane) => Some(stage.casts[&Network::Overlay].at(port)),
        _ => Some(stage.casts[&network].at(port)),
    };
    let (networks, addresses): (Vec<_>, Vec<_>) =
        stage.casts.keys().filter_map(|&network| Some((network, address(network)?))).unzip();
    let client = |index: usize| &stage.casts[&networks[index]].clients[&placement];

    let (mut bytes, mut tails) = (vec![0; networks.len()], vec![Vec::new(); networks.len()]);
    let rates = take_turns(networks.len(), time, |index, round| {
        let (network, address) = (networks[index], addresses[index]);
        let server = &stage.casts[&network].server;
        let sample = (workload.turn)(&Turn { client: client(index), server, address, round });
        match round {
            0 => bytes[index] = client(index).counters().bytes,
            _ => tails[index].extend(sample.p99),
        }
        sample.rate
    });

    let summarise = |index: usize| Series {
        median: quantile(&rates[index], 0.5),
        p99_seconds: (!tails[index].is_empty()).then(|| quantile(&tails[index], 0.5)),
        ratios: networks
            .iter()
            .zip(&rates)
            .map(|(&other, its)| (other, Ratio::of(&rates[index], its)))
            .collect(),
        interface_bytes: client(index).counters().bytes - bytes[index],
    };
    let series: BTreeMap<_, _> =
        (0..networks.len()).map(|index| (networks[index], summarise(index))).collect();
    let ratios = series
        .iter()
        .skip(1)
        .map(|(network, its)| format!("{} {}", network.name(), its.ratios[&networks[0]]));
    eprintln!("{}", ratios.collect::<Vec<_>>().join(", "));
    Comparison {
        name: workload.name.into(),
        title: workload.title.into(),
        unit: workload.unit.into(),
        placement,
        rounds: rates[0].len(),
        targets: workload.targets.to_vec(),
        series,
    }
}
