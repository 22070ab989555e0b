//! Real applications, unmodified and under load. The nodes need the image of lab/images/apps.

mod cpython;
mod databases;
mod failover;
mod go;
#[path = "../load.rs"]
mod load;
mod web;

const IMAGE: &str = "hostlane.test/apps:dev";
