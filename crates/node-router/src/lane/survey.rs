//! Looking into pods for what the lane would skip: packet rules, and options on listeners.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use hostlane_kernel::diag::SocketDiag;
use hostlane_kernel::netns;
use hostlane_model::sandbox::SandboxId;

use super::redirects::{Lookout, legacy_modules};
use super::{Lane, Ledger};

/// A mesh can enrol a running pod from outside it, and a program can set an option without the shim.
const INTERVAL: Duration = Duration::from_secs(5);

/// A pod's listeners that have an option which no companion can copy. Their ports are off the lane.
pub struct ForeignListeners {
    sockets: SocketDiag,
    /// A listener on each port, by its cookie.
    ports: HashMap<u16, u64>,
}

impl ForeignListeners {
    /// `sockets` sees the pod's namespace.
    pub fn find(sockets: SocketDiag) -> io::Result<Self> {
        let mut foreign = Self { sockets, ports: HashMap::new() };
        foreign.refresh().map(|_| foreign)
    }

    pub fn holds(&self, port: u16) -> bool {
        self.ports.contains_key(&port)
    }

    /// Returns whether that is news.
    pub fn add(&mut self, port: u16, cookie: u64) -> bool {
        self.ports.insert(port, cookie).is_none()
    }

    /// Drops those that have closed, and adds those that the kernel shows. Returns whether any port changed.
    fn refresh(&mut self) -> io::Result<bool> {
        let listeners = self.sockets.listeners()?.into_iter();
        let foreign =
            listeners.filter(|it| it.has_attachments || self.ports.get(&it.port) == Some(&it.cookie));
        let ports: HashMap<_, _> = foreign.map(|it| (it.port, it.cookie)).collect();
        Ok(std::mem::replace(&mut self.ports, ports) != self.ports)
    }
}

impl Lane {
    pub(super) async fn survey_namespaces(self: Arc<Self>) {
        loop {
            tokio::time::sleep(INTERVAL).await;
            let pods: Vec<_> = self.ledger.lock().pods.keys().copied().collect();
            let lane = self.clone();
            let _ = tokio::task::spawn_blocking(move || lane.survey(&pods)).await;
        }
    }

    pub(super) fn survey(&self, pods: &[SandboxId]) {
        let (legacy_modules, mut changed) = (legacy_modules(), false);
        for id in pods {
            let Ledger { pods, doors, .. } = &mut *self.ledger.lock();
            let Some(pod) = pods.get_mut(id) else { continue };
            if !pod.lookout.is_current(legacy_modules)
                && let Ok(Ok(lookout)) = netns::run_in(&pod.sandbox.netns, Lookout::here)
            {
                changed |= lookout.redirected != pod.lookout.redirected;
                pod.lookout = lookout;
            }
            // Their clients have left by now, and the next router would not know of them.
            pod.foreign.ports.values().for_each(|cookie| doors.unseat(*id, *cookie));
            if !pod.foreign.ports.is_empty() || doors.iter().any(|door| door.sandbox == *id) {
                changed |= pod.foreign.refresh().unwrap_or(false);
            }
        }
        if changed {
            self.reconsider();
        }
    }
}
