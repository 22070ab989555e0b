//! `flows`: each node's recent records, and with `--follow` the next ones as they come.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum};
use futures::{StreamExt, stream};
use hostlane_model::flow::{Event, Flow, Page, Record, Way};
use hostlane_model::report::{Question, Role, Verdict};
use k8s_openapi::jiff::Timestamp;

use crate::arguments::{Format, Pods, Transport};
use crate::cluster::parse_timeout;
use crate::routers::{CONCURRENT_QUESTIONS, Routers};
use crate::table::{self, Row};

const INTERVAL: Duration = Duration::from_secs(1);
/// How often the nodes that have the pods are found anew.
const ROUNDS_PER_SEARCH: usize = 5;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    pods: Pods,

    /// Go on printing records as they come.
    #[arg(short, long)]
    follow: bool,

    /// Only records that are newer than this, as in 30s or 5m.
    #[arg(long, value_parser = parse_timeout)]
    since: Option<Duration>,

    /// Only these events, separated by commas.
    #[arg(long, value_enum, ignore_case = true, value_delimiter = ',')]
    event: Vec<Kind>,

    /// Only these paths, separated by commas. `overlay` is its slow path.
    #[arg(long, value_enum, ignore_case = true, value_delimiter = ',')]
    path: Vec<Route>,

    #[arg(long, value_enum, ignore_case = true)]
    protocol: Option<Transport>,

    /// Only flows with this port at either end.
    #[arg(long)]
    port: Option<u16>,

    /// Only flows with this address, or with this text in the name of the peer's pod, workload or Service.
    #[arg(long)]
    peer: Option<String>,

    /// Only pods with this text in the name of their workload, such as deployment/web.
    #[arg(long)]
    workload: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Opened,
    Open,
    Closed,
    Denied,
    Revoked,
}

#[derive(Clone, Copy, ValueEnum)]
enum Route {
    Lane,
    Shortcut,
    Overlay,
}

/// Whether every node answered.
pub async fn show(
    find: impl AsyncFn() -> Result<Routers>,
    options: &Options,
    output: Format,
) -> Result<bool> {
    let (mut cursors, mut errors, mut widths) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
    let now = Timestamp::now().as_microsecond() as u64;
    let since = options.since.map_or(0, |since| now.saturating_sub(since.as_micros() as u64));
    loop {
        let routers = find().await?;
        let (nodes, pods) = routers.locate(&options.pods).await?;
        // A node stays when its pod has gone, for the pod's last records.
        routers.each(nodes)?.into_iter().for_each(|node| _ = cursors.entry(node).or_insert(None));
        for _ in 0..ROUNDS_PER_SEARCH {
            let ask = async |(node, cursor): (String, Option<u64>)| {
                (routers.ask::<Page>(&node, &Question::Flows { pods: pods.clone(), cursor }).await, node)
            };
            let mut records = Vec::new();
            let mut pages = stream::iter(cursors.clone()).map(ask).buffer_unordered(CONCURRENT_QUESTIONS);
            while let Some((page, node)) = pages.next().await {
                match page.map_err(|error| format!("{error:#}")) {
                    Ok(page) => {
                        records.extend(
                            page.records
                                .into_iter()
                                .filter(|it| it.time_micros >= since && options.selects(it)),
                        );
                        errors.remove(&node);
                        cursors.insert(node, Some(page.cursor));
                    }
                    Err(cause) if errors.insert(node.clone(), cause.clone()).as_ref() == Some(&cause) => {}
                    Err(cause) => eprintln!("error: node {node}: {cause}"),
                }
            }
            records.sort_by_key(|record| record.time_micros);
            print(&records, output, &mut widths)?;
            if !options.follow {
                (records.is_empty() && errors.is_empty() && output == Format::Table)
                    .then(|| eprintln!("No flows."));
                return Ok(errors.is_empty());
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }
}

fn print(records: &[Record], output: Format, widths: &mut Vec<usize>) -> Result<()> {
    let mut stdout = io::BufWriter::new(io::stdout().lock());
    match output {
        Format::Table => stdout.write_all(table::render_more(records, widths).as_bytes())?,
        Format::Json => records.iter().try_for_each(|it| writeln!(stdout, "{}", serde_json::json!(it)))?,
    }
    Ok(stdout.flush()?)
}

impl Options {
    /// What says that records were dropped is always wanted: they may have been the ones.
    fn selects(&self, Record { event, pod, flow, .. }: &Record) -> bool {
        let events = [Event::Opened, Event::Open, Event::Closed, Event::Denied, Event::Revoked];
        let paths = [Way::Lane, Way::Shortcut, Way::Overlay];
        let matches = |flow: &Flow| {
            let ends = || [flow.local, flow.peer].into_iter().chain(flow.service_address);
            let has_peer = |text: &str| {
                let names = flow.peer_pod.iter().flat_map(|it| [it.full_name(), it.workload.clone()]);
                ends().skip(1).any(|it| text.parse() == Ok(it.ip()))
                    || names.chain(flow.service.as_deref().map(Into::into)).any(|name| name.contains(text))
            };
            (self.event.is_empty() || self.event.iter().any(|it| events[*it as usize] == *event))
                && (self.path.is_empty() || self.path.iter().any(|it| paths[*it as usize] == flow.path))
                && self.protocol.is_none_or(|it| flow.protocol == Some(it.into()))
                && self.port.is_none_or(|port| ends().any(|it| it.port() == port))
                && self.peer.as_deref().is_none_or(|it| has_peer(it.trim()))
        };
        self.workload.as_deref().is_none_or(|it| pod.workload.contains(it.trim()))
            && flow.as_deref().is_none_or(matches)
    }
}

impl Row for Record {
    fn cells(&self) -> Vec<(&'static str, String)> {
        let of_flow = |text: fn(&Flow) -> String| self.flow.as_deref().map(text).unwrap_or_default();
        let time = Timestamp::from_microsecond(self.time_micros as i64).unwrap_or_default();
        let has_bytes = [Event::Open, Event::Closed].contains(&self.event);
        let bytes = |count| if has_bytes { table::bytes(count) } else { String::new() };
        let event = format!("{:?}", self.event).to_lowercase();
        let policy = match (self.flow.as_ref().map(|flow| &flow.policy), self.count) {
            (None, Some(count)) => format!("{count} record(s) of this pod are missing here"),
            (None, None) => "earlier records of this pod are missing".into(),
            (Some(Verdict::Open), _) => String::new(),
            (Some(verdict), _) => crate::explain::verdict(verdict),
        };
        vec![
            ("TIME (UTC)", time.strftime("%H:%M:%S%.3f").to_string()),
            (
                "EVENT",
                self.count
                    .filter(|_| self.flow.is_some())
                    .map_or(event.clone(), |count| format!("{event} {count}")),
            ),
            ("POD", self.pod.full_name()),
            ("WORKLOAD", self.pod.workload.clone()),
            ("PROTOCOL", of_flow(|it| it.protocol.map_or("other", |it| it.label()).into())),
            ("PEER", of_flow(peer)),
            ("SERVICE", of_flow(|it| it.service.as_deref().unwrap_or_default().into())),
            (
                "PATH",
                of_flow(|it| {
                    it.reason.map_or(it.path.label().into(), |why| format!("{} ({why})", it.path.label()))
                }),
            ),
            ("SENT", bytes(self.bytes.bytes_sent)),
            ("RECEIVED", bytes(self.bytes.bytes_received)),
            ("RTT", self.round_trip_micros.map(|it| table::millis(it.into())).unwrap_or_default()),
            ("RETRANS", self.retransmissions.map(|it| it.to_string()).unwrap_or_default()),
            ("POLICY", policy),
        ]
    }
}

/// With the server's port, whichever end that is.
fn peer(flow: &Flow) -> String {
    let name = flow.peer_pod.as_ref().map(|pod| pod.full_name());
    match flow.role {
        Role::Client => format!("to {}", table::peer(&name, flow.peer)),
        Role::Server => {
            format!("from {} at :{}", name.unwrap_or(flow.peer.ip().to_string()), flow.local.port())
        }
    }
}
