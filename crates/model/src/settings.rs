//! What annotations say about a pod, once pod, namespace and chart defaults are merged.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Intercept {
    #[default]
    Preload,
    Seccomp,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub intercept: Intercept,
    pub limits: Limits,
}

/// Bandwidths are in bits per second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Limits {
    pub egress_bandwidth: Option<u64>,
    pub ingress_bandwidth: Option<u64>,
    pub connection_bandwidth: Option<u64>,
    pub dscp: Option<u8>,
    pub max_connections: Option<u32>,
}
