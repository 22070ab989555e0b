//! The lane without root, a kernel or a cluster.

mod node;
mod pairs;
mod rules;
mod simulation;
