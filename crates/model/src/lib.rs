//! Addresses, policy and Services, with no I/O.

pub mod address;
pub mod budget;
pub mod flow;
pub mod limits;
pub mod linux;
pub mod paths;
pub mod policy;
pub mod reason;
pub mod report;
pub mod sandbox;
pub mod service;
pub mod shared;
pub mod view;
pub mod wiring;
