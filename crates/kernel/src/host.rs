//! The node's own mounts and cgroups, as a container that shares its PID namespace reaches them.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::statfs::{BPF_FS_MAGIC, NSFS_MAGIC, statfs};

use crate::netns::{self, on_own_thread};

/// The node's file system.
pub const ROOT: &str = "/proc/1/root";
const BPFFS: &str = "/sys/fs/bpf";
/// The keeper's cgroup, at the top of every hierarchy.
const CGROUP: &str = "hostlane";

/// Where the lane's network namespace is mounted, so that it outlives every process.
const LANE_NETNS: &str = "/run/hostlane/lane.netns";

/// Where the guard lives on a node.
#[derive(Clone, Debug)]
pub struct GuardPaths {
    pub pins: PathBuf,
    /// The keeper's cgroup in the unified hierarchy.
    pub cgroup: PathBuf,
}

impl GuardPaths {
    /// Mounts bpffs and makes the keeper's cgroups, where they are missing.
    pub fn prepare() -> io::Result<Self> {
        let bpffs = on_node(BPFFS);
        if statfs(&bpffs)?.filesystem_type() != BPF_FS_MAGIC {
            on_own_thread(|| {
                enter_mounts()?;
                Ok(mount(Some("bpf"), BPFFS, Some("bpf"), MsFlags::empty(), None::<&str>)?)
            })?;
        }
        hierarchies()?.iter().try_for_each(|hierarchy| make_cgroup(&hierarchy.root))?;
        Ok(Self { pins: pins(), cgroup: unified_cgroups()?.join(CGROUP) })
    }

    /// Unpins the guard, which detaches it, and removes the cgroups. They must be empty.
    pub fn remove() -> io::Result<()> {
        let mut outcomes = vec![fs::remove_dir_all(pins())];
        outcomes.extend(hierarchies()?.iter().map(|hierarchy| fs::remove_dir(hierarchy.root.join(CGROUP))));
        let failure =
            outcomes.into_iter().filter_map(Result::err).find(|e| e.kind() != io::ErrorKind::NotFound);
        failure.map_or(Ok(()), Err)
    }
}

/// The lane's network namespace, unless the node has had none since it booted.
pub fn lane_netns() -> io::Result<Option<File>> {
    match statfs(&on_node(LANE_NETNS)) {
        Ok(found) if found.filesystem_type() == NSFS_MAGIC => File::open(on_node(LANE_NETNS)).map(Some),
        Ok(_) | Err(nix::Error::ENOENT) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Returns the lane's namespace. If there is none, `known` or else a new one becomes it.
pub fn pin_lane_netns(known: Option<&File>) -> io::Result<File> {
    if let Some(pinned) = lane_netns()? {
        return Ok(pinned);
    }
    on_own_thread(|| {
        known.map_or_else(|| Ok(unshare(CloneFlags::CLONE_NEWNET)?), netns::enter)?;
        let namespace = File::open(netns::OWN)?;
        enter_mounts()?;
        File::create(LANE_NETNS)?;
        let source = format!("/proc/thread-self/fd/{}", namespace.as_raw_fd());
        mount(Some(&*source), LANE_NETNS, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
        Ok(namespace)
    })
}

/// The namespace then lasts as long as some socket of it does.
pub fn unpin_lane_netns() -> io::Result<()> {
    let unmount = || enter_mounts().and_then(|()| Ok(umount2(LANE_NETNS, MntFlags::MNT_DETACH)?));
    lane_netns()?.map_or(Ok(()), |_| on_own_thread(unmount))
}

/// Moves a single-threaded process out of its container and into the keeper's cgroups, so that neither
/// its life nor its sockets' memory belongs to a pod; and into the lane's namespace.
pub fn leave_container() -> io::Result<()> {
    netns::enter(netns::open(&on_node(LANE_NETNS))?)?;
    setns(File::open("/proc/1/ns/cgroup")?, CloneFlags::CLONE_NEWCGROUP)?;
    enter_mounts()?;
    hierarchies()?
        .iter()
        .try_for_each(|hierarchy| fs::write(hierarchy.root.join(CGROUP).join("cgroup.procs"), "0"))
}

/// Moves a process that has left its container to where the node's first process is, or else to a hierarchy's root.
pub fn leave_guarded_cgroup() -> io::Result<()> {
    let memberships = fs::read_to_string("/proc/1/cgroup")?;
    // A unified root that has controllers takes no process, unless it is the machine's own.
    let first = memberships.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    hierarchies()?.iter().try_for_each(|Hierarchy { root, unified }| {
        fs::write(root.join(if *unified { first } else { "" }).join("cgroup.procs"), "0")
    })
}

/// The processes in the keeper's cgroup: the keeper, and any predecessor that still relays.
pub fn keepers() -> io::Result<Vec<i32>> {
    let members =
        unified_root()?.and_then(|root| fs::read_to_string(root.join(CGROUP).join("cgroup.procs")).ok());
    Ok(members
        .unwrap_or_default()
        .lines()
        .filter_map(|pid| pid.parse().ok())
        .filter(|pid| *pid > 1)
        .collect())
}

pub fn unified_cgroups() -> io::Result<PathBuf> {
    unified_root()?.ok_or_else(|| io::Error::other("the node has no cgroup2 mount"))
}

fn unified_root() -> io::Result<Option<PathBuf>> {
    Ok(hierarchies()?.into_iter().find(|hierarchy| hierarchy.unified).map(|it| it.root))
}

pub fn pins() -> PathBuf {
    on_node(BPFFS).join("hostlane")
}

/// An absolute path of the node's. Its /var/run is an absolute link, which would lead back into the container.
pub fn on_node(path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    match path.strip_prefix("/var/run") {
        Ok(rest) => Path::new(ROOT).join("run").join(rest),
        Err(_) => Path::new(ROOT).join(path.strip_prefix("/").unwrap_or(path)),
    }
}

fn enter_mounts() -> io::Result<()> {
    unshare(CloneFlags::CLONE_FS)?;
    Ok(setns(File::open("/proc/1/ns/mnt")?, CloneFlags::CLONE_NEWNS)?)
}

#[derive(Debug, PartialEq)]
struct Hierarchy {
    root: PathBuf,
    unified: bool,
}

fn hierarchies() -> io::Result<Vec<Hierarchy>> {
    Ok(parse_hierarchies(&fs::read_to_string("/proc/1/mounts")?))
}

fn parse_hierarchies(mounts: &str) -> Vec<Hierarchy> {
    let hierarchy = |line: &str| {
        let mut fields = line.split(' ').skip(1);
        let (point, kind) = (fields.next()?, fields.next()?);
        // Deeper mounts show parts of a hierarchy, such as a container's.
        let depth = Path::new(point).strip_prefix("/sys/fs/cgroup").ok()?.components().count();
        (depth <= 1 && matches!(kind, "cgroup" | "cgroup2"))
            .then(|| Hierarchy { root: on_node(point), unified: kind == "cgroup2" })
    };
    mounts.lines().filter_map(hierarchy).collect()
}

fn make_cgroup(root: &Path) -> io::Result<()> {
    let cgroup = root.join(CGROUP);
    fs::create_dir_all(&cgroup)?;
    // A v1 cpuset admits no process until it has both.
    for file in ["cpuset.cpus", "cpuset.mems"] {
        if let (Ok(inherited), true) = (fs::read(root.join(file)), cgroup.join(file).exists()) {
            fs::write(cgroup.join(file), inherited)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_hierarchies_are_found() {
        let mounts = "tmpfs /sys/fs/cgroup tmpfs rw 0 0\n\
                      cgroup /sys/fs/cgroup/memory cgroup rw,memory 0 0\n\
                      cgroup2 /sys/fs/cgroup/unified cgroup2 rw 0 0\n\
                      cgroup /sys/fs/cgroup/memory/docker/1 cgroup rw,memory 0 0\n\
                      none /run/other cgroup2 rw 0 0\n\
                      torn";
        let expected = [("/sys/fs/cgroup/memory", false), ("/sys/fs/cgroup/unified", true)];
        assert_eq!(
            parse_hierarchies(mounts),
            expected.map(|(at, unified)| Hierarchy { root: on_node(at), unified })
        );
    }
}
