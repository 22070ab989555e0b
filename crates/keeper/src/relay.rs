//! Copying the bytes of a doorbell that no shim claimed: the one time that hostlane is on the data path.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown, sockopt};

use crate::doorbell::{self, Doorbell};
use crate::poller::{Poller, Source};

const BUFFER: usize = 16 * 1024;
/// Leaves the thread free for its pod's other connections.
const MAX_COPIES_AT_ONCE: usize = 64;

pub struct Relay {
    host: OwnedFd,
    bell: OwnedFd,
    inbound: Flow,
    outbound: Flow,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    Finished,
    Blocked,
    /// More can be copied at once, and no event will say so.
    Interrupted,
}

#[derive(Default)]
struct Flow {
    unsent: Vec<u8>,
    /// Bytes that the other side has had already.
    to_skip: usize,
    ended: bool,
}

impl Relay {
    pub fn start(doorbell: Doorbell, id: u32, poller: &Poller) -> io::Result<Self> {
        let Doorbell { host, bell, previewed, .. } = doorbell;
        for socket in [&host, &bell] {
            doorbell::reset_on_close(socket);
            sockopt::set_tcp_nodelay(socket, true)?;
            poller.watch(socket, Source::Relay(id))?;
        }
        let inbound = Flow { to_skip: previewed, ..Flow::default() };
        Ok(Self { host, bell, inbound, outbound: Flow::default() })
    }

    pub fn copy(&mut self) -> Result<Progress, Errno> {
        // The answer first: a server that replies and closes must be heard, even if it left bytes unread.
        let outbound = self.outbound.copy(&self.bell, &self.host)?;
        Ok(outbound.max(self.inbound.copy(&self.host, &self.bell)?))
    }

    /// Closes in order, once both directions have ended. Dropping it resets both sides instead.
    pub fn finish(self) {
        for socket in [self.host, self.bell] {
            let _ = sockopt::set_socket_linger(socket, None);
        }
    }
}

impl Flow {
    fn copy(&mut self, from: &OwnedFd, to: &OwnedFd) -> Result<Progress, Errno> {
        for _ in 0..MAX_COPIES_AT_ONCE {
            if self.ended {
                return Ok(Progress::Finished);
            }
            match self.step(from, to) {
                Err(Errno::AGAIN) => return Ok(Progress::Blocked),
                outcome => outcome?,
            }
        }
        Ok(Progress::Interrupted)
    }

    fn step(&mut self, from: &OwnedFd, to: &OwnedFd) -> Result<(), Errno> {
        if !self.unsent.is_empty() {
            let sent = net::send(to, &self.unsent, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?;
            self.unsent.drain(..sent);
            return Ok(());
        }
        let mut bytes = [0; BUFFER];
        let (length, _) = net::recv(from, &mut bytes, RecvFlags::DONTWAIT)?;
        self.ended = length == 0;
        if self.ended {
            return net::shutdown(to, Shutdown::Write);
        }
        let skipped = self.to_skip.min(length);
        self.to_skip -= skipped;
        self.unsent.extend_from_slice(&bytes[skipped..length]);
        Ok(())
    }
}
