//! Grants: what each pod may dial, as the guard's connect hook reads it.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hostlane_kernel::guard::records::{self, Endings, GrantKey, Route, RouteKey};
use hostlane_kernel::guard::{self, Guard};
use hostlane_model::address::PodIp;
use hostlane_model::reason::Reason;
use hostlane_model::sandbox::SandboxId;

use super::session::Permit;
use super::{REST, random_id};

/// A grant that no connect has used for this long is given up.
const IDLE: Duration = Duration::from_secs(30);
/// A grant with backends on the overlay is made afresh this often, in case they have joined the lane.
const MIXED_LIFETIME: Duration = Duration::from_secs(5);
/// Counted over all the backends of a pod's grants.
const MAX_ROUTES_PER_POD: usize = 4096;

/// The pod, and what it dials.
pub type Dialed = (SandboxId, SocketAddr);

/// What this node decides about a dial by itself. A grant stands while its plan would be the same.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub source: PodIp,
    /// Each with whether the pod's egress policy allows it.
    pub backends: Vec<(SocketAddr, bool)>,
}

pub struct Grant {
    id: u64,
    made: Duration,
    pub plan: Plan,
    /// By backend. Without a permit, it gets its share on the overlay.
    permits: Vec<Option<Permit>>,
    /// The guard's counts at the last verdict on brevity.
    judged: Endings,
}

impl Grant {
    pub fn permits(&self) -> impl Iterator<Item = &Permit> {
        self.permits.iter().flatten()
    }

    pub fn is_mixed(&self) -> bool {
        self.permits.iter().any(Option::is_none)
    }

    /// Within one node the overlay needs no tunnel, and sets a connection up faster than the lane.
    fn is_not_worth_keeping(&mut self, endings: Endings) -> bool {
        let sample = endings.since(self.judged);
        if sample.closed < Endings::SAMPLE {
            return false;
        }
        self.judged = endings;
        sample.were_all_brief() && self.permits().all(|permit| permit.session.ends.0 == permit.session.ends.1)
    }
}

pub struct Grants {
    guard: Arc<Guard>,
    made: HashMap<Dialed, Grant>,
    /// Left to the overlay, until when.
    resting: HashMap<Dialed, Duration>,
}

impl Grants {
    /// The previous router's grants lost their sessions with it.
    pub fn new(guard: Arc<Guard>) -> Self {
        guard.leases.retain(|_| false);
        guard.grants.retain(|_| false);
        guard.routes.retain(|_| false);
        Self { guard, made: HashMap::new(), resting: HashMap::new() }
    }

    pub fn get(&self, dialed: &Dialed) -> Option<&Grant> {
        self.made.get(dialed)
    }

    pub fn is_resting(&self, dialed: &Dialed) -> bool {
        self.resting.contains_key(dialed)
    }

    pub fn make(&mut self, dialed: Dialed, plan: Plan, permits: Vec<Option<Permit>>) -> Result<(), Reason> {
        self.retain(|other, _| *other != dialed);
        let own = self.made.iter().filter(|((sandbox, _), _)| *sandbox == dialed.0);
        if own.map(|(_, grant)| grant.permits.len()).sum::<usize>() + permits.len() > MAX_ROUTES_PER_POD {
            return Err(Reason::Quota);
        }
        let grant = Grant { id: random_id(), made: guard::now(), plan, permits, judged: Endings::default() };
        if self.publish(dialed, &grant).is_err() {
            unpublish(&self.guard, dialed, &grant);
            return Err(Reason::Quota);
        }
        self.made.insert(dialed, grant);
        Ok(())
    }

    /// The guard forgets a grant before its tickets are released.
    pub fn retain(&mut self, mut keep: impl FnMut(&Dialed, &mut Grant) -> bool) {
        for (dialed, grant) in self.made.extract_if(|dialed, grant| !keep(dialed, grant)) {
            unpublish(&self.guard, dialed, &grant);
        }
    }

    /// Gives up the grants that are idle, or that the overlay would serve better.
    pub fn expire(&mut self) {
        let (guard, now) = (self.guard.clone(), guard::now());
        let mut resting = std::mem::take(&mut self.resting);
        resting.retain(|_, until| now < *until);
        self.retain(|&(sandbox, destination), grant| {
            let record = guard.grants.get(&GrantKey::new(sandbox.0, destination)).unwrap_or_default();
            if grant.is_not_worth_keeping(record.endings) {
                resting.insert((sandbox, destination), now + REST);
                return false;
            }
            let end = match grant.is_mixed() {
                true => grant.made + MIXED_LIFETIME,
                false => grant.made.max(Duration::from_nanos(record.last_used)) + IDLE,
            };
            now < end
        });
        self.resting = resting;
    }

    fn publish(&self, (sandbox, destination): Dialed, grant: &Grant) -> io::Result<()> {
        for (index, ((backend, _), permit)) in (0..).zip(grant.plan.backends.iter().zip(&grant.permits)) {
            let route = permit.as_ref().map_or_else(Route::default, |permit| Route {
                lease: permit.session.lease,
                ticket: permit.ticket,
                own_node: permit.session.ends.0.0.into(),
                node: permit.session.ends.1.0.into(),
                pod: backend.ip().into(),
                lane_port: permit.lane_port,
                pod_port: backend.port(),
                reserved: 0,
            });
            self.guard.routes.insert(&RouteKey { grant: grant.id, index }, &route)?;
        }
        let (source, routes) = (grant.plan.source.0.into(), grant.permits.len() as u32);
        let record = records::Grant { id: grant.id, source, routes, ..records::Grant::default() };
        self.guard.grants.insert(&GrantKey::new(sandbox.0, destination), &record)
    }
}

fn unpublish(guard: &Guard, (sandbox, destination): Dialed, grant: &Grant) {
    guard.grants.remove(&GrantKey::new(sandbox.0, destination));
    (0..grant.permits.len() as u64)
        .for_each(|index| guard.routes.remove(&RouteKey { grant: grant.id, index }));
}
