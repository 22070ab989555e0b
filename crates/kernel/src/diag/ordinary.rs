//! Listing a namespace's ordinary TCP sockets, as `ss` does.

use std::collections::HashSet;
use std::net::IpAddr;

use super::*;

#[derive(Clone, Debug)]
pub struct TcpConnection {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// Whether something listens on its local port.
    pub accepted: bool,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub round_trip: Duration,
    pub retransmissions: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct TcpListener {
    pub address: IpAddr,
    pub port: u16,
    pub cookie: u64,
    /// Whether it has something that no option reads back, such as a TCP-MD5 key or a filter.
    pub has_attachments: bool,
    /// Whether as many connections wait as its backlog holds.
    pub is_full: bool,
}

impl SocketDiag {
    /// Leaves out placeholders, which have never had a segment.
    pub fn connections(&mut self) -> io::Result<Vec<TcpConnection>> {
        let (mut listening, mut connections) = (HashSet::new(), Vec::new());
        self.dump(OPEN, ExtensionFlags::INFO, &[], |response| match response.header.socket_id {
            SocketId { destination_port: 0, source_port, .. } => drop(listening.insert(source_port)),
            _ => connections.extend(connection(response)),
        })?;
        connections.iter_mut().for_each(|it| it.accepted = listening.contains(&it.local.port()));
        Ok(connections)
    }

    pub fn listeners(&mut self) -> io::Result<Vec<TcpListener>> {
        let mut listeners = Vec::new();
        self.dump(StateFlags::LISTEN, ExtensionFlags::SKMEMINFO, &[], |InetResponse { header, nlas }| {
            listeners.push(TcpListener {
                address: header.socket_id.source_address,
                port: header.socket_id.source_port,
                cookie: u64::from_ne_bytes(header.socket_id.cookie),
                is_full: header.recv_queue > header.send_queue,
                has_attachments: nlas
                    .iter()
                    .any(|it| matches!(it, Nla::MemInfo(memory) if memory.options > 0)),
            });
        })?;
        Ok(listeners)
    }
}

fn connection(response: InetResponse) -> Option<TcpConnection> {
    let info = response.nlas.iter().find_map(|attribute| match attribute {
        Nla::TcpInfo(bytes) => Some(TcpInfo::from_prefix(bytes)),
        _ => None,
    });
    let (id, info) = (response.header.socket_id, info.unwrap_or_default());
    (info.segments_sent > 0 || info.segments_received > 0).then(|| TcpConnection {
        local: SocketAddr::new(id.source_address.to_canonical(), id.source_port),
        peer: SocketAddr::new(id.destination_address.to_canonical(), id.destination_port),
        accepted: false,
        bytes_sent: info.bytes_acked,
        bytes_received: info.bytes_received,
        round_trip: Duration::from_micros(info.round_trip_micros.into()),
        retransmissions: info.retransmissions,
    })
}
