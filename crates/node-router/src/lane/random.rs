//! The random numbers that name tickets, grants, leases and lane ports.

/// Unguessable, and never zero or one, which the guard and the probes reserve.
#[cfg(not(test))]
pub fn random_id() -> u64 {
    let mut bytes = [0; 8];
    let filled = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty());
    assert_eq!(filled, Ok(bytes.len()), "the kernel never refuses a small request for random bytes");
    u64::from_ne_bytes(bytes) | 2
}

/// So that a simulation's seed decides everything.
#[cfg(test)]
pub fn random_id() -> u64 {
    fastrand::u64(..) | 2
}
