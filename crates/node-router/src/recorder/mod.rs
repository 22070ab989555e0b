//! The recorder: sweeps the kernel's flow table into records and totals. No connection waits for it.

mod describe;
mod history;
mod owners;

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use hostlane_ebpf::flows::{self, FlowKey, FlowTable};
use hostlane_ebpf::guard;
use hostlane_kernel::host::GuardPaths;
use hostlane_model::flow::{Event, Flow, Party, Record, Traffic, Way};
use hostlane_model::policy::{Direction, Protocol};
use hostlane_model::report::{PacketBytes, Path, Role, Verdict};
use hostlane_model::sandbox::SandboxId;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::{MissedTickBehavior, interval};

pub use self::describe::{Sighting, describe};
use self::history::History;
use self::owners::{Owner, Owners};
use crate::flows::{Entry, now_micros};
use crate::lane::{self, Inputs};
use crate::tasks::Tasks;

const INTERVAL: Duration = Duration::from_secs(1);
/// However many ask, they cause no more sweeps than one per this time.
const FRESH_FOR: Duration = Duration::from_millis(100);
/// A flow that has carried nothing for so long is over. The lane's are known to end.
const UDP_IDLE: Duration = Duration::from_secs(10);
const TCP_IDLE: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct Recorder(Arc<Mutex<State>>);

pub struct State {
    inputs: Inputs,
    lane: lane::Status,
    table: Arc<FlowTable>,
    node: Arc<str>,
    denials: mpsc::Receiver<Entry>,
    owners: Owners,
    live: HashMap<FlowKey, Live>,
    swept: Instant,
    pub history: History,
    /// Without the lane's, which the guard counts.
    pub traffic: BTreeMap<SandboxId, Traffic>,
}

/// A flow in the table, as of the last sweep.
struct Live {
    entry: flows::Flow,
    moved: Instant,
    /// Once it is established.
    flow: Option<Arc<Flow>>,
    /// How much of it is in its pod's traffic.
    counted: [u64; 2],
}

pub fn record(time_micros: u64, event: Event, node: &Arc<str>, pod: Arc<Party>) -> Record {
    let (node, bytes) = (node.clone(), PacketBytes::default());
    Record {
        time_micros,
        event,
        node,
        pod,
        flow: None,
        bytes,
        round_trip_micros: None,
        retransmissions: None,
        count: None,
    }
}

impl Recorder {
    /// `None` if the router has no flow table.
    pub fn start(
        inputs: Inputs,
        lane: lane::Status,
        denials: mpsc::Receiver<Entry>,
        tasks: &Tasks,
    ) -> Option<Self> {
        let Some(table) = inputs.flows.table.clone() else {
            owners::release(&inputs.snapshots.borrow());
            return None;
        };
        let recorder = Self(Arc::new(Mutex::new(State {
            node: inputs.config.node_name.as_str().into(),
            inputs: inputs.clone(),
            lane: lane.clone(),
            table: table.clone(),
            denials,
            owners: Owners::default(),
            live: HashMap::new(),
            swept: Instant::now(),
            history: History::default(),
            traffic: BTreeMap::new(),
        })));
        tasks.spawn("lane's flows", follow_lane(table, lane));
        tasks.spawn("recorder", recorder.clone().run(inputs));
        Some(recorder)
    }

    /// Blocks until it is up to date.
    pub fn fresh(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.lock();
        if state.swept.elapsed() >= FRESH_FOR {
            state.sweep();
        }
        state
    }

    async fn run(self, Inputs { mut snapshots, .. }: Inputs) {
        let (mut clock, mut sandboxes) = (interval(INTERVAL), Default::default());
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let is_due = tokio::select! {
                _ = clock.tick() => true,
                Ok(_) = snapshots.wait_for(|it| !it.sandboxes.is(&sandboxes)) => false,
            };
            sandboxes = snapshots.borrow().sandboxes.clone();
            let recorder = self.clone();
            let work = spawn_blocking(move || {
                let state = &mut *recorder.0.lock();
                state.admit();
                if is_due {
                    state.sweep();
                    state.owners.allow(&state.table);
                }
            });
            if work.await.is_err() {
                return;
            }
        }
    }
}

async fn follow_lane(table: Arc<FlowTable>, mut lane: lane::Status) {
    let _ = lane.wait_for(Result::is_ok).await;
    let attach = move || table.follow_lane(&GuardPaths::prepare()?).context("attaching its program");
    let _links = spawn_blocking(attach).await.map(|links| {
        links.inspect_err(|error| {
            tracing::warn!(cause = format!("{error:#}"), "the lane's flows are not recorded")
        })
    });
    std::future::pending().await
}

impl State {
    /// The flows that are established, each with its pod and its bytes so far. On the lane, those are not known.
    pub fn open_flows(&self) -> impl Iterator<Item = (&Arc<Party>, &Arc<Flow>, PacketBytes)> {
        self.live.iter().filter_map(|(key, live)| {
            Some((&self.owners.0.get(&key.owner)?.party, live.flow.as_ref()?, live.entry.bytes.into()))
        })
    }

    fn admit(&mut self) {
        let snapshot = self.inputs.snapshots.borrow().clone();
        if let Err(error) = self.owners.admit(&self.table, &snapshot) {
            tracing::debug!(cause = format!("{error:#}"), "a pod's flows are not recorded yet");
        }
    }

    fn sweep(&mut self) {
        self.swept = Instant::now();
        let denials = Vec::from_iter(std::iter::from_fn(|| self.denials.try_recv().ok()));
        let mut records = self.read_table();
        records.extend(self.describe_denials(denials));
        records.extend(self.settle_flows());
        records.extend(self.count_losses());
        let (now, mut log) = (now_micros(), Vec::new());
        for (pod, record) in records {
            if self.inputs.config.flow_log && serde_json::to_writer(&mut log, &record).is_ok() {
                log.push(b'\n');
            }
            self.history.push(pod, record, now);
        }
        let _ = std::io::stdout().write_all(&log);
        self.history.trim(now);
        let snapshot = self.inputs.snapshots.borrow().clone();
        self.traffic.retain(|id, _| snapshot.sandboxes.contains_key(id));
    }

    /// Brings `live` up to date, and returns the openings.
    fn read_table(&mut self) -> Vec<(SandboxId, Record)> {
        let (mut established, mut sightings) = (Vec::new(), Vec::new());
        for (key, entry) in self.table.list().into_iter().flatten() {
            let Some(owner) = self.owners.0.get_mut(&key.owner) else {
                self.table.flows.remove(&key);
                continue;
            };
            let live = self.live.entry(key).or_insert_with(|| {
                (owner.added, owner.held) = (owner.added + 1, owner.held + 1);
                Live { entry, moved: self.swept, flow: None, counted: [0; 2] }
            });
            if std::mem::replace(&mut live.entry, entry).bytes != entry.bytes {
                live.moved = self.swept;
            }
            match &mut live.flow {
                None if entry.is_established != 0 => {
                    established.push(key);
                    sightings.push(sighting(owner, &key, &entry));
                }
                Some(flow) if entry.took_shortcut != 0 && flow.path != Way::Shortcut => {
                    Arc::make_mut(flow).path = Way::Shortcut
                }
                _ => {}
            }
        }
        let described = established.into_iter().zip(describe(&self.inputs, &self.lane, sightings));
        let openings = described.filter_map(|(key, flow)| {
            let (live, owner) = (self.live.get_mut(&key)?, &self.owners.0[&key.owner]);
            let flow = live.flow.insert(Arc::new(flow)).clone();
            (live.entry.began != 0 && !is_refused(&flow, &live.entry)).then(|| {
                let opened = record(
                    wall_nanos(live.entry.began) / 1000,
                    Event::Opened,
                    &self.node,
                    owner.party.clone(),
                );
                (owner.sandbox.id(), Record { flow: Some(flow), ..opened })
            })
        });
        openings.collect()
    }

    /// Adds each flow's new bytes to its pod's, and returns the closings.
    fn settle_flows(&mut self) -> Vec<(SandboxId, Record)> {
        let (snapshot, mut closings) = (self.inputs.snapshots.borrow().clone(), Vec::new());
        self.live.retain(|key, Live { entry, moved, flow, counted }| {
            let Some(owner) = self.owners.0.get_mut(&key.owner) else { return false };
            let id = owner.sandbox.id();
            if let Some(flow) = flow.as_ref().filter(|_| !owner.is_lane && entry.bytes != *counted) {
                let (traffic, before) =
                    (self.traffic.entry(id).or_default(), std::mem::replace(counted, entry.bytes));
                let new = PacketBytes::from(entry.bytes).since(before.into());
                match flow.reason.filter(|_| flow.path == Way::Overlay) {
                    None => traffic.shortcut += new,
                    Some(reason) => {
                        traffic.overlay += new;
                        *traffic.reasons.entry(reason).or_default() += new.both_ways();
                    }
                }
            }
            let patience =
                if protocol_of(key) == Protocol::Tcp && flow.is_some() { TCP_IDLE } else { UDP_IDLE };
            let is_idle = !owner.is_lane && moved.elapsed() >= patience;
            if entry.ended == 0 && !is_idle && snapshot.holds(id, &owner.sandbox) {
                return true;
            }
            self.table.flows.remove(key);
            owner.held -= 1;
            if let Some(flow) = flow.take().filter(|flow| !is_refused(flow, entry)) {
                let time = if entry.ended == 0 { now_micros() } else { wall_nanos(entry.ended) / 1000 };
                let closed = record(time, Event::Closed, &self.node, owner.party.clone());
                closings.push((id, Record { flow: Some(flow), bytes: entry.bytes.into(), ..closed }));
            }
            false
        });
        self.owners.dismiss(&self.table, &snapshot);
        closings
    }

    fn count_losses(&mut self) -> Vec<(SandboxId, Record)> {
        let lost = self.owners.0.iter_mut().filter_map(|(number, owner)| {
            let (id, now) = (owner.sandbox.id(), self.table.losses.get(number)?);
            let before = std::mem::replace(&mut owner.losses, now);
            self.traffic.entry(id).or_default().unrecorded +=
                PacketBytes::from(now.bytes).since(before.bytes.into());
            let count = Some(now.flows.saturating_sub(before.flows)).filter(|count| *count > 0)?;
            Some((id, count, owner.party.clone()))
        });
        let lost = Vec::from_iter(lost);
        lost.into_iter().map(|(id, count, pod)| (id, self.dropped(pod, count))).collect()
    }

    fn dropped(&self, pod: Arc<Party>, count: u64) -> Record {
        self.inputs.flows.records_dropped(count);
        Record { count: Some(count), ..record(now_micros(), Event::Dropped, &self.node, pod) }
    }

    fn describe_denials(&self, mut denials: Vec<Entry>) -> Vec<(SandboxId, Record)> {
        denials.retain(|it| it.sandbox.pod.is_some());
        // The firewall sees a packet after kube-proxy, and the table before: it knows which Service was dialed.
        let clients = self.live.iter().filter(|(_, it)| !denials.is_empty() && it.entry.is_server == 0);
        let dialed = HashMap::<_, _>::from_iter(clients.filter_map(|(key, _)| {
            let pod = self.owners.0.get(&key.owner).filter(|it| !it.is_lane)?.sandbox.id();
            Some(((pod, Some(protocol_of(key)), key.local_port), key.peer.with_port(key.peer_port)))
        }));
        let sight = |Entry { path, sandbox, attempt, client_port, .. }: &Entry| {
            let (role, local_port, peer) = match attempt.direction {
                Direction::Egress => (Role::Client, *client_port, (attempt.peer, attempt.port).into()),
                Direction::Ingress => (Role::Server, attempt.port, (attempt.peer, *client_port).into()),
            };
            let dialed =
                dialed.get(&(sandbox.id(), attempt.protocol, local_port)).filter(|_| role == Role::Client);
            let path = if *path == Path::Lane { Way::Lane } else { Way::Overlay };
            let (sandbox, protocol) = (sandbox.clone(), attempt.protocol);
            Sighting {
                sandbox,
                role,
                protocol,
                local_port,
                peer: dialed.copied().unwrap_or(peer),
                backend: Some(peer),
                path,
            }
        };
        let flows = describe(&self.inputs, &self.lane, denials.iter().map(sight).collect());
        let (snapshot, mut records) = (self.inputs.snapshots.borrow().clone(), Vec::new());
        for (Entry { sandbox, time_micros, revoked, suppressed, .. }, flow) in denials.into_iter().zip(flows)
        {
            let Some(pod) = snapshot.party(&sandbox) else { continue };
            records.extend((suppressed > 0).then(|| (sandbox.id(), self.dropped(pod.clone(), suppressed))));
            let event = if revoked.is_some() { Event::Revoked } else { Event::Denied };
            let (flow, count) =
                (Some(Arc::new(Flow { reason: None, ..flow })), revoked.map(|count| count as u64));
            records
                .push((sandbox.id(), Record { flow, count, ..record(time_micros, event, &self.node, pod) }));
        }
        records
    }
}

fn sighting(owner: &Owner, key: &FlowKey, entry: &flows::Flow) -> Sighting {
    Sighting {
        sandbox: owner.sandbox.clone(),
        role: if entry.is_server != 0 { Role::Server } else { Role::Client },
        protocol: Some(protocol_of(key)),
        local_port: key.local_port,
        peer: key.peer.with_port(key.peer_port),
        backend: owner.is_lane.then(|| entry.backend.with_port(entry.backend_port)),
        path: match (owner.is_lane, entry.took_shortcut) {
            (true, _) => Way::Lane,
            (_, 0) => Way::Overlay,
            _ => Way::Shortcut,
        },
    }
}

fn protocol_of(key: &FlowKey) -> Protocol {
    if key.protocol == libc::IPPROTO_TCP as u32 { Protocol::Tcp } else { Protocol::Udp }
}

/// The table has a pod's datagram before the firewall denies it, which has a record of its own.
fn is_refused(flow: &Flow, entry: &flows::Flow) -> bool {
    let is_denied = matches!(flow.policy, Verdict::Denied { .. });
    is_denied && flow.protocol == Some(Protocol::Udp) && flow.role == Role::Client && entry.bytes[1] == 0
}

/// From the kernel's monotonic nanoseconds.
pub fn wall_nanos(monotonic: u64) -> u64 {
    (now_micros() * 1000).saturating_sub((guard::now().as_nanos() as u64).saturating_sub(monotonic))
}
