//! The controller's API, and how a node's updates travel over it.

mod decode;
mod encode;

pub use decode::Assembler;
pub use encode::{Part, chunks, parts};

tonic::include_proto!("hostlane.v1.controller");
