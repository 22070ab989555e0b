//! A TCP listener that no caller can fill up.
//!
//! A new connection is never refused. Past a limit it displaces an old one, so connections that are merely
//! held open keep nobody out, not even those who share their address through a node's NAT.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::{FusedFuture, FutureExt};
use futures::{Stream, future, stream};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::oneshot;
use tonic::transport::server::{Connected, TcpConnectInfo};

pub const MAX_PER_ADDRESS: usize = 64;
const BACKLOG: u32 = 4096;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

pub struct Listener {
    socket: TcpListener,
    capacity: usize,
    /// Oldest first. Dropping a sender ends its connection.
    held: HashMap<IpAddr, VecDeque<oneshot::Sender<()>>>,
    /// No less than the connections that are open.
    count: usize,
}

pub struct Connection {
    pub peer: IpAddr,
    stream: TcpStream,
    displaced: future::Fuse<oneshot::Receiver<()>>,
}

/// Container runtimes start a process with 1,024. Returns how many it may now have.
pub fn raise_descriptor_limit() -> usize {
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

impl Listener {
    /// On a node without IPv6, `[::]` stands for `0.0.0.0`.
    pub fn bind(address: SocketAddr, capacity: usize) -> io::Result<Self> {
        Self::open(address, capacity, false)
    }

    /// With `shares_port`, a listener at another of the node's addresses may have the same port.
    pub(crate) fn open(address: SocketAddr, capacity: usize, shares_port: bool) -> io::Result<Self> {
        let listen = |address: SocketAddr| {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.set_reuseport(shares_port)?;
            socket.set_nodelay(true)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)
        };
        let socket = match listen(address) {
            Err(error) if address.ip().is_unspecified() && error.kind() != io::ErrorKind::AddrInUse => {
                listen((Ipv4Addr::UNSPECIFIED, address.port()).into())
            }
            bound => bound,
        };
        Ok(Self { socket: socket?, capacity, held: HashMap::new(), count: 0 })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    pub async fn accept(&mut self) -> Connection {
        loop {
            match self.socket.accept().await {
                Ok((stream, peer)) => {
                    let peer = peer.ip().to_canonical();
                    return Connection { peer, stream, displaced: self.admit(peer).fuse() };
                }
                // Out of descriptors, most likely, and the connection stays in the queue.
                Err(_) => tokio::time::sleep(ACCEPT_BACKOFF).await,
            }
        }
    }

    pub fn incoming(&mut self) -> impl Stream<Item = io::Result<Connection>> {
        stream::unfold(self, |listener| async move { Some((Ok(listener.accept().await), listener)) })
    }

    fn admit(&mut self, peer: IpAddr) -> oneshot::Receiver<()> {
        if self.count >= self.capacity {
            self.held.values_mut().for_each(|held| held.retain(|open| !open.is_closed()));
            self.held.retain(|_, held| !held.is_empty());
            self.count = self.held.values().map(VecDeque::len).sum();
        }
        if self.count >= self.capacity {
            self.held.values_mut().max_by_key(|held| held.len()).and_then(VecDeque::pop_front);
        }
        let held = self.held.entry(peer).or_default();
        held.retain(|open| !open.is_closed());
        if held.len() >= MAX_PER_ADDRESS {
            held.pop_front();
        }
        let (open, displaced) = oneshot::channel();
        held.push_back(open);
        self.count += 1;
        displaced
    }
}

impl Connection {
    fn stream(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut TcpStream>> {
        if self.displaced.is_terminated() || self.displaced.poll_unpin(context).is_ready() {
            return Err(io::Error::new(io::ErrorKind::ConnectionAborted, "displaced by newer connections"));
        }
        Ok(Pin::new(&mut self.stream))
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream(context)?.poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_shutdown(context)
    }
}

impl Connected for Connection {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        self.stream.connect_info()
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    /// The accepted ends of connections from 127.0.0.HOST, for each host in turn, and whether each survives.
    async fn survivors(capacity: usize, hosts: impl IntoIterator<Item = u8>) -> Vec<bool> {
        let mut listener = Listener::bind((Ipv4Addr::LOCALHOST, 0).into(), capacity).unwrap();
        let mut pairs = Vec::new();
        for host in hosts {
            let client = TcpSocket::new_v4().unwrap();
            client.bind(([127, 0, 0, host], 0).into()).unwrap();
            let client = client.connect(listener.address().unwrap()).await.unwrap();
            pairs.push((client, listener.accept().await));
        }
        let mut alive = Vec::new();
        for (_, accepted) in &mut pairs {
            alive.push(accepted.write_all(b"x").await.is_ok());
        }
        alive
    }

    #[tokio::test]
    async fn an_address_past_its_share_displaces_only_its_own_oldest() {
        let alive = survivors(1000, [2].into_iter().chain([3; MAX_PER_ADDRESS + 2])).await;
        assert_eq!(alive, [&[true, false, false][..], &[true; MAX_PER_ADDRESS]].concat());
    }

    #[tokio::test]
    async fn a_full_listener_makes_room_at_the_cost_of_whoever_holds_most() {
        assert_eq!(survivors(4, [2, 3, 3, 3, 4, 5]).await, [true, false, false, true, true, true]);
    }
}
