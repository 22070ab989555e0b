//! The queue pairs of another process, on a Soft-RoCE device. The layouts are those of `<rdma/ib_user_verbs.h>`.

use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::{fs, io};

use nix::errno::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;
const DRIVER_RXE: u32 = 14;
const METHOD_INVOKE_WRITE: u16 = 0;
const METHOD_INFO_HANDLES: u16 = 1;
const OBJECT_QP: u64 = 4;
const COMMAND_QUERY_QP: u64 = 25;
const COMMAND_MODIFY_QP: u64 = 26;
const MASK_STATE: u32 = 1;
const MASK_ADDRESS_VECTOR: u32 = 1 << 7;
const STATE_READY_TO_RECEIVE: u8 = 2;
const STATE_ERROR: u8 = 6;
/// As many as one call can list.
const MAX_HANDLES: usize = u16::MAX as usize / size_of::<u32>();
const DESCRIPTORS_SEARCHED: usize = 16384;

/// A copy of a descriptor that a program got from `ibv_open_device`.
pub struct Context(OwnedFd);

pub struct QueuePair {
    handle: u32,
    pub peer: IpAddr,
    pub has_failed: bool,
}

impl Context {
    /// Those that a process has of the character device with this number.
    pub fn all_of(pid: u32, device: u64) -> io::Result<Vec<Self>> {
        let process = pidfd_open(Pid::from_raw(pid as i32).ok_or(Errno::ESRCH)?, PidfdFlags::empty())?;
        let entries = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten().take(DESCRIPTORS_SEARCHED);
        let copies = entries.filter_map(|entry| {
            // Only the link is read: a look at any other file could wait for a file system of the pod's.
            fs::read_link(entry.path()).ok().filter(|target| target.starts_with("/dev/infiniband"))?;
            let number = entry.file_name().to_str()?.parse().ok()?;
            let copy = fs::File::from(pidfd_getfd(&process, number, PidfdGetfdFlags::empty()).ok()?);
            let file = copy.metadata().ok()?;
            (file.file_type().is_char_device() && file.rdev() == device).then(|| Self(copy.into()))
        });
        Ok(copies.collect())
    }

    /// Those that have been connected to a peer.
    pub fn queue_pairs(&self) -> io::Result<Vec<QueuePair>> {
        let (mut count, mut handles) = (0_u32, vec![0_u32; MAX_HANDLES]);
        self.call(
            METHOD_INFO_HANDLES,
            [Value(OBJECT_QP), Out(count.as_mut_bytes()), Out(handles.as_mut_bytes())],
        )?;
        let connected = handles.into_iter().take(count as usize).filter_map(|handle| {
            let query = Query { response: 0, handle, mask: MASK_STATE | MASK_ADDRESS_VECTOR };
            let mut found = Found::new_zeroed();
            let arguments = [In(query.as_bytes()), Out(found.as_mut_bytes()), Value(COMMAND_QUERY_QP)];
            self.call(METHOD_INVOKE_WRITE, arguments).ok()?;
            let peer = Ipv6Addr::from(found.peer).to_canonical();
            (found.state >= STATE_READY_TO_RECEIVE && !peer.is_unspecified()).then_some(QueuePair {
                handle,
                peer,
                has_failed: found.state == STATE_ERROR,
            })
        });
        Ok(connected.collect())
    }

    /// Its work, now and later, completes with a flush error.
    pub fn fail(&self, pair: &QueuePair) -> io::Result<()> {
        let change =
            Change { handle: pair.handle, mask: MASK_STATE, state: STATE_ERROR, ..Change::new_zeroed() };
        self.call(METHOD_INVOKE_WRITE, [In(change.as_bytes()), Out(&mut []), Value(COMMAND_MODIFY_QP)])
    }

    /// Calls a method of the device. An argument's ID is its position.
    fn call(&self, method: u16, arguments: [Argument<'_>; 3]) -> io::Result<()> {
        let mut call = Call {
            length: size_of::<Call>() as u16,
            method,
            count: 3,
            driver: DRIVER_RXE,
            ..Call::new_zeroed()
        };
        for ((id, argument), attribute) in (0..).zip(arguments).zip(&mut call.attributes) {
            let (length, data) = match argument {
                Value(value) => (size_of::<u64>(), value),
                In(bytes) => (bytes.len(), bytes.as_ptr() as u64),
                Out(bytes) => (bytes.len(), bytes.as_mut_ptr() as u64),
            };
            *attribute = Attribute { id, length: length as u16, flags: 0, data };
        }
        // SAFETY: each pointer is to a buffer of the stated length, which is borrowed for this whole function.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), RDMA_VERBS_IOCTL as _, &raw mut call) })?;
        Ok(())
    }
}

use Argument::{In, Out, Value};
enum Argument<'a> {
    Value(u64),
    In(&'a [u8]),
    Out(&'a mut [u8]),
}

#[derive(FromZeros)]
#[repr(C)]
struct Call {
    length: u16,
    object: u16,
    method: u16,
    count: u16,
    _reserved: u64,
    driver: u32,
    _more_reserved: u32,
    attributes: [Attribute; 3],
}

#[derive(FromZeros)]
#[repr(C)]
struct Attribute {
    id: u16,
    length: u16,
    flags: u32,
    data: u64,
}

/// `ib_uverbs_query_qp`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Query {
    response: u64,
    handle: u32,
    mask: u32,
}

/// `ib_uverbs_query_qp_resp`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Found {
    peer: [u8; 16],
    _before: [u8; 92],
    state: u8,
    _after: [u8; 19],
}

/// `ib_uverbs_modify_qp`.
#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct Change {
    _destinations: [u8; 64],
    handle: u32,
    mask: u32,
    _before: [u8; 24],
    state: u8,
    _after: [u8; 15],
}
