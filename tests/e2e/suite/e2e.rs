//! The end-to-end suite. On a cluster other than the lab, pass `--skip lab::`.

mod accepting;
mod annotations;
mod budgets;
mod churn;
mod controller;
mod conventions;
mod drain;
mod eligibility;
mod explaining;
mod families;
mod faults;
mod filters;
mod flows;
mod hostile;
mod inspection;
mod keeper;
mod lab;
mod lane;
mod limits;
mod listener_options;
mod load;
mod namespace;
mod policy;
mod pressure;
mod programs;
mod reboot;
mod release;
mod released;
mod restarts;
mod revocation;
mod scene;
mod seccomp;
mod services;
mod shortcut;
mod sockets;
mod tenants;
mod tiers;
mod uninstall;
mod unnoticed;

const HOSTILE_NODE: usize = 0;

/// Picks this suite's count for a test that `endurance` repeats at length.
const fn scale(quick: usize, _long: usize) -> usize {
    quick
}
