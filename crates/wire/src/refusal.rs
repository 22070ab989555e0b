//! How the guard refuses a `connect`: with an errno that no system call returns by itself.

use core::ffi::c_int;

use crate::address::Endpoint;
use crate::options::Socket;

const NO_GRANT: i32 = 300;
const STEER_BASE: i32 = 310;

/// A SYN to a ClusterIP with this TTL, plus a backend's index, is sent to that backend.
pub const STEER_TTL_BASE: u8 = 130;
const STEER_SLOTS: i32 = 120;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// Ask the router.
    NoGrant,
    /// The guard picked a Service backend that only the overlay reaches. Connect there with this TTL,
    /// so that the backend gets its share.
    Steer { ttl: u8 },
}

impl Refusal {
    pub fn from_errno(errno: i32) -> Option<Self> {
        match errno.wrapping_sub(STEER_BASE) {
            _ if errno == NO_GRANT => Some(Self::NoGrant),
            index @ 0..STEER_SLOTS => Some(Self::Steer { ttl: STEER_TTL_BASE + index as u8 }),
            _ => None,
        }
    }
}

/// Runs `connect` with the TTL that [`Refusal::Steer`] gave. If it cannot be set, kube-proxy picks the backend.
pub fn steered<T>(socket: impl Socket, destination: Endpoint, ttl: u8, connect: impl FnOnce() -> T) -> T {
    const DEFAULT: c_int = -1;
    let (level, name) = match destination.travels_as_ipv4() {
        true => (libc::IPPROTO_IP, libc::IP_TTL),
        false => (libc::IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS),
    };
    socket.set_option(level, name, &c_int::from(ttl).to_ne_bytes());
    let result = connect();
    socket.set_option(level, name, &DEFAULT.to_ne_bytes());
    result
}
