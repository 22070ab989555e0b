//! Unix sockets that carry descriptors.

use std::fs::{self, File, Permissions};
use std::io::{self, IoSliceMut};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SocketAddrUnix, SocketFlags,
    SocketType,
};
use sendfd::SendWithFd;

/// The most descriptors that the kernel lets one message carry.
const MAX_DESCRIPTORS: usize = 253;

/// `socket` may be of any Unix socket type.
pub fn send(socket: impl AsFd, bytes: &[u8], descriptor: Option<BorrowedFd<'_>>) -> io::Result<usize> {
    let descriptor: Option<RawFd> = descriptor.map(|descriptor| descriptor.as_raw_fd());
    // SAFETY: the descriptor is open for this call, and the stream that borrows it is never dropped.
    let stream = ManuallyDrop::new(unsafe { UnixStream::from_raw_fd(socket.as_fd().as_raw_fd()) });
    stream.send_with_fd(bytes, descriptor.as_slice())
}

/// Adds every descriptor that came with the bytes to `descriptors`. None is left for the kernel to close,
/// which it would do on this thread, for as long as a lingering socket takes.
pub fn receive(socket: impl AsFd, bytes: &mut [u8], descriptors: &mut Vec<OwnedFd>) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received =
        net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    Ok(received.bytes)
}

/// Listens at `path`, taking the name over in one step from whoever listened there before.
pub fn listen(path: &Path, kind: SocketType, mode: u32) -> io::Result<OwnedFd> {
    // Through a descriptor, since the whole path may be longer than a socket address.
    let (directory, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let handle = File::open(directory)?;
    let draft = format!("/proc/self/fd/{}/.{}", handle.as_raw_fd(), name.display());
    let socket =
        net::socket_with(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    let _ = fs::remove_file(&draft);
    net::bind(&socket, &SocketAddrUnix::new(&*draft)?)?;
    net::listen(&socket, 1024)?;
    fs::set_permissions(&draft, Permissions::from_mode(mode))?;
    fs::rename(&draft, path)?;
    Ok(socket)
}
