//! The main thread: carries out the router's commands.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::Context;
use hostlane_ebpf::guard::Guard;
use hostlane_ebpf::guard::records::Slot;
use hostlane_ebpf::guard::sockets::CompanionSpec;
use hostlane_keeper::control::{self, Answer, Channel, Command, FilterName, KeeperEvent, PodSpec};
use hostlane_kernel::seccomp::Filter;
use hostlane_kernel::{host, passing};
use hostlane_supervisor::Supervisor;
use nix::sys::eventfd::{EfdFlags, EventFd};
use rustix::net::{SocketFlags, SocketType, accept_with};

use crate::census::{self, Mailboxes};
use crate::pod::{Order, PodThread};
use crate::spares::SocketFactory;
use crate::supervisor::{Lane, PodCalls, PodLane};

const LINGER_POLL: Duration = Duration::from_secs(1);

pub struct Keeper {
    guard: Arc<Guard>,
    build: String,
    run_dir: PathBuf,
    pods: HashMap<u64, PodThread>,
    census: Mailboxes,
    companions: HashMap<Slot, Held>,
    lanes: HashMap<u64, PodLane>,
    /// Each is held by its supervisor, for as long as a process is under it.
    filters: HashMap<FilterName, Weak<Filter>>,
    retired: Arc<EventFd>,
    events: (mpsc::Sender<KeeperEvent>, mpsc::Receiver<KeeperEvent>),
}

struct Held {
    sandbox: u64,
    socket: Arc<OwnedFd>,
}

type Reply = (Answer, Option<Arc<OwnedFd>>);

impl Keeper {
    pub fn new(guard: Guard, run_dir: &Path) -> anyhow::Result<Self> {
        let guard = Arc::new(guard);
        Ok(Self {
            census: census::start(guard.clone())?,
            guard,
            build: control::build_of(Path::new("/proc/self/exe"))?,
            run_dir: run_dir.into(),
            pods: HashMap::new(),
            lanes: HashMap::new(),
            filters: HashMap::new(),
            retired: Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?),
            companions: HashMap::new(),
            events: mpsc::channel(),
        })
    }

    /// Serves one router after another, until one of them has no more use for this keeper.
    pub fn run(mut self) -> anyhow::Result<()> {
        let listener = passing::listen(&self.run_dir.join(control::SOCKET), SocketType::SEQPACKET, 0o600)?;
        rustix::io::ioctl_fionbio(&listener, false)?;
        loop {
            let router = Channel(accept_with(&listener, SocketFlags::CLOEXEC)?.into());
            while let Ok((command, descriptor)) = router.receive() {
                match command {
                    Command::Retire => {
                        drop((router, listener));
                        self.retire();
                        return Ok(());
                    }
                    Command::Linger => {
                        self.dismiss_all();
                        host::leave_guarded_cgroup().context("leaving its cgroup")?;
                        let _ = router.send(&Answer::Done, None);
                        drop((router, listener));
                        while self.filters.values().any(|filter| filter.strong_count() > 0) {
                            thread::sleep(LINGER_POLL);
                        }
                        return Ok(());
                    }
                    command => {
                        let failed = |error| (Answer::Failed(format!("{error:#}")), None);
                        let (answer, socket) = self.obey(command, descriptor).unwrap_or_else(failed);
                        // If the router has gone, the next receive says so.
                        let _ = router.send(&answer, socket.as_deref().map(AsFd::as_fd));
                    }
                }
            }
        }
    }

    fn obey(&mut self, command: Command, descriptor: Option<OwnedFd>) -> anyhow::Result<Reply> {
        match command {
            Command::Hello => {
                let sandboxes = self.pods.keys().copied().collect();
                let filters = self.filters.keys().copied().collect();
                return Ok((Answer::Hello { build: self.build.clone(), sandboxes, filters }, None));
            }
            Command::SendFilter(name) => {
                let filter =
                    self.filters.get(&name).and_then(Weak::upgrade).context("the filter has ended")?;
                return Ok((Answer::Done, Some(Arc::new(filter.as_fd().try_clone_to_owned()?))));
            }
            Command::Supervise(name) => self.supervise(name, descriptor.context("no filter came along")?)?,
            Command::Events => {
                return Ok((Answer::Events(self.events.1.try_iter().take(256).collect()), None));
            }
            Command::OpenCompanion(spec) => {
                return Ok((Answer::Done, Some(self.open_companion(&spec, descriptor)?)));
            }
            Command::Spare { sandbox, ipv6 } => {
                return Ok((Answer::Done, Some(Arc::new(self.guard.spare(sandbox, ipv6)?))));
            }
            Command::Serve(spec) => self.serve(&spec)?,
            Command::Dismiss { sandbox } => self.dismiss(sandbox),
            Command::CloseCompanion { sandbox, slot } => {
                self.companions.remove(&slot);
                if let Some(pod) = self.pods.get(&sandbox) {
                    pod.mailbox.send(Order::Release(slot));
                }
            }
            Command::Retire | Command::Linger => {}
        }
        Ok((Answer::Done, None))
    }

    fn serve(&mut self, spec: &PodSpec) -> anyhow::Result<()> {
        let open = || Lane::new(spec.clone(), Arc::new(SocketFactory::new(spec, self.guard.clone())));
        let factory = self.lanes.entry(spec.sandbox).or_default().get_or_init(open).factory.clone();
        factory.set_limits(spec);
        if self.pods.get(&spec.sandbox).is_none_or(PodThread::has_ended) {
            self.companions.retain(|_, held| held.sandbox != spec.sandbox);
            let pod = PodThread::start(spec, factory, self.events.0.clone())?;
            self.census.lock().insert(spec.sandbox, pod.mailbox.clone());
            self.pods.insert(spec.sandbox, pod);
        }
        Ok(())
    }

    fn dismiss(&mut self, sandbox: u64) {
        self.companions.retain(|_, held| held.sandbox != sandbox);
        self.lanes.remove(&sandbox);
        self.census.lock().remove(&sandbox);
        if let Some(pod) = self.pods.remove(&sandbox) {
            pod.mailbox.send(Order::Stop);
        }
    }

    /// No host socket is made for a pod that the guard does not know.
    fn dismiss_all(&mut self) {
        self.guard.pods.clear();
        Vec::from_iter(self.pods.keys().copied()).into_iter().for_each(|sandbox| self.dismiss(sandbox));
    }

    fn supervise(&mut self, name: FilterName, descriptor: OwnedFd) -> anyhow::Result<()> {
        self.filters.retain(|_, filter| filter.strong_count() > 0);
        if !self.filters.contains_key(&name) {
            let filter = Arc::new(Filter::adopt(descriptor)?);
            let journal = self.run_dir.join(format!("filter-{:016x}.v1", name.id));
            let lane = self.lanes.entry(name.sandbox).or_default().clone();
            Supervisor::start(filter.clone(), &journal, PodCalls::new(lane), self.retired.clone())?;
            self.filters.insert(name, Arc::downgrade(&filter));
        }
        Ok(())
    }

    fn open_companion(
        &mut self,
        spec: &CompanionSpec,
        given: Option<OwnedFd>,
    ) -> anyhow::Result<Arc<OwnedFd>> {
        let held = self.companions.get(&spec.slot);
        if let Some(held) =
            held.filter(|held| self.guard.tag_of(&held.socket).is_some_and(|tag| tag.port_id == spec.port_id))
        {
            return Ok(held.socket.clone());
        }
        let pod = self.pods.get(&spec.sandbox);
        let socket = Arc::new(match given {
            Some(socket) => socket,
            None => {
                let socket = self.guard.companion(spec).context("opening a companion")?;
                pod.iter().for_each(|pod| pod.factory.sysctls.apply(&socket));
                socket
            }
        });
        // A companion of no pod answers probes, and the router accepts from it.
        if let Some(pod) = pod {
            pod.mailbox.send(Order::Watch(spec.slot, socket.clone()));
            self.companions.insert(spec.slot, Held { sandbox: spec.sandbox, socket: socket.clone() });
        }
        Ok(socket)
    }

    fn retire(self) {
        let _ = self.retired.write(1);
        drop(self.companions);
        self.census.lock().clear();
        self.pods.values().for_each(|pod| pod.mailbox.send(Order::Drain));
        self.pods.into_values().for_each(PodThread::join);
    }
}
