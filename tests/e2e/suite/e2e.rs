//! The end-to-end suite. On a cluster other than the lab, pass `--skip lab::`.

mod accepting;
mod annotations;
mod churn;
mod controller;
mod eligibility;
mod families;
mod faults;
mod inspection;
mod lab;
mod lane;
mod limits;
mod load;
mod policy;
mod programs;
mod release;
mod restarts;
mod revocation;
mod scene;
mod seccomp;
mod services;
mod sockets;

/// Picks this suite's count for a test that `endurance` repeats at length.
const fn scale(quick: usize, _long: usize) -> usize {
    quick
}
