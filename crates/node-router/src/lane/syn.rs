//! Bare SYNs over the pod network: sending one from a client's pod, and watching for it in a server's.
//!
//! No handshake completes, since the client's kernel resets whatever answers. So neither program sees anything.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use hostlane_kernel::netns;
use hostlane_kernel::socket::attach_filter;
use libc::{
    BPF_ABS, BPF_B, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET, sock_filter,
};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, ipproto};
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::time::{Instant, timeout_at};

const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;
const HEADER: usize = 20;
/// Room for the longest IP header too.
const CAPTURE: usize = 60 + HEADER;
const FIRST_REPEAT: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syn {
    pub client: SocketAddr,
    pub server: SocketAddr,
    pub sequence: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Accepted,
    Reset,
    Silence,
}

/// One end of a probe: a raw socket, which gets packets only after every filter of its pod has passed them.
pub struct End {
    /// tokio has no raw socket, but waiting for one is the same as for any other.
    socket: UdpSocket,
    own: SocketAddr,
    other: SocketAddr,
}

#[derive(Debug, PartialEq)]
struct Segment {
    sequence: u32,
    acknowledged: u32,
    flags: u8,
}

impl End {
    /// A pod can forge packets to itself, so those count only if it `hears_itself`.
    pub fn open(pod: &Path, own: SocketAddr, other: SocketAddr, hears_itself: bool) -> io::Result<Self> {
        let family = if own.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            netns::run_in(pod, || net::socket_with(family, SocketType::RAW, flags, Some(ipproto::TCP)))??;
        attach_filter(&socket, &filter(own, other, hears_itself))?;
        net::bind(&socket, &SocketAddr::new(own.ip(), 0))?;
        // This spares other traffic the filter. It fails if the pod has no route, and then so does sending.
        let _ = net::connect(&socket, &SocketAddr::new(other.ip(), 0));
        Ok(Self { socket: UdpSocket::from_std(socket.into())?, own, other })
    }

    /// Sends the SYN at doubling intervals, until it is answered.
    pub async fn ask(&self, sequence: u32, patience: Duration) -> Answer {
        let (deadline, mut pause) = (Instant::now() + patience, FIRST_REPEAT);
        let answers = |it: &Segment| it.flags & ACK != 0 && it.acknowledged == sequence.wrapping_add(1);
        while Instant::now() < deadline {
            self.send(&Segment { sequence, acknowledged: 0, flags: SYN });
            match self.receive(deadline.min(Instant::now() + pause), answers).await {
                Some(answer) if answer.flags & SYN != 0 => return Answer::Accepted,
                Some(_) => return Answer::Reset,
                None => pause *= 2,
            }
        }
        Answer::Silence
    }

    /// The sequence number of the SYN that arrives. It gets a reset too, since a listener whose backlog is full would not answer.
    pub async fn watch(&self, patience: Duration) -> Option<u32> {
        let Segment { sequence, .. } = self.receive(Instant::now() + patience, |it| it.flags == SYN).await?;
        self.send(&Segment { sequence: 0, acknowledged: sequence.wrapping_add(1), flags: RST | ACK });
        Some(sequence)
    }

    fn send(&self, segment: &Segment) {
        let _ = net::send(&self.socket, &segment.encode(self.own, self.other), SendFlags::empty());
    }

    async fn receive(&self, deadline: Instant, is_wanted: impl Fn(&Segment) -> bool) -> Option<Segment> {
        let read = || {
            let mut packet = [0; CAPTURE];
            let (length, _) = net::recv(&self.socket, &mut packet, RecvFlags::empty())?;
            Ok(Segment::parse(&packet[..length], self.other, self.own).filter(&is_wanted))
        };
        // Within one machine, the answer is there as soon as the SYN has been sent.
        let mut received = read();
        while !matches!(received, Ok(Some(_))) && Instant::now() < deadline {
            received = timeout_at(deadline, self.socket.async_io(Interest::READABLE, read)).await.ok()?;
        }
        received.ok()?
    }
}

/// A SYN-ACK that answers nothing.
pub fn stray(from: SocketAddr, to: SocketAddr) -> Vec<u8> {
    Segment { sequence: 0, acknowledged: 0, flags: SYN | ACK }.encode(from, to)
}

impl Segment {
    fn encode(&self, from: SocketAddr, to: SocketAddr) -> Vec<u8> {
        let (ports, window) = ([from.port(), to.port()].map(u16::to_be_bytes), u16::MAX.to_be_bytes());
        let numbers = [self.sequence, self.acknowledged].map(u32::to_be_bytes);
        let mut header =
            [ports.as_flattened(), numbers.as_flattened(), &[5 << 4, self.flags], &window, &[0; 4]].concat();
        let octets = |address| match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        };
        let pseudo =
            [octets(from.ip()), octets(to.ip()), vec![0, libc::IPPROTO_TCP as u8, 0, HEADER as u8]].concat();
        let words =
            pseudo.chunks(2).chain(header.chunks(2)).map(|it| u32::from(it[0]) << 8 | u32::from(it[1]));
        let checksum = !((words.sum::<u32>() % 0xffff) as u16);
        header[16..18].copy_from_slice(&checksum.to_be_bytes());
        header
    }

    /// The ports are checked here too, since a raw socket hears everything until it has its filter.
    fn parse(packet: &[u8], from: SocketAddr, to: SocketAddr) -> Option<Self> {
        // Only IPv4 shows a raw socket its own header.
        let start = if to.is_ipv4() { usize::from(packet.first()? & 0xf) * 4 } else { 0 };
        let ports = [from.port(), to.port()].map(u16::to_be_bytes);
        let header =
            packet.get(start..)?.first_chunk::<HEADER>().filter(|it| it.starts_with(ports.as_flattened()))?;
        let number = |at: usize| header[at..].first_chunk().copied().map(u32::from_be_bytes);
        Some(Self { sequence: number(4)?, acknowledged: number(8)?, flags: header[13] })
    }
}

/// Passes what has the probe's ports, and came in as an ordinary packet.
fn filter(own: SocketAddr, other: SocketAddr, hears_itself: bool) -> [sock_filter; 9] {
    let step = |code: u32, k: u32| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let load = |field: i32| step(BPF_LD | BPF_ABS, (libc::SKF_AD_OFF + field) as u32);
    let skip = |k: u32, jt: u8, jf: u8| sock_filter { jt, jf, ..step(BPF_JMP | BPF_JEQ, k) };
    let (loopback, no_link) = (1, 0);
    [
        load(libc::SKF_AD_IFINDEX),
        skip(if hears_itself { no_link } else { loopback }, 6, 0),
        load(libc::SKF_AD_PKTTYPE),
        skip(libc::PACKET_HOST.into(), 0, 4),
        step(if own.is_ipv4() { BPF_LDX | BPF_B | BPF_MSH } else { BPF_LDX | BPF_IMM }, 0),
        step(BPF_LD | BPF_IND, 0),
        skip(u32::from(other.port()) << 16 | u32::from(own.port()), 0, 1),
        step(BPF_RET, CAPTURE as u32),
        step(BPF_RET, 0),
    ]
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::process::Command;

    use nix::sched::{CloneFlags, unshare};
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[tokio::test]
    async fn a_probe_is_answered_unseen_by_the_program_and_never_by_the_pod_itself() {
        unshare(CloneFlags::CLONE_NEWNET).expect("this test needs root");
        assert!(Command::new("ip").args(["link", "set", "lo", "up"]).status().unwrap().success());
        let (here, patience) = (Path::new("/proc/thread-self/ns/net"), Duration::from_millis(100));
        for address in ["127.0.0.1:80", "[::1]:80"] {
            let listener = TcpListener::bind(address).unwrap();
            let server = listener.local_addr().unwrap();
            let client = SocketAddr::new(server.ip(), 62_000);
            let [wary, trusting] = [false, true].map(|it| End::open(here, client, server, it).unwrap());
            assert_eq!(wary.ask(1, patience).await, Answer::Silence);
            let witness = End::open(here, server, client, true).unwrap();
            assert_eq!(trusting.ask(u32::MAX, patience).await, Answer::Accepted);
            assert_eq!(
                [witness.watch(patience).await, witness.watch(patience).await],
                [Some(u32::MAX), None]
            );
            listener.set_nonblocking(true).unwrap();
            assert_eq!(listener.accept().unwrap_err().kind(), io::ErrorKind::WouldBlock);
            drop(listener);
            assert_eq!(trusting.ask(4, patience).await, Answer::Reset);
        }
    }

    #[tokio::test]
    async fn another_connections_syn_is_never_taken_for_the_probe() {
        unshare(CloneFlags::CLONE_NEWNET).expect("this test needs root");
        assert!(Command::new("ip").args(["link", "set", "lo", "up"]).status().unwrap().success());
        let [server, client]: [SocketAddr; 2] =
            ["127.0.0.1:80", "127.0.0.1:62000"].map(|it| it.parse().unwrap());
        let others = std::thread::spawn(move || (0..50_000).for_each(|_| drop(TcpStream::connect(server))));
        while !others.is_finished() {
            let witness = End::open(Path::new("/proc/thread-self/ns/net"), server, client, false).unwrap();
            assert_eq!(witness.watch(Duration::ZERO).await, None);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_segment_is_read_as_it_was_written(sequence: u32, acknowledged: u32, flags: u8, words in 5..16u8) {
            let (segment, end) = (Segment { sequence, acknowledged, flags }, ([192, 0, 2, 1], 80).into());
            let packet = [vec![0x40 | words; usize::from(words) * 4], segment.encode(end, end)].concat();
            prop_assert_eq!(Segment::parse(&packet, end, end), Some(segment));
        }

        #[test]
        fn nothing_shorter_than_a_header_is_a_segment(packet in vec(any::<u8>(), 0..HEADER), end: SocketAddr) {
            prop_assert_eq!(Segment::parse(&packet, end, end), None);
        }
    }
}
