//! A pod's limits, once its annotations and its namespace's are merged.

use serde::{Deserialize, Serialize};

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

impl Limits {
    /// Whether any of them is for the shaper to enforce.
    pub fn need_shaping(&self) -> bool {
        Self { max_connections: None, dscp: self.dscp.filter(|dscp| *dscp != 0), ..*self } != Self::default()
    }

    /// Whether all that the pod sends, or receives, is limited on both paths together.
    pub fn has_total_bandwidth(&self) -> bool {
        self.egress_bandwidth.or(self.ingress_bandwidth).is_some()
    }
}
