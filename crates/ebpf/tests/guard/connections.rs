//! What an ordinary program sees of a lane connection.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, TcpStream};

use hostlane_ebpf::guard;
use hostlane_ebpf::guard::records::{Pod, Role, Usage};
use hostlane_kernel::diag::SocketDiag;
use rustix::io::Errno;
use rustix::net::{self, sockopt};

use crate::calls::WIDTHS;
use crate::rig::*;

fn assert_shows_pod_addresses(rig: &Rig) {
    let (mut client, mut server) = rig.connection();
    let source = client.local_addr().unwrap();
    assert_eq!((source.ip(), client.peer_addr().unwrap()), (rig.client, rig.server));
    assert_eq!((server.local_addr().unwrap(), server.peer_addr().unwrap()), (rig.server, source));

    client.write_all(b"only these bytes").unwrap();
    drop(client);
    let mut received = String::new();
    server.read_to_string(&mut received).unwrap();
    assert_eq!(received, "only these bytes");
}

#[test]
fn both_ends_see_pod_addresses_in_either_family_over_either_node_network() {
    assert_shows_pod_addresses(&Rig::new());
    assert_shows_pod_addresses(&Rig::of("fd00:1::2", "[fd00:2::2]:80", "::1"));
    assert_shows_pod_addresses(&Rig::of("fd00:1::2", "[fd00:2::2]:80", "127.0.0.1"));
}

#[test]
fn the_client_is_known_under_syn_cookies() {
    let rig = Rig::new();
    fs::write("/proc/sys/net/ipv4/tcp_syncookies", "2").unwrap();
    assert_shows_pod_addresses(&rig);

    let counters = fs::read_to_string("/proc/thread-self/net/netstat").unwrap();
    let [names, values] = [0, 1].map(|line| counters.lines().nth(line).unwrap().split(' '));
    assert_eq!(names.zip(values).find(|(name, _)| *name == "SyncookiesRecv").unwrap().1, "1");
}

#[test]
fn a_port_refuses_the_instant_its_listener_closes_and_admits_the_instant_another_opens() {
    let mut rig = Rig::new();
    rig.listener = None;
    let spare = rig.spare();
    assert_eq!(net::connect(&spare, &rig.server), Err(Errno::CONNREFUSED));
    rig.listen();
    assert_eq!(net::connect(&spare, &rig.server), Ok(()), "a program may try the same socket again");
}

#[test]
fn a_refusal_leaves_the_spare_usable() {
    let rig = Rig::new();
    let spare = rig.spare();
    rig.guard.leases.insert(&LEASE, &1).unwrap();
    assert_eq!(net::connect(&spare, &rig.server), Err(NO_GRANT));
    rig.guard.leases.insert(&LEASE, &u64::MAX).unwrap();
    assert_eq!(net::connect(&spare, &rig.server), Ok(()));
}

#[test]
fn a_pod_at_its_quota_is_refused_until_a_connection_closes() {
    let rig = Rig::new();
    rig.guard.pods.insert(&CLIENT, &Pod { max_connections: 1, ..Pod::default() }).unwrap();
    let (client, _server) = rig.connection();
    assert_eq!(rig.dial().unwrap_err(), Errno::DQUOT);
    sockopt::set_socket_linger(&client, Some(std::time::Duration::ZERO)).unwrap();
    drop(client);
    rig.connection();
}

#[test]
fn ports_in_time_wait_count_against_the_pod_that_left_them() {
    let rig = Rig::new();
    rig.guard.pods.insert(&CLIENT, &Pod { max_connections: 16_384, ..Pod::default() }).unwrap();
    rig.guard.usages.insert(&CLIENT, &Usage { dialed: 16_380, ..Usage::default() }).unwrap();
    let closes_first = |_| rig.dial().map(drop).map(|()| drop(rig.accept_within(PATIENTLY)));
    // The count starts again four times a second, so not every connection meets the last one's port.
    assert_eq!((0..100).try_for_each(closes_first), Err(Errno::DQUOT));
    assert_eq!(rig.guard.usages.get(&CLIENT).unwrap().connections(), 16_380);
    std::thread::sleep(BRIEFLY);
    rig.connection();
}

#[test]
fn a_connections_buffers_are_listed() {
    let rig = Rig::new();
    let (mut client, mut server) = rig.connection();
    let buffered = || {
        let sockets = guard::lane_sockets(&rig.paths.pins, &mut SocketDiag::open().unwrap()).unwrap();
        sockets.iter().find(|socket| socket.tag.role == Role::CLIENT).unwrap().buffered
    };
    server.write_all(&[0; 10_000]).unwrap();
    client.read_exact(&mut [0]).unwrap();
    assert!((10_000..100_000).contains(&buffered()));
    client.set_nonblocking(true).unwrap();
    while client.write(&[0; 100_000]).is_ok() {}
    assert!(buffered() > 200_000);
}

#[test]
fn a_lane_port_is_not_free_while_a_pod_keeps_any_socket_on_it() {
    let mut rig = Rig::new();
    let (client, server) = rig.connection();
    let is_free = || guard::sockets::is_free(LANE_PORT, 12_345);
    drop(server);
    (&client).read_to_end(&mut Vec::new()).unwrap();
    drop(client);
    net::shutdown(&rig.companion, net::Shutdown::Read).unwrap();
    assert!(!is_free(), "it could listen again");
    rig.companion = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    assert!(is_free(), "TIME_WAIT does not count");
}

#[test]
fn revocation_reaches_every_copy_of_both_ends() {
    let rig = Rig::new();
    let (client, server) = rig.connection();
    let copies = [&client, &server].map(|end| end.try_clone().unwrap());

    let mut diag = SocketDiag::open().unwrap();
    let sockets = guard::lane_sockets(&rig.paths.pins, &mut diag).unwrap();
    let accepted = sockets.iter().find(|socket| socket.tag.role == Role::SERVER).unwrap();
    assert_eq!((accepted.tag.sandbox, accepted.tag.peer_pod.ip()), (SERVER, rig.client));
    assert!(diag.destroy(accepted).unwrap());

    let errors = copies.map(|mut copy: TcpStream| copy.read(&mut [0]).unwrap_err().kind());
    assert_eq!(errors, [ErrorKind::ConnectionReset, ErrorKind::ConnectionAborted]);
    assert!(!diag.destroy(accepted).unwrap());
    assert!(WIDTHS.iter().all(|width| width.write(&client).is_err() && width.write(&server).is_err()));
}

#[test]
fn loading_the_guard_again_disturbs_neither_connections_nor_grants() {
    let rig = Rig::new();
    let (client, _server) = rig.connection();
    guard::load::load(&rig.paths).unwrap();
    assert_eq!(client.local_addr().unwrap().ip(), "10.244.1.2".parse::<IpAddr>().unwrap());
    assert_shows_pod_addresses(&rig);
}
