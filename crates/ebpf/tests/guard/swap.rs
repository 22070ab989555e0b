//! The guard reads the kernel's own structures here, which differ between versions.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};

use hostlane_kernel::socket::set_option;
use hostlane_wire::connect::LEVEL_SWAP;
use libc::{IPPROTO_IP, IPPROTO_TCP, SOL_SOCKET};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::net::{self, AddressFamily, SocketType, sockopt};

use crate::rig::*;

/// A host socket and an ordinary one, with the same options.
fn alike(rig: &Rig) -> (OwnedFd, OwnedFd) {
    let host = rig.spare();
    sockopt::set_socket_timeout(&host, sockopt::Timeout::Send, None).unwrap();
    (host, net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap())
}

fn can_replace(host: &OwnedFd, own: &impl AsRawFd, references: i32, watches: i32) -> bool {
    let answer = set_option(host, LEVEL_SWAP, 0, [own.as_raw_fd(), host.as_raw_fd(), references, watches]);
    answer.inspect_err(|error| assert_eq!(error.raw_os_error(), Some(libc::EBUSY))).is_ok()
}

#[test]
fn a_socket_is_replaced_only_if_its_copies_and_epoll_sets_are_known() {
    let rig = Rig::new();
    let (host, own) = alike(&rig);
    // Another test's child holds every descriptor until it has run its program.
    let settles = |references, watches| {
        (0..500).any(|_| {
            std::thread::sleep(std::time::Duration::from_millis(10));
            can_replace(&host, &own, references, watches)
        })
    };
    assert!(settles(1, 0));
    let _copy = own.try_clone().unwrap();
    assert!(!can_replace(&host, &own, 1, 0) && settles(2, 0));
    let sets = [(); 2].map(|()| epoll::create(CreateFlags::CLOEXEC).unwrap());
    for (known, set) in (0..).zip(&sets) {
        epoll::add(set, &own, EventData::new_u64(0), EventFlags::IN).unwrap();
        assert!(!can_replace(&host, &own, 2, known) && settles(2, known + 1));
    }
    assert!(!can_replace(&host, &File::open("/dev/null").unwrap(), 1, 0) && !can_replace(&host, &-1, 1, 0));
}

#[test]
fn a_socket_is_replaced_only_by_one_that_has_its_options() {
    let rig = Rig::new();
    let options = [
        (SOL_SOCKET, libc::SO_KEEPALIVE),
        (SOL_SOCKET, libc::SO_SNDBUF),
        (SOL_SOCKET, libc::SO_PRIORITY),
        (IPPROTO_IP, libc::IP_TTL),
        (IPPROTO_TCP, libc::TCP_NODELAY),
        (IPPROTO_TCP, libc::TCP_KEEPCNT),
        (IPPROTO_TCP, libc::TCP_USER_TIMEOUT),
    ];
    for (level, name) in options {
        let (host, own) = alike(&rig);
        let is_accepted = || (1..9).any(|references| can_replace(&host, &own, references, 0));
        set_option(&own, level, name, 5).unwrap();
        assert!(!is_accepted(), "option {name} of level {level}");
        set_option(&host, level, name, 5).unwrap();
        assert!(is_accepted(), "option {name} of level {level}");
    }
}
