//! The guard, and the kernel calls that hostlane's daemons share.

#![allow(unsafe_code)]

pub mod control;
pub mod diag;
pub mod guard;
pub mod host;
pub mod netns;
pub mod passing;
pub mod shaper;
pub mod socket;
