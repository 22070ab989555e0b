//! The gRPC API between hostlane's processes.

pub mod address;
pub mod controller;
pub mod http;
pub mod listener;
pub mod metrics;
pub mod tls;

pub mod node {
    tonic::include_proto!("hostlane.v1.node");
}

pub mod peer {
    tonic::include_proto!("hostlane.v1.peer");
}

pub mod pod {
    pub use hostlane_wire::pod::*;
    tonic::include_proto!("hostlane.v1.pod");
}
