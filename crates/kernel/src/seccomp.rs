//! The seccomp filter that traps `connect`, `listen` and `accept`, and the descriptor on which they are answered.

use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, io, ptr};

use libc::{seccomp_data, seccomp_notif, sock_filter};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

#[cfg(target_arch = "x86_64")]
const NATIVE_ARCHITECTURE: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const NATIVE_ARCHITECTURE: u32 = 0xc000_00b7;

const WAKE_ON_THE_SAME_CORE: u64 = 1;
const ID: usize = offset_of!(seccomp_notif, id) / 8;
const THREAD: usize = offset_of!(seccomp_notif, pid) / 8;
const NUMBER: usize = offset_of!(seccomp_notif, data.nr) / 8;
const ARGUMENTS: usize = offset_of!(seccomp_notif, data.args) / 8;
pub const CALL_WORDS: usize = size_of::<seccomp_notif>() / 8;

/// A system call whose thread waits for an answer.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub id: u64,
    pub thread: u32,
    pub number: i64,
    pub arguments: [u64; 4],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The kernel makes the call, on whatever the descriptor and the memory hold by then.
    Continue,
    Return(i32),
    Fail(Errno),
}

/// When the last copy closes, every trapped call fails with `ENOSYS` for good.
pub struct Filter(OwnedFd);

impl Filter {
    /// Adds the filter to the calling thread alone, and to whatever it runs or starts from now on.
    pub fn install() -> io::Result<Self> {
        rustix::thread::set_no_new_privs(true)?;
        let instructions = instructions();
        let program =
            libc::sock_fprog { len: instructions.len() as u16, filter: instructions.as_ptr().cast_mut() };
        // Once a call is received, a signal no longer takes it back, so none is left half done.
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
            | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
            | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        // SAFETY: the program outlives the call.
        match unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
        } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: the descriptor is new.
            descriptor => Ok(Self(unsafe { OwnedFd::from_raw_fd(descriptor as i32) })),
        }
    }

    /// Refuses a descriptor of any other kind.
    pub fn adopt(descriptor: OwnedFd) -> io::Result<Self> {
        let kind = fs::read_link(format!("/proc/self/fd/{}", descriptor.as_raw_fd()))?;
        if kind.as_os_str() != "anon_inode:seccomp notify" {
            return Err(io::Error::other("the descriptor is not a seccomp filter's"));
        }
        let (raw, request) = (descriptor.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS);
        // SAFETY: the argument is no pointer. Before Linux 6.6 this fails, and calls take longer.
        unsafe { libc::ioctl(raw, request, WAKE_ON_THE_SAME_CORE) };
        Ok(Self(descriptor))
    }

    /// Whether no process is left under it.
    pub fn has_ended(&self) -> bool {
        let mut entry = [PollFd::new(&self.0, PollFlags::empty())];
        poll(&mut entry, Some(&Timespec::default())).is_ok() && entry[0].revents().contains(PollFlags::HUP)
    }

    /// Blocks unless the filter is readable. The kernel writes the call's ID to the first word of `room`
    /// as it takes the call, so shared memory records it even if this process is killed just then.
    pub fn receive(&self, room: &[AtomicU64; CALL_WORDS]) -> Result<Call, Errno> {
        room.iter().for_each(|word| word.store(0, Relaxed));
        // SAFETY: `room` is as large as what the kernel writes, and may be written through a shared reference.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_RECV, room) }?;
        let word = |index: usize| room[index].load(Relaxed);
        Ok(Call {
            id: word(ID),
            thread: word(THREAD) as u32,
            number: (word(NUMBER) as i32).into(),
            arguments: std::array::from_fn(|index| word(ARGUMENTS + index)),
        })
    }

    /// While it does, its thread's ID names that thread.
    pub fn still_waits(&self, call: &Call) -> bool {
        // SAFETY: the request reads an ID.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &call.id) }.is_ok()
    }

    pub fn answer(&self, id: u64, verdict: Verdict) {
        self.try_answer(id, verdict);
    }

    /// Whether the call still waited.
    pub fn try_answer(&self, id: u64, verdict: Verdict) -> bool {
        let mut response = libc::seccomp_notif_resp { id, val: 0, error: 0, flags: 0 };
        match verdict {
            Verdict::Continue => response.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
            Verdict::Return(value) => response.val = value.into(),
            Verdict::Fail(errno) => response.error = -errno.raw_os_error(),
        }
        // SAFETY: the request reads a response.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_SEND, &response) }.is_ok()
    }

    /// Gives the caller a new descriptor for `socket`, and returns its number.
    pub fn give(&self, call: &Call, socket: BorrowedFd<'_>, close_on_exec: bool) -> Result<i32, Errno> {
        self.add(call, socket, 0, 0, close_on_exec)
    }

    /// Answers the call with a new descriptor for `socket`.
    pub fn answer_with(&self, call: &Call, socket: BorrowedFd<'_>, close_on_exec: bool) -> Result<(), Errno> {
        self.add(call, socket, libc::SECCOMP_ADDFD_FLAG_SEND, 0, close_on_exec).map(drop)
    }

    /// Puts `socket` under the descriptor that is the call's first argument.
    pub fn swap(&self, call: &Call, socket: BorrowedFd<'_>, close_on_exec: bool) -> Result<(), Errno> {
        self.add(call, socket, libc::SECCOMP_ADDFD_FLAG_SETFD, call.arguments[0] as u32, close_on_exec)
            .map(drop)
    }

    fn add(
        &self,
        call: &Call,
        socket: BorrowedFd<'_>,
        how: u64,
        number: u32,
        close_on_exec: bool,
    ) -> Result<i32, Errno> {
        let addition = libc::seccomp_notif_addfd {
            id: call.id,
            flags: how as u32,
            srcfd: socket.as_raw_fd() as u32,
            newfd: number,
            newfd_flags: if close_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        // SAFETY: the request reads an addition.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &addition) }
    }

    /// # Safety
    /// The argument is what the request expects.
    unsafe fn control<T>(&self, request: libc::Ioctl, argument: &T) -> Result<i32, Errno> {
        // SAFETY: promised by the caller.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), request, ptr::from_ref(argument)) } {
            -1 => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
            value => Ok(value),
        }
    }
}

impl AsFd for Filter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Any other filter's refusal outranks both of this one's results, so it allows nothing new.
fn instructions() -> [sock_filter; 15] {
    let statement = |code: u32, k: u32| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let load = |offset: usize| statement(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32);
    let finish = |action: u32| statement(libc::BPF_RET | libc::BPF_K, action);
    let skip = |value: i64, if_equal: u8, otherwise: u8| sock_filter {
        jt: if_equal,
        jf: otherwise,
        ..statement(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, value as u32)
    };
    [
        load(offset_of!(seccomp_data, arch)),
        skip(NATIVE_ARCHITECTURE.into(), 0, 11),
        load(offset_of!(seccomp_data, args) + 5 * size_of::<u64>()),
        skip(hostlane_wire::UNTRAPPED.into(), 9, 0),
        load(offset_of!(seccomp_data, nr)),
        skip(libc::SYS_connect, 8, 0),
        skip(libc::SYS_listen, 7, 0),
        skip(libc::SYS_accept4, 6, 0),
        skip(libc::SYS_accept, 5, 0),
        // The guard cannot watch an MPTCP listener. Go asks for one by default, and falls back to TCP.
        skip(libc::SYS_socket, 0, 3),
        load(offset_of!(seccomp_data, args) + 2 * size_of::<u64>()),
        skip(libc::IPPROTO_MPTCP.into(), 0, 1),
        finish(libc::SECCOMP_RET_ERRNO | libc::EPROTONOSUPPORT as u32),
        finish(libc::SECCOMP_RET_ALLOW),
        finish(libc::SECCOMP_RET_USER_NOTIF),
    ]
}
