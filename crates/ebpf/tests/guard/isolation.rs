//! What a pod cannot do with a host socket.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use hostlane_kernel::socket::{Borrowed, option, set_option};
use hostlane_wire::options::{Options, Socket};
use libc::{IPPROTO_IP, IPPROTO_TCP, SOL_SOCKET};
use rustix::io::Errno;
use rustix::net::{self, SendFlags, sockopt};

use crate::rig::*;

/// A spare, both ends of a connection, and the companion.
fn every_kind(rig: &Rig) -> [OwnedFd; 4] {
    let (client, server) = rig.connection();
    [rig.spare(), client.into(), server.into(), rig.companion.try_clone().unwrap().into()]
}

/// Returns a socket to its unconnected state, as `connect` to `AF_UNSPEC` does.
fn disconnected(socket: OwnedFd) -> OwnedFd {
    net::connect_unspec(&socket).unwrap();
    let _ = sockopt::socket_error(&socket);
    socket
}

#[test]
fn no_host_socket_reaches_what_it_has_no_grant_for() {
    for (rig, program) in
        [(Rig::new as fn() -> Rig, "dial4"), (|| Rig::of("fd00:1::2", "[fd00:2::2]:80", "::1"), "dial6")]
    {
        let rig = rig();
        let on_loopback = TcpListener::bind((rig.node, 0)).unwrap();
        let target = on_loopback.local_addr().unwrap();
        let sockets = every_kind(&rig).map(disconnected);
        for socket in &sockets {
            assert_eq!(net::connect(socket, &target), Err(NO_GRANT));
            assert_eq!(net::connect(socket, &SocketAddr::new(rig.server.ip(), 81)), Err(NO_GRANT));
            let fast_open = SendFlags::from_bits_retain(libc::MSG_FASTOPEN as u32);
            assert_eq!(net::sendto(socket, b"x", fast_open, &target), Err(NO_GRANT));
        }
        rig.remove(program);
        net::connect(&sockets[0], &target).unwrap();
    }
}

#[test]
fn a_pod_cannot_use_another_pods_grant() {
    let rig = Rig::new();
    assert_eq!(net::connect(rig.spare_of(SERVER), &rig.server), Err(NO_GRANT));
}

#[test]
fn no_host_socket_binds_on_the_node() {
    let rig = Rig::new();
    let address = SocketAddr::new(rig.node, 8080);
    let sockets = every_kind(&rig).map(disconnected);
    for socket in &sockets {
        assert_eq!(net::bind(socket, &address), Err(Errno::INVAL));
    }
    rig.remove("forbid_bind4");
    net::bind(&sockets[0], &address).unwrap();
}

#[test]
fn a_spare_made_to_listen_serves_nobody() {
    let rig = Rig::new();
    if rig.has_lsm() {
        assert_eq!(net::listen(rig.spare(), 1), Err(Errno::INVAL));
        rig.remove("forbid_listen");
    }
    // Without BPF LSM it takes a port, but no more.
    let spare = rig.spare();
    net::listen(&spare, 1).unwrap();
    rig.remove("own_name4");
    let taken =
        SocketAddr::new(rig.node, SocketAddr::try_from(net::getsockname(&spare).unwrap()).unwrap().port());
    assert_eq!(TcpStream::connect_timeout(&taken, BRIEFLY).unwrap_err().kind(), io::ErrorKind::TimedOut);
    rig.remove("admit");
    TcpStream::connect(taken).unwrap();
}

#[test]
fn names_never_show_the_node() {
    let rig = Rig::new();
    let (client, _server) = rig.connection();
    let names = || [client.local_addr(), client.peer_addr()].map(|name| name.unwrap().ip());
    assert_eq!(names(), [rig.client, rig.server.ip()]);
    rig.remove("own_name4");
    rig.remove("peer_name4");
    assert_eq!(names(), [rig.node; 2]);
}

#[test]
fn options_that_reach_beyond_the_connection_are_refused() {
    let rig = Rig::new();
    let bind_to_ifindex = 62;
    let forbidden = [
        (SOL_SOCKET, libc::SO_MARK),
        (SOL_SOCKET, bind_to_ifindex),
        (SOL_SOCKET, libc::SO_SNDBUFFORCE),
        (SOL_SOCKET, libc::SO_DONTROUTE),
        (IPPROTO_IP, libc::IP_TRANSPARENT),
        (IPPROTO_TCP, libc::TCP_REPAIR),
    ];
    for socket in every_kind(&rig) {
        for (level, name) in forbidden {
            assert_eq!(set_option(&socket, level, name, 1).unwrap_err().raw_os_error(), Some(libc::EPERM));
        }
        set_option(&socket, IPPROTO_TCP, libc::TCP_NODELAY, 1).unwrap();
    }
    rig.remove("set_option");
    if rig.has_lsm() {
        rig.remove("forbid_options");
    }
    let spare = rig.spare();
    forbidden.iter().for_each(|&(level, name)| set_option(&spare, level, name, 1).unwrap());
}

#[test]
fn a_priority_can_be_set_and_read_back_but_has_no_effect() {
    let rig = Rig::new();
    let (client, _server) = rig.connection();
    let read = || {
        [(IPPROTO_IP, libc::IP_TOS), (SOL_SOCKET, libc::SO_PRIORITY)]
            .map(|(level, name)| option::<i32>(&client, level, name).unwrap())
    };
    set_option(&client, IPPROTO_IP, libc::IP_TOS, 0x10).unwrap();
    assert_eq!(read(), [0x10, 6], "as the kernel would answer");
    rig.remove("get_option");
    assert_eq!(read(), [0, 0], "what the kernel really uses");
}

#[test]
fn timestamps_never_bring_the_packet() {
    let rig = Rig::new();
    for socket in every_kind(&rig) {
        let flags = || option::<u32>(&socket, SOL_SOCKET, libc::SO_TIMESTAMPING).unwrap();
        assert_eq!(flags(), libc::SOF_TIMESTAMPING_OPT_TSONLY);
        set_option(&socket, SOL_SOCKET, libc::SO_TIMESTAMPING, libc::SOF_TIMESTAMPING_SOFTWARE).unwrap();
        assert_eq!(flags(), libc::SOF_TIMESTAMPING_OPT_TSONLY | libc::SOF_TIMESTAMPING_SOFTWARE);
    }
}

#[test]
fn the_original_destination_is_never_the_node() {
    let rig = Rig::new();
    let track = "add table ip t; add chain ip t c { type filter hook output priority 0; }; add rule ip t c ct state new";
    assert!(std::process::Command::new("nft").arg(track).status().unwrap().success());
    let (client, _server) = rig.connection();
    let original = || {
        option::<[u8; 16]>(&client, IPPROTO_IP, libc::SO_ORIGINAL_DST).map(|it| [it[4], it[5], it[6], it[7]])
    };
    if rig.has_lsm() {
        assert_eq!(original().unwrap_err().kind(), io::ErrorKind::NotFound);
        rig.remove("hide_options");
    }
    assert_eq!(original().unwrap(), [10, 244, 2, 2]);
    rig.remove("get_option");
    assert_eq!(original().unwrap(), [127, 0, 0, 1]);
}

#[test]
fn the_nodes_interfaces_are_hidden_exactly_when_the_kernel_has_bpf_lsm() {
    let rig = Rig::new();
    let lists_interfaces = |socket: BorrowedFd<'_>| {
        // A null buffer asks only for the size of the list.
        let mut request = [0_u64; 2];
        // SAFETY: `request` is as large as an `ifconf`.
        unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFCONF, request.as_mut_ptr()) == 0 }
    };
    let (lsm, sockets) = (rig.has_lsm(), every_kind(&rig));
    assert_eq!(sockets.each_ref().map(|socket| lists_interfaces(socket.as_fd())), [!lsm; 4]);
    assert!(lists_interfaces(rig.listener.as_ref().unwrap().as_fd()), "a pod's own sockets are left alone");
    if lsm {
        rig.remove("forbid_ioctl");
        assert!(lists_interfaces(sockets[0].as_fd()));
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_32_bit_system_call_sets_the_type_of_service_exactly_when_the_kernel_lacks_bpf_lsm() {
    /// In a child, which a kernel without 32-bit system calls kills.
    fn set_by_32_bit_call(socket: &OwnedFd, tos: i32) {
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the child makes only system calls, on a page of its own, and never returns.
        unsafe {
            match libc::fork() {
                0 => {
                    let value =
                        libc::mmap(std::ptr::null_mut(), 4096, protection, flags | libc::MAP_32BIT, -1, 0);
                    value.cast::<i32>().write(tos);
                    std::arch::asm!(
                        "xchg rbx, {socket}", "int 0x80", "xchg rbx, {socket}",
                        socket = inout(reg) i64::from(socket.as_raw_fd()) => _,
                        inout("eax") 366 => _, in("ecx") IPPROTO_IP, in("edx") libc::IP_TOS, in("rsi") value, in("edi") 4,
                    );
                    libc::_exit(0)
                }
                child => libc::waitpid(child, std::ptr::null_mut(), 0),
            };
        }
    }
    let takes_effect = |socket: OwnedFd| {
        set_by_32_bit_call(&socket, 0x10);
        sockopt::ip_tos(&socket).unwrap() == 0x10
    };
    let rig = Rig::new();
    rig.remove("get_option");
    let kernel_has_such_calls = takes_effect(rig.listener.as_ref().unwrap().try_clone().unwrap().into());
    assert_eq!(takes_effect(rig.spare()), kernel_has_such_calls && !rig.has_lsm());
    if rig.has_lsm() {
        rig.remove("forbid_options");
        assert_eq!(takes_effect(rig.spare()), kernel_has_such_calls);
    }
}

#[test]
fn the_guard_takes_every_option_that_the_shim_copies() {
    let rig = Rig::of("fd00:1::2", "[fd00:2::2]:80", "::1");
    let ordinary = net::socket(net::AddressFamily::INET6, net::SocketType::STREAM, None).unwrap();
    let levels = [SOL_SOCKET, IPPROTO_TCP, IPPROTO_IP, libc::IPPROTO_IPV6];
    let all = levels.into_iter().flat_map(|level| (0..100).map(move |name| (level, name)));
    let copied: Vec<_> = all.filter(|&(level, name)| Options::of(level, name).suit_a_listener()).collect();
    assert!(copied.len() > 30);
    for (level, name) in copied {
        let (mut value, spare) = ([0; 16], rig.spare());
        let length = Borrowed(ordinary.as_fd()).option(level, name, &mut value).unwrap();
        let [in_pod, on_host] =
            [&ordinary, &spare].map(|it| Borrowed(it.as_fd()).set_option(level, name, &value[..length]));
        assert_eq!(on_host, in_pod, "option {name} of level {level}");
    }
}
