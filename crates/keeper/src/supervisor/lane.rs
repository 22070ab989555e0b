//! What a supervisor uses of its pod: the hints file, the two sockets, and host sockets.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use hostlane_keeper::control::PodSpec;
use hostlane_kernel::mapped::Mapped;
use hostlane_kernel::netns;
use hostlane_kernel::pod_sockets::{self, Router};
use hostlane_supervisor::sockets::{self, KnownDefaults, OwnNetwork};
use hostlane_wire::address::Endpoint;
use hostlane_wire::hints::{self, Hints};
use hostlane_wire::keeper::Request;
use hostlane_wire::pod::{DialReply, DialRequest, ListenReply, ListenRequest};
use hostlane_wire::{HINTS_FILE, grpc};
use parking_lot::Mutex;
use prost::Message;

use crate::spares::SocketFactory;

const ROUTER_TIMEOUT: Duration = Duration::from_millis(250);
const ROUTER_BACKOFF: Duration = Duration::from_secs(1);
const KEEPER_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Lane {
    pub factory: Arc<SocketFactory>,
    spec: PodSpec,
    hints: OnceLock<Option<Mapped<{ hints::WORDS }>>>,
    defaults: KnownDefaults,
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

impl OwnNetwork for Lane {
    fn socket(&self, ipv6: bool) -> Option<OwnedFd> {
        netns::run_in(&self.spec.netns, || sockets::tcp(ipv6)).ok()?.ok()
    }

    fn defaults(&self) -> &KnownDefaults {
        &self.defaults
    }
}
