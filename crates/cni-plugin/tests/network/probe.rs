//! Finds out, with real packets and many at a time, which connections get through.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU16, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use hostlane_model::policy::Protocol;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, ipproto};

use crate::namespace::{Namespace, TIMEOUT};

/// Numbers SCTP probes, so that each is a new association.
static ASSOCIATIONS: AtomicU16 = AtomicU16::new(0);

#[derive(Clone, Copy)]
pub struct Probe<'a> {
    pub from: &'a Namespace,
    /// The address to send from, if not the one that the kernel would choose.
    pub source: Option<IpAddr>,
    pub to: SocketAddr,
    /// `None` is an ICMP echo.
    pub protocol: Option<Protocol>,
    pub passes: bool,
}

/// Sockets that answer probes.
#[derive(Default)]
pub struct Servers {
    tcp: Vec<TcpListener>,
    udp: Vec<UdpSocket>,
    sctp: Vec<OwnedFd>,
}

impl<'a> Probe<'a> {
    pub fn new(from: &'a Namespace, protocol: Protocol, to: impl Into<SocketAddr>, passes: bool) -> Self {
        Self { from, source: None, to: to.into(), protocol: Some(protocol), passes }
    }

    fn send(&self, association: u16) -> OwnedFd {
        let v4 = self.to.is_ipv4();
        let echo = [if v4 { 8 } else { 128 }, 0, 0, 0, 0, 0, 0, 0];
        let (kind, protocol, payload) = match self.protocol {
            Some(Protocol::Tcp) => (SocketType::STREAM, ipproto::TCP, Vec::new()),
            Some(Protocol::Udp) => (SocketType::DGRAM, ipproto::UDP, b"probe".into()),
            Some(Protocol::Sctp) => (SocketType::RAW, ipproto::SCTP, sctp_init(association, self.to.port())),
            None => (SocketType::DGRAM, if v4 { ipproto::ICMP } else { ipproto::ICMPV6 }, echo.into()),
        };
        let socket = open(if v4 { AddressFamily::INET } else { AddressFamily::INET6 }, kind, protocol);
        if let Some(source) = self.source {
            net::bind(&socket, &SocketAddr::new(source, 0)).unwrap();
        }
        let port = if kind == SocketType::RAW { 0 } else { self.to.port() };
        if net::connect(&socket, &SocketAddr::new(self.to.ip(), port)).is_ok() && !payload.is_empty() {
            net::send(&socket, &payload, SendFlags::empty()).unwrap();
        }
        socket
    }
}

impl Servers {
    /// UDP is answered at `addresses`, which is where replies must come from.
    pub fn add(&mut self, host: &Namespace, addresses: &[IpAddr], ports: &[u16]) {
        host.sh("echo 0 0 >/proc/sys/net/ipv4/ping_group_range");
        self.tcp.extend(ports.iter().map(|port| host.listen(*port)));
        host.enter(|| {
            for &address in addresses {
                self.udp.extend(ports.iter().map(|port| UdpSocket::bind((address, *port)).unwrap()));
            }
            self.sctp.extend(
                [AddressFamily::INET, AddressFamily::INET6]
                    .map(|family| open(family, SocketType::RAW, ipproto::SCTP)),
            );
        });
        self.tcp.iter().for_each(|listener| listener.set_nonblocking(true).unwrap());
        self.udp.iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
    }

    /// The probes that did not do as expected. The kernel handles packets in the order sent, so once those
    /// that should pass have been answered, any other that was let through has been too.
    pub fn surprises(&self, probes: &[Probe]) -> Vec<String> {
        let mut sent = Vec::new();
        for batch in probes.chunk_by(|one, next| std::ptr::eq(one.from, next.from)) {
            let numbered = batch
                .iter()
                .map(|probe| (probe, 1024 + ASSOCIATIONS.fetch_add(1, Ordering::Relaxed) % 60_000));
            batch[0]
                .from
                .enter(|| sent.extend(numbered.map(|(probe, number)| (probe, number, probe.send(number)))));
        }
        let mut associations = BTreeSet::new();
        let mut survey = || {
            thread::sleep(Duration::from_millis(10));
            self.answer(&mut associations);
            let passed = |&(probe, number, ref socket): &(&Probe, u16, OwnedFd)| match probe.protocol {
                Some(Protocol::Tcp) => net::getpeername(socket).is_ok(),
                Some(Protocol::Sctp) => associations.contains(&number),
                _ => net::recv(socket, &mut [0; 16], RecvFlags::PEEK).is_ok(),
            };
            sent.iter().filter(|sent| passed(sent) != sent.0.passes).map(|sent| sent.0).collect::<Vec<_>>()
        };
        let deadline = Instant::now() + TIMEOUT / 4;
        while survey().iter().any(|probe| probe.passes) && Instant::now() < deadline {}
        let describe = |probe: &Probe| {
            let outcome = if probe.passes { "was stopped" } else { "got through" };
            format!(
                "{:?} from {} to {} {outcome}",
                probe.protocol,
                probe.from.sh("ip -br addr show scope global"),
                probe.to
            )
        };
        survey().into_iter().take(5).map(describe).collect()
    }

    #[track_caller]
    pub fn expect(&self, probes: &[Probe]) {
        assert_eq!(self.surprises(probes), Vec::<String>::new());
    }

    fn answer(&self, associations: &mut BTreeSet<u16>) {
        self.tcp.iter().for_each(|listener| while listener.accept().is_ok() {});
        let mut packet = [0; 128];
        for socket in &self.udp {
            while let Ok((length, client)) = socket.recv_from(&mut packet) {
                socket.send_to(&packet[..length], client).ok();
            }
        }
        for socket in &self.sctp {
            while let Ok((length, _)) = net::recv(socket, &mut packet, RecvFlags::empty()) {
                associations.insert(u16::from_be_bytes([packet[length - 2], packet[length - 1]]));
            }
        }
    }
}

fn open(family: AddressFamily, kind: SocketType, protocol: net::Protocol) -> OwnedFd {
    net::socket_with(family, kind, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC, Some(protocol)).unwrap()
}

/// An INIT that conntrack accepts, which ends in `association`. Not every kernel has SCTP sockets.
fn sctp_init(association: u16, port: u16) -> Vec<u8> {
    let [number, port] = [association, port].map(u16::to_be_bytes);
    let chunk = [1, 0, 0, 20, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1, 0, 1, 0, 0];
    let mut packet = [&number[..], &port, &[0; 8], &chunk, &number].concat();
    let step = |crc: u32, _| (crc >> 1) ^ (0x82f6_3b78 * (crc & 1));
    let crc32c = !packet.iter().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), step));
    packet[8..12].copy_from_slice(&crc32c.to_le_bytes());
    packet
}
