//! System calls made without libc: they leave `errno` alone, reach no hook and are no cancellation points.

use core::arch::asm;
use core::ffi::{CStr, c_int, c_long};
use core::ops::Deref;
use core::{mem, ptr};

use hostlane_wire::UNTRAPPED;
use hostlane_wire::address::Endpoint;
use hostlane_wire::connect::LEVEL_SWAP;
use hostlane_wire::options::Socket;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Errno(pub c_int);

pub type Result<T> = core::result::Result<T, Errno>;

const MAX_ERRNO: isize = 4095;
const SO_COOKIE: c_int = 57;

pub fn padded<const N: usize>(given: [usize; N]) -> [usize; 6] {
    core::array::from_fn(|index| given.get(index).copied().unwrap_or(0))
}

/// # Safety
/// The arguments are valid for that system call.
#[inline(always)]
pub unsafe fn call<const N: usize>(number: c_long, arguments: [usize; N]) -> Result<usize> {
    let [a, b, c, d, e, f] = padded(arguments);
    let result: isize;
    // SAFETY: this is the kernel's calling convention.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "syscall", inlateout("rax") number as isize => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            lateout("rcx") _, lateout("r11") _, options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "svc 0", in("x8") number, inlateout("x0") a as isize => result,
            in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f, options(nostack),
        );
    }
    if (-MAX_ERRNO..0).contains(&result) { Err(Errno(-result as c_int)) } else { Ok(result as usize) }
}

/// An argument that the kernel reads.
pub fn input<T: ?Sized>(value: &T) -> usize {
    ptr::from_ref(value).expose_provenance()
}

/// An argument that the kernel writes.
pub fn output<T: ?Sized>(value: &mut T) -> usize {
    ptr::from_mut(value).expose_provenance()
}

/// A descriptor that someone else closes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Fd(pub c_int);

impl Fd {
    pub fn word(self) -> usize {
        self.0 as usize
    }

    pub fn close(self) {
        // SAFETY: no argument is a pointer.
        let _ = unsafe { call(libc::SYS_close, [self.word()]) };
    }

    /// For commands that take an integer.
    pub fn fcntl(self, command: c_int, argument: c_int) -> Result<c_int> {
        // SAFETY: no argument is a pointer.
        unsafe { call(libc::SYS_fcntl, [self.word(), command as usize, argument as usize]) }
            .map(|value| value as c_int)
    }

    pub fn status_flags(self) -> Result<c_int> {
        self.fcntl(libc::F_GETFL, 0)
    }

    pub fn set_status_flags(self, flags: c_int) -> Result<()> {
        self.fcntl(libc::F_SETFL, flags).map(drop)
    }

    pub fn closes_on_exec(self) -> bool {
        self.fcntl(libc::F_GETFD, 0).is_ok_and(|flags| flags & libc::FD_CLOEXEC != 0)
    }

    pub fn duplicate_from(self, lowest: c_int) -> Result<Owned> {
        self.fcntl(libc::F_DUPFD_CLOEXEC, lowest).map(|fd| Owned(Fd(fd)))
    }

    /// Makes this number refer to `other`'s socket.
    pub fn replace_with(self, other: Fd, close_on_exec: bool) -> Result<()> {
        let flags = if close_on_exec { libc::O_CLOEXEC } else { 0 };
        // SAFETY: no argument is a pointer.
        unsafe { call(libc::SYS_dup3, [other.word(), self.word(), flags as usize]) }.map(drop)
    }

    /// Names a socket until the next boot. Never zero.
    pub fn cookie(self) -> Option<u64> {
        let mut value = [0; size_of::<u64>()];
        self.option(libc::SOL_SOCKET, SO_COOKIE, &mut value).map(|_| u64::from_ne_bytes(value))
    }

    pub fn shut_down(self) {
        // SAFETY: the arguments are numbers.
        let _ = unsafe { call(libc::SYS_shutdown, [self.word(), libc::SHUT_RD as usize]) };
    }

    pub fn local_name(self) -> Option<Endpoint> {
        self.name(libc::SYS_getsockname)
    }

    pub fn peer_name(self) -> Option<Endpoint> {
        self.name(libc::SYS_getpeername)
    }

    fn name(self, number: c_long) -> Option<Endpoint> {
        let mut bytes = [0; Endpoint::MAX_SIZE];
        let mut length = bytes.len() as libc::socklen_t;
        // SAFETY: the kernel writes at most `length` bytes.
        unsafe { call(number, [self.word(), output(&mut bytes), output(&mut length)]) }.ok()?;
        Endpoint::parse(&bytes)
    }

    pub fn connect(self, address: &[u8]) -> Result<()> {
        let arguments = [self.word(), input(address), address.len(), 0, 0, UNTRAPPED as usize];
        // SAFETY: the kernel reads at most the slice.
        unsafe { call(libc::SYS_connect, arguments) }.map(drop)
    }

    /// Asks the guard about this host socket. That of version 0.1.0 has no opinion.
    pub fn can_replace(self, other: Fd, watches: c_int) -> bool {
        let swap = [other.0, self.0, 1, watches];
        let arguments = [self.word(), LEVEL_SWAP as usize, 0, input(&swap), size_of_val(&swap)];
        // SAFETY: the kernel reads at most the array.
        unsafe { call(libc::SYS_setsockopt, arguments) != Err(Errno(libc::EBUSY)) }
    }

    /// Sends without waiting or raising SIGPIPE.
    pub fn send(self, bytes: &[u8], attachment: Option<Fd>) -> Result<usize> {
        let mut part = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let mut rights = attachment.map(Rights::of);
        let message = message(&mut part, rights.as_mut());
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        // SAFETY: all that the message points to outlives the call.
        unsafe { call(libc::SYS_sendmsg, [self.word(), input(&message), flags as usize]) }
    }

    /// Receives without waiting. The attachment is lost if the process is out of descriptors.
    pub fn receive(self, bytes: &mut [u8]) -> Result<(usize, Option<Owned>)> {
        let mut part = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        let mut rights = Rights::of(Fd(-1));
        let mut message = message(&mut part, Some(&mut rights));
        let flags = libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC;
        // SAFETY: all that the message points to outlives the call.
        let length = unsafe { call(libc::SYS_recvmsg, [self.word(), output(&mut message), flags as usize]) }?;
        let attached = rights.kind == libc::SCM_RIGHTS && rights.fd >= 0;
        Ok((length, attached.then(|| Owned::new(rights.fd).ok()).flatten()))
    }
}

impl Socket for Fd {
    fn option(self, level: c_int, name: c_int, value: &mut [u8]) -> Option<usize> {
        let mut length = value.len() as libc::socklen_t;
        let arguments = [self.word(), level as usize, name as usize, output(value), output(&mut length)];
        // SAFETY: the kernel writes at most `length` bytes.
        unsafe { call(libc::SYS_getsockopt, arguments) }.ok().map(|_| length as usize)
    }

    fn set_option(self, level: c_int, name: c_int, value: &[u8]) -> Option<()> {
        let arguments = [self.word(), level as usize, name as usize, input(value), value.len()];
        // SAFETY: the kernel reads at most the slice.
        unsafe { call(libc::SYS_setsockopt, arguments) }.ok().map(drop)
    }
}

/// A control message with one descriptor.
#[repr(C)]
struct Rights {
    length: usize,
    level: c_int,
    kind: c_int,
    fd: c_int,
}

impl Rights {
    const LENGTH: usize = mem::offset_of!(Self, fd) + size_of::<c_int>();

    fn of(fd: Fd) -> Self {
        Self { length: Self::LENGTH, level: libc::SOL_SOCKET, kind: libc::SCM_RIGHTS, fd: fd.0 }
    }
}

fn message(part: &mut libc::iovec, rights: Option<&mut Rights>) -> libc::msghdr {
    // SAFETY: all zeroes is an empty message.
    let mut message: libc::msghdr = unsafe { mem::zeroed() };
    message.msg_iov = part;
    message.msg_iovlen = 1;
    if let Some(rights) = rights {
        message.msg_control = ptr::from_mut(rights).cast();
        message.msg_controllen = Rights::LENGTH as _;
    }
    message
}

/// A descriptor of the shim's own.
pub struct Owned(Fd);

impl Owned {
    /// Moves off a closed standard stream, to which another thread may yet write.
    fn new(fd: c_int) -> Result<Self> {
        let owned = Self(Fd(fd));
        if fd > libc::STDERR_FILENO { Ok(owned) } else { owned.duplicate_from(libc::STDERR_FILENO + 1) }
    }

    pub fn socket(domain: c_int, kind: c_int) -> Result<Self> {
        // SAFETY: no argument is a pointer.
        let fd = unsafe { call(libc::SYS_socket, [domain as usize, (kind | libc::SOCK_CLOEXEC) as usize]) }?;
        Self::new(fd as c_int)
    }

    pub fn open(path: &CStr) -> Result<Self> {
        let flags = libc::O_RDONLY | libc::O_CLOEXEC;
        // SAFETY: the path is a C string.
        let fd = unsafe { call(libc::SYS_openat, [libc::AT_FDCWD as usize, input(path), flags as usize]) }?;
        Self::new(fd as c_int)
    }
}

impl Deref for Owned {
    type Target = Fd;

    fn deref(&self) -> &Fd {
        &self.0
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// Waits until one of the descriptors is readable, and returns the events of each.
pub fn poll<const N: usize>(fds: [Fd; N], milliseconds: u64) -> Result<[i16; N]> {
    let mut entries = fds.map(|fd| libc::pollfd { fd: fd.0, events: libc::POLLIN, revents: 0 });
    let mut timeout = [milliseconds / 1000, milliseconds % 1000 * 1_000_000];
    // SAFETY: there are `N` entries, and the timeout is laid out as a timespec.
    unsafe { call(libc::SYS_ppoll, [output(&mut entries), N, output(&mut timeout)]) }?;
    Ok(entries.map(|entry| entry.revents))
}

pub fn descriptor_limit() -> c_int {
    let mut limits = [0u64; 2];
    // SAFETY: the array is laid out as an rlimit64.
    let _ = unsafe { call(libc::SYS_prlimit64, [0, libc::RLIMIT_NOFILE as usize, 0, output(&mut limits)]) };
    limits[0].try_into().unwrap_or(c_int::MAX)
}

fn map(length: usize, protection: c_int, flags: c_int, fd: Fd) -> Result<*mut u8> {
    // SAFETY: the kernel picks an unused address.
    unsafe { call(libc::SYS_mmap, [0, length, protection as usize, flags as usize, fd.word()]) }
        .map(ptr::with_exposed_provenance_mut)
}

pub fn map_zeroed(length: usize) -> Result<*mut u8> {
    map(length, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, Fd(-1))
}

/// Refuses a shorter file, which would raise SIGBUS when read.
pub fn map_file(file: Fd, length: usize) -> Result<*mut u8> {
    // SAFETY: no argument is a pointer.
    if unsafe { call(libc::SYS_lseek, [file.word(), 0, libc::SEEK_END as usize]) }? < length {
        return Err(Errno(libc::ENODATA));
    }
    map(length, libc::PROT_READ, libc::MAP_SHARED, file)
}

/// # Safety
/// Nothing refers to the mapping.
pub unsafe fn unmap(start: *mut u8, length: usize) {
    // SAFETY: promised by the caller.
    let _ = unsafe { call(libc::SYS_munmap, [start.addr(), length]) };
}
