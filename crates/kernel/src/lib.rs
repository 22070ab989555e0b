//! The guard, and the kernel calls that hostlane's daemons share.

#![allow(unsafe_code)]

pub mod control;
pub mod diag;
pub mod failsafe;
pub mod guard;
pub mod host;
pub mod mapped;
pub mod netns;
pub mod passing;
pub mod pod_sockets;
pub mod program;
pub mod seccomp;
pub mod shaper;
pub mod socket;
