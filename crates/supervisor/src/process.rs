//! The process behind a trapped call: its memory and its descriptors.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use hostlane_kernel::program::{self, Kind};
use hostlane_kernel::seccomp::{Call, Filter};
use rustix::fs::{Dir, readlinkat};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

/// Looking through a process's descriptors costs a microsecond or two each.
const MAX_DESCRIPTORS_SEARCHED: usize = 256;
const EPOLL: &str = "anon_inode:[eventpoll]";

pub struct Process {
    pub id: u32,
    parent: u32,
    /// Go's runtime always sets close-on-exec.
    pub is_go: bool,
    /// The shim has seen the call already.
    pub is_shimmed: bool,
    handle: OwnedFd,
    memory: File,
}

/// A socket's place in one of the process's epoll sets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registration {
    pub epoll: i32,
    pub events: u32,
    pub data: u64,
}

/// What else refers to a socket, beside one descriptor.
#[derive(Default)]
pub struct Uses {
    pub is_shared: bool,
    pub registrations: Vec<Registration>,
}

impl Process {
    pub fn behind(call: &Call, filter: &Filter) -> Option<Self> {
        let status = status(call.thread)?;
        let id: u32 = field(&status, "Tgid:")?.parse().ok()?;
        let is_go = Kind::of(id) == Some(Kind::Go);
        let process = Self {
            id,
            parent: field(&status, "PPid:")?.parse().ok()?,
            is_go,
            is_shimmed: !is_go && program::has_shim(id),
            handle: pidfd_open(Pid::from_raw(id.try_into().ok()?)?, PidfdFlags::empty()).ok()?,
            memory: File::options().read(true).write(true).open(format!("/proc/{id}/mem")).ok()?,
        };
        // Had the thread ended, its ID could have gone to any process on the node.
        filter.still_waits(call).then_some(process)
    }

    /// False after `exec` or exit, when the old memory reads as empty and not as unmapped.
    pub fn is_current(&self) -> bool {
        !matches!(self.memory.read_at(&mut [0], 0), Ok(0))
    }

    /// Readable once the process has ended.
    pub fn handle(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        self.memory.read_exact_at(bytes, address).ok()
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Option<()> {
        self.memory.write_all_at(bytes, address).ok()
    }

    pub fn copy_of(&self, descriptor: i32) -> Option<OwnedFd> {
        (descriptor >= 0).then(|| pidfd_getfd(&self.handle, descriptor, PidfdGetfdFlags::empty()).ok())?
    }

    pub fn closes_on_exec(&self, descriptor: i32) -> Option<bool> {
        let flags = || i32::from_str_radix(field(&self.describe(descriptor)?, "flags:")?, 8).ok();
        Some(self.is_go || flags()? & libc::O_CLOEXEC != 0)
    }

    /// Unlike a copy, the question does not keep the socket open for a moment.
    pub fn holds(&self, descriptor: i32, inode: u64) -> bool {
        holds(self.id, descriptor, inode)
    }

    pub fn registrations_of(&self, inode: u64) -> Option<Vec<Registration>> {
        let sets = self.descriptors()?.take(MAX_DESCRIPTORS_SEARCHED).filter(|(_, target)| target == EPOLL);
        Some(sets.map(|(epoll, _)| self.registrations_in(epoll, inode)).collect::<Option<Vec<_>>>()?.concat())
    }

    /// Where no guard can count a socket's holders, this looks for them: in the process, on their way through
    /// its Unix sockets, and under the same number in its parent and the thread's children.
    /// `None` if the process has too many descriptors.
    pub fn uses_of(&self, thread: u32, descriptor: i32, inode: u64) -> Option<Uses> {
        let all = Vec::from_iter(self.descriptors()?.take(MAX_DESCRIPTORS_SEARCHED + 1));
        if all.len() > MAX_DESCRIPTORS_SEARCHED {
            return None;
        }
        let children =
            fs::read_to_string(format!("/proc/{}/task/{thread}/children", self.id)).unwrap_or_default();
        let mut relatives = children
            .split_whitespace()
            .flat_map(str::parse)
            .take(MAX_DESCRIPTORS_SEARCHED)
            .chain([self.parent]);
        let mut uses =
            Uses { is_shared: relatives.any(|id| holds(id, descriptor, inode)), registrations: Vec::new() };
        let own = format!("socket:[{inode}]");
        for (other, target) in all.into_iter().filter(|(other, _)| *other != descriptor) {
            if target == EPOLL {
                uses.registrations.extend(self.registrations_in(other, inode).unwrap_or_default());
            } else if target.starts_with("socket:") {
                let carries = |lines: String| field(&lines, "scm_fds:").is_some_and(|count| count != "0");
                uses.is_shared |= target == own || self.describe(other).is_some_and(carries);
            }
        }
        Some(uses)
    }

    /// Each with what it leads to.
    fn descriptors(&self) -> Option<impl Iterator<Item = (i32, String)> + use<>> {
        let mut folder = Dir::new(File::open(format!("/proc/{}/fd", self.id)).ok()?).ok()?;
        Some(std::iter::from_fn(move || {
            loop {
                let entry = folder.read()?.ok()?;
                if let Ok(number) = entry.file_name().to_str().ok()?.parse()
                    && let Ok(target) = readlinkat(folder.fd().ok()?, entry.file_name(), Vec::new())
                {
                    return Some((number, target.to_string_lossy().into_owned()));
                }
            }
        }))
    }

    fn registrations_in(&self, epoll: i32, inode: u64) -> Option<Vec<Registration>> {
        Some(self.describe(epoll)?.lines().filter_map(|line| registration(epoll, line, inode)).collect())
    }

    fn describe(&self, descriptor: i32) -> Option<String> {
        fs::read_to_string(format!("/proc/{}/fdinfo/{descriptor}", self.id)).ok()
    }
}

fn holds(process: u32, descriptor: i32, inode: u64) -> bool {
    fs::read_link(format!("/proc/{process}/fd/{descriptor}"))
        .is_ok_and(|target| target.as_os_str() == &*format!("socket:[{inode}]"))
}

pub fn inode(socket: &OwnedFd) -> Option<u64> {
    Some(rustix::fs::fstat(socket).ok()?.st_ino)
}

/// Whether a signal waits that would interrupt the thread. True also if the thread has ended.
pub fn is_signalled(thread: u32) -> bool {
    let Some(status) = status(thread) else { return true };
    let set = |name| field(&status, name).and_then(|set| u64::from_str_radix(set, 16).ok()).unwrap_or(0);
    // A stop that another thread has taken shows only in this: the thread now waits for nothing but a kill.
    let was_woken = field(&status, "State:").is_some_and(|state| state.starts_with('D'));
    was_woken || (set("SigPnd:") | set("ShdPnd:")) & !set("SigBlk:") != 0
}

/// The thread's name is in it, and need not be text.
fn status(thread: u32) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(format!("/proc/{thread}/status")).ok()?).into_owned())
}

fn field<'a>(lines: &'a str, name: &str) -> Option<&'a str> {
    lines.lines().find_map(|line| line.strip_prefix(name)).map(str::trim)
}

fn registration(epoll: i32, line: &str, inode: u64) -> Option<Registration> {
    let number = |name| u64::from_str_radix(line.split_once(name)?.1.split_whitespace().next()?, 16).ok();
    let registration = Registration { epoll, events: number(" events:")? as u32, data: number(" data:")? };
    (number(" ino:")? == inode).then_some(registration)
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;
    use std::os::unix::net::UnixDatagram;

    use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

    use super::*;

    #[test]
    fn the_kernels_account_of_an_epoll_set_is_understood() {
        let (socket, set) =
            (UnixDatagram::unbound().unwrap(), Epoll::new(EpollCreateFlags::empty()).unwrap());
        set.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, u64::MAX - 1)).unwrap();
        let (epoll, inode) = (set.0.as_raw_fd(), rustix::fs::fstat(&socket).unwrap().st_ino);
        let lines = fs::read_to_string(format!("/proc/self/fdinfo/{epoll}")).unwrap();
        let find = |inode| lines.lines().find_map(|line| registration(epoll, line, inode));
        let events = (libc::EPOLLIN | libc::EPOLLET | libc::EPOLLERR | libc::EPOLLHUP) as u32;
        assert_eq!(find(inode), Some(Registration { epoll, events, data: u64::MAX - 1 }));
        assert_eq!(find(inode + 1), None);
    }
}
