//! Results as JSON, as tables, and in the documentation.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::chart;
use crate::measure::{Bound, Comparison, Figure, Placement};
use crate::stage::Network;
use crate::workloads;

const VERSION: u32 = 2;
/// A ratio that falls further than this below the published one is reported.
const TOLERANCE: f64 = 0.03;
const RESULTS: &str = "results.json";
const MARKERS: [&str; 2] = ["<!-- hostlane-bench: begin -->\n", "<!-- hostlane-bench: end -->"];

#[derive(Serialize, Deserialize)]
pub struct Report {
    version: u32,
    machine: String,
    pub comparisons: Vec<Comparison>,
    pub figures: Vec<Figure>,
}

impl Report {
    pub fn new() -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let cpus = read("/proc/cpuinfo");
        let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let machine = format!(
            "{} cores of {}, Linux {}",
            std::thread::available_parallelism().map_or(0, usize::from),
            model.map_or(std::env::consts::ARCH, |(_, model)| model),
            read("/proc/sys/kernel/osrelease").split('.').take(2).collect::<Vec<_>>().join("."),
        );
        Self { version: VERSION, machine, comparisons: Vec::new(), figures: Vec::new() }
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        fs::write(folder.join(RESULTS), serde_json::to_string(self)? + "\n")?;
        let across = |rows: &dyn Fn(&Comparison) -> bool| -> Vec<_> {
            self.comparisons.iter().filter(|row| row.placement == Placement::Across && rows(row)).collect()
        };
        let persistent =
            |row: &Comparison| row.targets.iter().any(|&(network, _)| network == Network::Routed);
        let charts = [
            ("persistent.svg", "Established flows", across(&persistent)),
            ("setup.svg", "Short connections", across(&|row| !persistent(row))),
        ];
        for (file, title, rows) in charts.iter().filter(|(_, _, rows)| !rows.is_empty()) {
            fs::write(folder.join(file), chart::bars(title, rows))?;
        }
        Ok(())
    }

    pub fn published(docs: &Path) -> Result<Self> {
        let Ok(bytes) = fs::read(docs.join("performance").join(RESULTS)) else { return Ok(Self::new()) };
        serde_json::from_slice(&bytes).context("the published results are damaged")
    }

    pub fn regressions<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = String> + 'a {
        let cells = self.comparisons.iter().flat_map(|row| [(row, Network::Overlay), (row, Network::Lane)]);
        cells.filter_map(|(row, network)| {
            let old = earlier
                .comparisons
                .iter()
                .find(|old| old.name == row.name && old.placement == row.placement)?;
            let (now, was) = (row.ratio(network, Network::Host)?, old.ratio(network, Network::Host)?);
            let what = format!("{}, {}, {}", row.title, row.placement.name(), network.name());
            (now.value < was.value * (1.0 - TOLERANCE))
                .then(|| format!("Slower than published: {what}: {now}, from {was}"))
        })
    }

    /// Replaces the tables of performance.md, and the results and charts in the folder beside it.
    pub fn publish(mut self, mut earlier: Self, docs: &Path) -> Result<()> {
        let (folder, page) = (docs.join("performance"), docs.join("performance.md"));
        earlier.comparisons.retain(|old| self.comparisons.iter().all(|new| new.name != old.name));
        earlier.figures.retain(|old| self.figures.iter().all(|new| new.title != old.title));
        self.comparisons.append(&mut earlier.comparisons);
        self.figures.append(&mut earlier.figures);
        self.comparisons.sort_by_key(|row| workloads::ALL.iter().position(|each| each.name == row.name));
        let text = fs::read_to_string(&page).with_context(|| format!("cannot read {}", page.display()))?;
        let parts =
            text.split_once(MARKERS[0]).and_then(|(head, rest)| Some((head, rest.split_once(MARKERS[1])?.1)));
        let (head, tail) =
            parts.with_context(|| format!("{} lacks the markers {MARKERS:?}", page.display()))?;
        self.write(&folder)?;
        Ok(fs::write(&page, [head, MARKERS[0], &self.tables(), MARKERS[1], tail].concat())?)
    }

    pub fn tables(&self) -> String {
        let mut text = format!("Measured on {}.\n", self.machine);
        let mut section = |title: &str, header: &[&str], rows: Vec<Vec<String>>| {
            if !rows.is_empty() {
                text += &format!("\n### {title}\n\n{}", table(header, rows));
            }
        };
        for (title, placement) in [("Across nodes", Placement::Across), ("On one node", Placement::Local)] {
            let rows = self.comparisons.iter().filter(|row| row.placement == placement).map(rates);
            let header = [
                "Workload",
                "Host",
                "Host again",
                "Routed",
                "Overlay",
                "Lane",
                "On the lane",
                "Lane against target",
            ];
            section(title, &header, rows.collect());
        }
        let tails = self.comparisons.iter().filter(|row| row.placement == Placement::Across).filter_map(tail);
        section(
            "99th percentile of latency, in µs",
            &["Workload", "Host", "Routed", "Overlay", "Lane"],
            tails.collect(),
        );
        section(
            "Revocation and overheads",
            &["Measure", "Result", "Target"],
            self.figures.iter().map(figure).collect(),
        );
        text
    }
}

fn tail(row: &Comparison) -> Option<Vec<String>> {
    row.series[&Network::Lane].p99_seconds?;
    let cell = |network| row.series.get(&network).and_then(|series| series.p99_seconds);
    let cells =
        Network::COMPARED.map(|network| cell(network).map_or("-".into(), |seconds| number(seconds * 1e6)));
    Some([row.title.clone()].into_iter().chain(cells).collect())
}

fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "**missed**" }
}

fn rates(row: &Comparison) -> Vec<String> {
    let targets = row.targets.iter().filter_map(|&(baseline, least)| {
        let ratio = row.ratio(Network::Lane, baseline)?;
        Some(format!("{ratio} of {} ({least:.2}: {})", baseline.name(), verdict(ratio.value >= least)))
    });
    let ratio = |&network| row.ratio(network, Network::Host).map_or("-".into(), |ratio| ratio.to_string());
    let carried = row.series[&Network::Overlay].interface_bytes > 10_000;
    let share = if carried { format!("{:.0}%", row.lane_share() * 100.0) } else { "-".into() };
    [row.title.clone(), format!("{} {}", number(row.series[&Network::Host].median), row.unit)]
        .into_iter()
        .chain(Network::ALL[1..].iter().map(ratio))
        .chain([share, targets.collect::<Vec<_>>().join(", ")])
        .collect()
}

fn figure(figure: &Figure) -> Vec<String> {
    let (words, bound, met) = match figure.target {
        Bound::AtMost(bound) => ("at most", bound, figure.value <= bound),
        Bound::AtLeast(bound) => ("at least", bound, figure.value >= bound),
    };
    let margin = figure.margin.map_or(String::new(), |margin| format!(" ±{margin:.2}"));
    let result = format!("{}{margin} {}", number(figure.value), figure.unit);
    vec![figure.title.clone(), result, format!("{words} {bound}: {}", verdict(met))]
}

pub fn demo(comparisons: &[Comparison]) -> String {
    let rows = comparisons.iter().map(|row| {
        let rates = row
            .series
            .values()
            .map(|series| format!("{} ({:.2}x)", number(series.median), series.ratios[&Network::Host].value));
        let crossed = [Network::Overlay, Network::Lane]
            .map(|network| number(row.series[&network].interface_bytes as f64));
        [format!("{}, {}", row.title, row.unit)]
            .into_iter()
            .chain(rates)
            .chain([crossed.join(" / ")])
            .collect()
    });
    table(&["Between two nodes", "Host network", "Overlay", "Lane", "Bytes via pod eth0"], rows.collect())
        + "\nMedians of interleaved rounds. In brackets, the ratio to the host network.\n\
           The last column is the kernel's count for the overlay client and the lane client: the lane bypasses it.\n\
           UDP and Go cannot take the lane, and take the overlay's shortcut in both columns."
}

/// Three significant digits.
pub fn number(value: f64) -> String {
    let scales = [(1e9, "G"), (1e6, "M"), (1e3, "k")];
    let (scale, suffix) = scales.into_iter().find(|&(scale, _)| value >= scale).unwrap_or((1.0, ""));
    let scaled = value / scale;
    let decimals = if scaled >= 100.0 || scaled == 0.0 { 0 } else { 1 + usize::from(scaled < 10.0) };
    format!("{scaled:.decimals$}{suffix}")
}

/// Markdown that also reads well in a terminal.
fn table(header: &[&str], mut rows: Vec<Vec<String>>) -> String {
    rows.insert(0, header.iter().map(|&title| title.into()).collect());
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..header.len()).map(width).collect();
    rows.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
    let line = |row: &Vec<String>| {
        let padded: Vec<_> = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}")).collect();
        format!("| {} |\n", padded.join(" | "))
    };
    rows.iter().map(line).collect()
}
