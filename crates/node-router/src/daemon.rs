//! The router as a whole: the one writer of its state, and the order in which the parts follow a change.

use std::fs;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use hostlane_api::http::Endpoint;
use hostlane_model::paths::Paths;
use hostlane_model::sandbox::{Sandbox, SandboxId};
use hostlane_model::view::Update;
use parking_lot::{Mutex, RwLock};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, mpsc};

use crate::audit::Audit;
use crate::config::Config;
use crate::lane::report::Counters;
use crate::lane::revocation::Revoker;
use crate::lane::{self, Lane};
use crate::nri::{self, Nri};
use crate::overlay::Overlay;
use crate::state::{SharedState, State};
use crate::uplink::Uplink;
use crate::{inspect, install, node_api, records, repair};

/// How long a registration waits to hear of its pod before the CNI plugin has to ask again.
const POD_PATIENCE: Duration = Duration::from_secs(5);
/// How long the first pod waits for the runtime to accept the NRI plugin. After that, it gets no shim.
const NRI_PATIENCE: Duration = Duration::from_secs(1);
/// A failed start of the lane is tried again after a pause that doubles within these bounds.
const LANE_RETRY: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(16)];

pub struct Router {
    pub config: Arc<Config>,
    pub state: SharedState,
    pub uplink: Uplink,
    pub audit: Audit,
    pub overlay: Overlay,
    pub counters: Counters,
    /// Why this node has only the overlay, until the lane has started.
    pub lane_failure: Mutex<Option<String>>,
    /// The pods that have no network.
    pub lost: Mutex<Vec<String>>,
    lane: OnceLock<(Arc<Lane>, Nri)>,
    revoker: Revoker,
    view_changed: Notify,
    first_pod: OnceLock<Instant>,
}

/// Runs until SIGTERM.
pub async fn run(config: Config) -> anyhow::Result<()> {
    let mut terminated = signal(SignalKind::terminate())?;
    let http = Endpoint::bind(config.http_address).context("binding the HTTP address")?;
    // On a full disk, the programs that are already there must do.
    let installed = install::programs(&config).is_ok();
    let (updates, mut received) = mpsc::channel(64);
    let router = Arc::new(Router::start(Arc::new(config), updates)?);
    if !router.start_lane().await {
        tokio::spawn(router.clone().retry_lane());
    }

    let overlay = router.overlay.clone();
    let readiness = move || overlay.ready().then_some(()).ok_or_else(|| "the overlay is not set up".into());
    tokio::spawn(http.serve(inspect::metrics(&router), readiness));
    tokio::spawn(inspect::advise(router.clone()));
    let repaired = router.clone();
    tokio::task::spawn_blocking(move || repair::run(&repaired, installed));
    let mut node_api = tokio::spawn(node_api::serve(router.clone()));

    // Without any one of these, the node would go on reporting health while its policy went stale.
    let mut batch = Vec::new();
    loop {
        tokio::select! {
            count = received.recv_many(&mut batch, 64) => match count {
                0 => bail!("the task that follows the controller has ended"),
                _ => router.apply(batch.drain(..)),
            },
            () = router.overlay.ended() => bail!("the task that keeps the overlay has ended"),
            () = router.revoker.ended() => bail!("the thread that revokes lane connections has ended"),
            () = router.overlay.shaping_changed() => router.reconsider(),
            ended = &mut node_api => return ended?.context("serving the node's socket"),
            _ = terminated.recv() => break,
        }
    }
    router.lane().iter().for_each(|lane| lane.stop());
    crate::overlay::hand_over().await
}

impl Router {
    fn start(config: Arc<Config>, updates: mpsc::Sender<Update>) -> anyhow::Result<Self> {
        let paths = Paths::default();
        fs::create_dir_all(&paths.run)?;
        let sandboxes = records::recover(&paths).into_iter().map(|it| (it.id(), Arc::new(it))).collect();
        let state = Arc::new(RwLock::new(State {
            node_name: config.node_name.clone(),
            sandboxes,
            ..State::default()
        }));

        let uplink = Uplink::start(&config, updates);
        report_sandboxes(&uplink, &state.read());
        let audit = Audit::new(state.clone(), uplink.clone());
        let overlay = Overlay::start(config.clone(), state.clone(), audit.clone())?;
        let revoker = Revoker::start(state.clone(), audit.clone(), uplink.clone())?;
        let (counters, lane_failure, lost, lane, view_changed, first_pod) = Default::default();
        Ok(Self {
            config,
            state,
            uplink,
            audit,
            overlay,
            counters,
            lane_failure,
            lost,
            lane,
            revoker,
            view_changed,
            first_pod,
        })
    }

    pub fn lane(&self) -> Option<&Arc<Lane>> {
        self.lane.get().map(|(lane, _)| lane)
    }

    /// Whether new containers are being offered to the lane.
    pub fn has_nri(&self) -> bool {
        self.lane.get().is_some_and(|(_, nri)| nri.connected())
    }

    async fn start_lane(&self) -> bool {
        let parts = lane::Parts {
            config: self.config.clone(),
            state: self.state.clone(),
            audit: self.audit.clone(),
            uplink: self.uplink.clone(),
            overlay: self.overlay.clone(),
            revoker: self.revoker.clone(),
            counters: self.counters.clone(),
        };
        let lane = match Lane::start(parts).await {
            Ok(lane) => lane,
            Err(error) => {
                lane::close_admission();
                let cause = format!("{error:#}");
                if self.lane_failure.lock().replace(cause.clone()).as_ref() != Some(&cause) {
                    tracing::error!(cause, "this node has no lane, and its pods use the overlay");
                }
                return false;
            }
        };
        tracing::info!(lsm = lane.has_lsm(), fault = lane.fault(), "the guard passed its self-test");
        let nri = nri::start(self.config.nri_socket.clone(), lane.clone(), self.state.clone());
        self.lane.get_or_init(|| (lane, nri));
        self.lane_failure.lock().take();
        self.reconsider();
        true
    }

    async fn retry_lane(self: Arc<Self>) {
        let [mut pause, longest] = LANE_RETRY;
        loop {
            tokio::time::sleep(pause).await;
            if self.start_lane().await {
                return;
            }
            pause = longest.min(2 * pause);
        }
    }

    /// The revoker does not wait for the lane, which wakes it again once admission has closed.
    fn reconsider(&self) {
        self.revoker.wake(Vec::new());
        self.lane().iter().for_each(|lane| lane.reconsider());
    }

    fn apply(&self, updates: impl Iterator<Item = Update>) {
        {
            let state = &mut *self.state.write();
            for update in updates {
                state.generation = Some(update.generation);
                state.view.apply(update);
            }
            state.steered.retain(|service, steered| {
                state.view.services.get(service).is_some_and(|port| port.backends.as_ref() == Ok(steered))
            });
        }
        self.overlay.wake();
        self.reconsider();
        self.view_changed.notify_waiters();
    }

    /// Returns once the sandbox's policy is in force. Until then the firewall lets it send nothing.
    pub async fn register(&self, sandbox: Sandbox) -> anyhow::Result<()> {
        let sandbox = Arc::new(sandbox);
        let known = async {
            loop {
                let changed = self.view_changed.notified();
                if sandbox.pod.is_none() || self.state.read().pod_of(&sandbox).is_some() {
                    return;
                }
                changed.await;
            }
        };
        tokio::time::timeout(POD_PATIENCE, known)
            .await
            .ok()
            .context("the controller has not told of the pod")?;
        let deadline = *self.first_pod.get_or_init(Instant::now) + NRI_PATIENCE;
        while self.lane().is_some() && !self.has_nri() && Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }

        // A sandbox that was never unregistered cannot keep an address that has been given out again.
        let holds_address = |other: &Sandbox| other.addresses.iter().any(|it| sandbox.addresses.contains(it));
        let displaced: Vec<_> =
            self.state.read().sandboxes.values().filter(|it| holds_address(it)).cloned().collect();
        displaced.iter().filter(|other| **other != sandbox).for_each(|other| self.remove(other.id()));
        {
            let mut state = self.state.write();
            state.sandboxes.insert(sandbox.id(), sandbox.clone());
            report_sandboxes(&self.uplink, &state);
        }
        let synced = self.overlay.sync();
        let joined = async { self.lane().iter().for_each(|lane| lane.join(&sandbox)) };
        tokio::join!(synced, joined).0
    }

    /// Returns once the sandbox's addresses may be given to another.
    pub async fn unregister(&self, id: SandboxId) -> anyhow::Result<()> {
        self.remove(id);
        self.overlay.sync().await
    }

    fn remove(&self, id: SandboxId) {
        let mut state = self.state.write();
        if state.sandboxes.remove(&id).is_some() {
            report_sandboxes(&self.uplink, &state);
            drop(state);
            self.lane().iter().for_each(|lane| lane.leave(id));
            self.revoker.wake_for_leaver();
        }
    }
}

fn report_sandboxes(uplink: &Uplink, state: &State) {
    let pods =
        state.sandboxes.values().filter_map(|it| Some((it.pod.as_ref()?.uid.clone(), it.addresses.clone())));
    uplink.report_sandboxes(pods.collect());
}
