//! The tests of `e2e` that repeat something, with their full counts, and the soak.

mod churn;
mod filters;
mod restarts;
mod scene;
mod seccomp;
mod soak;
mod sockets;
mod unannounced;

const fn scale(_quick: usize, long: usize) -> usize {
    long
}
