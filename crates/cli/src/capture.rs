//! `capture`: one pod's packets on every path, as a pcap.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use hostlane_model::flow::Packets;
use hostlane_model::report::{Filter, Question};
use pcap_file::DataLink;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, sleep_until};

use crate::cluster::parse_timeout;
use crate::routers::Routers;

const PAUSE: Duration = Duration::from_millis(100);
const LONGEST: u32 = 262_144;

#[derive(Args)]
pub struct Options {
    pod: String,

    /// Where to write the pcap, or - for standard output. By default it is POD.pcap.
    #[arg(short = 'w', long)]
    file: Option<PathBuf>,

    /// When to stop, as in 30s. By default, at Ctrl-C.
    #[arg(long = "for", default_value = "0", hide_default_value = true, value_parser = parse_timeout)]
    time: Duration,
}

pub async fn run(routers: &Routers, Options { pod: name, file, time }: Options) -> Result<()> {
    let (_, node) = routers.pod(&name).await?;
    let file = file.unwrap_or_else(|| format!("{name}.pcap").into());
    let is_piped = file.as_os_str() == "-";
    ensure!(
        !is_piped || !io::stdout().is_terminal(),
        "a pcap is not for a terminal; pipe it, as to `tshark -r -`"
    );
    let (mut interrupted, mut terminated) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let pod = Filter { namespace: Some(routers.namespace.clone()), name: Some(name.clone()) };
    let ask = async |session, ends| {
        let question = Question::Capture { pod: pod.clone(), session, ends };
        routers.ask::<Packets>(&node, &question).await.with_context(|| format!("node {node}"))
    };
    // Before the file, so that a refusal overwrites nothing.
    let session = Some(ask(None, false).await?.session);
    let output: Box<dyn Write> = match is_piped {
        true => Box::new(io::stdout()),
        false => Box::new(File::create(&file).with_context(|| format!("creating {}", file.display()))?),
    };
    let header = PcapHeader { datalink: DataLink::RAW, snaplen: LONGEST, ..PcapHeader::default() };
    let mut writer = PcapWriter::with_header(BufWriter::new(output), header)?;
    eprintln!("Capturing {name}.");
    let (deadline, mut count, mut pause) = (Instant::now() + time, 0, PAUSE);
    loop {
        let ends = tokio::select! {
            biased;
            _ = interrupted.recv() => true,
            _ = terminated.recv() => true,
            () = sleep_until(deadline) => true,
            () = sleep(pause) => false,
        };
        let Packets { packets, dropped, .. } = ask(session, ends).await?;
        (count, pause) = (count + packets.len(), if packets.is_empty() { PAUSE } else { PAUSE / 10 });
        for packet in packets {
            let data = BASE64_STANDARD.decode(packet.data)?;
            writer.write_packet(&PcapPacket::new(
                Duration::from_nanos(packet.time_nanos),
                data.len() as u32,
                &data,
            )?)?;
        }
        writer.flush()?;
        if ends {
            eprintln!("{count} packet(s) captured, and {dropped} dropped for want of room.");
            return Ok(());
        }
    }
}
