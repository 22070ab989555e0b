//! The router's end of the keeper: finding, starting and replacing it, and giving it commands.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{self, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use hostlane_kernel::control::{self, Answer, Channel, Command, FilterName};
use hostlane_kernel::host;
use hostlane_kernel::seccomp::Filter;
use hostlane_model::paths::Paths;
use hostlane_model::sandbox::SandboxId;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

const PROGRAM: &str = "hostlane-keeper";
const LOG: &str = "keeper.log";
const PATIENCE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(2);

pub struct Keeper {
    paths: Paths,
    pins: PathBuf,
    channel: Option<Channel>,
    filters: HashMap<FilterName, Filter>,
}

impl Keeper {
    pub fn new(paths: Paths, pins: PathBuf) -> Self {
        Self { paths, pins, channel: None, filters: HashMap::new() }
    }

    pub fn is_connected(&self) -> bool {
        self.channel.is_some()
    }

    /// Finds a keeper of this router's build, or starts one. Returns the sandboxes that it serves.
    pub fn connect(&mut self) -> anyhow::Result<Vec<u64>> {
        let sandboxes = self.find_or_start()?;
        for (name, filter) in std::mem::take(&mut self.filters) {
            if let Err(error) = self.call(&Command::Supervise(name), Some(filter.as_fd())) {
                tracing::error!(sandbox = %SandboxId(name.sandbox), "a container's trapped calls get no answer: {error:#}");
            }
            self.filters.insert(name, filter);
        }
        Ok(sandboxes)
    }

    pub fn supervise(&mut self, name: FilterName, filter: Filter) -> anyhow::Result<()> {
        self.call(&Command::Supervise(name), Some(filter.as_fd()))?;
        self.filters.insert(name, filter);
        Ok(())
    }

    /// How many of the sandbox's filters have a process under them.
    pub fn filters_of(&self, id: SandboxId) -> usize {
        self.filters.iter().filter(|(name, filter)| name.sandbox == id.0 && !filter.has_ended()).count()
    }

    pub fn drop_ended_filters(&mut self) {
        self.filters.retain(|_, filter| !filter.has_ended());
    }

    fn find_or_start(&mut self) -> anyhow::Result<Vec<u64>> {
        let program = self.paths.programs().join(PROGRAM);
        match self.greet() {
            Ok((build, sandboxes)) if build == control::build_of(&program)? => return Ok(sandboxes),
            Ok(_) => tracing::info!("replacing a keeper of another build"),
            Err(_) => tracing::info!("starting the keeper"),
        }
        // The old keeper stays until its successor is up, so that a failed start costs nothing.
        let predecessor = self.channel.take();
        let _ = fs::remove_file(self.paths.run.join(control::SOCKET));
        let log = self.paths.run.join(LOG);
        let mut child = process::Command::new(&program)
            .args([&self.pins, &self.paths.run])
            .env_clear()
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(&log)?)
            .spawn()
            .with_context(|| program.display().to_string())?;

        let deadline = Instant::now() + PATIENCE;
        while self.greet().is_err() {
            if Instant::now() > deadline {
                child.kill()?;
            }
            if let Some(status) = child.try_wait()? {
                bail!("it ended ({status}): {}", fs::read_to_string(log).unwrap_or_default().trim());
            }
            thread::sleep(POLL);
        }
        thread::spawn(move || child.wait());
        if let Some(predecessor) = predecessor {
            let _ = predecessor.send(&Command::Retire, None);
        }
        Ok(Vec::new())
    }

    pub fn call(
        &mut self,
        command: &Command,
        socket: Option<BorrowedFd<'_>>,
    ) -> anyhow::Result<(Answer, Option<OwnedFd>)> {
        let channel = self.channel.as_ref().context("the keeper is not running")?;
        match channel.send(command, socket).and_then(|()| channel.receive()) {
            Ok((Answer::Failed(cause), _)) => Err(anyhow!(cause)),
            Ok(answer) => Ok(answer),
            Err(error) => {
                self.channel = None;
                Err(error).context("the keeper did not answer")
            }
        }
    }

    /// For a command whose answer is a socket.
    pub fn fetch(&mut self, command: &Command, socket: Option<BorrowedFd<'_>>) -> anyhow::Result<OwnedFd> {
        self.call(command, socket)?.1.context("the router has no descriptor left for the keeper's socket")
    }

    /// For a command that a keeper's death carries out just as well.
    pub fn tell(&mut self, command: &Command) {
        let _ = self.call(command, None);
    }

    fn greet(&mut self) -> anyhow::Result<(String, Vec<u64>)> {
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        net::connect(&socket, &SocketAddrUnix::new(self.paths.run.join(control::SOCKET))?)?;
        let socket = UnixStream::from(socket);
        socket.set_read_timeout(Some(PATIENCE))?;
        self.channel = Some(Channel(socket));
        let (Answer::Hello { build, sandboxes, filters }, _) = self.call(&Command::Hello, None)? else {
            bail!("the keeper did not return a greeting");
        };
        for name in filters {
            if let Ok(filter) =
                self.fetch(&Command::SendFilter(name), None).and_then(|it| Ok(Filter::adopt(it)?))
            {
                self.filters.insert(name, filter);
            }
        }
        Ok((build, sandboxes))
    }
}

/// Ends the keeper and any predecessor that still relays, and waits until they are gone.
pub fn stop_all() -> anyhow::Result<()> {
    let deadline = Instant::now() + PATIENCE;
    while let [pid, ..] = host::keepers()?[..] {
        if Instant::now() > deadline {
            bail!("keeper process {pid} does not end");
        }
        let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        thread::sleep(POLL);
    }
    Ok(())
}
