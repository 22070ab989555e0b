//! The guard, the shaper, the shortcut and the failsafe: hostlane's eBPF programs and their maps.

pub mod failsafe;
pub mod guard;
pub mod shaper;
pub mod shortcut;
