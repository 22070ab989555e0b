//! From a flow's addresses to its names, its verdict, and the reason for its path.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use hostlane_model::address::Family;
use hostlane_model::flow::{Flow, Way};
use hostlane_model::policy::{Attempt, Direction, Protocol};
use hostlane_model::reason::Reason;
use hostlane_model::report::Role;
use hostlane_model::sandbox::Sandbox;
use tokio::runtime::Handle;

use crate::controller_client::Name;
use crate::enforce::conntrack::Translations;
use crate::lane::report::Report;
use crate::lane::{self, Inputs};
use crate::snapshot::Snapshot;

/// What is known of one end of a flow without asking anyone.
#[derive(Clone)]
pub struct Sighting {
    pub sandbox: Arc<Sandbox>,
    pub role: Role,
    pub protocol: Option<Protocol>,
    pub local_port: u16,
    /// As the pod sees it.
    pub peer: SocketAddr,
    /// What `peer` is translated to, if that is known.
    pub backend: Option<SocketAddr>,
    pub path: Way,
}

/// Blocks while it asks the controller, conntrack and the lane, each for all the flows at once.
pub fn describe(inputs: &Inputs, lane: &lane::Status, mut sightings: Vec<Sighting>) -> Vec<Flow> {
    if sightings.is_empty() {
        return Vec::new();
    }
    let snapshot = &*inputs.snapshots.borrow().clone();
    let identify =
        |addresses: Vec<IpAddr>| Handle::current().block_on(inputs.controller.identify(snapshot, addresses));
    let mut names = identify(sightings.iter().map(|it| it.peer.ip()).collect());
    let translations = Translations::open();
    for sighting in sightings.iter_mut().filter(|it| it.backend.is_none()) {
        if let (Some(Name::Service(_)), Ok(translations)) = (names.get(&sighting.peer.ip()), &translations) {
            sighting.backend =
                sighting.protocol.and_then(|it| translations.backend(it, sighting.local(), sighting.peer));
        }
    }
    names.extend(identify(sightings.iter().filter_map(|it| Some(it.backend?.ip())).collect()));
    let running = lane.borrow().clone().ok().filter(|_| sightings.iter().any(|it| it.path != Way::Lane));
    let context =
        Context { inputs, snapshot, names, lane: running.map(|it| it.lane.report()).unwrap_or_default() };
    sightings.iter().map(|sighting| context.flow(sighting)).collect()
}

impl Sighting {
    fn local(&self) -> SocketAddr {
        let own =
            self.sandbox.address(Family::of(self.peer.ip())).or(self.sandbox.addresses.first().copied());
        SocketAddr::new(own.map_or([0; 4].into(), |own| own.0), self.local_port)
    }
}

struct Context<'a> {
    inputs: &'a Inputs,
    snapshot: &'a Snapshot,
    names: HashMap<IpAddr, Name>,
    lane: Report,
}

impl Context<'_> {
    fn flow(&self, sighting @ &Sighting { role, protocol, path, .. }: &Sighting) -> Flow {
        let (peer, local) = (sighting.backend.unwrap_or(sighting.peer), sighting.local());
        let service = self.names.get(&sighting.peer.ip()).and_then(Name::service).cloned();
        let peer_pod = self.names.get(&peer.ip()).and_then(Name::pod).cloned();
        let (direction, port) = if role == Role::Client {
            (Direction::Egress, peer.port())
        } else {
            (Direction::Ingress, local.port())
        };
        let reason =
            (path != Way::Lane).then(|| self.reason(sighting, service.is_some() || peer_pod.is_some()));
        Flow {
            role,
            protocol,
            local,
            peer,
            peer_pod,
            service_address: service.as_ref().map(|_| sighting.peer),
            service,
            path,
            reason,
            policy: self
                .snapshot
                .explain(&sighting.sandbox, Attempt { direction, peer: peer.ip(), protocol, port }),
        }
    }

    fn reason(&self, sighting: &Sighting, is_in_cluster: bool) -> Reason {
        let id = sighting.sandbox.id();
        let pod = self.lane.pods.get(&id);
        let own = pod.map_or(Some(Reason::NodeNotReady), |pod| pod.ineligible);
        let listens =
            || pod.is_some_and(|pod| pod.listeners.iter().any(|it| it.port() == sighting.local_port));
        match (own, sighting.role) {
            _ if sighting.protocol != Some(Protocol::Tcp) => Reason::NotTcp,
            _ if !is_in_cluster && self.snapshot.locate(sighting.peer.ip()).is_none() => Reason::NotAPod,
            (Some(own), _) => own,
            (None, Role::Server) if listens() => Reason::Client,
            (None, Role::Server) => Reason::NoListener,
            (None, Role::Client) => match self.inputs.flows.last_dial(id, sighting.peer) {
                Some(refusal) => refusal.unwrap_or(Reason::Socket),
                None => Reason::NoShim,
            },
        }
    }
}
