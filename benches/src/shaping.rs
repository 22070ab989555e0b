//! Figure 7 of the Slim paper: of two pods that send, one is limited in three steps and then denied.

use std::fmt::Write;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io, thread};

use hostlane_e2e::*;

use crate::measure::{Bound, Figure};

pub const NAME: &str = "shaping";
const LIMIT: &str = "kubernetes.io/egress-bandwidth";
/// In Mbit/s.
const STEPS: [f64; 3] = [2000.0, 500.0, 50.0];
const TICK: Duration = Duration::from_millis(100);
const TICKS_PER_PHASE: usize = 50;
/// Rates are averaged over this many ticks, which at the lowest limit is still some forty offloaded packets.
const WINDOW: usize = 5;
const TOLERANCE: f64 = 0.05;

/// Writes the chart into each of `folders`.
pub fn run<'a>(folders: impl Iterator<Item = &'a PathBuf>) -> io::Result<Vec<Figure>> {
    eprintln!("{NAME}");
    let (figures, chart) = measure();
    for folder in folders {
        fs::create_dir_all(folder)?;
        fs::write(folder.join("shaping.svg"), &chart)?;
    }
    Ok(figures)
}

fn measure() -> (Vec<Figure>, String) {
    let test = Test::start();
    let [limited, other, server] = test.pods([pod("limited"), pod("other"), pod("server").on(1)]);
    server.serve(80);
    let floods = [&limited, &other].map(|client| Flood::start(client, &server, 80, Path::Lane, 1));
    let phase = || {
        let tick = |_| {
            let readings = [0, 1].map(|index| floods[index].read());
            thread::sleep(TICK);
            readings
        };
        (0..TICKS_PER_PHASE).map(tick).collect::<Vec<_>>()
    };
    let rate = |span: &[[Reading; 2]], pod: usize| {
        span[span.len() - 1][pod].rate_since(span[0][pod]) * floods[pod].framing / 1e6
    };

    let (mut figures, mut phases) = (Vec::new(), vec![("no limit".to_owned(), phase())]);
    for limit in STEPS {
        let asked = floods[0].read().seconds;
        limited.annotate(LIMIT, Some(&format!("{limit}M")));
        let readings = phase();
        let error = |span: &[[Reading; 2]]| (rate(span, 0) / limit - 1.0).abs();
        let first_good = readings.windows(WINDOW + 1).position(|span| error(span) <= TOLERANCE);
        let settled = readings[first_good.unwrap_or(TICKS_PER_PHASE - 1)][0].seconds - asked;
        let after_a_second = readings.iter().position(|now| now[0].seconds >= asked + 1.0).unwrap_or(0);
        let title = |what| format!("Limit of {limit} Mbit/s, {what}");
        figures.push(Figure::new(&title("time to settle"), settled * 1e3, "ms", Bound::AtMost(1000.0)));
        figures.push(Figure::new(
            &title("error after 1 s"),
            error(&readings[after_a_second..]) * 100.0,
            "%",
            Bound::AtMost(TOLERANCE * 100.0),
        ));
        phases.push((format!("{limit} Mbit/s"), readings));
    }
    test.policy(
        "deny",
        json!({"podSelector": {"matchLabels": {"pod": "limited"}}, "policyTypes": ["Egress"]}),
    );
    phases.push(("denied".into(), phase()));

    let all: Vec<_> = phases.iter().flat_map(|(_, readings)| readings.iter().copied()).collect();
    let time = |readings: &[Reading; 2]| readings[0].seconds - all[0][0].seconds;
    let series = [0, 1].map(|pod| all.windows(3).map(|span| (time(&span[1]), rate(span, pod))).collect());
    let labels: Vec<_> = phases.iter().map(|(label, readings)| (time(&readings[0]), &**label)).collect();
    floods.into_iter().for_each(Flood::stop);
    (figures, chart(&series, &labels))
}

/// Mbit/s against seconds, on a logarithmic scale from 10 Mbit/s to 100 Gbit/s.
fn chart(series: &[Vec<(f64, f64)>; 2], phases: &[(f64, &str)]) -> String {
    let end = series[0].last().map_or(1.0, |(seconds, _)| *seconds);
    let x = |seconds: f64| 90.0 + seconds / end * 650.0;
    let y = |rate: f64| 320.0 - (rate.clamp(10.0, 1e5).log10() - 1.0) * 62.0;
    let mut svg = String::from(concat!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 370" width="760" font-family="sans-serif" font-size="12" fill="#1f2328">"##,
        r#"<rect width="760" height="370" fill="white"/>"#,
        r#"<text x="16" y="26" font-size="15" font-weight="bold">Two pods on the lane: one is limited in three steps, then denied</text>"#,
    ));
    let mut mark = |line: String, (left, top): (f64, f64), anchor: &str, label: &str| {
        writeln!(svg, r#"<path {line} fill="none"/><text x="{left:.0}" y="{top:.0}" text-anchor="{anchor}">{label}</text>"#).ok();
    };
    for (rate, label) in [
        (10.0, "≤ 10 Mbit/s"),
        (100.0, "100 Mbit/s"),
        (1e3, "1 Gbit/s"),
        (1e4, "10 Gbit/s"),
        (1e5, "100 Gbit/s"),
    ] {
        mark(
            format!(r##"d="M90 {:.0}H740" stroke="#d0d7de""##, y(rate)),
            (84.0, y(rate) + 4.0),
            "end",
            label,
        );
    }
    for &(seconds, label) in phases {
        mark(
            format!(r##"d="M{:.0} 52V320" stroke="#d0d7de""##, x(seconds)),
            (x(seconds) + 6.0, 64.0),
            "start",
            label,
        );
        mark(String::new(), (x(seconds), 336.0), "middle", &format!("{seconds:.0} s"));
    }
    for (points, (left, colour, label)) in
        series.iter().zip([(300.0, "#1f6feb", "limited pod"), (440.0, "#8c959f", "other pod")])
    {
        let points: Vec<_> =
            points.iter().map(|&(seconds, rate)| format!("{:.0} {:.0}", x(seconds), y(rate))).collect();
        mark(
            format!(r#"d="M{left} 354h20M{}" stroke="{colour}" stroke-width="2""#, points.join("L")),
            (left + 26.0, 358.0),
            "start",
            label,
        );
    }
    svg + "</svg>\n"
}
