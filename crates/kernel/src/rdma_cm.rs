//! One use of the RDMA connection manager. The layouts are those of `<rdma/rdma_user_cm.h>`.

use std::fs::File;
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use zerocopy::IntoBytes;

const CREATE_ID: u32 = 0;
const RESOLVE_IP: u32 = 3;
const RESOLVE_ROUTE: u32 = 4;
const CONNECT: u32 = 6;
const GET_EVENT: u32 = 12;
const ADDRESS_RESOLVED: u32 = 0;
const ROUTE_RESOLVED: u32 = 2;
const REJECTED: u32 = 8;
const PORT_SPACE_TCP: u16 = 0x106;

/// Asks for a connection to a port where nothing listens. The refusal proves that packets pass both ways.
/// `manager` is `/dev/infiniband/rdma_cm`, and the request leaves from the caller's network namespace.
pub fn knock(manager: File, peer: Ipv4Addr, timeout: Duration) -> io::Result<()> {
    let (manager, mut id, millis) = (Manager(manager), 0_u32, timeout.as_millis() as u32);
    // The kernel reports nothing to an ID whose context is zero.
    manager.command(
        CREATE_ID,
        [1_u64.as_bytes(), [PORT_SPACE_TCP, 0, 0, 0].as_bytes()],
        Some(id.as_mut_bytes()),
    )?;
    let destination = [(libc::AF_INET as u16).as_bytes(), &[0, 1], &peer.octets(), &[0; 20]].concat();
    let addresses = [&[0; 28], &destination[..], [id, millis].as_bytes()].concat();
    manager.command(RESOLVE_IP, [&addresses, &[]], None)?;
    manager.expect(ADDRESS_RESOLVED, "resolving the address", timeout)?;
    manager.command(RESOLVE_ROUTE, [[id, millis].as_bytes(), &[]], None)?;
    manager.expect(ROUTE_RESOLVED, "resolving the route", timeout)?;
    // The parameters end with the flag that says that they are valid.
    let parameters = [&[0; 271][..], &[1], [id, 0].as_bytes()].concat();
    manager.command(CONNECT, [&parameters, &[]], None)?;
    manager.expect(REJECTED, "connecting", timeout)
}

struct Manager(File);

impl Manager {
    /// The response's address goes between the two parts of the command.
    fn command(&self, kind: u32, [before, after]: [&[u8]; 2], response: Option<&mut [u8]>) -> io::Result<()> {
        let room = response.as_ref().map_or(0, |it| it.len() as u16);
        let address = response.map(|it| (it.as_mut_ptr() as u64).to_ne_bytes());
        let body = [before, address.as_slice().as_flattened(), after].concat();
        (&self.0).write_all(&[kind.as_bytes(), [body.len() as u16, room].as_bytes(), &body].concat())
    }

    fn expect(&self, wanted: u32, step: &str, timeout: Duration) -> io::Result<()> {
        let timeout = timeout.try_into().map_err(io::Error::other)?;
        if poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&timeout))? == 0 {
            return Err(io::Error::other(format!("{step}: no answer")));
        }
        let mut event = [0_u32; 84];
        self.command(GET_EVENT, [&[], &[]], Some(event.as_mut_bytes()))?;
        match (event[3], event[4] as i32) {
            (kind, _) if kind == wanted => Ok(()),
            (kind, status) => Err(io::Error::other(format!("{step}: event {kind}, with status {status}"))),
        }
    }
}
