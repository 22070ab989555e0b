//! Whether a `connect` takes the lane: the one decision that the shim and the keeper both make.

use core::ffi::c_int;

use crate::address::Endpoint;
use crate::hints::{Hint, Hints};
use crate::options::{Options, Socket};

/// How the guard refuses a connect that has no grant: with an errno that no system call returns by itself.
pub const NO_GRANT: c_int = 300;

/// The level of a socket option by which the guard says whether a host socket can replace another. Its value is four
/// `int`s: the other's descriptor, the host socket's, and the other's known number of descriptors and of epoll sets. It
/// fails with `EBUSY` if the other has more of those, or an option that the host socket lacks.
pub const LEVEL_SWAP: c_int = 0x686c;

/// A program's `connect`, and the means of whoever has caught it.
pub trait Connect {
    type Spare;

    /// Of `CLOCK_MONOTONIC`.
    fn second(&self) -> u64;
    /// The program's socket, with the options that were set on it.
    fn socket(&self) -> Option<(impl Socket, Options)>;
    /// Whether a host socket could take its place and leave nothing behind.
    fn is_swappable(&self) -> bool;
    /// Asks the router for a grant.
    fn dial(&self) -> bool;
    /// A non-blocking host socket, with these of the program's options.
    fn spare(&self, options: Options) -> Option<Self::Spare>;
    fn connect(&self, spare: &Self::Spare) -> Result<(), c_int>;
}

/// A host socket whose handshake has begun. `None` is the overlay, and leaves the program's socket as it was.
pub fn begin<C: Connect>(call: &C, hints: Hints<'_>, destination: Endpoint) -> Option<C::Spare> {
    let hint = hints.covers(destination).then(|| hints.hint(destination, || call.second()))?;
    if matches!(hint, Some(Hint::Overlay { .. })) {
        return None;
    }
    let (socket, options) = call.socket()?;
    let suits = socket.netns_cookie()? == hints.netns_cookie()
        && options.suit_a_client(socket, destination)
        && call.is_swappable();
    if !suits || hint.is_none() && !call.dial() {
        return None;
    }
    let spare = call.spare(options)?;
    let mut result = call.connect(&spare);
    if hint.is_some() && result == Err(NO_GRANT) && call.dial() {
        result = call.connect(&spare);
    }
    matches!(result, Ok(()) | Err(libc::EINPROGRESS)).then_some(spare)
}

/// Whether the guard, and not the peer, failed a host socket's connect with this errno.
pub fn is_refusal(errno: c_int) -> bool {
    matches!(errno, NO_GRANT | libc::EDQUOT)
}
