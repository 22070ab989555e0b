//! Socket calls that rustix does not wrap.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use hostlane_wire::options::Socket;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const STATE_CLOSE: u8 = 7;
const STATE_LISTEN: u8 = 10;

/// The leading fields of the kernel's `tcp_info`, which only ever grows.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
#[repr(C)]
pub struct TcpInfo {
    state: u8,
    _options: [u8; 7],
    _timers: [u32; 4],
    /// Of a listener: connections that wait to be accepted.
    pub queued: u32,
    /// Of a listener: how many may.
    pub backlog: u32,
    _congestion: [u32; 9],
    pub round_trip_micros: u32,
    _windows: [u32; 7],
    pub retransmissions: u32,
    _rates: [u32; 4],
    pub bytes_acked: u64,
    pub bytes_received: u64,
    pub segments_sent: u32,
    pub segments_received: u32,
}

impl TcpInfo {
    pub fn of(socket: impl AsFd) -> io::Result<Self> {
        option(socket, libc::IPPROTO_TCP, libc::TCP_INFO)
    }

    pub(crate) fn from_prefix(bytes: &[u8]) -> Self {
        Self::read_from_prefix(bytes).map(|(info, _)| info).unwrap_or_default()
    }

    pub fn is_closed(&self) -> bool {
        self.state == STATE_CLOSE
    }

    pub fn is_listening(&self) -> bool {
        self.state == STATE_LISTEN
    }
}

pub fn option<T: FromBytes + IntoBytes>(socket: impl AsFd, level: i32, name: i32) -> io::Result<T> {
    let mut value = <T as FromZeros>::new_zeroed();
    read_option(socket.as_fd(), level, name, value.as_mut_bytes()).map(|_| value)
}

pub fn set_option<T: IntoBytes + Immutable>(
    socket: impl AsFd,
    level: i32,
    name: i32,
    value: T,
) -> io::Result<()> {
    write_option(socket.as_fd(), level, name, value.as_bytes())
}

/// Has a classic BPF program choose the packets that the socket receives.
pub fn attach_filter(socket: impl AsFd, program: &[libc::sock_filter]) -> io::Result<()> {
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
    let (value, length) = ((&raw const program).cast(), size_of_val(&program) as libc::socklen_t);
    let (level, name) = (libc::SOL_SOCKET, libc::SO_ATTACH_FILTER);
    // SAFETY: the kernel only reads the instructions, which outlive the call.
    let result = unsafe { libc::setsockopt(socket.as_fd().as_raw_fd(), level, name, value, length) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Whether the socket raises signals, by `O_ASYNC` or for urgent data.
pub fn has_owner(socket: impl AsFd) -> bool {
    // SAFETY: the command takes no argument.
    unsafe { libc::fcntl(socket.as_fd().as_raw_fd(), libc::F_GETOWN) != 0 }
}

/// Adds `socket` to another process's epoll set, which knows its members by their descriptors there.
pub fn watch_as(
    number: i32,
    socket: BorrowedFd<'_>,
    set: BorrowedFd<'_>,
    events: u32,
    data: u64,
) -> io::Result<()> {
    crate::netns::on_own_thread(|| {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_FILES)?;
        let set = rustix::io::fcntl_dupfd_cloexec(set, number + 1)?;
        let mut event = libc::epoll_event { events, u64: data };
        // SAFETY: the table of descriptors is this thread's own, and it ends here.
        nix::Error::result(unsafe {
            libc::dup2(socket.as_raw_fd(), number);
            let result = libc::epoll_ctl(set.as_raw_fd(), libc::EPOLL_CTL_ADD, number, &raw mut event);
            // A thread's table outlives `join` for a moment, and holds a copy of every socket.
            libc::syscall(libc::SYS_close_range, 0, set.as_raw_fd() - 1, 0);
            libc::syscall(libc::SYS_close_range, set.as_raw_fd() + 1, u32::MAX, 0);
            result
        })?;
        Ok(())
    })
}

/// A socket as [`hostlane_wire::options`] takes it.
#[derive(Clone, Copy)]
pub struct Borrowed<'a>(pub BorrowedFd<'a>);

impl Socket for Borrowed<'_> {
    fn option(self, level: i32, name: i32, value: &mut [u8]) -> Option<usize> {
        read_option(self.0, level, name, value).ok()
    }

    fn set_option(self, level: i32, name: i32, value: &[u8]) -> Option<()> {
        write_option(self.0, level, name, value).ok()
    }
}

pub(crate) fn read_option(
    socket: BorrowedFd<'_>,
    level: i32,
    name: i32,
    value: &mut [u8],
) -> io::Result<usize> {
    let (buffer, mut length) = (value.as_mut_ptr().cast(), value.len() as libc::socklen_t);
    // SAFETY: the kernel writes at most `length` bytes.
    let result = unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, buffer, &mut length) };
    if result == 0 { Ok(length as usize) } else { Err(io::Error::last_os_error()) }
}

fn write_option(socket: BorrowedFd<'_>, level: i32, name: i32, value: &[u8]) -> io::Result<()> {
    let (buffer, length) = (value.as_ptr().cast(), value.len() as libc::socklen_t);
    // SAFETY: the kernel reads at most `length` bytes.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, buffer, length) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
