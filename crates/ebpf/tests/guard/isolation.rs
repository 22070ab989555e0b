//! What a pod cannot do with a host socket.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};

use hostlane_kernel::socket::{Borrowed, option, set_option};
use hostlane_wire::options::{Options, Socket};
use libc::{IPPROTO_IP, IPPROTO_TCP, SOL_SOCKET};
use rustix::io::Errno;
use rustix::net::{self, sockopt};

use crate::calls::WIDTHS;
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
        for (socket, width) in
            sockets.iter().flat_map(|socket| WIDTHS.iter().map(move |width| (socket, width)))
        {
            assert_eq!(width.connect(socket, target), Err(NO_GRANT));
            assert_eq!(width.connect(socket, SocketAddr::new(rig.server.ip(), 81)), Err(NO_GRANT));
            assert_eq!(width.fast_open(socket, target), Err(NO_GRANT));
        }
        rig.remove(program);
        net::connect(&sockets[0], &target).unwrap();
    }
}

#[test]
fn a_pod_cannot_use_another_pods_grant() {
    let rig = Rig::new();
    WIDTHS
        .iter()
        .for_each(|width| assert_eq!(width.connect(rig.spare_of(SERVER), rig.server), Err(NO_GRANT)));
}

#[test]
fn a_socket_of_another_namespace_cannot_use_a_grant() {
    let rig = Rig::new();
    let outsider = std::thread::scope(|scope| {
        let elsewhere = || nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).map(|()| rig.spare());
        scope.spawn(elsewhere).join().unwrap().unwrap()
    });
    WIDTHS.iter().for_each(|width| assert_eq!(width.connect(&outsider, rig.server), Err(NO_GRANT)));
}

#[test]
fn sockets_stay_guarded_after_an_uninstall() {
    let rig = Rig::new();
    let (sockets, private) = (every_kind(&rig).map(disconnected), TcpListener::bind((rig.node, 0)).unwrap());
    rig.uninstall();
    for (socket, width) in sockets.iter().flat_map(|socket| WIDTHS.iter().map(move |width| (socket, width))) {
        assert_eq!(width.connect(socket, private.local_addr().unwrap()), Err(NO_GRANT));
        assert_eq!(width.bind(socket, SocketAddr::new(rig.node, 8080)), Err(Errno::INVAL));
    }
    assert_eq!(net::connect(&sockets[0], &rig.server), Err(Errno::DQUOT), "not even under its grant");
}

#[test]
fn no_host_socket_binds() {
    let rig = Rig::new();
    let address = SocketAddr::new(rig.node, 8080);
    let sockets = every_kind(&rig).map(disconnected);
    for socket in &sockets {
        WIDTHS.iter().for_each(|width| assert_eq!(width.bind(socket, address), Err(Errno::INVAL)));
    }
    rig.remove("forbid_bind4");
    net::bind(&sockets[0], &address).unwrap();
}

#[test]
fn a_spare_made_to_listen_serves_nobody() {
    for width in WIDTHS {
        let rig = Rig::new();
        let spare = rig.spare();
        width.listen(&spare).unwrap();
        rig.remove("own_name4");
        let taken = SocketAddr::new(
            rig.node,
            SocketAddr::try_from(net::getsockname(&spare).unwrap()).unwrap().port(),
        );
        assert_eq!(TcpStream::connect_timeout(&taken, BRIEFLY).unwrap_err().kind(), io::ErrorKind::TimedOut);
        rig.remove("admit");
        TcpStream::connect(taken).unwrap();
    }
}

#[test]
fn names_never_show_the_node() {
    let rig = Rig::new();
    let (client, _server) = rig.connection();
    let assert_names =
        |expected| WIDTHS.iter().for_each(|it| assert_eq!(it.names(&client).map(|name| name.ip()), expected));
    assert_names([rig.client, rig.server.ip()]);
    rig.remove("own_name4");
    rig.remove("peer_name4");
    assert_names([rig.node; 2]);
}

#[test]
fn options_that_reach_beyond_the_connection_are_refused_until_it_is_made() {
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
    for socket in [rig.spare(), rig.companion.try_clone().unwrap().into()] {
        for (level, name) in forbidden {
            assert_eq!(set_option(&socket, level, name, 1).unwrap_err().raw_os_error(), Some(libc::EPERM));
        }
        set_option(&socket, IPPROTO_TCP, libc::TCP_NODELAY, 1).unwrap();
    }
    rig.remove("set_option");
    let spare = rig.spare();
    forbidden.iter().for_each(|&(level, name)| set_option(&spare, level, name, 1).unwrap());
}

#[test]
fn a_connections_mark_and_link_are_only_pretended_and_it_takes_no_filter() {
    let rig = Rig::new();
    let (client, server) = rig.connection();
    let routing = [libc::SO_MARK, libc::SO_DONTROUTE, 62];
    for socket in [&client, &server] {
        routing.iter().for_each(|name| set_option(socket, SOL_SOCKET, *name, 7).unwrap());
        assert_eq!(option::<u32>(socket, SOL_SOCKET, libc::SO_MARK).unwrap(), 7);
        for (level, name) in [(SOL_SOCKET, libc::SO_ATTACH_FILTER), (IPPROTO_TCP, libc::TCP_REPAIR)] {
            assert_eq!(set_option(socket, level, name, 1).unwrap_err().raw_os_error(), Some(libc::EPERM));
        }
    }
    rig.remove("get_option");
    assert_eq!(routing.map(|name| option::<u32>(&client, SOL_SOCKET, name).unwrap()), [0; 3]);
}

#[test]
fn no_upper_layer_but_tls_is_taken() {
    let rig = Rig::new();
    // Every kernel that has MPTCP knows that name, and answers with an error of its own.
    let ask =
        |name: [u8; 8]| set_option(rig.spare(), IPPROTO_TCP, libc::TCP_ULP, name).unwrap_err().raw_os_error();
    assert_eq!([*b"mptcp\0\0\0", *b"smc\0\0\0\0\0", *b"espintcp"].map(ask), [Some(libc::ENOENT); 3]);
    let ordinary = net::socket(net::AddressFamily::INET, net::SocketType::STREAM, None).unwrap();
    let [in_pod, on_host] =
        [ordinary, rig.spare()].map(|it| WIDTHS[0].set_option(it, IPPROTO_TCP, libc::TCP_ULP, b"tls"));
    assert_eq!(on_host, in_pod);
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
