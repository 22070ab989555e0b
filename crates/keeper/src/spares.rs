//! A pod's spare host sockets. They wait as messages, so that each goes to exactly one process.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hostlane_ebpf::guard::Guard;
use hostlane_keeper::control::PodSpec;
use hostlane_kernel::passing;
use hostlane_wire::keeper::{LOW_WATER, QUEUE_LENGTH, spare};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, recv, socketpair};

use crate::poller::{Poller, Source};
use crate::sysctls::PodSysctls;

/// Makes one pod's spares, within its limit.
pub struct SocketFactory {
    pub guard: Arc<Guard>,
    pub sysctls: PodSysctls,
    sandbox: u64,
    max_sockets: AtomicU64,
    /// Less what the guard has seen released, this is how many the pod holds.
    issued: AtomicU64,
}

pub struct Spares {
    factory: Arc<SocketFactory>,
    /// `AF_INET`, then `AF_INET6`.
    queues: [Option<Queue>; 2],
}

struct Queue {
    keeper_end: UnixStream,
    pod_end: UnixStream,
}

impl SocketFactory {
    pub fn new(spec: &PodSpec, guard: Arc<Guard>) -> Self {
        let (sandbox, sysctls) = (spec.sandbox, PodSysctls::of(spec.netns.clone()));
        Self { guard, sysctls, sandbox, max_sockets: 0.into(), issued: 0.into() }
    }

    pub fn set_limits(&self, spec: &PodSpec) {
        self.max_sockets.store(spec.max_sockets.into(), Relaxed);
    }

    pub fn spare(&self, ipv6: bool) -> Option<OwnedFd> {
        (self.allowance() > 0).then(|| self.make(ipv6))?
    }

    fn allowance(&self) -> u64 {
        let released = self.guard.usages.get(&self.sandbox).map_or(0, |usage| usage.released);
        let held = self.issued.fetch_max(released, Relaxed).saturating_sub(released);
        self.guard.pods.get(&self.sandbox).map_or(0, |_| self.max_sockets.load(Relaxed).saturating_sub(held))
    }

    fn make(&self, ipv6: bool) -> Option<OwnedFd> {
        let socket = self.guard.spare(self.sandbox, ipv6).ok()?;
        self.issued.fetch_add(1, Relaxed);
        self.sysctls.apply(&socket);
        Some(socket)
    }
}

impl Spares {
    pub fn new(factory: Arc<SocketFactory>) -> Self {
        Self { factory, queues: [None, None] }
    }

    /// The end that the pod's processes take spares from.
    pub fn queue(&mut self, ipv6: bool, poller: &Poller) -> io::Result<BorrowedFd<'_>> {
        let slot = &mut self.queues[usize::from(ipv6)];
        let queue = match slot.take() {
            Some(queue) => queue,
            None => {
                let (ours, theirs) =
                    socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
                rustix::io::ioctl_fionbio(&ours, true)?;
                poller.watch(&ours, Source::Queue { ipv6 })?;
                Queue { keeper_end: ours.into(), pod_end: theirs.into() }
            }
        };
        Ok(slot.insert(queue).pod_end.as_fd())
    }

    /// Answers a request for more. `false` if there was nothing to add.
    pub fn on_request(&mut self, ipv6: bool) -> bool {
        let slot = &mut self.queues[usize::from(ipv6)];
        // A process shut the queue down. The next one to ask gets a new one.
        if slot
            .take_if(|queue| matches!(recv(&queue.keeper_end, &mut [0], RecvFlags::empty()), Ok((0, _))))
            .is_some()
        {
            return false;
        }
        self.fill(ipv6).unwrap_or(false)
    }

    pub fn fill(&mut self, ipv6: bool) -> io::Result<bool> {
        let Some(queue) = &self.queues[usize::from(ipv6)] else { return Ok(false) };
        let waiting = rustix::io::ioctl_fionread(&queue.pod_end)?;
        let count = u64::from(QUEUE_LENGTH).saturating_sub(waiting).min(self.factory.allowance());

        let mut added = 0;
        while added < count {
            let Some(socket) = self.factory.make(ipv6) else { break };
            let asks_for_more = added == count.saturating_sub(u64::from(LOW_WATER) + 1);
            let kind = if asks_for_more { spare::REFILL } else { spare::PLAIN };
            passing::send(&queue.keeper_end, &[kind], Some(socket.as_fd()))?;
            added += 1;
        }
        if added + waiting == 0 {
            passing::send(&queue.keeper_end, &[spare::EXHAUSTED], None)?;
        }
        Ok(added > 0)
    }

    /// Takes back the spares that wait, since the next keeper may work in another namespace.
    pub fn close(&mut self) {
        for queue in self.queues.iter_mut().filter_map(Option::take) {
            let take = |_: &u8| recv(&queue.pod_end, &mut [0], RecvFlags::DONTWAIT).is_ok();
            (0..=QUEUE_LENGTH).take_while(take).for_each(drop);
        }
    }
}
