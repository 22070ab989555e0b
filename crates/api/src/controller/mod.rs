//! The controller's API, and how a node's updates travel over it.

mod decode;
mod encode;

pub use decode::{Assembler, endpoint, wireguard};
pub use encode::{Part, chunks, parts};

tonic::include_proto!("hostlane.v1.controller");

/// In one report. Further ones are left to kube-proxy.
pub const MAX_USED_SERVICES: usize = 10_000;
/// In one call.
pub const MAX_IDENTIFIED: usize = 1024;
