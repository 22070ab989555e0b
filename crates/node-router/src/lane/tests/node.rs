//! One node's lane state, over maps in memory and a keeper that answers only when told to.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hostlane_ebpf::guard::Guard;
use hostlane_ebpf::guard::map::Store;
use hostlane_keeper::control::Command;
use hostlane_model::address::{NodeIp, PodIp};
use hostlane_model::policy::{Direction, Peer, Policy, Port, Rule};
use hostlane_model::sandbox::{PodRef, Sandbox, SandboxId};
use hostlane_model::view::{self, LocalPod};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use crate::enforce::lane_sockets::Cause;
use crate::flows::Flows;
use crate::lane::client::hints::HintsFile;
use crate::lane::client::pairs::Order;
use crate::lane::client::sessions::Opened;
use crate::lane::keeper_client::{Call, Keeper};
use crate::lane::rules::BindAddress;
use crate::lane::server::WatchOrder;
use crate::lane::server::ports::Listener;
use crate::lane::state::{Parts, State};
use crate::snapshot::Snapshot;

pub const NODES: usize = 2;

#[derive(Default)]
struct Memory(Mutex<BTreeMap<Vec<u8>, Vec<u8>>>);

impl Store for Memory {
    fn get(&self, key: &[u8], value: &mut [u8]) -> bool {
        self.0.lock().get(key).map(|found| value.copy_from_slice(found)).is_some()
    }

    fn insert(&self, key: &[u8], value: &[u8]) -> io::Result<()> {
        self.0.lock().insert(key.into(), value.into());
        Ok(())
    }

    fn remove(&self, key: &[u8]) {
        self.0.lock().remove(key);
    }

    fn list(&self) -> Vec<Vec<u8>> {
        self.0.lock().keys().cloned().collect()
    }
}

pub struct Node {
    pub guard: Arc<Guard>,
    pub state: State,
    pub snapshot: Snapshot,
    /// What the policies in `snapshot` mean: the direction, the node's own pod, and its peer.
    pub denied: BTreeSet<(Direction, IpAddr, IpAddr)>,
    pub keeper: std::sync::mpsc::Receiver<Call>,
    pub opened: mpsc::UnboundedReceiver<Opened>,
    pub revoker: mpsc::UnboundedReceiver<Cause>,
    pub probes: mpsc::UnboundedReceiver<Order>,
    pub watches: mpsc::UnboundedReceiver<WatchOrder>,
}

pub fn pod_address(node: usize, pod: u8) -> IpAddr {
    [10, 0, node as u8, pod + 1].into()
}

pub fn listener(address: &str, ipv6_only: bool) -> Listener {
    let (bind, cookie) = (BindAddress { address: address.parse().unwrap(), ipv6_only }, fastrand::u64(1..));
    // A sockhash takes a descriptor and gives back a cookie. Here they are the same number.
    Listener { bind, cookie, backlog: 1, descriptor: cookie }
}

impl Node {
    pub fn new(index: usize) -> Self {
        let mut snapshot =
            Snapshot { node_name: index.to_string(), generation: Some(1), ..Snapshot::default() };
        for other in 0..NODES {
            let (addresses, pod_cidrs) = (
                vec![NodeIp([192, 0, 2, other as u8].into())],
                vec![format!("10.0.{other}.0/24").parse().unwrap()],
            );
            snapshot
                .view
                .nodes
                .insert(other.to_string(), view::Node { addresses, pod_cidrs, ..Default::default() });
        }
        let guard = Guard::over(Path::new(""), &|_, _| Ok(Box::new(Memory::default()))).unwrap();
        Self::start(Arc::new(guard), snapshot, BTreeSet::new())
    }

    fn start(guard: Arc<Guard>, snapshot: Snapshot, denied: BTreeSet<(Direction, IpAddr, IpAddr)>) -> Self {
        let ((calls, keeper), (sessions, opened)) = (std::sync::mpsc::channel(), mpsc::unbounded_channel());
        let (causes, revoker) = mpsc::unbounded_channel();
        let ((orders, probes), (watch_orders, watches)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let parts = Parts {
            guard: guard.clone(),
            keeper: Keeper { calls, filters: watch::channel(Default::default()).1 },
            flows: Flows::new().0,
            revoker: causes,
            sessions,
            probes: orders,
            watches: watch_orders,
            setup: mpsc::channel(1).0,
            // Few, so that they run out and are used again.
            lane_ports: 61_000..=61_011,
            is_port_free: |_| true,
            max_pod_sockets: 100,
            max_pod_buffer: 1000,
        };
        let mut state = State::new(parts, Arc::new(snapshot.clone()), Vec::new());
        state.set_uplinks(snapshot.view.nodes.values().map(|node| (node.addresses[0], None)).collect());
        Self { guard, state, snapshot, denied, keeper, opened, revoker, probes, watches }
    }

    /// Only the maps outlive the router. The keeper still carries out what it has been sent.
    pub fn restart(&mut self) {
        while self.keeper_answers() {}
        let now = self.state.facts.now;
        *self = Self::start(self.guard.clone(), self.snapshot.clone(), self.denied.clone());
        self.state.facts.now = now;
    }

    pub fn change(&mut self, edit: impl FnOnce(&mut Snapshot)) {
        edit(&mut self.snapshot);
        self.snapshot.view.index = Default::default();
        self.snapshot.revision += 1;
        self.state.follow(Arc::new(self.snapshot.clone()), false);
    }

    pub fn id_at(&self, address: IpAddr) -> Option<SandboxId> {
        self.snapshot.sandbox_at(address).map(|sandbox| sandbox.id())
    }

    /// In place of any pod that has the address.
    pub fn add_pod(&mut self, address: IpAddr) -> SandboxId {
        let name = address.to_string();
        let sandbox = Sandbox {
            version: Sandbox::VERSION,
            boot_id: String::new(),
            container_id: fastrand::u64(..).to_string(),
            interface: "eth0".into(),
            netns: Default::default(),
            addresses: vec![PodIp(address)],
            pod: Some(PodRef { namespace: "test".into(), name: name.clone(), uid: name.clone() }),
        };
        let (id, policy) = (sandbox.id(), self.policy_of(address));
        self.change(|snapshot| {
            snapshot.sandboxes.retain(|_, other| other.addresses != sandbox.addresses);
            snapshot.sandboxes.insert(id, Arc::new(sandbox));
            snapshot.view.policies.insert(name.clone().into(), policy);
            snapshot
                .view
                .pods
                .insert(name.clone(), LocalPod { policies: vec![name.into()], ..LocalPod::default() });
        });
        id
    }

    pub fn set_denied(&mut self, pair @ (_, own, _): (Direction, IpAddr, IpAddr), is_denied: bool) {
        _ = if is_denied { self.denied.insert(pair) } else { self.denied.remove(&pair) };
        let policy = self.policy_of(own);
        self.change(|snapshot| drop(snapshot.view.policies.insert(own.to_string().into(), policy)));
    }

    fn policy_of(&self, pod: IpAddr) -> Arc<Policy> {
        let rules = |wanted| {
            let denied = self.denied.iter().filter(|(direction, own, _)| (*direction, *own) == (wanted, pod));
            let all_but = Peer::Block {
                cidr: "0.0.0.0/0".parse().unwrap(),
                except: denied.map(|it| it.2.into()).collect(),
            };
            Some(vec![Rule::accept(vec![all_but], vec![Port::Any])])
        };
        Policy { ingress: rules(Direction::Ingress), egress: rules(Direction::Egress), ..Policy::default() }
            .into()
    }

    /// What the setup task does.
    pub fn serve_pods(&mut self) {
        let unserved = self.state.facts.pods.iter().filter(|(_, pod)| !pod.is_served);
        for id in Vec::from_iter(unserved.map(|(id, _)| *id)) {
            let hints = HintsFile::open(tempfile::tempdir().unwrap().path(), 0).unwrap();
            let serving = self.state.begin_serving(&self.snapshot.sandboxes[&id], Some(hints)).unwrap();
            while self.keeper_answers() {}
            for (reserved, mut reply) in serving.companions {
                let _ = self.state.server.ports.fill(reserved, reply.try_recv().unwrap().map(Option::unwrap));
            }
            self.state.end_serving(id, Ok(serving.keeper));
            self.state.reconcile();
        }
    }

    /// Answers the oldest call, if there is one.
    pub fn keeper_answers(&mut self) -> bool {
        let answer = |call: Call| {
            let socket = matches!(call.command, Command::OpenCompanion(_))
                .then(|| File::open("/dev/null").unwrap().into());
            let _ = call.reply.send(Ok(socket));
        };
        self.keeper.try_recv().map(answer).is_ok()
    }

    pub fn listen(&mut self, id: SandboxId, listener: Listener) {
        let (reserved, mut reply) = self.state.listen(id, listener).unwrap();
        while self.keeper_answers() {}
        self.state.open_port(reserved, reply.try_recv().unwrap().map(Option::unwrap)).unwrap();
    }

    pub fn pass(&mut self, time: Duration) {
        self.state.facts.now += time;
        self.state.client.give_up_late_dials(&self.state.facts);
        self.state.set_holdings(BTreeMap::new());
        self.state.tick();
    }

    pub fn backends_of(&self, destination: SocketAddr) -> Vec<SocketAddr> {
        self.snapshot
            .view
            .services
            .get(&destination)
            .map_or(vec![destination], |it| it.backends.clone().unwrap())
    }
}
