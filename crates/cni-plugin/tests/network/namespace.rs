//! A host of the test's own: a network namespace, and empty `/run` and `/var/lib`.

use std::fs::File;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::process::{self, Command};
use std::time::{Duration, Instant};
use std::{panic, thread};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};

pub const TIMEOUT: Duration = Duration::from_secs(20);

pub struct Namespace {
    network: File,
    mounts: File,
}

impl Namespace {
    pub fn new() -> Self {
        let namespace = on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).expect("these tests need root");
            let none = None::<&str>;
            mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).unwrap();
            for folder in ["/run", "/var/lib"] {
                mount(Some("tmpfs"), folder, Some("tmpfs"), MsFlags::empty(), Some("size=4m")).unwrap();
            }
            let open = |kind| File::open(format!("/proc/thread-self/ns/{kind}")).unwrap();
            Self { network: open("net"), mounts: open("mnt") }
        });
        namespace.sh("ip link set lo up; echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad");
        namespace
    }

    /// Names the network namespace, from anywhere.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.network.as_raw_fd())
    }

    /// Threads, processes and sockets that `work` makes stay inside.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_own_thread(|| {
            unshare(CloneFlags::CLONE_FS).unwrap();
            setns(&self.mounts, CloneFlags::CLONE_NEWNS).unwrap();
            setns(&self.network, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        })
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let output = self.enter(|| Command::new("sh").args(["-ec", script]).output().unwrap());
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    /// On every address of both families.
    pub fn listen(&self, port: u16) -> TcpListener {
        self.enter(|| TcpListener::bind(("::", port)).unwrap())
    }

    pub fn connect(&self, to: impl Into<SocketAddr>) -> io::Result<TcpStream> {
        let to = to.into();
        let stream = self.enter(|| TcpStream::connect_timeout(&to, TIMEOUT))?;
        stream.set_read_timeout(Some(TIMEOUT)).map(|()| stream)
    }
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !holds() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}
