//! Working in another network namespace.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::{panic, thread};

use hostlane_wire::options::Socket;
use nix::sched::{CloneFlags, setns, unshare};

use crate::host;
use crate::socket::Borrowed;

pub(crate) const OWN: &str = "/proc/thread-self/ns/net";

/// Runs `work` inside the namespace at `path`. Sockets that it opens stay there.
pub fn run_in<T>(path: &Path, work: impl FnOnce() -> T) -> io::Result<T> {
    within(open(path)?, work)
}

/// As [`run_in`]. The calling thread goes there and back, which costs far less than a thread.
pub fn within<T>(namespace: impl AsFd, work: impl FnOnce() -> T) -> io::Result<T> {
    struct Home(File);
    impl Drop for Home {
        fn drop(&mut self) {
            enter(&self.0).expect("a thread that left its namespace can go back");
        }
    }
    let home = File::open(OWN)?;
    enter(namespace)?;
    let _home = Home(home);
    Ok(work())
}

pub fn open(path: &Path) -> io::Result<File> {
    File::open(on_node(path)).map_err(|error| {
        io::Error::new(error.kind(), format!("network namespace {}: {error}", path.display()))
    })
}

/// An empty namespace, which lasts as long as the file.
pub fn create() -> io::Result<File> {
    on_own_thread(|| {
        unshare(CloneFlags::CLONE_NEWNET)?;
        File::open(OWN)
    })
}

/// The processes in the namespaces at these paths, each with its namespace's key.
pub fn processes<'a, K: Copy>(namespaces: impl Iterator<Item = (K, &'a Path)>) -> Vec<(K, u32)> {
    let by_inode = namespaces.filter_map(|(key, path)| Some((open(path).ok()?.metadata().ok()?.ino(), key)));
    let keys = HashMap::<_, _>::from_iter(by_inode);
    let found = fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        Some((*keys.get(&fs::metadata(entry.path().join("ns/net")).ok()?.ino())?, pid))
    });
    found.collect()
}

/// Names the calling thread's namespace, as `SO_NETNS_COOKIE` does for each of its sockets.
pub fn cookie() -> io::Result<u64> {
    let cookie = Borrowed(UnixDatagram::unbound()?.as_fd()).netns_cookie();
    cookie.ok_or_else(|| io::Error::other("the kernel names no namespace"))
}

/// Moves the calling thread.
pub fn enter(namespace: impl AsFd) -> io::Result<()> {
    Ok(setns(namespace, CloneFlags::CLONE_NEWNET)?)
}

/// Moves a single-threaded process into the user namespace that owns this one. Its network stays as it is.
pub fn join_owner(namespace: impl AsFd) -> io::Result<()> {
    const NS_GET_USERNS: u32 = 0xb701;
    // SAFETY: the request takes no argument.
    let owner =
        nix::Error::result(unsafe { libc::ioctl(namespace.as_fd().as_raw_fd(), NS_GET_USERNS as _) })?;
    // SAFETY: the descriptor is new.
    Ok(setns(unsafe { OwnedFd::from_raw_fd(owner) }, CloneFlags::CLONE_NEWUSER)?)
}

pub fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    thread::scope(|scope| {
        thread::Builder::new()
            .spawn_scoped(scope, work)?
            .join()
            .unwrap_or_else(|cause| panic::resume_unwind(cause))
    })
}

/// Runtimes keep namespaces in several places.
fn on_node(path: &Path) -> PathBuf {
    if path.starts_with("/proc") || path.is_relative() { path.into() } else { host::on_node(path) }
}
