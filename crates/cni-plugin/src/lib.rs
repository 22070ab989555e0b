//! The CNI plugin: wires a pod to the overlay and stages its shim.

pub mod call;
pub mod error;
pub mod pool;

mod commands;
mod link;
mod records;
mod result;
mod router;
pub mod stage;

pub use commands::execute;
