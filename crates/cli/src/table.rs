//! Answers as tables, in the style of kubectl.

use std::net::SocketAddr;

use hostlane_model::reason::Reason;
use hostlane_model::report::{Check, Connection, NodeStatus, Outcome, PodStatus, Role, ShortcutFlow, Tunnel};

const NOTHING: &str = "-";

pub trait Row {
    /// Each column's heading and value.
    fn cells(&self) -> Vec<(&'static str, String)>;
}

pub fn render(rows: &[impl Row]) -> String {
    render_more(rows, &mut Vec::new())
}

/// For a table that grows. It keeps its `widths`, and has its headings when it has none yet.
pub fn render_more(rows: &[impl Row], widths: &mut Vec<usize>) -> String {
    let Some(first) = rows.first().map(Row::cells) else { return String::new() };
    let headings =
        widths.is_empty().then(|| first.iter().map(|(heading, _)| (*heading).to_owned()).collect());
    let values = rows.iter().map(|row| row.cells().into_iter().map(|(_, value)| printable(&value)).collect());
    let lines: Vec<Vec<String>> = headings.into_iter().chain(values).collect();
    widths.resize(first.len(), 0);
    for (column, cell) in lines.iter().flat_map(|line| line.iter().enumerate()) {
        widths[column] = widths[column].max(cell.chars().count());
    }
    let align = |line: &Vec<String>| {
        let cells: Vec<_> =
            line.iter().zip(&*widths).map(|(cell, &width)| format!("{cell:width$}")).collect();
        cells.join("   ").trim_end().to_owned() + "\n"
    };
    lines.iter().map(align).collect()
}

pub fn printable(value: &str) -> String {
    if value.is_empty() { NOTHING.into() } else { value.replace(char::is_control, " ") }
}

pub fn because(reason: Reason) -> String {
    format!("{} ({reason})", reason.explanation())
}

fn either(holds: bool, yes: &str, no: &str) -> String {
    if holds { yes } else { no }.into()
}

/// With one decimal, in the largest unit that leaves at least 1.
fn scaled(value: u64, step: u64, units: [&str; 5]) -> String {
    let power = value.max(1).ilog(step).min(units.len() as u32 - 1);
    let number = format!("{:.1}", value as f64 / step.pow(power) as f64);
    format!("{}{}", number.trim_end_matches(".0"), units[power as usize])
}

pub fn share(part: u64, whole: u64) -> String {
    (100 * u128::from(part)).checked_div(whole.into()).map(|it| format!("{it}%")).unwrap_or_default()
}

pub fn millis(micros: u64) -> String {
    format!("{:.2}ms", micros as f64 / 1000.0)
}

pub fn bytes(count: u64) -> String {
    scaled(count, 1024, ["B", "KiB", "MiB", "GiB", "TiB"])
}

pub fn peer(pod: &Option<String>, address: SocketAddr) -> String {
    pod.as_ref().map_or(address.to_string(), |pod| format!("{pod}:{}", address.port()))
}

impl Row for NodeStatus {
    fn cells(&self) -> Vec<(&'static str, String)> {
        let failing: Vec<_> =
            self.peers.iter().filter_map(|(node, why)| Some(format!("{node}: {}", (*why)?))).collect();
        let tunnels = self.tunnels.iter().filter(|(_, it)| **it != Tunnel::Works);
        let tunnels = Vec::from_iter(tunnels.map(|(node, _)| format!("{node}: the tunnel fails its probe")));
        let unencrypted = Vec::from_iter(self.encryption.iter().flat_map(|it| {
            [(&it.without_key, "no key for"), (&it.in_clear, "in clear to")].into_iter().filter_map(
                |(nodes, what)| {
                    let more = if nodes.len() > 1 {
                        format!(" and {} more", nodes.len() - 1)
                    } else {
                        String::new()
                    };
                    Some(format!("{what} {}{more}", nodes.first()?))
                },
            )
        }));
        let notes = tunnels.iter().chain(&unencrypted).chain(&self.lane_fault).chain(&failing);
        let notes = Vec::from_iter(notes.map(String::as_str));
        let encrypted = self.encryption.as_ref().map_or("off".into(), |it| match it.public_key {
            Some(_) => {
                format!("{}/{}", it.encrypted, it.encrypted + it.in_clear.len() + it.without_key.len())
            }
            None => "not ready".into(),
        });
        vec![
            ("NODE", self.node.clone()),
            ("LANE", either(self.lane_fault.is_none(), "ready", "not ready")),
            ("OVERLAY", either(self.overlay_ready, if self.addon { "base" } else { "ready" }, "not ready")),
            ("SHORTCUT", either(self.shortcut_ready, "ready", "off")),
            ("CONTROLLER", either(self.controller_connected, "connected", "away")),
            ("GENERATION", self.generation.map(|generation| generation.to_string()).unwrap_or_default()),
            ("POLICY AGE", self.policy_age_seconds.map(|age| format!("{age}s")).unwrap_or_default()),
            ("POLICIES", self.policies.to_string()),
            ("LANE PODS", format!("{}/{}", self.lane_pods, self.pods)),
            ("PEERS UP", format!("{}/{}", self.peers.len() - failing.len(), self.peers.len())),
            ("ENCRYPTED", encrypted),
            ("VERSION", self.version.clone()),
            ("TROUBLE", notes.join("; ")),
        ]
    }
}

impl Row for Check {
    fn cells(&self) -> Vec<(&'static str, String)> {
        let outcome = match self.outcome {
            Outcome::Pass => "pass",
            Outcome::Warn => "WARN",
            Outcome::Fail => "FAIL",
        };
        vec![
            ("NODE", self.node.clone()),
            ("CHECK", self.name.clone()),
            ("OUTCOME", outcome.into()),
            ("DETAIL", self.detail.clone()),
        ]
    }
}

impl Row for PodStatus {
    fn cells(&self) -> Vec<(&'static str, String)> {
        let rate = |name, limit: Option<u64>| {
            Some(format!("{name}={}", scaled(limit?, 1000, ["", "k", "M", "G", "T"])))
        };
        let limits = [
            rate("egress", self.limits.egress_bandwidth),
            rate("ingress", self.limits.ingress_bandwidth),
            rate("connection", self.limits.connection_bandwidth),
            self.limits.dscp.map(|dscp| format!("dscp={dscp}")),
        ];
        let on_lane = self.lane.bytes_sent.saturating_add(self.lane.bytes_received);
        let rdma = self.rdma.as_ref().map(|it| {
            let (sent, received) = (bytes(it.bytes.bytes_sent), bytes(it.bytes.bytes_received));
            format!("qps={},sent={sent},received={received}", it.queue_pairs)
        });
        let remarks = Vec::from_iter(self.reason.map(because).into_iter().chain(self.advice.clone()));
        vec![
            ("NAMESPACE", self.namespace.clone()),
            ("POD", self.name.clone()),
            ("NODE", self.node.clone()),
            ("PATH", self.path.label().into()),
            ("ON LANE", share(on_lane, on_lane.saturating_add(self.overlay.both_ways()))),
            ("OPEN", format!("{}/{}", self.lane.open, self.limits.max_connections.unwrap_or(0))),
            ("SENT", bytes(self.lane.bytes_sent)),
            ("RECEIVED", bytes(self.lane.bytes_received)),
            ("RDMA", rdma.unwrap_or_default()),
            ("LIMITS", limits.into_iter().flatten().collect::<Vec<_>>().join(",")),
            ("REASON", remarks.join("; ")),
        ]
    }
}

impl Row for Connection {
    fn cells(&self) -> Vec<(&'static str, String)> {
        vec![
            ("NAMESPACE", self.namespace.clone()),
            ("POD", format!("{}:{}", self.pod, self.local.port())),
            ("ROLE", either(self.role == Role::Client, "client", "server")),
            ("PEER", peer(&self.peer_pod, self.peer)),
            ("SERVICE", self.service.clone().unwrap_or_default()),
            ("PATH", self.path.label().into()),
            ("SENT", bytes(self.bytes_sent)),
            ("RECEIVED", bytes(self.bytes_received)),
            ("RTT", millis(self.round_trip_micros)),
            ("RETRANS", self.retransmissions.to_string()),
        ]
    }
}

impl Row for ShortcutFlow {
    fn cells(&self) -> Vec<(&'static str, String)> {
        vec![
            ("NAMESPACE", self.namespace.clone()),
            ("POD", format!("{}:{}", self.pod, self.local.port())),
            ("PROTOCOL", format!("{:?}", self.protocol).to_uppercase()),
            ("PEER", peer(&self.peer_pod, self.peer)),
            ("SENT", bytes(self.usage.bytes_sent)),
            ("RECEIVED", bytes(self.usage.bytes_received)),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_align_and_a_value_cannot_break_its_line() {
        let check = |node: &str, detail: &str| Check {
            node: node.into(),
            name: "x".into(),
            outcome: Outcome::Fail,
            detail: detail.into(),
        };
        let expected = "\
NODE     CHECK   OUTCOME   DETAIL
a        x       FAIL      one two [2J
longer   x       FAIL      -
";
        assert_eq!(render(&[check("a", "one\ntwo\x1b[2J"), check("longer", "")]), expected);
    }

    #[test]
    fn amounts_take_the_largest_unit_that_fits() {
        assert_eq!(
            [0, 1000, 1536, 10 << 20, u64::MAX].map(bytes),
            ["0B", "1000B", "1.5KiB", "10MiB", "16777216TiB"]
        );
    }
}
