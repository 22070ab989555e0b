//! The lane: who may dial whom with a host socket, written into the guard's maps.
//!
//! Every decision is taken with the [`State`](crate::state::State) read-locked and then the [`Ledger`]
//! locked, and every change of state is followed by [`Lane::reconsider`] under the same locks. So a "yes"
//! that was in flight during a change is judged again, and cannot restore what the change removed.

mod admission;
mod board;
mod dial;
mod doors;
mod filters;
mod grants;
mod keeper;
mod listener;
mod peer_api;
pub mod pod_api;
mod pod_stream;
mod pods;
mod probe;
mod redirects;
pub mod report;
pub mod revocation;
mod session;
mod survey;
mod tickets;
mod upkeep;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use hostlane_kernel::diag::SocketDiag;
use hostlane_kernel::guard::{self, Guard};
use hostlane_kernel::host::{self, Site};
use hostlane_model::paths::Paths;
use hostlane_model::sandbox::SandboxId;
use parking_lot::Mutex;

use self::doors::Doors;
use self::grants::Grants;
use self::keeper::Keeper;
use self::pods::LanePod;
use self::probe::ProbeDoor;
use self::report::Counters;
use self::revocation::Revoker;
use self::session::Session;
use self::tickets::Tickets;
use crate::audit::Audit;
use crate::config::Config;
use crate::overlay::Overlay;
use crate::state::SharedState;
use crate::uplink::Uplink;

/// How long connections that were all short are left to the overlay, before the lane is tried again.
const REST: Duration = Duration::from_secs(60);

pub struct Lane {
    config: Arc<Config>,
    paths: Paths,
    state: SharedState,
    guard: Arc<Guard>,
    audit: Audit,
    uplink: Uplink,
    overlay: Overlay,
    revoker: Revoker,
    probe_door: ProbeDoor,
    /// Whether the guard's LSM programs proved to be in force.
    lsm: bool,
    /// What the guard subtracts from this node's source ports before a pod sees them.
    port_shift: u16,
    counters: Counters,
    ledger: Mutex<Ledger>,
}

/// The router's record of what it has told the guard and the keeper.
struct Ledger {
    /// Why no new connection takes the lane on this node.
    fault: Option<String>,
    keeper: Keeper,
    pods: HashMap<SandboxId, LanePod>,
    /// Why each of the other pods could not be set up, when that was last tried.
    unjoined: HashMap<SandboxId, String>,
    doors: Doors,
    tickets: Tickets,
    grants: Grants,
    /// With the nodes that this node's pods dial, by name.
    sessions: HashMap<String, Arc<Session>>,
    /// Rises whenever a refusal may have become outdated.
    epoch: u64,
}

/// What the lane uses of the router.
pub struct Parts {
    pub config: Arc<Config>,
    pub state: SharedState,
    pub audit: Audit,
    pub uplink: Uplink,
    pub overlay: Overlay,
    pub revoker: Revoker,
    pub counters: Counters,
}

impl Lane {
    /// Loads the guard, takes over from the previous router, and tests both. The state must already hold
    /// the node's sandboxes. After a failure, nothing runs and it can be called again.
    pub async fn start(parts: Parts) -> anyhow::Result<Arc<Self>> {
        let Parts { config, state, audit, uplink, overlay, revoker, counters } = parts;
        let paths = Paths::default();
        let peers = peer_api::listen(config.peer_port).context("listening for other routers")?;
        let site = Site::prepare().context("preparing the node's cgroups and bpffs")?;
        let guard = Arc::new(guard::load::load(&site)?);
        let mut keeper = Keeper::new(paths.clone(), site.pins);
        let served = keeper.connect().context("starting the keeper")?;

        let mut doors = Doors::new(guard.clone(), config.lane_ports.clone());
        let grants = Grants::new(guard.clone());
        let tickets = Tickets::new(guard.clone());
        let probe_door =
            ProbeDoor::open(&guard, &mut doors, &mut keeper).context("opening the probe port")?;
        let lsm =
            probe_door.self_test(&guard, &mut keeper).await.context("the guard failed its self-test")?;
        let fault =
            (config.require_lsm && !lsm).then(|| "BPF LSM is required, and this kernel lacks it".into());

        let (pods, unjoined, sessions) = Default::default();
        let lane = Arc::new(Self {
            revoker,
            ledger: Mutex::new(Ledger {
                fault,
                keeper,
                pods,
                unjoined,
                doors,
                tickets,
                grants,
                sessions,
                epoch: 0,
            }),
            port_shift: pods::port_shift(),
            counters,
            config,
            paths,
            state,
            guard,
            audit,
            uplink,
            overlay,
            probe_door,
            lsm,
        });
        lane.take_over(&served);
        tokio::spawn(peer_api::serve(lane.clone(), peers));
        tokio::spawn(lane.clone().answer_probes());
        tokio::spawn(lane.clone().keep_up());
        tokio::spawn(lane.clone().survey_namespaces());
        Ok(lane)
    }

    /// Brings grants, tickets and live connections in line with a changed state. Admission closes first.
    pub fn reconsider(&self) {
        let state = self.state.read();
        if state.generation.is_none() {
            return;
        }
        let mut ledger = self.ledger.lock();
        self.publish_pods(&state, &mut ledger);
        self.recheck_tickets(&state, &mut ledger);
        self.recheck_grants(&state, &mut ledger);
        ledger.forget_refusals();
        ledger.tickets.invite_reconsideration();
        self.revoker.wake(ledger.tickets.take_bans());
    }

    /// Sends new connections to the overlay until the next router starts. Established ones carry on.
    pub fn stop(&self) {
        let mut ledger = self.ledger.lock();
        ledger.fault = Some("the router is stopping".into());
        ledger.pods.values().for_each(|pod| pod.board.set_open(false));
        ledger.grants.retain(|_, _| false);
    }
}

impl Ledger {
    fn forget_refusals(&mut self) {
        self.epoch += 1;
        self.pods.values_mut().for_each(|pod| pod.board.forget_refusals());
    }
}

/// For a node with no lane: takes back what an earlier router granted, which nobody would judge again.
pub fn close_admission() {
    if let Ok(guard) = Guard::open(&host::pins()) {
        guard.grants.retain(|_| false);
        guard.tickets.retain(|_| false);
    }
}

/// Ends the keeper and every host socket that a pod holds, which the guard is about to stop confining.
pub fn dismantle() -> anyhow::Result<()> {
    keeper::stop_all()?;
    let Ok(guard) = Guard::open(&host::pins()) else { return Ok(()) };
    guard.pods.retain(|_| false);
    let mut diag = SocketDiag::open()?;
    diag.lane_sockets(&guard.tags)?.iter().try_for_each(|socket| Ok(diag.destroy(socket).map(drop)?))
}

/// Unguessable, and never zero or one, which the guard and the probes reserve.
fn random_id() -> u64 {
    let mut bytes = [0; 8];
    let filled = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty());
    assert_eq!(filled, Ok(bytes.len()), "the kernel never refuses a small request for random bytes");
    u64::from_ne_bytes(bytes) | 2
}
