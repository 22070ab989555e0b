//! The per-node daemon: overlay, firewall, grants and injection.

pub mod config;
pub mod nri;
pub mod state;
pub mod uplink;
pub mod audit;
pub mod inspect;
pub mod install;
pub mod overlay;
pub mod daemon;
pub mod lane;
mod node_api;
mod records;
pub mod uninstall;
