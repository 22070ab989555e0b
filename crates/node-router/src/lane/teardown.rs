//! Taking the lane down, on a node that has no running one: after a failed start, and for an uninstall.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hostlane_ebpf::guard::records::Role;
use hostlane_ebpf::guard::{self, Guard, LaneSocket};
use hostlane_kernel::diag::SocketDiag;
use hostlane_kernel::host::{self, GuardPaths};

pub use super::namespace::stop_clear_packets;
use super::{keeper_client, namespace};

/// A drain leaves connections this long to end by themselves, and then closes the rest over as long again.
const GRACE: Duration = Duration::from_secs(15);
const ROUND: Duration = Duration::from_millis(250);

/// For pods that keep their network: lets their lane connections go gently, and their trapped calls go on.
pub fn drain() -> Result<()> {
    close_admission();
    let Some(mut diag) = SocketDiag::of_lane()? else { return Ok(()) };
    let end = Instant::now() + 2 * GRACE;
    loop {
        let (mut open, left) = (connections(&mut diag)?, end.saturating_duration_since(Instant::now()));
        if open.is_empty() || left.is_zero() {
            return keeper_client::linger();
        }
        if left < GRACE {
            open.sort_by_key(|socket| socket.buffered);
            let share = open.len().div_ceil(left.div_duration_f32(ROUND) as usize + 1);
            open[..share].iter().try_for_each(|socket| diag.destroy(socket).map(drop))?;
        }
        thread::sleep(ROUND);
    }
}

/// For a node with no lane: takes back what an earlier router granted, which nobody would judge again.
pub fn close_admission() {
    if let Ok(guard) = Guard::open(&host::pins()) {
        guard.grants.clear();
        guard.tickets.clear();
    }
    let _ = end_outsiders();
}

/// Ends the keeper and every lane connection, and leaves the guard on the host sockets that pods still hold.
pub fn dismantle() -> Result<()> {
    keeper_client::stop_all()?;
    if host::pins().exists() {
        guard::load::seal(&GuardPaths::prepare()?).context("leaving the guard on pods' sockets")?;
    }
    SocketDiag::of_lane()?.map_or(Ok(()), end_connections)?;
    end_outsiders()?;
    namespace::remove()
}

/// Version 0.1.0 made host sockets in the node's own namespace, where they are neither revoked nor shaped.
pub fn end_outsiders() -> Result<()> {
    end_connections(SocketDiag::open()?)
}

fn end_connections(mut diag: SocketDiag) -> Result<()> {
    connections(&mut diag)?.iter().try_for_each(|socket| Ok(diag.destroy(socket).map(drop)?))
}

fn connections(diag: &mut SocketDiag) -> Result<Vec<LaneSocket>> {
    let mut sockets = guard::lane_sockets(&host::pins(), diag)?;
    sockets.retain(|socket| socket.tag.role != Role::COMPANION);
    Ok(sockets)
}
