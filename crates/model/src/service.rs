//! Services, reduced to what the lane needs to pick a backend as kube-proxy would.

use std::net::SocketAddr;

use crate::reason::Reason;

/// A Service with more backends than this stays on the overlay.
pub const MAX_BACKENDS: usize = 1000;

/// One TCP port at one ClusterIP.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServicePort {
    /// `namespace/name` of the Service.
    pub name: String,
    /// The endpoints that kube-proxy would choose among on this node, evenly, sorted; or why the
    /// lane cannot choose exactly as it does.
    pub backends: Result<Vec<SocketAddr>, Reason>,
}

impl ServicePort {
    /// What a node knows of a port that none of its pods uses.
    pub const UNFETCHED: Self = Self { name: String::new(), backends: Err(Reason::Unfetched) };

    pub fn known_name(&self) -> Option<String> {
        (!self.name.is_empty()).then(|| self.name.clone())
    }
}
