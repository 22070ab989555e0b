//! The per-node daemon: overlay, firewall, grants and injection.

pub mod config;
pub mod state;
