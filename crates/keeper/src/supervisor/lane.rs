//! What a supervisor uses of its pod: the hints file, the two sockets, and host sockets.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use hostlane_keeper::control::PodSpec;
use hostlane_kernel::mapped::Mapped;
use hostlane_kernel::netns;
use hostlane_kernel::pod_sockets::{self, Router};
use hostlane_kernel::socket::Borrowed;
use hostlane_wire::address::Endpoint;
use hostlane_wire::hints::{self, Hints};
use hostlane_wire::keeper::Request;
use hostlane_wire::options::{Defaults, Options};
use hostlane_wire::pod::{DialReply, DialRequest, ListenReply, ListenRequest};
use hostlane_wire::{HINTS_FILE, grpc};
use parking_lot::Mutex;
use prost::Message;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::spares::SocketFactory;

const ROUTER_TIMEOUT: Duration = Duration::from_millis(250);
const ROUTER_BACKOFF: Duration = Duration::from_secs(1);
const KEEPER_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Lane {
    pub factory: Arc<SocketFactory>,
    spec: PodSpec,
    hints: OnceLock<Option<Mapped<{ hints::WORDS }>>>,
    /// For `AF_INET`, then `AF_INET6`. Read at first use, after the runtime has written the pod's sysctls.
    defaults: [OnceLock<Option<Defaults>>; 2],
    router_failed: Mutex<Option<Instant>>,
}

impl Lane {
    pub fn new(spec: PodSpec, factory: Arc<SocketFactory>) -> Self {
        let (hints, defaults, router_failed) = Default::default();
        Self { factory, spec, hints, defaults, router_failed }
    }

    pub(super) fn hints(&self) -> Option<Hints<'_>> {
        let open = || File::options().read(true).write(true).open(self.spec.directory.join(HINTS_FILE));
        Hints::open(self.hints.get_or_init(|| Mapped::of(&open().ok()?).ok()).as_ref()?)
    }

    pub(super) fn pod_socket(&self, ipv6: bool) -> Option<OwnedFd> {
        let family = if ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
        let open = || net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None);
        netns::run_in(&self.spec.netns, open).ok()?.ok()
    }

    pub(super) fn options_set_on(&self, socket: &OwnedFd, ipv6: bool) -> Option<Options> {
        let read = || self.pod_socket(ipv6).map(|new| Defaults::of(Borrowed(new.as_fd())));
        Some(
            self.defaults[usize::from(ipv6)].get_or_init(read).as_ref()?.changed_on(Borrowed(socket.as_fd())),
        )
    }

    pub(super) fn router_is_away(&self) -> bool {
        self.router_failed.lock().is_some_and(|when| when.elapsed() < ROUTER_BACKOFF)
    }

    pub(super) fn dial(&self, destination: Endpoint) -> bool {
        let reply = self.call_router::<DialReply>(grpc::DIAL, &DialRequest::from(destination), None);
        reply.is_some_and(|(reply, _)| reply.granted)
    }

    pub(super) fn listen(
        &self,
        listener: &OwnedFd,
        foreign_option: bool,
    ) -> Option<(ListenReply, Option<OwnedFd>)> {
        self.call_router(grpc::LISTEN, &ListenRequest { foreign_option }, Some(listener.as_fd()))
    }

    pub(super) fn ask_keeper(&self, request: Request) -> Option<Option<OwnedFd>> {
        pod_sockets::ask_keeper(&self.spec.directory, request, KEEPER_TIMEOUT)
    }

    fn call_router<R: Message + Default>(
        &self,
        method: &str,
        message: &impl Message,
        attachment: Option<BorrowedFd<'_>>,
    ) -> Option<(R, Option<OwnedFd>)> {
        let router = Router::connect(&self.spec.directory, ROUTER_TIMEOUT).ok();
        let reply = router.and_then(|router| router.call(method, message, attachment));
        *self.router_failed.lock() = reply.is_none().then(Instant::now);
        reply
    }
}
