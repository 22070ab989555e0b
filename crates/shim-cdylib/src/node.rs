//! Calls to the router and the keeper. Each has a connection of its own, so threads and children share
//! nothing, and a deadline, so a stalled node cannot hang the program.

use core::ffi::{CStr, c_int};

use hostlane_wire::address::Endpoint;
use hostlane_wire::grpc::{self, Progress};
use hostlane_wire::keeper;
use hostlane_wire::pod::{DialReply, DialRequest, ListenReply, ListenRequest};
use prost::Message;

use crate::sys::{Fd, Owned};
use crate::time::{Backoff, Deadline};

const TIMEOUT: u64 = 250;
/// A connection whose claim is given up is relayed for as long as it lasts.
const CLAIM_TIMEOUT: u64 = 1000;

pub static HINTS: PodFile = PodFile::new(hostlane_wire::HINTS_FILE);
static ROUTER: PodFile = PodFile::new(hostlane_wire::ROUTER_SOCKET);
static KEEPER: PodFile = PodFile::new(hostlane_wire::KEEPER_SOCKET);

static DIAL_FAILED: Backoff = Backoff::new();
static KEEPER_STALLED: Backoff = Backoff::new();

/// A file in the pod's staged directory, as a Unix socket address.
pub struct PodFile([u8; 32]);

impl PodFile {
    const fn new(name: &str) -> Self {
        let parts: [&[u8]; 4] =
            [&(libc::AF_UNIX as u16).to_ne_bytes(), hostlane_wire::POD_DIR.as_bytes(), b"/", name.as_bytes()];
        let mut bytes = [0; 32];
        let (mut part, mut length) = (0, 0);
        while part < parts.len() {
            bytes.split_at_mut(length).1.split_at_mut(parts[part].len()).0.copy_from_slice(parts[part]);
            length += parts[part].len();
            part += 1;
        }
        Self(bytes)
    }

    pub fn path(&self) -> Option<&CStr> {
        CStr::from_bytes_until_nul(&self.0[size_of::<libc::sa_family_t>()..]).ok()
    }

    fn connect(&self, kind: c_int) -> Option<Owned> {
        let socket = Owned::socket(libc::AF_UNIX, kind | libc::SOCK_NONBLOCK).ok()?;
        socket.connect(&self.0).ok().map(|()| socket)
    }
}

/// Whether a dial has gone unanswered within the last second.
pub fn router_is_away() -> bool {
    DIAL_FAILED.is_active()
}

/// Whether the destination is granted.
pub fn dial(destination: Endpoint) -> bool {
    let reply = call_router::<DialReply>(grpc::DIAL, &DialRequest::from(destination), None);
    if reply.is_none() {
        DIAL_FAILED.start();
    }
    reply.is_some_and(|(reply, _)| reply.granted)
}

pub enum Listened {
    Companion(Owned),
    Later,
    Never,
}

pub fn listen(listener: Fd, foreign_option: bool) -> Listened {
    match call_router(grpc::LISTEN, &ListenRequest { foreign_option }, Some(listener)) {
        Some(_) if foreign_option => Listened::Never,
        Some((ListenReply { opened: true, .. }, Some(companion))) => Listened::Companion(companion),
        Some((ListenReply { opened: false, retry: false, .. }, _)) => Listened::Never,
        Some(_) => Listened::Later,
        None => {
            // The lane port of the listener that this one replaces is still open.
            ask_keeper(keeper::Request::Unlisted);
            Listened::Later
        }
    }
}

#[inline(never)] // Its buffers stay off the stack of calls that need no router.
fn call_router<R: Message + Default>(
    path: &str,
    message: &impl Message,
    attachment: Option<Fd>,
) -> Option<(R, Option<Owned>)> {
    let (router, deadline) = (ROUTER.connect(libc::SOCK_STREAM)?, Deadline::after(TIMEOUT));
    if attachment.is_some() {
        // The router speaks first. In a stalled one's queue, a listener would outlive its program.
        deadline.wait_for(*router)?;
    }
    router.send(grpc::Request::new(path, message)?.as_bytes(), attachment).ok()?;

    let (mut reply, mut descriptor, mut buffer) = (grpc::Reply::default(), None, [0; 256]);
    loop {
        deadline.wait_for(*router)?;
        let (length, attached) = router.receive(&mut buffer).ok().filter(|(length, _)| *length > 0)?;
        descriptor = descriptor.or(attached);
        match reply.feed(buffer.get(..length)?) {
            Progress::Incomplete => {}
            Progress::Complete(message) => return Some((R::decode(message).ok()?, descriptor)),
            Progress::Failed => return None,
        }
    }
}

pub enum Answer {
    Yes(Option<Owned>),
    No,
}

/// `None` if the keeper is away.
pub fn ask_keeper(request: keeper::Request) -> Option<Answer> {
    let keeper = (!KEEPER_STALLED.is_active()).then(|| KEEPER.connect(libc::SOCK_SEQPACKET))??;
    let mut timeout = TIMEOUT;
    if let keeper::Request::Claim { .. } = request {
        // With no number free for it, the kernel would drop the connection in the answer.
        keeper.duplicate_from(libc::STDERR_FILENO + 1).ok()?;
        timeout = CLAIM_TIMEOUT;
    }
    keeper.send(&request.encode(), None).ok()?;
    if Deadline::after(timeout).wait_for(*keeper).is_none() {
        KEEPER_STALLED.start();
        // From here the keeper's answer fails, so it keeps a connection that would be lost in it.
        keeper.shut_down();
    }
    let mut answer = [keeper::NO];
    match keeper.receive(&mut answer).ok()? {
        (0, _) => None,
        (_, descriptor) if answer == [keeper::YES] => Some(Answer::Yes(descriptor)),
        _ => Some(Answer::No),
    }
}
