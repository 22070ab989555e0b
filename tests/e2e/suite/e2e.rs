//! The end-to-end suite. On a cluster other than the lab, pass `--skip lab::`.

mod churn;
mod lane;
mod policy;
mod programs;
mod revocation;

/// Picks this suite's count for a test that `endurance` repeats at length.
const fn scale(quick: usize, _long: usize) -> usize {
    quick
}
