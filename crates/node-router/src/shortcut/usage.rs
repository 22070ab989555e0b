//! What has taken the shortcut, as the kernel has counted it.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use hostlane_ebpf::guard::now;
use hostlane_ebpf::shortcut::{Entry, Tuple};
use hostlane_model::policy::Protocol;
use hostlane_model::report::PacketBytes;
use hostlane_model::sandbox::SandboxId;

use super::Shortcut;

/// A flow is listed for so long after its last packet.
const RECENT: Duration = Duration::from_secs(10);

/// As one pod sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flow {
    pub sandbox: SandboxId,
    pub protocol: Protocol,
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

impl Shortcut {
    /// Since this router started.
    pub fn usages(&self) -> BTreeMap<SandboxId, PacketBytes> {
        let of = |(link, id): (&u32, &SandboxId)| {
            let usage = self.0.programs.get()?.usages.get(link)?;
            Some((*id, PacketBytes { bytes_sent: usage.sent, bytes_received: usage.received }))
        };
        self.0.pods.lock().iter().filter_map(of).collect()
    }

    /// Blocks while it reads the whole cache.
    pub fn flows(&self) -> BTreeMap<Flow, PacketBytes> {
        let (pods, mut flows) = (self.0.pods.lock().clone(), BTreeMap::<_, PacketBytes>::new());
        let entries = self.0.programs.get().into_iter().flat_map(|programs| programs.cache.entries());
        let is_live =
            |it: &Entry| it.bytes > 0 && it.is_closed == 0 && now() < Duration::from_nanos(it.began) + RECENT;
        for Entry { tuple, origin, outcome, bytes, .. } in entries.map(|(_, entry)| entry).filter(is_live) {
            let protocol =
                if tuple.protocol == libc::IPPROTO_TCP as u8 { Protocol::Tcp } else { Protocol::Udp };
            if let Some(&sandbox) = pods.get(&(origin.link as u32)) {
                let [local, peer] = ends(tuple);
                flows.entry(Flow { sandbox, protocol, local, peer }).or_default().bytes_sent += bytes;
            }
            if let Some(&sandbox) = pods.get(&outcome.link) {
                let [peer, local] = ends(outcome.tuple);
                flows.entry(Flow { sandbox, protocol, local, peer }).or_default().bytes_received += bytes;
            }
        }
        flows
    }
}

fn ends(tuple: Tuple) -> [SocketAddr; 2] {
    let [source, destination] = tuple.ports.map(u16::from_be_bytes);
    [tuple.source.with_port(source), tuple.destination.with_port(destination)]
}
