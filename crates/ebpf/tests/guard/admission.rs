//! Which SYNs a companion completes a handshake for.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpStream};

use rustix::io::Errno;

use crate::calls::{WIDTHS, Width};
use crate::rig::*;

fn connect_as_the_node(rig: &Rig) -> Result<TcpStream, ErrorKind> {
    TcpStream::connect_timeout(&SocketAddr::new(rig.node, LANE_PORT), BRIEFLY).map_err(|error| error.kind())
}

#[test]
fn a_syn_without_the_option_is_refused_even_from_the_node_itself() {
    let rig = Rig::new();
    assert_eq!(connect_as_the_node(&rig).unwrap_err(), ErrorKind::ConnectionRefused);
}

#[test]
fn a_ticket_holds_only_for_its_own_lane_port_from_its_own_node_until_it_is_removed() {
    let rig = Rig::new();
    rig.set_ticket(|ticket| ticket.port_id += 1);
    assert_eq!(rig.dial().unwrap_err(), Errno::CONNREFUSED, "the lane port has been reused");
    rig.set_ticket(|ticket| ticket.client_node = "127.0.0.2".parse::<IpAddr>().unwrap().into());
    assert_eq!(rig.dial().unwrap_err(), Errno::CONNREFUSED, "another node has the ticket");
    rig.guard.tickets.remove(&TICKET);
    assert_eq!(rig.dial().unwrap_err(), Errno::CONNREFUSED, "policy has changed");
    assert!(rig.accept_within(BRIEFLY).is_none());
    rig.set_ticket(|_| ());
    rig.connection();
}

#[test]
fn a_pod_that_strips_its_companions_program_admits_nobody() {
    let rig = Rig::new();
    let strip = |width: &Width| {
        width.set_option(&rig.companion, libc::SOL_SOCKET, libc::SO_DETACH_REUSEPORT_BPF, &[0; 4])
    };
    assert_eq!(strip(&Width::Native), Err(Errno::PERM));
    rig.remove("set_option");
    strip(WIDTHS.last().unwrap()).unwrap();

    assert_eq!(connect_as_the_node(&rig).unwrap_err(), ErrorKind::TimedOut);
    rig.remove("admit");
    connect_as_the_node(&rig).unwrap();
}
