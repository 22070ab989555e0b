//! The router's end of the keeper: a thread that finds, starts and replaces it, and gives it commands.
//!
//! Only this thread ever waits for the keeper.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::path::PathBuf;
use std::process::{self, Stdio};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hostlane_keeper::control::{self, Answer, Channel, Command, FilterName, KeeperEvent};
use hostlane_kernel::host;
use hostlane_kernel::seccomp::Filter;
use hostlane_model::paths::{Paths, RUN_DIR};
use hostlane_model::sandbox::SandboxId;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::net::sockopt::{Timeout, set_socket_timeout, socket_peercred};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::sync::{oneshot, watch};

use crate::platform;

const PROGRAM: &str = "hostlane-keeper";
const TIMEOUT: Duration = Duration::from_secs(3);
/// Connections that need a doorbell wait for this long behind a stalled keeper.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(1500);
/// How often the keeper is asked for its events, which also shows that it lives.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const START_POLL: Duration = Duration::from_millis(2);
const MAX_FILTERS_PER_POD: usize = 32;

/// A copy of each seccomp filter, for the next keeper: a filter that nobody holds fails every call.
type Filters = HashMap<FilterName, Filter>;
pub type Reply = oneshot::Receiver<Result<Option<OwnedFd>>>;

#[derive(Clone)]
pub struct Keeper {
    pub calls: mpsc::Sender<Call>,
    pub filters: watch::Receiver<Filters>,
}

pub struct Call {
    pub command: Command,
    pub descriptor: Option<Arc<OwnedFd>>,
    pub reply: oneshot::Sender<Result<Option<OwnedFd>>>,
}

pub enum Event {
    /// It comes before the failure of the call that showed it. The next keeper serves no pod yet.
    Lost,
    /// Why no keeper could be started, or `None` once one has been.
    Restarted(Option<String>),
    Heard(Vec<KeeperEvent>),
}

impl Keeper {
    /// Blocks until a keeper of this router's build runs, and also returns the sandboxes that it serves.
    pub fn start(
        paths: Paths,
        pins: PathBuf,
        report: impl Fn(Event) + Send + 'static,
    ) -> Result<(Self, Vec<u64>)> {
        let ((calls, received), (filters, watched)) = (mpsc::channel(), watch::channel(Filters::new()));
        let mut process = Process { paths, pins, channel: None, predecessor: None, filters };
        let served = process.connect()?;
        thread::Builder::new().name("keeper client".into()).spawn(move || process.run(&received, report))?;
        Ok((Self { calls, filters: watched }, served))
    }

    /// Commands are carried out in the order of these calls, whether or not anyone waits for the reply.
    pub fn ask(&self, command: Command, descriptor: Option<Arc<OwnedFd>>) -> Reply {
        let (reply, replied) = oneshot::channel();
        let _ = self.calls.send(Call { command, descriptor, reply });
        replied
    }

    /// Resolves only after a bug.
    pub async fn ended(mut self) {
        while self.filters.changed().await.is_ok() {}
    }
}

pub async fn socket_in(reply: Reply) -> Result<OwnedFd> {
    reply.await??.context("the router has no descriptor left for the keeper's socket")
}

/// How many of the sandbox's filters have a process under them.
pub fn live_filters(filters: &Filters, id: SandboxId) -> usize {
    filters.iter().filter(|(name, filter)| name.sandbox == id.0 && !filter.has_ended()).count()
}

struct Process {
    paths: Paths,
    pins: PathBuf,
    channel: Option<Channel>,
    /// A keeper of another build. It carries on until its successor is up, so a failed start costs nothing.
    predecessor: Option<Channel>,
    filters: watch::Sender<Filters>,
}

impl Process {
    fn run(mut self, calls: &mpsc::Receiver<Call>, report: impl Fn(Event)) {
        let mut due = Instant::now();
        loop {
            let was_up = self.channel.is_some();
            let call = match due.checked_duration_since(Instant::now()).map(|wait| calls.recv_timeout(wait)) {
                Some(Err(mpsc::RecvTimeoutError::Disconnected)) => return,
                received => received.and_then(Result::ok),
            };
            let answered = call.map(|call| (self.obey(&call), call.reply));
            if answered.is_none() {
                match self.call(&Command::Events, None) {
                    Ok((Answer::Events(heard), _)) if !heard.is_empty() => report(Event::Heard(heard)),
                    _ if !was_up => {
                        report(Event::Restarted(self.connect().err().map(|it| format!("{it:#}"))))
                    }
                    _ => self.drop_ended_filters(),
                }
                due = Instant::now() + POLL_INTERVAL;
            }
            if was_up && self.channel.is_none() {
                report(Event::Lost);
                due = Instant::now();
            }
            answered.into_iter().for_each(|(outcome, reply)| drop(reply.send(outcome)));
        }
    }

    fn obey(&mut self, Call { command, descriptor, .. }: &Call) -> Result<Option<OwnedFd>> {
        let (Command::Supervise(name), Some(descriptor)) = (command, descriptor) else {
            return Ok(self.call(command, descriptor.as_deref().map(AsFd::as_fd))?.1);
        };
        let held = live_filters(&self.filters.borrow(), SandboxId(name.sandbox));
        ensure!(held < MAX_FILTERS_PER_POD, "the pod has {held} filters already");
        let filter = Filter::adopt(descriptor.try_clone()?)?;
        self.call(command, Some(filter.as_fd()))?;
        self.filters.send_modify(|filters| drop(filters.insert(*name, filter)));
        Ok(None)
    }

    fn drop_ended_filters(&self) {
        if self.filters.borrow().values().any(Filter::has_ended) {
            self.filters.send_modify(|filters| filters.retain(|_, filter| !filter.has_ended()));
        }
    }

    fn connect(&mut self) -> Result<Vec<u64>> {
        let sandboxes = self.find_or_start()?;
        let filters = self.filters.send_replace(Filters::new());
        for (name, filter) in &filters {
            if let Err(error) = self.call(&Command::Supervise(*name), Some(filter.as_fd())) {
                tracing::error!(sandbox = %SandboxId(name.sandbox), "a container's trapped calls get no answer: {error:#}");
            }
        }
        self.filters.send_replace(filters);
        ensure!(self.channel.is_some(), "it ended as soon as it had started");
        Ok(sandboxes)
    }

    fn find_or_start(&mut self) -> Result<Vec<u64>> {
        let (program, log) = (self.paths.programs().join(PROGRAM), self.paths.keeper_log());
        if self.predecessor.is_none() {
            match self.greet() {
                Ok((build, sandboxes)) if control::build_of(&program).is_ok_and(|own| own == build) => {
                    return Ok(sandboxes);
                }
                Ok(_) => tracing::info!("replacing a keeper of another build"),
                Err(_) => tracing::info!("starting the keeper"),
            }
            self.predecessor = self.channel.take();
        }
        let last_words = || fs::read_to_string(&log).unwrap_or_default().trim().to_owned();
        if let Some(words) = Some(last_words()).filter(|words| !words.is_empty()) {
            tracing::warn!(words, "the previous keeper left this in its log");
        }
        let socket = self.paths.run.join(control::SOCKET);
        let inode = || fs::metadata(&socket).map(|file| file.ino()).ok();
        let (earlier, deadline) = (inode(), Instant::now() + TIMEOUT);
        let mut child = process::Command::new(&program)
            .args([&self.pins, &self.paths.run])
            .env_clear()
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(&log)?)
            .spawn()
            .with_context(|| platform::no_exec(&program).unwrap_or_else(|| program.display().to_string()))?;
        while inode() == earlier || self.greet().is_err() {
            if Instant::now() > deadline {
                child.kill()?;
            }
            if let Some(status) = child.try_wait()? {
                let words = last_words();
                File::create(&log)?;
                bail!("it ended ({status}): {words}");
            }
            thread::sleep(START_POLL);
        }
        thread::spawn(move || child.wait());
        if let Some(predecessor) = self.predecessor.take() {
            let _ = predecessor.send(&Command::Retire, None);
        }
        Ok(Vec::new())
    }

    fn call(
        &mut self,
        command: &Command,
        socket: Option<BorrowedFd<'_>>,
    ) -> Result<(Answer, Option<OwnedFd>)> {
        let channel = self.channel.as_ref().context("the keeper is not running")?;
        match channel.send(command, socket).and_then(|()| channel.receive()) {
            Ok((Answer::Failed(cause), _)) => Err(anyhow!(cause)),
            Ok(answer) => Ok(answer),
            Err(error) => {
                // Left to wake up, it would compete with its successor for the same companions.
                if let (io::ErrorKind::WouldBlock, Ok(keeper)) = (error.kind(), socket_peercred(&channel.0)) {
                    tracing::warn!(pid = keeper.pid.as_raw_pid(), "ending a keeper that has stalled");
                    let _ = rustix::process::kill_process(keeper.pid, rustix::process::Signal::KILL);
                }
                self.channel = None;
                Err(error).context("the keeper did not answer")
            }
        }
    }

    fn greet(&mut self) -> Result<(String, Vec<u64>)> {
        self.channel = Some(call_keeper(&self.paths.run)?);
        let (Answer::Hello { build, sandboxes, filters }, _) = self.call(&Command::Hello, None)? else {
            bail!("the keeper did not return a greeting");
        };
        for name in filters {
            let sent = self.call(&Command::SendFilter(name), None).ok().and_then(|(_, filter)| filter);
            let adopted = sent.and_then(|filter| Filter::adopt(filter).ok());
            self.filters.send_modify(|filters| filters.extend(adopted.map(|filter| (name, filter))));
        }
        Ok((build, sandboxes))
    }
}

/// Has the keeper, if one runs, step aside: it stays only to answer the seccomp filters that it holds.
pub fn linger() -> Result<()> {
    let Ok(channel) = call_keeper(&host::on_node(RUN_DIR)) else { return Ok(()) };
    channel.send(&Command::Linger, None)?;
    channel.receive::<Answer>().map(drop).context("the keeper did not step aside")
}

fn call_keeper(run: &Path) -> Result<Channel> {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    [Timeout::Send, Timeout::Recv]
        .into_iter()
        .try_for_each(|it| set_socket_timeout(&socket, it, Some(ANSWER_TIMEOUT)))?;
    net::connect(&socket, &SocketAddrUnix::new(run.join(control::SOCKET))?)?;
    Ok(Channel(UnixStream::from(socket)))
}

/// Ends the keeper and any predecessor that still relays, and waits until they are gone.
pub fn stop_all() -> Result<()> {
    let deadline = Instant::now() + TIMEOUT;
    while let [pid, ..] = host::keepers()?[..] {
        ensure!(Instant::now() < deadline, "keeper process {pid} does not end");
        let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        thread::sleep(START_POLL);
    }
    Ok(())
}
