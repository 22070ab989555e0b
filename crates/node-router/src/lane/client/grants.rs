//! Grants: what each pod may dial, as the guard's connect hook reads it.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hostlane_api::peer::{Release, Request, request};
use hostlane_ebpf::guard::Guard;
use hostlane_ebpf::guard::records::{self, CloseCounts, GrantKey, Route, RouteKey};
use hostlane_model::address::NodeIp;
use hostlane_model::budget::Pool;
use hostlane_model::reason::Reason;
use hostlane_model::sandbox::SandboxId;
use tokio::sync::mpsc;

use crate::lane::random::random_id;
use crate::lane::rules::{COOLDOWN, Plan};

/// A grant that no connect has used for this long is given up.
const IDLE: Duration = Duration::from_secs(30);
/// Counted over all the backends of a pod's grants.
const MAX_ROUTES_PER_POD: usize = 4096;
/// The guard's maps, less the probes' entry.
const GRANTS: Pool = Pool::of_pods(65_535);
const ROUTES: Pool = Pool::of_pods(131_071);

/// The pod, and what it dials.
pub type Dialed = (SandboxId, SocketAddr);

/// One connection to another node's router.
#[derive(Clone)]
pub struct Link {
    pub node: String,
    /// Names both the link and its entry in the guard's leases.
    pub lease: u64,
    /// This node's address, and the peer's.
    pub ends: (NodeIp, NodeIp),
    pub requests: mpsc::UnboundedSender<Request>,
}

/// A peer's leave for one pod to reach one listener. Dropping it gives the ticket back.
pub struct HeldTicket {
    pub link: Arc<Link>,
    pub ticket: u64,
    pub lane_port: u16,
    /// Whether it has never been in the guard's maps.
    pub unused: bool,
}

pub struct Grant {
    id: u64,
    made: Duration,
    pub plan: Plan,
    /// By backend.
    pub tickets: Vec<HeldTicket>,
    /// The guard's counts when the connections were last judged.
    judged: CloseCounts,
}

pub struct Grants {
    guard: Arc<Guard>,
    made: BTreeMap<Dialed, Grant>,
    /// What `made` takes of the guard's maps, by pod.
    room: BTreeMap<SandboxId, Room>,
    /// Left to the overlay, until when.
    pub cooldowns: BTreeMap<Dialed, Duration>,
}

#[derive(Clone, Copy, Default)]
struct Room {
    grants: usize,
    routes: usize,
}

impl Link {
    pub fn send(&self, kind: request::Kind) {
        let _ = self.requests.send(Request { kind: Some(kind) });
    }
}

impl Drop for HeldTicket {
    fn drop(&mut self) {
        self.link.send(request::Kind::Release(Release { ticket: self.ticket, unused: self.unused }));
    }
}

impl Grant {
    /// Within one node the overlay needs no tunnel, and sets a connection up faster than the lane.
    fn is_not_worth_keeping(&mut self, close_counts: CloseCounts) -> bool {
        let sample = close_counts.since(self.judged);
        if sample.closed < CloseCounts::SAMPLE {
            return false;
        }
        self.judged = close_counts;
        sample.were_all_short_lived() && self.tickets.iter().all(|held| held.link.ends.0 == held.link.ends.1)
    }
}

impl Grants {
    /// The previous router's grants lost their sessions with it.
    pub fn new(guard: Arc<Guard>) -> Self {
        guard.leases.clear();
        guard.grants.clear();
        guard.routes.clear();
        Self { guard, made: BTreeMap::new(), room: BTreeMap::new(), cooldowns: BTreeMap::new() }
    }

    pub fn get(&self, dialed: &Dialed) -> Option<&Grant> {
        self.made.get(dialed)
    }

    pub fn make(
        &mut self,
        dialed: Dialed,
        plan: Plan,
        mut tickets: Vec<HeldTicket>,
        now: Duration,
    ) -> Result<(), Reason> {
        if let Some(grant) = self.made.remove(&dialed) {
            self.withdraw(dialed, &grant);
        }
        let with = |room: Room, more: &Room| Room {
            grants: room.grants + more.grants,
            routes: room.routes + more.routes,
        };
        let wanted = Room { grants: 1, routes: tickets.len() };
        let (own, total) =
            (self.room.get(&dialed.0).into_iter().fold(wanted, with), self.room.values().fold(wanted, with));
        if own.routes > MAX_ROUTES_PER_POD
            || !GRANTS.allows(own.grants, total.grants)
            || !ROUTES.allows(own.routes, total.routes)
        {
            return Err(Reason::Quota);
        }
        tickets.iter_mut().for_each(|held| held.unused = false);
        let grant = Grant { id: random_id(), made: now, plan, tickets, judged: CloseCounts::default() };
        if self.publish(dialed, &grant).is_err() {
            unpublish(&self.guard, dialed, &grant);
            return Err(Reason::Quota);
        }
        self.made.insert(dialed, grant);
        self.room.insert(dialed.0, own);
        Ok(())
    }

    /// The guard forgets a grant before its tickets are given back.
    pub fn retain(&mut self, mut keep: impl FnMut(&Dialed, &mut Grant) -> bool) {
        for (dialed, grant) in Vec::from_iter(self.made.extract_if(.., |dialed, grant| !keep(dialed, grant)))
        {
            self.withdraw(dialed, &grant);
        }
    }

    /// Each pod with each backend that it has a grant to.
    pub fn pairs(&self) -> impl Iterator<Item = (SandboxId, SocketAddr)> {
        self.made
            .iter()
            .flat_map(|((id, _), grant)| grant.plan.backends.iter().map(|(backend, _)| (*id, *backend)))
    }

    fn withdraw(&mut self, dialed: Dialed, grant: &Grant) {
        unpublish(&self.guard, dialed, grant);
        if let Some(Room { grants: grants @ 2.., routes }) = self.room.remove(&dialed.0) {
            self.room.insert(dialed.0, Room { grants: grants - 1, routes: routes - grant.tickets.len() });
        }
    }

    /// Gives up the grants that are idle, or that the overlay would serve better.
    pub fn expire(&mut self, now: Duration) {
        let (guard, mut cooldowns) = (self.guard.clone(), std::mem::take(&mut self.cooldowns));
        cooldowns.retain(|_, until| now < *until);
        self.retain(|&(sandbox, destination), grant| {
            let record = guard.grants.get(&GrantKey::new(sandbox.0, destination)).unwrap_or_default();
            if grant.is_not_worth_keeping(record.close_counts) {
                cooldowns.insert((sandbox, destination), now + COOLDOWN);
                return false;
            }
            now < grant.made.max(Duration::from_nanos(record.last_used)) + IDLE
        });
        self.cooldowns = cooldowns;
    }

    fn publish(&self, (sandbox, destination): Dialed, grant: &Grant) -> io::Result<()> {
        for (index, ((backend, _), held)) in (0..).zip(grant.plan.backends.iter().zip(&grant.tickets)) {
            let route = Route {
                lease: held.link.lease,
                ticket: held.ticket,
                own_node: held.link.ends.0.0.into(),
                node: held.link.ends.1.0.into(),
                pod: backend.ip().into(),
                lane_port: held.lane_port,
                pod_port: backend.port(),
                reserved: 0,
            };
            self.guard.routes.insert(&RouteKey { grant: grant.id, index }, &route)?;
        }
        let (source, routes) = (grant.plan.source.0.into(), grant.tickets.len() as u32);
        let record = records::Grant { id: grant.id, source, routes, ..records::Grant::default() };
        self.guard.grants.insert(&GrantKey::new(sandbox.0, destination), &record)
    }
}

fn unpublish(guard: &Guard, (sandbox, destination): Dialed, grant: &Grant) {
    guard.grants.remove(&GrantKey::new(sandbox.0, destination));
    (0..grant.tickets.len() as u64)
        .for_each(|index| guard.routes.remove(&RouteKey { grant: grant.id, index }));
}
