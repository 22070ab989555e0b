//! The router as a whole: the one writer of its state, and the order in which the parts follow a change.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use hostlane_api::http;
use hostlane_model::paths::Paths;
use hostlane_model::sandbox::{Sandbox, SandboxId};
use hostlane_model::view::Update;
use parking_lot::RwLock;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, mpsc};

use crate::audit::Audit;
use crate::config::Config;
use crate::lane::Lane;
use crate::nri::{self, Nri};
use crate::overlay::Overlay;
use crate::state::{SharedState, State};
use crate::uplink::Uplink;
use crate::{inspect, install, node_api, records};

/// How long a registration waits to hear of its pod before the CNI plugin has to ask again.
const POD_PATIENCE: Duration = Duration::from_secs(5);
/// How long the first pod waits for the runtime to accept the NRI plugin. After that, it gets no shim.
const NRI_PATIENCE: Duration = Duration::from_secs(1);

pub struct Router {
    pub config: Arc<Config>,
    pub state: SharedState,
    pub uplink: Uplink,
    pub audit: Audit,
    pub overlay: Overlay,
    /// Or why this node has only the overlay.
    pub lane: Result<Arc<Lane>, String>,
    pub nri: Nri,
    view_changed: Notify,
}

/// Runs until SIGTERM.
pub async fn run(config: Config) -> anyhow::Result<()> {
    let mut terminated = signal(SignalKind::terminate())?;
    let http_socket = http::listen(config.http_address).await.context("binding the HTTP address")?;
    let (updates, mut received) = mpsc::channel(64);
    let router = Arc::new(Router::start(Arc::new(config), updates).await?);

    let overlay = router.overlay.clone();
    let readiness = move || overlay.ready().then_some(()).ok_or_else(|| "the overlay is not set up".into());
    tokio::spawn(http::serve(http_socket, inspect::registry(&router), readiness));
    tokio::spawn(inspect::advise(router.clone()));
    let mut node_api = tokio::spawn(node_api::serve(router.clone()));

    let mut batch = Vec::new();
    loop {
        tokio::select! {
            1.. = received.recv_many(&mut batch, 64) => router.apply(batch.drain(..)),
            fails = router.overlay.shaping_fails() => {
                router.state.write().shaping_fails = fails;
                router.lane.iter().for_each(|lane| lane.reconsider());
            }
            ended = &mut node_api => return ended?.context("serving the node's socket"),
            _ = terminated.recv() => break,
        }
    }
    router.lane.iter().for_each(|lane| lane.stop());
    Ok(())
}

impl Router {
    async fn start(config: Arc<Config>, updates: mpsc::Sender<Update>) -> anyhow::Result<Self> {
        let paths = Paths::default();
        fs::create_dir_all(&paths.run)?;
        // On a full disk, the programs that are already there must do.
        if let Err(error) = install::programs(&config) {
            tracing::error!("the node's programs were not updated: {error:#}");
        }
        let sandboxes = records::read_all(&paths).into_iter().map(|it| (it.id(), Arc::new(it))).collect();
        let state = Arc::new(RwLock::new(State {
            node_name: config.node_name.clone(),
            sandboxes,
            ..State::default()
        }));

        let uplink = Uplink::start(&config, updates);
        report_sandboxes(&uplink, &state.read());
        let audit = Audit::new(state.clone(), uplink.clone());
        let overlay = Overlay::start(config.clone(), state.clone(), audit.clone())?;
        let lane =
            Lane::start(config.clone(), state.clone(), audit.clone(), uplink.clone(), overlay.clone()).await;
        let lane = lane.map_err(|error| format!("{error:#}"));
        let nri = match &lane {
            Ok(lane) => {
                tracing::info!(lsm = lane.has_lsm(), fault = lane.fault(), "the guard passed its self-test");
                nri::start(config.nri_socket.clone(), lane.clone())
            }
            Err(cause) => {
                tracing::error!(cause, "this node has no lane, and its pods use the overlay");
                Nri::default()
            }
        };
        let router = Self { config, state, uplink, audit, overlay, lane, nri, view_changed: Notify::new() };
        router.await_nri().await;
        Ok(router)
    }

    async fn await_nri(&self) {
        let deadline = tokio::time::Instant::now() + NRI_PATIENCE;
        while self.lane.is_ok() && !self.nri.connected() && tokio::time::Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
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
        self.lane.iter().for_each(|lane| lane.reconsider());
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
        let joined = async { self.lane.iter().for_each(|lane| lane.join(&sandbox)) };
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
            self.lane.iter().for_each(|lane| lane.leave(id));
        }
    }
}

fn report_sandboxes(uplink: &Uplink, state: &State) {
    let pods =
        state.sandboxes.values().filter_map(|it| Some((it.pod.as_ref()?.uid.clone(), it.addresses.clone())));
    uplink.report_sandboxes(pods.collect());
}
