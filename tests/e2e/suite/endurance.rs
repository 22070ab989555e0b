//! The tests of `e2e` that repeat something, with their full counts, the soak and the ordeal.

mod churn;
mod filters;
mod ordeal;
mod restarts;
mod scene;
mod seccomp;
mod soak;
mod sockets;
mod unannounced;

const fn scale(_quick: usize, long: usize) -> usize {
    long
}
