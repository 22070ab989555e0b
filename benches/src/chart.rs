//! A bar chart in SVG: each workload's rates as multiples of the host network's.

use crate::measure::Comparison;
use crate::report::number;
use crate::stage::Network;

const WIDTH: usize = 760;
const LEFT: usize = 240;
const TOP: usize = 68;
const BAR: usize = 13;
const GROUP: usize = 4 * BAR + 14;
const COLOURS: [&str; 4] = ["#8c959f", "#c9b37e", "#d9825b", "#1f6feb"];

pub fn bars(title: &str, rows: &[&Comparison]) -> String {
    let ratio = |row: &Comparison, network| row.ratio(network, Network::Host).map(|ratio| ratio.value);
    let position = |network| Network::COMPARED.iter().position(|&each| each == network).unwrap_or(0);
    let longest = rows
        .iter()
        .flat_map(|row| Network::COMPARED.map(|network| ratio(row, network)))
        .flatten()
        .fold(1.0, f64::max);
    let scale = (WIDTH - LEFT - 110) as f64 / longest;
    let height = TOP + rows.len() * GROUP;
    let bar = |x: usize, y: usize, length: f64, network: Network, label: &str| {
        format!(
            r#"<rect x="{x}" y="{y}" width="{length:.0}" height="{}" fill="{}"/><text x="{:.0}" y="{}" font-size="11">{label}</text>"#,
            BAR - 2,
            COLOURS[position(network)],
            x as f64 + length + 5.0,
            y + BAR - 3,
        )
    };

    let mut lines = vec![
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" font-family="sans-serif" font-size="13" fill="#1f2328">"##
        ),
        format!(r#"<rect width="{WIDTH}" height="{height}" fill="white"/>"#),
        format!(
            r#"<text x="16" y="26" font-size="15" font-weight="bold">{title} across nodes, relative to the host network</text>"#
        ),
    ];
    lines.extend(
        Network::COMPARED
            .map(|network| bar(LEFT + position(network) * 90, 42, 11.0, network, network.name())),
    );
    for (index, row) in rows.iter().enumerate() {
        let top = TOP + index * GROUP;
        for (text, down, size) in [(&row.title, 24, 13), (&row.unit, 39, 11)] {
            lines.push(format!(
                r#"<text x="{}" y="{}" font-size="{size}" text-anchor="end">{text}</text>"#,
                LEFT - 10,
                top + down
            ));
        }
        for (&network, series) in row.series.iter().filter(|(network, _)| Network::COMPARED.contains(network))
        {
            let ratio = ratio(row, network).unwrap_or(0.0);
            let label = format!("{ratio:.2}x ({})", number(series.median));
            lines.push(bar(LEFT, top + position(network) * BAR, ratio * scale, network, &label));
        }
    }
    lines.join("\n") + "\n</svg>\n"
}
