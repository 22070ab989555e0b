//! What became of a container's connections. Its agent writes this, and `connections` prints it.

use std::collections::VecDeque;
use std::fs;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tabwriter::TabWriter;

use crate::files::{self, Run};
use crate::peers;

const MAX_ROWS: usize = 200;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub container: String,
    /// What keeps the container from being served in full.
    pub faults: Vec<String>,
    /// The latest first.
    connections: VecDeque<Row>,
}

/// Connections that are alike.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Row {
    direction: Direction,
    /// The destination, or the client's address with the container's port.
    peer: SocketAddr,
    /// Null if they were swapped.
    reason: Option<Reason>,
    count: u64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Out,
    In,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    Local,
    ContainerNetwork,
    Host,
    NoRoute,
    Nested,
    Bound,
    Option,
    Shared,
    ManyDescriptors,
    NoSocket,
    Ipv6Client,
    Untrapped,
}

impl Reason {
    fn explanation(self) -> &'static str {
        match self {
            Self::Local => "the address is loopback or link-local",
            Self::ContainerNetwork => "the address is on the container's own network, or the engine's",
            Self::Host => "the address is the host's own",
            Self::NoRoute => "the host or the container has no route to it",
            Self::Nested => "the socket is of a nested network namespace",
            Self::Bound => "the program has bound the socket",
            Self::Option => "the socket has an option that a host socket cannot take",
            Self::Shared => "something else refers to the socket",
            Self::ManyDescriptors => "the process has more than 256 descriptors to search",
            Self::NoSocket => "the host had no socket or port to give",
            Self::Ipv6Client => "an IPv6 client's socket cannot be confined",
            Self::Untrapped => "the program accepted it unseen",
        }
    }
}

impl Report {
    pub fn read(path: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(path).ok()?).ok()
    }

    pub fn note(&mut self, direction: Direction, peer: SocketAddr, reason: Option<Reason>) {
        let rows = &mut self.connections;
        let index =
            rows.iter().position(|row| (row.direction, row.peer, row.reason) == (direction, peer, reason));
        let count = index.and_then(|index| rows.remove(index)).map_or(0, |row| row.count);
        rows.push_front(Row { direction, peer, reason, count: count + 1 });
        rows.truncate(MAX_ROWS);
    }
}

pub fn print(as_json: bool) -> Result<()> {
    let run = Run::find()?;
    let paths = fs::read_dir(run.reports()).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut reports =
        Vec::from_iter(paths.filter(|it| it.extension().is_some()).filter_map(|path| Report::read(&path)));
    reports.sort_by(|left, right| left.container.cmp(&right.container));
    if UnixStream::connect(run.socket()).is_err() {
        eprintln!(
            "warning: `hostlane-rootless serve` is not running, so no container with its profile can start"
        );
    }
    if let Err(error) = peers::check(&files::peers()?) {
        eprintln!("warning: {error:#}; the last good file holds");
    }
    if as_json {
        return Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&reports)?)?);
    }
    let mut table = TabWriter::new(io::stdout()).padding(3);
    writeln!(table, "CONTAINER\tDIRECTION\tPEER\tCOUNT\tSWAPPED")?;
    for Report { container, faults, connections } in reports {
        let name = String::from_iter(container.chars().filter(|it| !it.is_control()).take(12));
        faults.iter().for_each(|fault| eprintln!("warning: container {name}: {fault}"));
        for Row { direction, peer, reason, count } in connections {
            let (direction, peer, otherwise) = match direction {
                Direction::Out => ("out".into(), peer.to_string(), "no"),
                Direction::In => (format!("in to {}", peer.port()), peer.ip().to_string(), "no, relayed"),
            };
            let swapped = reason.map_or("yes".into(), |it| format!("{otherwise}: {}", it.explanation()));
            writeln!(table, "{name}\t{direction}\t{peer}\t{count}\t{swapped}")?;
        }
    }
    Ok(table.flush()?)
}
