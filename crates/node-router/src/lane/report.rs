//! What the lane can tell the CLI and the metrics. Each call blocks until the lane's task has answered.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use hostlane_ebpf::guard::records::Usage;
use hostlane_model::reason::Reason;
use hostlane_model::sandbox::SandboxId;

use super::client::sessions::Health;
use super::handle::Lane;
use super::keeper_client::live_filters;
use super::rules::{self, Pod};
use super::state::State;

#[derive(Default)]
pub struct Report {
    /// Why no new connection takes the lane on this node.
    pub fault: Option<String>,
    /// The nodes that have been dialed lately, each with why the lane to it is down.
    pub peers: BTreeMap<String, Option<Reason>>,
    /// The nodes that the lane has no way to, each with why.
    pub uplinks: BTreeMap<IpAddr, String>,
    pub pods: BTreeMap<SandboxId, PodReport>,
}

pub struct PodReport {
    /// Why the pod is on the overlay.
    pub ineligible: Option<Reason>,
    pub facts: Pod,
    /// How many of its containers run under the seccomp filter.
    pub filters: usize,
    /// Its listeners that the lane reaches.
    pub listeners: Vec<SocketAddr>,
    /// Bytes count once their connection has closed.
    pub usage: Usage,
    pub max_connections: u32,
}

impl Lane {
    pub fn report(&self) -> Report {
        self.blocking_call(|state| {
            let tested = state.client.sessions.by_node.iter().filter(|(_, it)| it.health != Health::Untested);
            Report {
                fault: state.facts.faults.values().next().cloned(),
                peers: tested.map(|(node, session)| (node.clone(), session.failure())).collect(),
                uplinks: (state.facts.uplinks.iter())
                    .filter_map(|(node, it)| Some((node.0, it.as_ref()?.to_string())))
                    .collect(),
                pods: state.facts.pods.iter().map(|(id, pod)| (*id, pod_report(state, *id, pod))).collect(),
            }
        })
    }

    /// Why this node would not dial `backend` for a pod that connects to `destination`, policy aside.
    pub fn client_obstacle(
        &self,
        id: SandboxId,
        destination: SocketAddr,
        backend: SocketAddr,
    ) -> Option<Reason> {
        let dial = move |State { facts, client, .. }: &mut State| {
            client.plan(facts, (id, destination))?;
            let (node, _) = rules::route(facts, backend)?;
            client.pairs.is_open((id, backend)).unwrap_or(true).then_some(()).ok_or(Reason::Filtered)?;
            client.sessions.by_node.get(node).and_then(|session| session.failure()).map_or(Ok(()), Err)
        };
        self.blocking_call(dial).err()
    }

    /// Why this node would not admit `client` to `server`.
    pub fn server_obstacle(&self, client: IpAddr, server: SocketAddr) -> Option<Reason> {
        self.blocking_call(move |state| state.server.admit(&state.facts, client, server).err())
    }
}

fn pod_report(state: &State, id: SandboxId, pod: &Pod) -> PodReport {
    let lacks_shim = !pod.injected.values().any(|injected| *injected);
    // An add-on sets nothing up for such a pod.
    let is_left_alone = state.facts.snapshot.is_addon && lacks_shim;
    let obstacle =
        rules::eligible(&state.facts, id).err().filter(|it| !(is_left_alone && *it == Reason::NodeNotReady));
    PodReport {
        ineligible: obstacle.or(lacks_shim.then_some(Reason::NotInjected)),
        facts: pod.clone(),
        filters: live_filters(&state.parts.keeper.filters.borrow(), id),
        listeners: state
            .server
            .ports
            .of(id)
            .filter(|port| port.is_open)
            .map(|port| port.bind.address)
            .collect(),
        usage: state.parts.guard.usages.get(&id.0).unwrap_or_default(),
        max_connections: state.max_connections(&state.facts.snapshot.sandboxes[&id]),
    }
}
