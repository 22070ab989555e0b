//! The main thread: carries out the router's commands.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, mpsc};

use anyhow::Context;
use hostlane_kernel::control::{self, Answer, Channel, Command, CompanionSpec, Finding};
use hostlane_kernel::guard::Guard;
use hostlane_kernel::guard::records::Seat;
use hostlane_kernel::passing;
use rustix::net::{SocketFlags, SocketType, accept_with};

use crate::pod::{Order, PodThread};

pub struct Keeper {
    guard: Arc<Guard>,
    build: String,
    pods: HashMap<u64, PodThread>,
    companions: HashMap<Seat, Held>,
    findings: (mpsc::Sender<Finding>, mpsc::Receiver<Finding>),
}

struct Held {
    sandbox: u64,
    socket: Arc<OwnedFd>,
}

type Reply = (Answer, Option<Arc<OwnedFd>>);

impl Keeper {
    pub fn new(guard: Guard) -> anyhow::Result<Self> {
        Ok(Self {
            guard: Arc::new(guard),
            build: control::build_of(Path::new("/proc/self/exe"))?,
            pods: HashMap::new(),
            companions: HashMap::new(),
            findings: mpsc::channel(),
        })
    }

    /// Serves one router after another, until one of them has no more use for this keeper.
    pub fn run(mut self, run_dir: &Path) -> anyhow::Result<()> {
        let listener = passing::listen(&run_dir.join(control::SOCKET), SocketType::SEQPACKET, 0o600)?;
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
                return Ok((Answer::Hello { build: self.build.clone(), sandboxes }, None));
            }
            Command::Findings => {
                return Ok((Answer::Findings(self.findings.1.try_iter().take(256).collect()), None));
            }
            Command::OpenCompanion(spec) => {
                return Ok((Answer::Done, Some(self.open_companion(&spec, descriptor)?)));
            }
            Command::Spare { sandbox, ipv6 } => {
                return Ok((Answer::Done, Some(Arc::new(self.guard.spare(sandbox, ipv6)?))));
            }
            Command::Serve(spec) => {
                if self.pods.get(&spec.sandbox).is_none_or(PodThread::has_ended) {
                    self.companions.retain(|_, held| held.sandbox != spec.sandbox);
                    let thread = PodThread::start(&spec, self.guard.clone(), self.findings.0.clone())?;
                    self.pods.insert(spec.sandbox, thread);
                }
            }
            Command::Dismiss { sandbox } => {
                self.companions.retain(|_, held| held.sandbox != sandbox);
                if let Some(pod) = self.pods.remove(&sandbox) {
                    pod.order(Order::Stop);
                }
            }
            Command::CloseCompanion { sandbox, seat } => {
                self.companions.remove(&seat);
                if let Some(pod) = self.pods.get(&sandbox) {
                    pod.order(Order::Release(seat));
                }
            }
            Command::Retire => {}
        }
        Ok((Answer::Done, None))
    }

    fn open_companion(
        &mut self,
        spec: &CompanionSpec,
        given: Option<OwnedFd>,
    ) -> anyhow::Result<Arc<OwnedFd>> {
        let held = self.companions.get(&spec.seat);
        if let Some(held) =
            held.filter(|held| self.guard.tag_of(&held.socket).is_some_and(|tag| tag.door == spec.door))
        {
            return Ok(held.socket.clone());
        }
        let pod = self.pods.get(&spec.sandbox);
        let socket = Arc::new(match given {
            Some(socket) => socket,
            None => {
                let socket = self.guard.companion(spec).context("opening a companion")?;
                pod.iter().for_each(|pod| pod.tuning.apply(&socket));
                socket
            }
        });
        // A companion of no pod answers probes, and the router accepts from it.
        if let Some(pod) = pod {
            pod.order(Order::Watch(spec.seat, socket.clone()));
            self.companions.insert(spec.seat, Held { sandbox: spec.sandbox, socket: socket.clone() });
        }
        Ok(socket)
    }

    fn retire(self) {
        drop(self.companions);
        self.pods.values().for_each(|pod| pod.order(Order::Drain));
        self.pods.into_values().for_each(PodThread::join);
    }
}
