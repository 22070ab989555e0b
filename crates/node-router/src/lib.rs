//! The per-node daemon: overlay, firewall, grants and injection.

pub mod audit;
pub mod config;
pub mod daemon;
pub mod inspect;
pub mod install;
pub mod lane;
mod node_api;
pub mod nri;
pub mod overlay;
mod records;
mod repair;
pub mod state;
pub mod uninstall;
pub mod uplink;
