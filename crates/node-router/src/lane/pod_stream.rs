//! A connection to a pod's router socket: bytes for tonic, with descriptors beside them, within limits.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hostlane_kernel::passing;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::UnixStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Sleep;
use tonic::transport::server::Connected;

/// A connection carries one small call.
const MAX_BYTES: usize = 16 * 1024;
const LIFETIME: Duration = Duration::from_secs(1);

/// What a call's handler shares with its connection.
///
/// Closing what a pod sent, read or not, can take as long as the pod likes: a socket may linger, and a file
/// may be on FUSE. So it happens off the runtime, and holds one of the pod's connection slots meanwhile.
#[derive(Clone)]
pub struct Descriptors(Arc<Mutex<Passed>>);

struct Passed {
    received: Vec<OwnedFd>,
    to_send: Option<Arc<OwnedFd>>,
    _slot: OwnedSemaphorePermit,
}

impl Descriptors {
    /// Shows `inspect` the descriptor that the pod sent, if any, and returns once it is closed.
    pub async fn consume<T: Send + 'static>(
        &self,
        inspect: impl FnOnce(&OwnedFd) -> T + Send + 'static,
    ) -> Option<T> {
        let descriptors = self.clone();
        let work = move || {
            let received = descriptors.0.lock().received.pop();
            received.as_ref().map(inspect)
        };
        tokio::task::spawn_blocking(work).await.ok()?
    }

    /// It leaves with the next bytes written, and so no later than the reply.
    pub fn send(&self, descriptor: Arc<OwnedFd>) {
        self.0.lock().to_send = Some(descriptor);
    }
}

pub struct PodStream {
    /// `None` only while it is dropped.
    socket: Option<UnixStream>,
    descriptors: Descriptors,
    bytes_left: usize,
    expiry: Pin<Box<Sleep>>,
}

impl PodStream {
    pub fn new(socket: UnixStream, slot: OwnedSemaphorePermit) -> Self {
        Self {
            socket: Some(socket),
            descriptors: Descriptors(Arc::new(Mutex::new(Passed {
                received: Vec::new(),
                to_send: None,
                _slot: slot,
            }))),
            bytes_left: MAX_BYTES,
            expiry: Box::pin(tokio::time::sleep(LIFETIME)),
        }
    }

    fn live_socket(&mut self, context: &mut Context<'_>) -> io::Result<&UnixStream> {
        let expired = self.expiry.as_mut().poll(context).is_ready();
        self.socket.as_ref().filter(|_| !expired).ok_or(io::ErrorKind::TimedOut.into())
    }
}

impl Drop for PodStream {
    fn drop(&mut self) {
        let socket = self.socket.take().map(UnixStream::into_std);
        let received = std::mem::take(&mut self.descriptors.0.lock().received);
        let slot = self.descriptors.clone();
        tokio::task::spawn_blocking(move || drop((received, socket, slot)));
    }
}

impl Connected for PodStream {
    type ConnectInfo = Descriptors;

    fn connect_info(&self) -> Descriptors {
        self.descriptors.clone()
    }
}

impl AsyncRead for PodStream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let stream = self.get_mut();
        let descriptors = stream.descriptors.clone();
        let socket = stream.live_socket(context)?;
        let length = loop {
            ready!(socket.poll_read_ready(context))?;
            let (bytes, received) = (buffer.initialize_unfilled(), &mut descriptors.0.lock().received);
            match socket.try_io(Interest::READABLE, || passing::receive(socket, bytes, received)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => break read?,
            }
        };
        match stream.bytes_left.checked_sub(length) {
            Some(left) if descriptors.0.lock().received.len() <= 1 => stream.bytes_left = left,
            _ => return Poll::Ready(Err(io::Error::other("the request is too large"))),
        }
        buffer.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for PodStream {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let stream = self.get_mut();
        let descriptors = stream.descriptors.clone();
        let socket = stream.live_socket(context)?;
        loop {
            ready!(socket.poll_write_ready(context))?;
            let to_send = &mut descriptors.0.lock().to_send;
            let descriptor = to_send.as_deref().map(AsFd::as_fd);
            match socket.try_io(Interest::WRITABLE, || passing::send(socket, bytes, descriptor)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                written => {
                    *to_send = None;
                    return Poll::Ready(written);
                }
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
