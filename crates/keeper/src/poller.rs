//! One pod's epoll set, in terms of what is being waited for.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use hostlane_ebpf::guard::records::Slot;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Orders,
    Socket,
    Caller(u32),
    Queue { ipv6: bool },
    Companion(Slot),
    Relay(u32),
}

impl Source {
    fn token(self) -> u64 {
        let (kind, detail): (u64, u32) = match self {
            Self::Orders => (0, 0),
            Self::Socket => (1, 0),
            Self::Caller(id) => (2, id),
            Self::Queue { ipv6 } => (3, ipv6.into()),
            Self::Companion(slot) => (4, u32::from(slot.lane_port()) << 16 | u32::from(slot.index())),
            Self::Relay(id) => (5, id),
        };
        kind << 32 | u64::from(detail)
    }

    fn from_token(token: u64) -> Self {
        let detail = token as u32;
        match token >> 32 {
            0 => Self::Orders,
            1 => Self::Socket,
            2 => Self::Caller(detail),
            3 => Self::Queue { ipv6: detail != 0 },
            4 => Self::Companion(Slot::new((detail >> 16) as u16, detail as u16)),
            _ => Self::Relay(detail),
        }
    }
}

pub struct Poller(Epoll);

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?))
    }

    pub fn watch(&self, descriptor: impl AsFd, source: Source) -> io::Result<()> {
        let flags = match source {
            Source::Companion(_) => EpollFlags::EPOLLONESHOT,
            Source::Relay(_) => EpollFlags::EPOLLOUT | EpollFlags::EPOLLET,
            _ => EpollFlags::empty(),
        };
        Ok(self.0.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN | flags, source.token()))?)
    }

    /// A companion reports once, and then not until this call.
    pub fn rearm(&self, companion: impl AsFd, slot: Slot) {
        let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT;
        let _ = self.0.modify(companion, &mut EpollEvent::new(flags, Source::Companion(slot).token()));
    }

    /// Closing a descriptor does this only if no other process holds the socket.
    pub fn forget(&self, descriptor: impl AsFd) {
        let _ = self.0.delete(descriptor);
    }

    pub fn wait(&self, timeout: Option<Duration>) -> impl Iterator<Item = Source> + use<> {
        let mut events = [EpollEvent::empty(); 32];
        let timeout = timeout.and_then(|timeout| EpollTimeout::try_from(timeout).ok());
        let count = self.0.wait(&mut events, timeout.unwrap_or(EpollTimeout::NONE)).unwrap_or(0);
        events.into_iter().take(count).map(|event| Source::from_token(event.data()))
    }
}
