//! The overlay. The rest of the router knows it only by [`start`], [`of_base`], [`Status`] and [`uninstall`].

mod conflist;
mod encryption;
mod routes;
mod rules;
mod topology;
mod vxlan;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use hostlane_model::wiring::{ENCRYPTED_LINK, PodNetwork, tunnel_overhead};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep_until};

use self::conflist::Conflist;
use self::encryption::Encryption;
use self::topology::Topology;
use crate::config::Config;
use crate::enforce::{self, Enforced, INSPECTION, RETRY, firewall};
use crate::flows::Flows;
use crate::netlink::watch::Subscription;
use crate::shaping::{self, Shaping};
use crate::shortcut::{self, Shortcut};
use crate::snapshot::{Snapshot, Snapshots};
use crate::tasks::Tasks;
use crate::{platform, sysctl};

/// What the firewall and the network together have made of the snapshots.
#[derive(Clone)]
pub struct Status {
    enforced: watch::Receiver<Option<Enforced>>,
    pub shortcut: Shortcut,
    /// Why policy would not hold for a new pod.
    pub refusal: watch::Receiver<Option<String>>,
    pub encryption: watch::Receiver<encryption::State>,
}

/// Works in the network namespace of the runtime's threads.
pub fn start(
    config: Arc<Config>,
    snapshots: Snapshots,
    shaping: Shaping,
    flows: Flows,
    tasks: &Tasks,
) -> Result<Status> {
    let changes = Subscription::to_routes().context("watching the node's routes")?;
    let shortcut = Shortcut::counting_in(flows.table.clone());
    // Following the firewall, it makes a pod reachable only once its policy holds.
    let enforced = enforce::start(config.clone(), snapshots, shortcut.clone(), flows, tasks)?;
    let (netlink, conflist) = (connect()?, Conflist::default());
    let ((status, statuses), (refusal, refusals)) = (watch::channel(None), watch::channel(None));
    let (encryption, wired) = (Encryption::default(), None);
    let encrypted = encryption.state.subscribe();
    let network = Network {
        config,
        shaping,
        shortcut: shortcut.clone(),
        encryption,
        netlink,
        conflist,
        refusal,
        wired,
    };
    tasks.spawn("network", network.run(enforced, changes, status));
    Ok(Status { enforced: statuses, shortcut, refusal: refusals, encryption: encrypted })
}

/// For add-on mode, in which there is nothing to set up, and the shaper stays idle.
pub fn of_base(mut snapshots: Snapshots, shaping: Shaping, tasks: &Tasks) -> Status {
    let (status, statuses) = watch::channel(None);
    tasks.spawn("network", async move {
        let _idle = shaping;
        let _ = snapshots.wait_for(|it| it.generation.is_some()).await;
        status.send_replace(Some(Enforced { revision: u64::MAX, ..Enforced::default() }));
        std::future::pending().await
    });
    let (refusal, encryption) = (watch::channel(None).1, watch::Sender::default().subscribe());
    Status { enforced: statuses, shortcut: Shortcut::default(), refusal, encryption }
}

impl Status {
    /// Resolves once the kernel holds that revision or a later one, or has refused it.
    pub async fn applied(&self, revision: u64) -> Result<()> {
        let mut statuses = self.enforced.clone();
        let status =
            statuses.wait_for(|status| status.as_ref().is_some_and(|it| it.revision >= revision)).await?;
        status.as_ref().and_then(|it| it.failure.clone()).map_or(Ok(()), |cause| Err(anyhow!(cause)))
    }

    /// Why the node can take no pod.
    pub fn fault(&self) -> Option<String> {
        let starting = Some("the overlay is not set up yet".into());
        let failure = self.enforced.borrow().as_ref().map_or(starting, |status| status.failure.clone());
        self.refusal.borrow().clone().or(failure)
    }

    pub fn is_ready(&self) -> bool {
        self.fault().is_none()
    }

    pub fn failsafe_fault(&self) -> Option<String> {
        self.enforced.borrow().as_ref()?.failsafe_fault.clone()
    }
}

/// Removes all that it can, and reports the first failure. Forwarding stays on: others may rely on it.
pub async fn uninstall(run: &Path) -> Result<()> {
    let netlink = connect()?;
    let links = vxlan::links(&netlink).await?;
    // Links first, so that no pod is left connected and unfiltered.
    let unwired = routes::remove(&netlink, &links).await;
    unwired
        .and(rules::reconcile(&netlink, None).await)
        .and(shaping::remove(&netlink, &links).await)
        .and(shortcut::remove(&links, run))
        .and(firewall::remove())
}

fn connect() -> Result<rtnetlink::Handle> {
    let (connection, handle, _) = rtnetlink::new_connection().context("opening a netlink socket")?;
    tokio::spawn(connection);
    Ok(handle)
}

struct Network {
    config: Arc<Config>,
    shaping: Shaping,
    shortcut: Shortcut,
    encryption: Encryption,
    netlink: rtnetlink::Handle,
    conflist: Conflist,
    refusal: watch::Sender<Option<String>>,
    /// What the kernel is known to hold.
    wired: Option<(Arc<Snapshot>, Topology)>,
}

impl Network {
    async fn run(
        mut self,
        mut enforced: watch::Receiver<Enforced>,
        mut changes: Subscription,
        statuses: watch::Sender<Option<Enforced>>,
    ) {
        let (mut due, mut rdma_pods) = (Instant::now() + INSPECTION, self.shaping.rdma_pods.subscribe());
        loop {
            tokio::select! {
                Ok(()) = enforced.changed() => {}
                _ = changes.next() => self.wired = None,
                Ok(()) = rdma_pods.changed() => self.wired = None,
                () = sleep_until(due) => {
                    self.shortcut.doubt();
                    self.encryption.doubt();
                    (self.wired, due) = (None, Instant::now() + INSPECTION);
                }
            }
            let mut status = enforced.borrow_and_update().clone();
            if status.snapshot.generation.is_none() {
                status.failure.get_or_insert_with(|| "the firewall has not been written yet".into());
            } else if let Err(error) = self.follow(&status.snapshot).await {
                tracing::warn!(error = format!("{error:#}"), "the overlay is not up to date");
                status.failure.get_or_insert(format!("{error:#}"));
                due = due.min(Instant::now() + RETRY);
            }
            let refusal = platform::ipvs().or_else(|| platform::rival_network(&self.config.cni.cni_conf_dir));
            if refusal.is_some() {
                due = due.min(Instant::now() + RETRY);
            }
            if self.refusal.send_replace(refusal.clone()) != refusal && refusal.is_some() {
                tracing::error!(cause = refusal, "this node takes no new pod");
            }
            statuses.send_replace(Some(status));
        }
    }

    async fn follow(&mut self, snapshot: &Arc<Snapshot>) -> Result<()> {
        if self.wired.as_ref().is_none_or(|(wired, _)| snapshot.differs_beyond_services(wired)) {
            let topology = Topology::of(snapshot)?;
            if self.wired.take().is_none_or(|(_, wired)| wired != topology) {
                self.wire(&topology).await?;
            }
            self.wired = Some((snapshot.clone(), topology));
        }
        Ok(())
    }

    async fn wire(&mut self, topology: &Topology) -> Result<()> {
        sysctl::enable_forwarding(&topology.ranges)?;
        let mut links = vxlan::links(&self.netlink).await?;
        let mut device = vxlan::ensure(&self.netlink, &self.config, topology, &links).await?;
        let mtu = device.mtu + tunnel_overhead(topology.address.0.is_ipv4());
        // Without it, the nodes that do not encrypt can still be reached.
        let encrypted = block_in_place(|| self.encryption.reconcile(&self.config, topology, mtu, &mut links));
        device.carriers.uplinks.extend(links.get(ENCRYPTED_LINK).map(|link| link.header.index));
        self.shaping.reconcile(&self.netlink, &topology.limited, &device.carriers, &links).await;
        let pods = Vec::from_iter(topology.pods.iter().map(|(id, _)| *id));
        block_in_place(|| self.shortcut.reconcile(&self.config, &pods, &device.carriers, &links));
        // Before the routes: the tunnel would remember a lookup that it made without the rule.
        let ruled = rules::reconcile(&self.netlink, self.config.encryption.then_some(topology)).await;
        encrypted.and(ruled).and(routes::reconcile(&self.netlink, topology, device.index, &links).await)?;
        let network = PodNetwork { ranges: topology.ranges.clone(), mtu: device.mtu };
        self.conflist.reconcile(&self.config.cni, &network).await
    }
}
