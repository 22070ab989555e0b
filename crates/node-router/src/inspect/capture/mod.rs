//! Captures of one pod's packets. They wait in the kernel until the CLI asks again, and a capture ends when it does not.

mod interface;
mod rewrite;

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use hostlane_ebpf::capture::LaneTap;
use hostlane_kernel::host::GuardPaths;
use hostlane_model::flow::{Packet, Packets};
use hostlane_model::report::Filter;
use hostlane_model::sandbox::Sandbox;
use parking_lot::Mutex;

use self::interface::InterfaceTap;
use super::router::{Router, selected};
use crate::recorder::wall_nanos;

const MAX_PER_NODE: usize = 8;
const MAX_PER_NAMESPACE: usize = 2;
/// From each of a capture's two sources, in one answer. It is all that the kernel holds for one.
const MAX_BYTES: usize = 8 << 20;
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub struct Captures(Arc<Mutex<HashMap<u64, Session>>>);

struct Session {
    sandbox: Arc<Sandbox>,
    asked: Instant,
    interface: InterfaceTap,
    lane: Option<LaneTap>,
    /// When the monotonic clock began. It is read once, since its jitter would reorder packets.
    booted: u64,
}

impl Captures {
    /// With no session, begins one.
    pub fn ask(&self, router: &Router, pod: &Filter, session: Option<u64>, ends: bool) -> Result<Packets> {
        let (snapshot, mut sessions) = (router.snapshot(), self.0.lock());
        let (sandbox, name) =
            selected(&snapshot, pod).next().context("the pod has no network on this node")?;
        let Some(id) = session else {
            let is_neighbour =
                |it: &&Session| it.sandbox.pod.as_ref().is_some_and(|it| it.namespace == name.namespace);
            ensure!(
                sessions.len() < MAX_PER_NODE
                    && sessions.values().filter(is_neighbour).count() < MAX_PER_NAMESPACE,
                "a node runs at most {MAX_PER_NODE} captures, and {MAX_PER_NAMESPACE} of one namespace"
            );
            let lane =
                router.lane().map(|_| anyhow::Ok(LaneTap::open(&GuardPaths::prepare()?, sandbox.id().0)?));
            let session = Session {
                lane: lane.transpose().context("tapping the lane")?,
                interface: InterfaceTap::open(sandbox).context("tapping the pod's interface")?,
                sandbox: sandbox.clone(),
                asked: Instant::now(),
                booted: wall_nanos(0),
            };
            let id = RandomState::new().hash_one(()) >> 11;
            sessions.insert(id, session);
            tracing::info!(pod = %name, "a capture has begun");
            tokio::spawn(self.clone().end_when_left(id));
            return Ok(Packets { session: id, packets: Vec::new(), dropped: 0 });
        };
        let session = sessions.get_mut(&id).filter(|it| Arc::ptr_eq(&it.sandbox, sandbox));
        let packets = session.context("the capture has ended: the pod or its router has restarted")?.take(id);
        sessions.retain(|own, _| !ends || *own != id);
        Ok(packets)
    }

    async fn end_when_left(self, id: u64) {
        let is_wanted = move |captures: Self| {
            let mut sessions = captures.0.lock();
            sessions.retain(|_, session| session.asked.elapsed() < PATIENCE);
            sessions.contains_key(&id)
        };
        loop {
            tokio::time::sleep(PATIENCE / 4).await;
            let captures = self.clone();
            if !matches!(tokio::task::spawn_blocking(move || is_wanted(captures)).await, Ok(true)) {
                return;
            }
        }
    }
}

impl Session {
    fn take(&mut self, session: u64) -> Packets {
        self.asked = Instant::now();
        let from_lane = std::iter::from_fn(|| self.lane.as_ref()?.next()).flat_map(|(header, segment)| {
            let time = self.booted + header.time;
            rewrite::as_shown(&header, &segment).into_iter().map(move |packet| (time, packet))
        });
        let mut packets = gather(from_lane);
        packets.extend(gather(std::iter::from_fn(|| self.interface.next())));
        packets.retain(|it| !it.data.is_empty());
        packets.sort_by_key(|it| it.time_nanos);
        Packets {
            session,
            packets,
            dropped: self.interface.dropped() + self.lane.as_ref().map_or(0, LaneTap::dropped),
        }
    }
}

fn gather(mut source: impl Iterator<Item = (u64, Vec<u8>)>) -> Vec<Packet> {
    let (mut packets, mut bytes) = (Vec::new(), 0);
    // The pieces of one segment stay together.
    while let Some((time_nanos, data)) =
        (bytes < MAX_BYTES || source.size_hint().0 > 0).then(|| source.next()).flatten()
    {
        bytes += size_of::<Packet>() + data.len();
        packets.push(Packet { time_nanos, data: BASE64_STANDARD.encode(data) });
    }
    packets
}
