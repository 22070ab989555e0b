//! The per-node daemon. `docs/architecture.md` says which task owns what, and which module may import which.

pub mod config;
pub mod controller_client;
pub mod daemon;
pub mod enforce;
pub mod flows;
pub mod inspect;
pub mod install;
pub mod lane;
mod netlink;
pub mod network;
mod node_api;
mod platform;
pub mod preflight;
pub mod rdma;
mod recorder;
mod rollout;
pub mod runtime;
pub mod shaping;
pub mod shortcut;
pub mod snapshot;
mod sysctl;
pub mod tasks;
mod tunnel_probe;
pub mod uninstall;
