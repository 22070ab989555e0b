//! Working in another network namespace.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::{panic, thread};

use nix::sched::{CloneFlags, setns};

/// Runs `work` on a thread of its own inside the namespace at `path`. Sockets that it opens stay there.
pub fn run_in<T: Send>(path: &Path, work: impl FnOnce() -> T + Send) -> io::Result<T> {
    let namespace = open(path)?;
    on_own_thread(|| enter(&namespace).map(|()| work()))
}

pub fn open(path: &Path) -> io::Result<File> {
    File::open(without_var(path)).map_err(|error| {
        io::Error::new(error.kind(), format!("network namespace {}: {error}", path.display()))
    })
}

/// Moves the calling thread.
pub fn enter(namespace: impl AsFd) -> io::Result<()> {
    Ok(setns(namespace, CloneFlags::CLONE_NEWNET)?)
}

pub(crate) fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    thread::scope(|scope| {
        thread::Builder::new()
            .spawn_scoped(scope, work)?
            .join()
            .unwrap_or_else(|cause| panic::resume_unwind(cause))
    })
}

/// Runtimes name namespaces under /var/run, a link that the router's image need not have.
fn without_var(path: &Path) -> PathBuf {
    path.strip_prefix("/var/run").map_or_else(|_| path.into(), |rest| Path::new("/run").join(rest))
}
