//! Compares the lane with the host network and the overlay, on the cluster that `KUBECONFIG` names.

mod addon;
mod chart;
mod costs;
mod flows;
mod load;
mod measure;
mod ratio;
mod rdma;
mod report;
mod revocation;
mod rootless;
mod shapes;
mod shaping;
mod shortcut;
mod stage;
mod workloads;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, Parser};
use hostlane_e2e::{TOOLBOX, Test, in_repository};

use crate::measure::{Figure, Placement, compare};
use crate::report::Report;
use crate::stage::{Network, Stage, on_the_lab};
use crate::workloads::Route;

#[derive(Parser)]
#[command(version, about)]
enum Command {
    /// Run a TCP stream, a ping-pong, redis-benchmark, UDP and Go between two nodes, and print one table.
    Demo,
    /// Run the benchmarks, and write JSON, tables and charts.
    Run(Run),
    /// Compare RDMA between pods with RDMA between their nodes, and print one table.
    Rdma,
    /// Compare the networks of rootless containers, with no cluster, and print one table.
    Rootless,
    /// The load generator, which the benchmarks copy into pods.
    #[command(hide = true, subcommand)]
    Load(load::Load),
}

#[derive(Args)]
struct Run {
    /// Run only the benchmarks whose names contain one of these.
    filters: Vec<String>,
    /// How long a benchmark may go on taking turns while its ratios are imprecise.
    #[arg(long, default_value_t = 150)]
    seconds: u64,
    /// The folder for the results.
    #[arg(long, default_value = "target/bench")]
    out: PathBuf,
    /// Also put the results into docs/performance.md, keeping those of benchmarks that were not run.
    #[arg(long)]
    publish: bool,
}

type Benchmark = fn(Duration) -> Vec<Figure>;

/// Those that leave the cluster busy for a while come last.
const OTHERS: [(&str, Benchmark); 12] = [
    ("revocation", revocation::measure),
    ("admin-revocation", revocation::by_admin_deny),
    ("udp-revocation", revocation::of_datagrams),
    ("shortcut-cost", shortcut::against_none),
    ("shortcut-policies", shortcut::under_many_policies),
    ("flows-cost", flows::against_none),
    ("neighbour-deny", revocation::beside_large_objects),
    ("cni-add", costs::cni_add),
    ("large-policies", costs::large_policies),
    ("idle", costs::idle),
    ("denial-flood", flows::under_denials),
    ("policies-and-services", costs::policies_and_services),
];

fn main() -> Result<()> {
    match Command::parse() {
        Command::Demo => demo()?,
        Command::Run(options) => run(&options)?,
        Command::Rdma => rdma::run(),
        Command::Rootless => rootless::run(),
        Command::Load(load) => load.run()?,
    }
    Ok(())
}

fn demo() -> Result<()> {
    let test = Test::start();
    let stage =
        Stage::set(&test, TOOLBOX, &[Network::Host, Network::Overlay, Network::Lane], &[Placement::Across]);
    stage.add_go_program();
    let names = ["tcp-stream", "ping-pong", "redis", "udp-ping-pong", "go-http"];
    let chosen = workloads::ALL.iter().filter(|workload| names.contains(&workload.name));
    let comparisons: Vec<_> = chosen
        .map(|workload| compare(&stage, workload, Placement::Across, Duration::from_secs(10)))
        .collect();
    println!("\n{}", report::demo(&comparisons));
    ensure!(
        comparisons[..3].iter().all(|comparison| comparison.lane_share() > 0.99),
        "the lane did not carry the lane pods' traffic; `hostlane status` says why"
    );
    Ok(())
}

fn run(options: &Run) -> Result<()> {
    let wanted =
        |name: &str| options.filters.is_empty() || options.filters.iter().any(|part| name.contains(part));
    let names: Vec<_> = workloads::ALL
        .iter()
        .map(|workload| workload.name)
        .chain(OTHERS.map(|(name, _)| name))
        .chain([shaping::NAME, addon::NAME])
        .collect();
    for filter in &options.filters {
        let known = names.iter().any(|name| name.contains(filter));
        ensure!(known, "no benchmark's name contains '{filter}'; they are: {}", names.join(", "));
    }

    let (mut report, time) = (Report::new(), Duration::from_secs(options.seconds));
    for image in [TOOLBOX, workloads::APPS] {
        let chosen: Vec<_> = workloads::ALL
            .iter()
            .filter(|each| each.image == image && wanted(each.name))
            .filter(|each| each.route != Route::WithoutOffload || on_the_lab())
            .collect();
        if chosen.is_empty() {
            continue;
        }
        let test = Test::start();
        let stage = Stage::set(&test, image, &Network::available(), &[Placement::Across, Placement::Local]);
        if chosen.iter().any(|workload| workload.name.starts_with("go-")) {
            stage.add_go_program();
        }
        for workload in chosen {
            let placements = workload.placements.iter();
            report
                .comparisons
                .extend(placements.map(|&placement| compare(&stage, workload, placement, time)));
            report.write(&options.out)?;
        }
    }
    if wanted(shaping::NAME) {
        let published = options.publish.then(|| in_repository("docs/performance"));
        report.figures.extend(shaping::run([&options.out].into_iter().chain(&published))?);
        report.write(&options.out)?;
    }
    let addon = addon::is_the_lab().then_some((addon::NAME, addon::measure as Benchmark));
    for (name, benchmark) in OTHERS.into_iter().chain(addon).filter(|(name, _)| wanted(name)) {
        eprintln!("{name}");
        report.figures.extend(benchmark(time));
        report.write(&options.out)?;
    }

    println!("\n{}\nJSON and charts are in {}.", report.tables(), options.out.display());
    let published = Report::published(&in_repository("docs"))?;
    report.regressions(&published).for_each(|line| println!("{line}"));
    if options.publish {
        report.publish(published, &in_repository("docs"))?;
    }
    Ok(())
}
