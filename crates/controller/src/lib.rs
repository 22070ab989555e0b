//! Watches the cluster and streams each router what its node needs.
//!
//! [`watches`] feed Kubernetes [`objects`] to the [`cluster`], which knows neither kube nor tonic. The
//! [`hub`] encodes what changed, and the [`server`] streams it to routers that the [`authority`] certified.

pub mod annotations;
pub mod api;
pub mod authority;
pub mod availability;
pub mod base_policies;
mod budgets;
pub mod cluster;
pub mod enforcement;
pub mod events;
pub mod freshness;
pub mod hub;
pub mod metrics;
pub mod objects;
pub mod quantity;
pub mod release;
pub mod selftest;
pub mod server;
pub mod uninstall;
pub mod watches;
