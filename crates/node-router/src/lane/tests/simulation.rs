//! Two nodes through random orders of events, with every message delayed at random. The checks read only
//! the maps, as the guard does, and judge them by a table of denials that the policy engine never sees.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use hostlane_api::peer::{Notice, Watched, Watching, notice};
use hostlane_ebpf::guard::records::RouteKey;
use hostlane_model::policy::Direction;
use hostlane_model::reason::Reason;
use hostlane_model::sandbox::SandboxId;
use hostlane_model::service::ServicePort;
use tokio::sync::{mpsc, oneshot};

use super::node::{NODES, Node, listener, pod_address};
use crate::enforce::lane_sockets::Cause;
use crate::lane::client::sessions::Opened;
use crate::lane::keeper_client::{Event, Reply};
use crate::lane::server::Peer;
use crate::lane::server::ports::Reserved;
use crate::lane::syn::Answer;

const SEEDS: u64 = 120;
const STEPS: usize = 1500;
const PODS: u8 = 2;
const SERVICE: ([u8; 4], u16) = ([10, 96, 0, 1], 80);

/// A session, with the messages that are on their way.
struct Wire {
    from: usize,
    to: usize,
    session: Opened,
    peer: Peer,
    notices: mpsc::Receiver<Notice>,
}

#[derive(Default)]
struct World {
    nodes: Vec<Node>,
    wires: Vec<Wire>,
    /// Those that wait for the keeper.
    listens: Vec<(usize, Reserved, Reply)>,
    dials: Vec<oneshot::Receiver<bool>>,
}

fn any_pod(node: usize) -> IpAddr {
    pod_address(node, fastrand::u8(..PODS))
}

fn any_backend() -> SocketAddr {
    SocketAddr::new(any_pod(fastrand::usize(..NODES)), 80)
}

impl World {
    fn new() -> Self {
        let mut nodes = Vec::from_iter((0..NODES).map(Node::new));
        for (index, node) in nodes.iter_mut().enumerate() {
            (0..PODS).for_each(|pod| _ = node.add_pod(pod_address(index, pod)));
        }
        Self { nodes, ..Self::default() }
    }

    fn step(&mut self) {
        let index = fastrand::usize(..NODES);
        let (node, pod) = (&mut self.nodes[index], any_pod(index));
        let id = node.id_at(pod);
        match fastrand::u8(..200) {
            0..12 => {
                let bind =
                    fastrand::choice(["0.0.0.0:80".into(), "[::]:80".into(), format!("{pod}:80")]).unwrap();
                let asked = id.and_then(|id| node.state.listen(id, listener(&bind, false)).ok());
                self.listens.extend(asked.map(|(reserved, reply)| (index, reserved, reply)));
            }
            12..15 => fastrand::choice(node.guard.listeners.keys())
                .iter()
                .for_each(|it| node.guard.listeners.remove(it)),
            15..48 => {
                let (destination, (waiter, answer)) =
                    (if fastrand::bool() { SERVICE.into() } else { any_backend() }, oneshot::channel());
                node.state.client.dial(&node.state.facts, (id.unwrap_or(SandboxId(7)), destination), waiter);
                self.dials.push(answer);
            }
            48..62 => {
                let direction = fastrand::choice([Direction::Ingress, Direction::Egress]).unwrap();
                node.set_denied((direction, pod, any_backend().ip()), fastrand::u8(..6) == 0);
            }
            62..65 => node.change(|snapshot| {
                let opts_out = (fastrand::u8(..4) == 0).then_some(Reason::OptedOut);
                snapshot.view.pods.entry(pod.to_string()).and_modify(|pod| pod.ineligible = opts_out);
            }),
            65..68 => node.change(|snapshot| {
                let backends = Ok((0..fastrand::u8(1..3)).map(|_| any_backend()).collect());
                snapshot
                    .view
                    .services
                    .insert(SERVICE.into(), ServicePort { name: "test/web".into(), backends });
            }),
            68 => node.change(|snapshot| snapshot.sandboxes.retain(|other, _| Some(*other) != id)),
            69..71 => drop(node.add_pod(pod)),
            71 => node.state.hear_keeper(Event::Lost),
            72 => self.restart(index),
            73..75 => self.lose_wires(|wire| wire.from == index && fastrand::bool()),
            75..82 | 109..120 => node.serve_pods(),
            82..88 => {
                let time = Duration::from_millis(fastrand::choice([50, 50, 250, 3000]).unwrap());
                self.nodes.iter_mut().for_each(|node| node.pass(time));
            }
            88..102 => self.hear_keeper(index),
            102..106 => {
                node.state.server.tickets.swept(node.snapshot.revision);
            }
            106..109 => {
                while self.wires_carry(|| true) {}
                self.assert_every_grant_is_admitted();
            }
            120..140 => self.hear_keeper(index),
            _ => (0..3).for_each(|_| _ = self.wires_carry(fastrand::bool)),
        }
    }

    /// The keeper's answers come late, or not at all, and nothing else waits for them.
    fn hear_keeper(&mut self, index: usize) {
        self.nodes[index].keeper_answers();
        self.listens.retain_mut(|(node, reserved, reply)| {
            let Ok(companion) = reply.try_recv() else { return true };
            let _ = self.nodes[*node].state.open_port(*reserved, companion.map(Option::unwrap));
            false
        });
    }

    /// Moves each message that `moves`, at most one each way. Returns whether any did.
    fn wires_carry(&mut self, moves: impl Fn() -> bool) -> bool {
        for from in 0..NODES {
            while let Ok(session) = self.nodes[from].opened.try_recv() {
                let (to, (sender, notices)) =
                    (session.link.node.parse::<usize>().unwrap(), mpsc::channel(1000));
                let server = &mut self.nodes[to].state;
                let peer = server.server.welcome(&server.facts, from.to_string(), sender).unwrap();
                self.wires.push(Wire { from, to, session, peer, notices });
            }
        }
        let mut moved = false;
        let sent =
            BTreeMap::from_iter(self.nodes.iter().flat_map(|node| node.state.client.pairs.sequences()));
        for Node { state, probes, watches, .. } in &mut self.nodes {
            while let Some(order) = moves().then(|| probes.try_recv().ok()).flatten() {
                let answer = if fastrand::u8(..30) == 0 { Answer::Silence } else { Answer::Accepted };
                state.client.probed(&state.facts, order.serial, answer);
                moved = true;
            }
            while let Some(order) = moves().then(|| watches.try_recv().ok()).flatten() {
                let (serial, sequence) = (order.serial, order.sandbox.and(sent.get(&order.serial).copied()));
                state.server.tickets.notify(order.peer, notice::Kind::Watching(Watching { serial }));
                state.server.tickets.notify(order.peer, notice::Kind::Watched(Watched { serial, sequence }));
            }
        }
        for Wire { from, to, session, peer, notices } in &mut self.wires {
            if let Some(request) = moves().then(|| session.requests.try_recv().ok()?.kind).flatten() {
                let state = &mut self.nodes[*to].state;
                state.server.answer(&state.facts, peer, request);
                moved = true;
            }
            let Node { state, revoker, .. } = &mut self.nodes[*from];
            if let Some(notice) = moves().then(|| notices.try_recv().ok()?.kind).flatten() {
                let forbidden = if let notice::Kind::Withdraw(it) = &notice {
                    it.forbidden.then_some(it.ticket)
                } else {
                    None
                };
                state.client.hear(&state.facts, &session.link, notice);
                let causes = Vec::from_iter(std::iter::from_fn(|| revoker.try_recv().ok()));
                assert!(
                    forbidden
                        .is_none_or(|ticket| causes.contains(&Cause::Ticket(session.link.ends.1, ticket)))
                );
                moved = true;
            } else if moves() && session.renewals.try_recv().is_ok() {
                let probe = if fastrand::u8(..20) == 0 { Err("no answer".into()) } else { Ok(()) };
                state.client.renewed(&state.facts, &session.link, state.facts.now, probe);
            }
        }
        moved
    }

    fn lose_wires(&mut self, is_lost: impl Fn(&Wire) -> bool) {
        for Wire { from, to, session, peer, .. } in
            Vec::from_iter(self.wires.extract_if(.., |wire| is_lost(wire)))
        {
            self.nodes[to].state.server.tickets.remove_peer(peer.id);
            let state = &mut self.nodes[from].state;
            state.client.fail(&state.facts, &session.link, Reason::PeerUnreachable);
            state.client.sessions.reopen(&session.link, state.facts.now);
        }
    }

    fn restart(&mut self, index: usize) {
        self.nodes[index].restart();
        self.listens.retain(|(node, ..)| *node != index);
        self.lose_wires(|wire| wire.from == index || wire.to == index);
    }

    /// Once no message is on its way, the server's node knows every ticket that the client's would send.
    fn assert_every_grant_is_admitted(&self) {
        for node in &self.nodes {
            for (_, grant) in node.guard.grants.entries() {
                for index in 0..grant.routes.into() {
                    let route = node.guard.routes.get(&RouteKey { grant: grant.id, index }).unwrap();
                    let server = &self.nodes[usize::from(route.node.0[15])].guard;
                    let ticket = server.tickets.get(&route.ticket).expect("a grant has outlived its ticket");
                    assert_eq!((ticket.client, ticket.server), (grant.source, route.pod));
                    assert_eq!(server.lane_ports.get(&route.lane_port.into()).unwrap().id, ticket.port_id);
                }
            }
        }
    }

    /// Everything closes, and time passes.
    fn wind_down(&mut self) {
        for _ in 0..40 {
            while self.wires_carry(|| true) {}
            for node in &mut self.nodes {
                node.guard.listeners.clear();
                node.pass(Duration::from_secs(30));
            }
            self.lose_wires(|wire| wire.session.renewals.is_closed());
        }
    }
}

fn assert_nothing_forbidden(node: &Node) {
    let Node { guard, snapshot, denied, .. } = node;
    for (key, grant) in guard.grants.entries() {
        let sandbox = snapshot.sandboxes.get(&SandboxId(key.sandbox)).expect("a deleted pod has a grant");
        assert_eq!(
            (snapshot.pod_of(sandbox).unwrap().ineligible, sandbox.addresses[0].0),
            (None, grant.source.ip())
        );
        let routes = (0..grant.routes.into())
            .map(|index| guard.routes.get(&RouteKey { grant: grant.id, index }).unwrap());
        let backends = Vec::from_iter(routes.map(|route| route.pod.with_port(route.pod_port)));
        let is_open = |to: &SocketAddr| node.state.client.pairs.is_open((sandbox.id(), *to));
        assert!(backends.iter().all(|to| is_open(to) != Some(false)), "a grant outlived a missed probe");
        assert_eq!(backends, node.backends_of(key.destination.with_port(key.port)));
        assert!(!backends.iter().any(|backend| denied.contains(&(
            Direction::Egress,
            grant.source.ip(),
            backend.ip()
        ))));
    }
    for (_, ticket) in
        guard.tickets.entries().filter(|(_, ticket)| ticket.port_id != node.state.server.probe_port.id)
    {
        let (_, port) = guard
            .lane_ports
            .entries()
            .find(|(_, port)| port.id == ticket.port_id)
            .expect("a ticket has no port");
        assert_eq!(node.id_at(ticket.server.ip()), Some(SandboxId(port.sandbox)));
        assert!(!denied.contains(&(Direction::Ingress, ticket.server.ip(), ticket.client.ip())));
    }
}

fn assert_nothing_leaked(Node { guard, snapshot, state, .. }: &Node) {
    assert_eq!(
        guard.routes.keys().len() as u32,
        guard.grants.entries().map(|(_, grant)| grant.routes).sum::<u32>()
    );
    let is_open =
        |lease: &u64| state.client.sessions.by_node.values().any(|session| session.link.lease == *lease);
    assert!(
        guard.leases.keys().iter().all(is_open) && guard.routes.entries().all(|(_, it)| is_open(&it.lease))
    );
    let owners = guard
        .lane_ports
        .entries()
        .map(|(_, port)| port.sandbox)
        .chain(guard.pods.keys())
        .chain(guard.usages.keys());
    assert!(
        owners
            .map(SandboxId)
            .chain(state.client.hints.keys().copied())
            .all(|id| snapshot.sandboxes.contains_key(&id))
    );
    for slot in guard.listeners.keys() {
        assert!(guard.lane_ports.get(&slot.lane_port().into()).is_some_and(|port| slot.index() < port.slots));
    }
}

#[test]
fn in_any_order_of_events_nothing_forbidden_is_granted_and_nothing_leaks() {
    let mut answers = [0, 0];
    for seed in 0..SEEDS {
        println!("seed {seed}");
        fastrand::seed(seed);
        let mut world = World::new();
        for _ in 0..STEPS {
            world.step();
            world.nodes.iter().for_each(assert_nothing_forbidden);
            world.nodes.iter().for_each(assert_nothing_leaked);
        }
        world.wind_down();
        for Node { guard, state, .. } in &world.nodes {
            let left = [
                guard.grants.keys().len(),
                guard.leases.keys().len(),
                guard.tickets.keys().len(),
                guard.lane_ports.keys().len(),
            ];
            assert_eq!(
                (left, state.client.sessions.by_node.len(), state.client.deadline()),
                ([0; 4], 0, None)
            );
        }
        world.dials.iter_mut().for_each(|answer| answers[usize::from(answer.try_recv() == Ok(true))] += 1);
    }
    assert!(
        answers.iter().all(|count| *count > 1000),
        "too few refusals or grants to show much: {answers:?}"
    );
}
