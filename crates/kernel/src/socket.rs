//! Socket calls that rustix does not wrap.

use std::io;
use std::mem::size_of;
use std::os::fd::{AsFd, AsRawFd};

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const SO_NETNS_COOKIE: i32 = 71;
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
    _rates: [u32; 12],
    pub bytes_acked: u64,
    pub bytes_received: u64,
}

impl TcpInfo {
    pub fn of(socket: impl AsFd) -> io::Result<Self> {
        option(socket, libc::IPPROTO_TCP, libc::TCP_INFO)
    }

    pub(crate) fn from_prefix(bytes: &[u8]) -> Self {
        Self::read_from_prefix(bytes).map(|(info, _)| info).unwrap_or_default()
    }

    pub fn is_listening(&self) -> bool {
        self.state == STATE_LISTEN
    }
}

/// Names the network namespace that a socket belongs to, for as long as the machine runs.
pub fn netns_cookie(socket: impl AsFd) -> io::Result<u64> {
    option(socket, libc::SOL_SOCKET, SO_NETNS_COOKIE)
}

pub fn option<T: FromBytes + IntoBytes>(socket: impl AsFd, level: i32, name: i32) -> io::Result<T> {
    let mut value = <T as FromZeros>::new_zeroed();
    let mut length = size_of::<T>() as libc::socklen_t;
    let buffer = value.as_mut_bytes().as_mut_ptr().cast();
    // SAFETY: the kernel writes at most `length` bytes, and any bytes are a valid `T`.
    let result = unsafe { libc::getsockopt(socket.as_fd().as_raw_fd(), level, name, buffer, &mut length) };
    if result == 0 { Ok(value) } else { Err(io::Error::last_os_error()) }
}

pub fn set_option<T: IntoBytes + Immutable>(
    socket: impl AsFd,
    level: i32,
    name: i32,
    value: T,
) -> io::Result<()> {
    let (buffer, length) = (value.as_bytes().as_ptr().cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel reads at most `length` bytes.
    let result = unsafe { libc::setsockopt(socket.as_fd().as_raw_fd(), level, name, buffer, length) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
