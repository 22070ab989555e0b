//! System calls of either width. The 32-bit ones skip the cgroup's option hooks, and any process can make them.

use std::ffi::c_long;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::{io, ptr, slice};

use hostlane_wire::address::Endpoint;
use rustix::io::Errno;
use rustix::net::addr::SocketAddrArg;

const PAGE: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Width {
    Native,
    #[cfg(target_arch = "x86_64")]
    Compat,
}

pub const WIDTHS: &[Width] = &[
    Width::Native,
    #[cfg(target_arch = "x86_64")]
    Width::Compat,
];

/// Memory that a 32-bit pointer reaches.
struct Page(&'static mut [u8]);

impl Width {
    pub fn connect(self, socket: impl AsFd, address: SocketAddr) -> Result<(), Errno> {
        let (page, length) = Page::with_address(address);
        self.call((libc::SYS_connect, 362), socket, [page.at(0), length, 0, 0, 0])
    }

    pub fn fast_open(self, socket: impl AsFd, address: SocketAddr) -> Result<(), Errno> {
        let ((page, length), flags) = (Page::with_address(address), libc::MSG_FASTOPEN as usize);
        self.call((libc::SYS_sendto, 369), socket, [page.at(0), 1, flags, page.at(0), length])
    }

    pub fn bind(self, socket: impl AsFd, address: SocketAddr) -> Result<(), Errno> {
        let (page, length) = Page::with_address(address);
        self.call((libc::SYS_bind, 361), socket, [page.at(0), length, 0, 0, 0])
    }

    pub fn listen(self, socket: impl AsFd) -> Result<(), Errno> {
        self.call((libc::SYS_listen, 363), socket, [1, 0, 0, 0, 0])
    }

    pub fn write(self, socket: impl AsFd) -> Result<(), Errno> {
        let page = Page::with(b"x");
        self.call((libc::SYS_sendto, 369), socket, [page.at(0), 1, libc::MSG_NOSIGNAL as usize, 0, 0])
    }

    pub fn set_option(self, socket: impl AsFd, level: i32, name: i32, value: &[u8]) -> Result<(), Errno> {
        let page = Page::with(value);
        self.call(
            (libc::SYS_setsockopt, 366),
            socket,
            [level as usize, name as usize, page.at(0), value.len(), 0],
        )
    }

    pub fn option(self, socket: impl AsFd, level: i32, name: i32) -> Result<Vec<u8>, Errno> {
        let page = Page::with(&128_u32.to_ne_bytes());
        self.call(
            (libc::SYS_getsockopt, 365),
            socket,
            [level as usize, name as usize, page.at(8), page.at(0), 0],
        )?;
        Ok(page.answer().into())
    }

    /// Its own, and its peer's.
    pub fn names(self, socket: impl AsFd) -> [SocketAddr; 2] {
        [(libc::SYS_getsockname, 367), (libc::SYS_getpeername, 368)].map(|number| {
            let page = Page::with(&128_u32.to_ne_bytes());
            self.call(number, &socket, [page.at(8), page.at(0), 0, 0, 0]).unwrap();
            Endpoint::parse(page.answer()).unwrap().into()
        })
    }

    /// What `SIOCGIFCONF` lists.
    pub fn interface_addresses(self, socket: impl AsFd) -> Vec<[u8; 4]> {
        let (page, (pointer, entry)) =
            (Page::with(&1024_u32.to_ne_bytes()), if self == Self::Native { (8, 40) } else { (4, 32) });
        let list = page.at(16).to_le_bytes();
        page.0[pointer..2 * pointer].copy_from_slice(&list[..pointer]);
        self.call((libc::SYS_ioctl, 54), socket, [libc::SIOCGIFCONF as usize, page.at(0), 0, 0, 0]).unwrap();
        page.0[16..][..page.answer().len()].chunks(entry).map(|it| it[20..24].try_into().unwrap()).collect()
    }

    fn call(self, numbers: (c_long, i32), socket: impl AsFd, arguments: [usize; 5]) -> Result<(), Errno> {
        let (socket, [a, b, c, d, e]) = (socket.as_fd().as_raw_fd(), arguments);
        let errno = match self {
            // SAFETY: every pointer is into a page that outlives the call.
            Self::Native => match unsafe { libc::syscall(numbers.0, socket, a, b, c, d, e) } {
                -1 => io::Error::last_os_error().raw_os_error().unwrap(),
                _ => 0,
            },
            #[cfg(target_arch = "x86_64")]
            Self::Compat => {
                let result: i32;
                // SAFETY: as above. The two registers that the compiler reserves are put back.
                unsafe {
                    std::arch::asm!(
                        "xchg rbx, r12", "xchg rbp, r13", "int 0x80", "xchg rbx, r12", "xchg rbp, r13",
                        inout("r12") i64::from(socket) => _, inout("r13") e => _, inout("eax") numbers.1 => result,
                        in("rcx") a, in("rdx") b, in("rsi") c, in("rdi") d,
                        out("r8") _, out("r9") _, out("r10") _, out("r11") _,
                    );
                }
                -result
            }
        };
        if errno > 0 { Err(Errno::from_raw_os_error(errno)) } else { Ok(()) }
    }
}

impl Page {
    /// It is never freed.
    fn with(start: &[u8]) -> Self {
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        #[cfg(target_arch = "x86_64")]
        let flags = flags | libc::MAP_32BIT;
        // SAFETY: the mapping is new, and this is the only reference to it.
        let page = unsafe {
            let page = libc::mmap(ptr::null_mut(), PAGE, protection, flags, -1, 0);
            assert_ne!(page, libc::MAP_FAILED);
            slice::from_raw_parts_mut(page.cast::<u8>(), PAGE)
        };
        page[..start.len()].copy_from_slice(start);
        Self(page)
    }

    fn with_address(address: SocketAddr) -> (Self, usize) {
        let address = address.as_any();
        let length = address.addr_len() as usize;
        // SAFETY: an address has that many bytes.
        (Self::with(unsafe { slice::from_raw_parts(address.as_ptr().cast(), length) }), length)
    }

    fn at(&self, offset: usize) -> usize {
        self.0.as_ptr().expose_provenance() + offset
    }

    /// For a page that begins with a length, and has the value at its eighth byte.
    fn answer(&self) -> &[u8] {
        &self.0[8..][..u32::from_ne_bytes(*self.0.first_chunk().unwrap()) as usize]
    }
}
