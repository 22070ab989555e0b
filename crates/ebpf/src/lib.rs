//! The guard, the shaper, the shortcut, the failsafe and the flow table: hostlane's eBPF programs and their maps.

pub mod capture;
pub mod failsafe;
pub mod flows;
pub mod guard;
pub mod shaper;
pub mod shortcut;
pub mod wireguard;
