//! The thread that tells each pod's thread which lane connections the pod has, for its placeholders.

use std::collections::{HashMap, HashSet};
use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use hostlane_ebpf::guard::Guard;
use hostlane_ebpf::guard::records::Role;
use hostlane_kernel::diag::SocketDiag;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use rustix::time::{ClockId, clock_gettime};

use crate::placeholders::Connection;
use crate::pod::{Mailbox, Order, STACK};

/// Within these bounds, it takes half a percent of a core.
const PAUSE: RangeInclusive<Duration> = Duration::from_millis(250)..=Duration::from_secs(5);
/// No counter shows that a connection is half closed.
const REPEAT: Duration = Duration::from_secs(2);
const MAX_PLACEHOLDERS_PER_POD: usize = 1024;

/// By sandbox.
pub type Mailboxes = Arc<Mutex<HashMap<u64, Mailbox>>>;

pub fn start(guard: Arc<Guard>) -> io::Result<Mailboxes> {
    let (mailboxes, diag) = (Mailboxes::default(), SocketDiag::open()?);
    let pods = mailboxes.clone();
    thread::Builder::new().stack_size(STACK).spawn(move || run(&guard, diag, &pods))?;
    Ok(mailboxes)
}

fn run(guard: &Guard, mut diag: SocketDiag, pods: &Mailboxes) {
    // Spares and companions come first.
    let descriptors = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize / 4);
    let (mut events, mut taken, mut connected) = (0, Instant::now(), HashSet::new());
    loop {
        let (began, sandboxes) = (cpu_time(), Vec::from_iter(pods.lock().keys().copied()));
        let usages = sandboxes.iter().filter_map(|sandbox| guard.usages.get(sandbox));
        let before =
            std::mem::replace(&mut events, usages.map(|it| it.dialed + it.accepted + it.closed).sum());
        let is_due = events != before || (!connected.is_empty() && taken.elapsed() >= REPEAT);
        if is_due && let Ok(mut found) = connections(guard, &mut diag) {
            let most = MAX_PLACEHOLDERS_PER_POD.min(descriptors / found.len().max(1));
            let earlier = std::mem::replace(&mut connected, found.keys().copied().collect());
            for sandbox in &earlier | &connected {
                if let Some(pod) = pods.lock().get(&sandbox) {
                    pod.send(Order::Show { connections: found.remove(&sandbox).unwrap_or_default(), most });
                }
            }
            taken = Instant::now();
        }
        thread::sleep((200 * (cpu_time() - began)).clamp(*PAUSE.start(), *PAUSE.end()));
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

fn connections(guard: &Guard, diag: &mut SocketDiag) -> io::Result<HashMap<u64, HashSet<Connection>>> {
    let mut pods = HashMap::<_, HashSet<_>>::new();
    for tag in guard.sockets(diag)?.into_iter().filter(|it| it.established).map(|it| it.tag) {
        let (local, peer) = (tag.local.with_port(tag.local_port), tag.peer.with_port(tag.peer_port));
        pods.entry(tag.sandbox).or_default().insert(Connection {
            local,
            peer,
            is_accepted: tag.role == Role::SERVER,
        });
    }
    Ok(pods)
}
