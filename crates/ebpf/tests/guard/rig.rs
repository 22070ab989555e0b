//! A network namespace that stands for the lane's, with the guard on a cgroup of its own, and two pods.

use std::fs;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hostlane_ebpf::guard::records::{
    Grant, GrantKey, LanePort, Namespace, Pod, Route, RouteKey, Slot, Ticket, Usage,
};
use hostlane_ebpf::guard::sockets::CompanionSpec;
use hostlane_ebpf::guard::{self, Guard};
use hostlane_kernel::host::GuardPaths;
use hostlane_kernel::socket::Borrowed;
use hostlane_wire::options::Socket;
use libbpf_rs::Link;
use nix::mount::{MsFlags, mount, umount};
use nix::sched::{CloneFlags, unshare};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, sockopt};
use tempfile::TempDir;

pub const CLIENT: u64 = 10;
pub const SERVER: u64 = 20;
pub const PORT_ID: u64 = 30;
pub const TICKET: u64 = 40;
pub const LEASE: u64 = 50;
pub const GRANT: u64 = 60;
pub const LANE_PORT: u16 = 61_000;
pub const NO_GRANT: Errno = Errno::from_raw_os_error(hostlane_wire::connect::NO_GRANT);
/// How long a test waits for what must not happen.
pub const BRIEFLY: Duration = Duration::from_millis(300);
pub const PATIENTLY: Duration = Duration::from_secs(20);

/// A process is in one cgroup at a time.
static TURN: Mutex<()> = Mutex::new(());

pub struct Rig {
    pub guard: Guard,
    pub paths: GuardPaths,
    pub client: IpAddr,
    pub server: SocketAddr,
    pub node: IpAddr,
    /// Stands for the server pod's own listener.
    pub listener: Option<TcpListener>,
    pub companion: TcpListener,
    _cgroups: Cgroups,
}

struct Cgroups {
    paths: GuardPaths,
    bpffs: TempDir,
    _turn: MutexGuard<'static, ()>,
}

impl Rig {
    pub fn new() -> Self {
        Self::of("10.244.1.2", "10.244.2.2:80", "127.0.0.1")
    }

    /// The client pod has a grant and a ticket for the server pod's listener.
    pub fn of(client: &str, server: &str, node: &str) -> Self {
        let (client, server, node): (IpAddr, SocketAddr, IpAddr) =
            (client.parse().unwrap(), server.parse().unwrap(), node.parse().unwrap());
        let cgroups = Cgroups::new();
        let paths = cgroups.paths.clone();
        let guard = guard::load::load(&paths).unwrap();
        for sandbox in [CLIENT, SERVER] {
            guard.pods.insert(&sandbox, &Pod { max_connections: 100, ..Pod::default() }).unwrap();
            guard.usages.insert(&sandbox, &Usage::default()).unwrap();
        }

        let slot = Slot::new(LANE_PORT, 0);
        let spec = CompanionSpec { sandbox: SERVER, port_id: PORT_ID, slot, bound: server, backlog: 16 };
        let companion = as_keeper(&paths, || guard.companion(&spec)).unwrap();
        let (cookie, companion) = (Borrowed(companion.as_fd()).netns_cookie().unwrap(), companion.into());
        guard.namespace.insert(&0, &Namespace { cookie, ..Namespace::default() }).unwrap();
        guard
            .lane_ports
            .insert(&LANE_PORT.into(), &LanePort { id: PORT_ID, slots: 1, ..LanePort::default() })
            .unwrap();
        let mut rig =
            Self { guard, paths, client, server, node, listener: None, companion, _cgroups: cgroups };
        rig.listen();

        rig.set_ticket(|_| ());
        rig.set_route(|_| ());
        rig.guard.leases.insert(&LEASE, &u64::MAX).unwrap();
        let grant = Grant { id: GRANT, source: client.into(), routes: 1, ..Grant::default() };
        rig.guard.grants.insert(&GrantKey::new(CLIENT, server), &grant).unwrap();
        rig
    }

    pub fn listen(&mut self) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        self.guard.listeners.insert(&Slot::new(LANE_PORT, 0), &(listener.as_raw_fd() as u64)).unwrap();
        self.listener = Some(listener);
    }

    pub fn set_ticket(&self, change: impl FnOnce(&mut Ticket)) {
        let [client_node, client, server] = [self.node, self.client, self.server.ip()].map(Into::into);
        let mut ticket = Ticket { port_id: PORT_ID, client_node, client, server };
        change(&mut ticket);
        self.guard.tickets.insert(&TICKET, &ticket).unwrap();
    }

    pub fn set_route(&self, change: impl FnOnce(&mut Route)) {
        let mut route = Route {
            lease: LEASE,
            ticket: TICKET,
            own_node: self.node.into(),
            node: self.node.into(),
            pod: self.server.ip().into(),
            lane_port: LANE_PORT,
            pod_port: self.server.port(),
            reserved: 0,
        };
        change(&mut route);
        self.guard.routes.insert(&RouteKey { grant: GRANT, index: 0 }, &route).unwrap();
    }

    pub fn spare_of(&self, sandbox: u64) -> OwnedFd {
        let spare = as_keeper(&self.paths, || self.guard.spare(sandbox, self.server.is_ipv6())).unwrap();
        sockopt::set_socket_timeout(&spare, sockopt::Timeout::Send, Some(PATIENTLY)).unwrap();
        spare
    }

    pub fn spare(&self) -> OwnedFd {
        self.spare_of(CLIENT)
    }

    pub fn dial(&self) -> Result<TcpStream, Errno> {
        let spare = self.spare();
        net::connect(&spare, &self.server).map(|()| spare.into())
    }

    pub fn accept_within(&self, timeout: Duration) -> Option<(TcpStream, SocketAddr)> {
        let timeout = Timespec::try_from(timeout).unwrap();
        poll(&mut [PollFd::new(&self.companion, PollFlags::IN)], Some(&timeout)).unwrap();
        self.companion.accept().ok()
    }

    /// The client's end, and the server's.
    pub fn connection(&self) -> (TcpStream, TcpStream) {
        let client = self.dial().unwrap();
        let (server, _) = self.accept_within(PATIENTLY).expect("the connection arrives");
        (client, server)
    }

    pub fn remove(&self, program: &str) {
        let mut link = Link::open(guard::program_path(&self.paths.pins, program)).unwrap();
        link.detach().unwrap();
        link.unpin().unwrap();
    }

    /// As an uninstall does, after which nothing keeps the guard but the sockets themselves.
    pub fn uninstall(&self) {
        guard::load::seal(&self.paths).unwrap();
        let pins =
            fs::read_dir(guard::program_path(&self.paths.pins, "")).unwrap().map(|pin| pin.unwrap().path());
        pins.flat_map(Link::open).for_each(|link| drop(link.detach()));
        fs::remove_dir_all(self.paths.pins.join("v1")).unwrap();
        fs::remove_dir(&self.paths.cgroup).unwrap();
    }
}

impl Cgroups {
    /// Moves the calling thread to new namespaces.
    fn new() -> Self {
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).expect("these tests need root");
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>).unwrap();
        assert!(Command::new("ip").args(["link", "set", "lo", "up"]).status().unwrap().success());
        let bpffs = tempfile::tempdir().unwrap();
        mount(Some("bpf"), bpffs.path(), Some("bpf"), MsFlags::empty(), None::<&str>).unwrap();

        let cgroup = own_cgroup().join(format!("hostlane-guard-test-{}", std::process::id()));
        fs::create_dir_all(&cgroup).unwrap();
        Self { paths: GuardPaths { pins: bpffs.path().into(), cgroup }, bpffs, _turn: turn }
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        let _ = umount(self.bpffs.path());
        let _ = fs::remove_dir(&self.paths.cgroup);
    }
}

fn as_keeper<T>(paths: &GuardPaths, work: impl FnOnce() -> T) -> T {
    join(&paths.cgroup);
    let outcome = work();
    join(paths.cgroup.parent().unwrap());
    outcome
}

fn join(cgroup: &Path) {
    fs::write(cgroup.join("cgroup.procs"), "0").unwrap();
}

fn own_cgroup() -> PathBuf {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    let unified =
        mounts.lines().map(|line| line.split(' ').collect::<Vec<_>>()).find(|it| it[2] == "cgroup2");
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap();
    let path = membership.lines().find_map(|line| line.strip_prefix("0::/")).unwrap();
    Path::new(unified.expect("these tests need a cgroup2 mount")[1]).join(path)
}
