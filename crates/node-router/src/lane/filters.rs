//! The seccomp filters of this node's containers. The keeper answers them. The router holds a copy of
//! each, since a filter that nobody holds fails every call, and gives it to each new keeper.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, ensure};
use hostlane_kernel::control::FilterName;
use hostlane_kernel::seccomp::Filter;
use hostlane_model::sandbox::SandboxId;

use super::{Lane, random_id};

const MAX_PER_POD: usize = 32;

impl Lane {
    /// Takes a launcher's filter, or its word on why it has none. Returns whether the keeper answers it.
    pub(super) fn intercept(&self, id: SandboxId, filter: std::io::Result<&OwnedFd>) -> bool {
        let ledger = &mut *self.ledger.lock();
        ledger.keeper.drop_ended_filters();
        let outcome = filter.context("the launcher could not install its filter").and_then(|descriptor| {
            let held = ledger.keeper.filters_of(id);
            ensure!(held < MAX_PER_POD, "the pod has {held} filters already");
            let filter = Filter::adopt(descriptor.as_fd().try_clone_to_owned()?)?;
            ledger.keeper.supervise(FilterName { sandbox: id.0, id: random_id() }, filter)
        });
        let Some(pod) = ledger.pods.get_mut(&id) else { return outcome.is_ok() };
        if let Err(error) = &outcome
            && pod.launch_failure.replace(format!("{error:#}")).is_none()
            && let Some(name) = &pod.sandbox.pod
        {
            let message = format!("Go and static programs stay on the overlay: {error:#}");
            self.uplink.event(name, true, "InterceptFailed", message);
        }
        outcome.is_ok()
    }
}
