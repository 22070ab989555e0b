//! The router as a whole: starts every task, publishes the snapshots, and stops if any task ends.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use backon::{BackoffBuilder, ExponentialBuilder};
use hostlane_api::http::Endpoint;
use hostlane_ebpf::flows::FlowTable;
use hostlane_model::paths::Paths;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};

use crate::config::Config;
use crate::controller_client::Controller;
use crate::enforce::firewall;
use crate::enforce::lane_sockets::{Cause, LaneSockets};
use crate::enforce::revoker::Revoker;
use crate::flows::{self, Flows};
use crate::inspect::{self, Router};
use crate::lane::{self, Inputs, Running};
use crate::recorder::Recorder;
use crate::runtime::adoption::Adoption;
use crate::runtime::cni::Cni;
use crate::runtime::nri::LaneInjector;
use crate::runtime::{nri, records, repair};
use crate::shaping::Shaping;
use crate::snapshot::Snapshot;
use crate::tasks::Tasks;
use crate::{install, network, node_api, platform, rdma, rollout, tunnel_probe};

/// After a failed start of the lane: from a second, doubling.
const LANE_RETRY: ExponentialBuilder =
    ExponentialBuilder::new().with_max_delay(Duration::from_secs(16)).without_max_times();

/// That wait for their turn.
const QUESTIONS: usize = 128;

/// Runs until SIGTERM.
pub async fn run(config: Config) -> Result<()> {
    if let Some(cause) = platform::wrong_mode(config.mode, &config.cni) {
        bail!(cause);
    }
    ensure!(!(config.encryption && config.is_addon()), "encryption needs hostlane's own overlay");
    ensure!(config.rdma_namespaces.is_empty() || !config.is_addon(), "RDMA needs hostlane's own overlay");
    let (config, paths, mut terminated) =
        (Arc::new(config), Paths::default(), signal(SignalKind::terminate())?);
    let http = Endpoint::bind(config.http_address).context("binding the HTTP address")?;
    // On a full disk, the programs that are already there must do.
    let is_installed = install::programs(&config).is_ok();
    fs::create_dir_all(&paths.run)?;
    let mut snapshot = Snapshot {
        node_name: config.node_name.clone(),
        is_addon: config.is_addon(),
        encrypts: config.encryption,
        ..Snapshot::default()
    };
    snapshot.sandboxes.extend(records::recover(&paths).into_iter().map(|it| (it.id(), Arc::new(it))));

    let ((tasks, mut ended), (publisher, snapshots)) =
        (Tasks::new(), watch::channel(Arc::new(snapshot.clone())));
    let ((updates, mut updated), (changes, mut changed)) = (mpsc::channel(64), mpsc::channel(64));
    let ((asking, asked), (denying, denied)) = (mpsc::channel(QUESTIONS), mpsc::channel(flows::QUEUE_LENGTH));
    let (controller, (mut flows, logged)) =
        (Controller::start(&config, updates, asking, &tasks), Flows::new());
    flows.table = config.flows.then(flow_table).flatten();
    controller.report_sandboxes(&snapshot);
    tasks.spawn("flow log", flows::write(logged, denying, snapshots.clone(), controller.clone()));
    let shaper = Shaping::default();
    let (meter, mut shaping) = (shaper.meter.clone(), shaper.fault.subscribe());
    let rdma =
        rdma::start(config.clone(), snapshots.clone(), controller.clone(), shaper.rdma_pods.clone(), &tasks);
    let is_addon = config.is_addon();
    let network = match is_addon {
        true => network::of_base(snapshots.clone(), shaper, &tasks),
        false => network::start(config.clone(), snapshots.clone(), shaper, flows.clone(), &tasks)?,
    };
    let mut encryption = network.encryption.clone();
    let sockets =
        LaneSockets { flows: flows.clone(), controller: controller.clone(), shaping: shaping.clone() };
    let revoker = Revoker::start(sockets, snapshots.clone(), &tasks);
    // Pods may have been deleted while no router ran.
    revoker.wake(Cause::DeletedPod);

    let inputs = Inputs {
        config: config.clone(),
        snapshots: snapshots.clone(),
        shaping: shaping.clone(),
        controller: controller.clone(),
        flows,
        revoker: revoker.clone(),
    };
    let ((lane_status, mut lane), (connected, has_nri)) =
        (watch::channel(Err(String::new())), watch::channel(false));
    let adoption = is_addon.then(|| Adoption { changes: changes.clone(), snapshots: snapshots.clone() });
    let injector = LaneInjector { lane: None, adoption, snapshots: snapshots.clone(), rdma: rdma.clone() };
    tasks.spawn(
        "lane start and NRI",
        run_lane(inputs.clone(), injector, tasks.clone(), lane_status, connected),
    );
    lane.changed().await?;
    let lost = repair::start(config, snapshots.clone(), controller.clone(), is_installed, &tasks);
    let ((probed, tunnels), (reckoned, losses)) = (watch::channel(Default::default()), watch::channel(None));
    if !is_addon {
        tasks.spawn("tunnel probe", tunnel_probe::run(snapshots.clone(), network.clone(), probed));
    }
    let router = Arc::new(Router {
        recorder: Recorder::start(inputs.clone(), lane.clone(), denied, &tasks),
        captures: Default::default(),
        inputs,
        network: network.clone(),
        lane: lane.clone(),
        has_nri: has_nri.clone(),
        rdma: rdma.clone(),
        meter,
        lost,
        tunnels,
        losses,
    });
    let cni =
        Cni { changes, snapshots, network, rdma, lane: lane.clone(), has_nri, first_pod: Default::default() };
    let probed = router.clone();
    tasks.spawn("HTTP", http.serve(inspect::metrics(&router), move || probed.readiness()));
    tasks.spawn("rollout", rollout::run(router.clone(), reckoned));
    tasks.spawn("advice", inspect::advise(router.clone()));
    tasks.spawn("questions", inspect::serve(router.clone(), asked));
    tasks.spawn("node API", node_api::serve(cni, router).context("opening the node's socket")?);

    loop {
        let (before, mut batch, mut waiter) = (snapshot.clone(), Vec::new(), None);
        tokio::select! {
            1.. = updated.recv_many(&mut batch, 64) => {
                batch.into_iter().for_each(|update| snapshot.apply(update));
                if snapshot.view.services.len() < before.view.services.len() {
                    controller.report_sandboxes(&snapshot);
                }
            }
            Some((id, sandbox, reply)) = changed.recv() => {
                snapshot.set_sandbox(id, sandbox);
                controller.report_sandboxes(&snapshot);
                waiter = Some(reply);
            }
            Ok(()) = shaping.changed() => revoker.wake(Cause::Change),
            Ok(()) = encryption.changed() => controller.report_key(encryption.borrow_and_update().own),
            Some(error) = ended.recv() => return Err(error),
            _ = terminated.recv() => break,
        }
        snapshot.revision += 1;
        publisher.send_replace(Arc::new(snapshot.clone()));
        waiter.into_iter().for_each(|reply| _ = reply.send(snapshot.revision));
        // The revoker does not wait for the lane, which wakes it again once admission has closed.
        if before.sandboxes.keys().any(|id| !snapshot.sandboxes.contains_key(id)) {
            revoker.wake(Cause::DeletedPod);
        } else if snapshot.differs_beyond_services(&before) {
            revoker.wake(Cause::Change);
        }
    }
    let running = lane.borrow().clone();
    if let Ok(running) = running {
        running.stop().await;
    }
    if is_addon { Ok(()) } else { firewall::hand_over() }
}

fn flow_table() -> Option<Arc<FlowTable>> {
    let warn = |error: &_| tracing::warn!(cause = format!("{error:#}"), "this node records no flows");
    FlowTable::load().inspect_err(warn).ok().map(Arc::new)
}

/// Tries until the lane starts. Containers get the shim meanwhile too, so that they can join it without a restart.
async fn run_lane(
    inputs: Inputs,
    injector: LaneInjector,
    tasks: Tasks,
    status: watch::Sender<Result<Running, String>>,
    connected: watch::Sender<bool>,
) {
    let attempt = async || {
        let outcome = lane::start(inputs.clone(), &tasks).await.map_err(|error| format!("{error:#}"));
        let before = status.send_replace(outcome.clone()).err();
        if let Err(cause) = &outcome {
            lane::teardown::close_admission();
            if inputs.config.encryption {
                lane::teardown::stop_clear_packets();
            }
            if before.as_ref() != Some(cause) {
                tracing::error!(cause, "this node has no lane, and its pods use the overlay");
            }
        }
        outcome.ok()
    };
    let inject = |lane| {
        nri::run(
            inputs.config.nri_socket.clone(),
            LaneInjector { lane, ..injector.clone() },
            connected.clone(),
        )
    };
    let (mut running, mut pauses) = (attempt().await, LANE_RETRY.build());
    if running.is_none() {
        // On a task of its own, since an attempt blocks and the runtime must not wait.
        let meanwhile = tokio::spawn(inject(None));
        while running.is_none() {
            tokio::time::sleep(pauses.next().unwrap_or_default()).await;
            running = attempt().await;
        }
        meanwhile.abort();
        let _ = meanwhile.await;
        connected.send_replace(false);
    }
    tracing::info!("the guard passed its self-test");
    // As the plugin registers, the runtime lists the containers that have the shim.
    inject(running).await
}
