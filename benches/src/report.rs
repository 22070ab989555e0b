//! Results as JSON, as tables, and in the documentation.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::chart;
use crate::measure::{Bound, Comparison, Figure, Placement, Series, quantile};
use crate::stage::Network;
use crate::workloads;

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
        Self { version: 1, machine, comparisons: Vec::new(), figures: Vec::new() }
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
            ("persistent.svg", "Persistent connections", across(&persistent)),
            (
                "setup.svg",
                "Short connections",
                across(&|row| !persistent(row) && row.series.contains_key(&Network::Host)),
            ),
        ];
        for (file, title, rows) in charts.iter().filter(|(_, _, rows)| !rows.is_empty()) {
            fs::write(folder.join(file), chart::bars(title, rows))?;
        }
        Ok(())
    }

    /// Replaces the tables of performance.md, and the results and charts in the folder beside it.
    pub fn publish(mut self, docs: &Path) -> Result<()> {
        let (folder, page) = (docs.join("performance"), docs.join("performance.md"));
        if let Ok(earlier) = fs::read(folder.join(RESULTS)) {
            let mut earlier: Self =
                serde_json::from_slice(&earlier).context("the published results are damaged")?;
            earlier.comparisons.retain(|old| self.comparisons.iter().all(|new| new.name != old.name));
            earlier.figures.retain(|old| self.figures.iter().all(|new| new.title != old.title));
            self.comparisons.append(&mut earlier.comparisons);
            self.figures.append(&mut earlier.figures);
            self.comparisons.sort_by_key(|row| workloads::ALL.iter().position(|each| each.name == row.name));
        }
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
                "Unit",
                "Host",
                "Routed",
                "Overlay",
                "Lane",
                "On the lane",
                "Lane against target",
            ];
            section(title, &header, rows.collect());
        }
        let across = || self.comparisons.iter().filter(|row| row.placement == Placement::Across);
        let header = ["Workload", "Host", "Routed", "Overlay", "Lane"];
        let microseconds = |row: &Comparison, seconds: fn(&Series) -> f64| {
            [vec![row.title.clone()], cells(row, |series| number(seconds(series) * 1e6))].concat()
        };
        // A handful of first connections takes less than one tick of the CPU's clock.
        let timed = across().filter(|row| row.series[&Network::Lane].cpu_seconds > 0.5);
        let cpu = timed.map(|row| microseconds(row, Series::cpu_per_operation));
        section("CPU per operation or per Gbit, in µs", &header, cpu.collect());
        let tails = across().filter(|row| !row.series[&Network::Lane].p99_seconds.is_empty());
        let tails = tails.map(|row| microseconds(row, |series| quantile(&series.p99_seconds, 0.5)));
        section("99th percentile of latency, in µs", &header, tails.collect());
        section(
            "Revocation and overheads",
            &["Measure", "Result", "Target"],
            self.figures.iter().map(figure).collect(),
        );
        text
    }
}

fn cells(row: &Comparison, cell: impl Fn(&Series) -> String) -> Vec<String> {
    Network::ALL.iter().map(|network| row.series.get(network).map_or("-".into(), &cell)).collect()
}

fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "**missed**" }
}

fn rates(row: &Comparison) -> Vec<String> {
    let targets = row.targets.iter().filter_map(|&(baseline, least)| {
        let ratio = row.ratio(Network::Lane, baseline)?;
        Some(format!("{ratio:.2}x {} ({least:.2}: {})", baseline.name(), verdict(ratio >= least)))
    });
    [
        vec![row.title.clone(), row.unit.clone()],
        cells(row, |series| format!("{} ±{:.0}%", number(series.median()), series.spread() * 100.0)),
        vec![
            if row.series.contains_key(&Network::Host) {
                format!("{:.0}%", row.lane_share() * 100.0)
            } else {
                "-".into()
            },
            targets.collect::<Vec<_>>().join(", "),
        ],
    ]
    .concat()
}

fn figure(figure: &Figure) -> Vec<String> {
    let (words, bound, met) = match figure.target {
        Bound::AtMost(bound) => ("at most", bound, figure.value <= bound),
        Bound::AtLeast(bound) => ("at least", bound, figure.value >= bound),
    };
    let result = format!("{} {}", number(figure.value), figure.unit);
    vec![figure.title.clone(), result, format!("{words} {bound}: {}", verdict(met))]
}

pub fn demo(comparisons: &[Comparison]) -> String {
    let rows = comparisons.iter().map(|row| {
        let rates = row.series.iter().map(|(&network, series)| {
            format!(
                "{} ({:.2}x)",
                number(series.median()),
                row.ratio(network, Network::Host).unwrap_or(f64::NAN)
            )
        });
        let crossed = [Network::Overlay, Network::Lane]
            .map(|network| number(row.series[&network].interface_bytes as f64));
        [format!("{}, {}", row.title, row.unit)]
            .into_iter()
            .chain(rates)
            .chain([crossed.join(" / ")])
            .collect()
    });
    table(&["Between two nodes", "Host network", "Overlay", "Lane", "Bytes via pod eth0"], rows.collect())
        + "\nMedians of interleaved rounds. In brackets, the median of each round's ratio to the host network.\n\
           The last column is the kernel's count for the overlay client and the lane client: the lane bypasses it."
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
