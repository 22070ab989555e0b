//! The harness of the end-to-end tests and the benchmarks.
//!
//! It needs kubectl, helm and a `KUBECONFIG` for a cluster with hostlane, two schedulable nodes and the
//! toolbox image. Whatever goes wrong is a panic that says what was expected and what was seen.

mod agent;
pub mod api;
mod chatter;
pub mod cluster;
mod cluster_policy;
mod command;
mod compile;
mod connection;
mod flood;
mod namespace;
mod node;
mod ongoing;
mod pod;
pub mod rdma;
mod release;
pub mod rootless;
mod wait;

pub use agent::{ECHO, Module};
pub use chatter::Chatter;
pub use cluster::{Component, any_address, nodes};
pub use cluster_policy::ClusterPolicy;
pub use command::{Output, helm, in_repository, kubectl, lab, on_node, shell};
pub use compile::{compile_c, compile_go};
pub use connection::{
    Accept, Connection, Counters, End, Outcome, Path, Target, assert_carried, is_error, over_kube_router,
};
pub use flood::{Flood, Reading};
pub use namespace::{Namespace, Test};
pub use node::{Inventory, NODE, Usage};
pub use ongoing::{Crowd, Held, Traffic, TrafficReport};
pub use pod::{INTERCEPT, LAUNCHER, MODE, Pod, PodSpec, Process, TOOLBOX, node_shell, pod};
pub use release::{Release, Undo};
pub use serde_json::{Value, json};
pub use wait::{TIMEOUT, check, eventually, in_parallel, within};
