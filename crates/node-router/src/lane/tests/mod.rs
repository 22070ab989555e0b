//! The lane without root, a kernel or a cluster.

mod node;
mod rules;
mod simulation;
