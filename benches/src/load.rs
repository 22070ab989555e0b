//! A small server and client, for what the stock tools cannot time: they run inside the pods.

use std::collections::HashMap;
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Subcommand, ValueEnum};
use hostlane_e2e::in_parallel;
use nix::poll::PollTimeout;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use crate::measure::Sample;
use crate::ratio::quantile;

const MESSAGE: usize = 32;
/// What iperf3 writes at a time.
const BLOCK: usize = 128 << 10;
const STREAMS: usize = 7;
/// A message that starts so asks the server to close, which spares the client's ports TIME_WAIT.
const LAST: u8 = b'.';
/// As large as QUIC sends on any path.
const DATAGRAM: usize = 1200;
/// Datagrams in flight, which the receiver's buffer holds without loss.
const WINDOW: usize = 32;
/// Asks for the address of bench.test.
const QUERY: &[u8] = b"hl\x01\0\0\x01\0\0\0\0\0\0\x05bench\x04test\0\0\x01\0\x01";

#[derive(Subcommand)]
pub enum Load {
    /// Echo 32-byte messages, on `ports` ports from the given one.
    Serve {
        address: SocketAddr,
        #[arg(long, default_value_t = 1)]
        ports: u16,
        /// Wait in accept, and serve one connection at a time.
        #[arg(long)]
        blocking: bool,
        /// Also answer datagrams.
        #[arg(long)]
        udp: bool,
    },
    /// Greet each connection with a byte, and read it to its end.
    Sink { address: SocketAddr },
    /// Send `count` blocks to a sink, over each of several connections in turn. The rate is in Gbit/s.
    Stream { address: SocketAddr, count: usize },
    /// Make `count` exchanges over UDP.
    Udp { address: SocketAddr, count: usize, kind: Datagrams },
    /// Make `count` exchanges.
    Exchange {
        address: SocketAddr,
        count: usize,
        #[arg(long, default_value_t = 1)]
        clients: usize,
        #[arg(long, value_enum, default_value_t = Protocol::Echo)]
        protocol: Protocol,
        /// Open a connection for each exchange.
        #[arg(long)]
        reconnect: bool,
        /// Take the rate from the median exchange.
        #[arg(long)]
        median: bool,
    },
    /// Connect once to each of `count` ports from the given one. The rate follows from the median.
    Sweep { address: SocketAddr, count: u16 },
    /// Run a program `count` times.
    Spawn {
        count: usize,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        argv: Vec<String>,
    },
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Protocol {
    Echo,
    /// A `get` of a 32-byte value.
    Memcached,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Datagrams {
    Echo,
    /// A window of full datagrams, of which the last is answered. The rate is in Gbit/s.
    Stream,
    /// A DNS query from a new socket, as a stub resolver sends it.
    Query,
}

impl Load {
    pub fn run(self) -> Result<()> {
        let sample = match self {
            Self::Serve { address, blocking: true, .. } => return serve_blocking(address),
            Self::Serve { address, ports, udp, .. } => {
                if udp {
                    let socket = UdpSocket::bind(address)?;
                    std::thread::spawn(move || serve_datagrams(&socket));
                }
                return serve_by_epoll(address, ports);
            }
            Self::Sink { address } => return sink(address),
            Self::Stream { address, count } => stream(address, count)?,
            Self::Udp { address, count, kind } => exchange_datagrams(address, count, kind)?,
            Self::Exchange { address, count, clients, protocol, reconnect, median } => {
                if protocol == Protocol::Memcached {
                    let set = format!("set key 0 0 {MESSAGE}\r\n{}\r\n", "v".repeat(MESSAGE));
                    ask(&mut TcpStream::connect(address)?, set.as_bytes(), b"STORED\r\n")?;
                }
                // What a process pays for its first connection has a row of its own.
                exchange(address, 1, protocol, reconnect)?;
                let began = Instant::now();
                let each =
                    in_parallel(0..clients, |_| exchange(address, count / clients, protocol, reconnect));
                let times = each.into_iter().collect::<Result<Vec<_>>>()?.concat();
                if median { by_median(&times) } else { summarise(&times, began.elapsed()) }
            }
            Self::Sweep { address, count } => {
                let first =
                    |n| exchange(SocketAddr::new(address.ip(), address.port() + n), 1, Protocol::Echo, true);
                by_median(&(0..count).map(first).collect::<Result<Vec<_>>>()?.concat())
            }
            Self::Spawn { count, argv } => {
                let began = Instant::now();
                let times = timed(count, || {
                    let status = Command::new(&argv[0]).args(&argv[1..]).stdout(Stdio::null()).status()?;
                    ensure!(status.success(), "{argv:?}: {status}");
                    Ok(())
                })?;
                summarise(&times, began.elapsed())
            }
        };
        println!("{}", serde_json::to_string(&sample)?);
        Ok(())
    }
}

fn summarise(seconds: &[f64], elapsed: Duration) -> Sample {
    Sample { rate: seconds.len() as f64 / elapsed.as_secs_f64(), p99: Some(quantile(seconds, 0.99)) }
}

fn by_median(seconds: &[f64]) -> Sample {
    Sample { rate: quantile(seconds, 0.5).recip(), p99: Some(quantile(seconds, 0.99)) }
}

fn timed(count: usize, mut operation: impl FnMut() -> Result<()>) -> Result<Vec<f64>> {
    let time = |_| {
        let began = Instant::now();
        operation().map(|()| began.elapsed().as_secs_f64())
    };
    (0..count).map(time).collect()
}

fn ask(stream: &mut TcpStream, request: &[u8], expected: &[u8]) -> Result<()> {
    let reply = &mut [0; 128][..expected.len()];
    stream.write_all(request)?;
    stream.read_exact(reply)?;
    ensure!(reply == expected, "unexpected reply {:?}", String::from_utf8_lossy(reply));
    Ok(())
}

fn exchange(address: SocketAddr, count: usize, protocol: Protocol, reconnect: bool) -> Result<Vec<f64>> {
    let echo = vec![if reconnect { LAST } else { b'-' }; MESSAGE];
    let (request, reply) = match protocol {
        Protocol::Echo => (echo.clone(), echo),
        Protocol::Memcached => (
            if reconnect { "get key\r\nquit\r\n" } else { "get key\r\n" }.into(),
            format!("VALUE key 0 {MESSAGE}\r\n{}\r\nEND\r\n", "v".repeat(MESSAGE)).into(),
        ),
    };
    if !reconnect {
        let mut stream = TcpStream::connect(address)?;
        return timed(count, || ask(&mut stream, &request, &reply));
    }
    timed(count, || {
        let mut stream = TcpStream::connect(address)?;
        ask(&mut stream, &request, &reply)?;
        ensure!(stream.read(&mut [0])? == 0, "the server did not close");
        Ok(())
    })
}

/// The median of several connections: one connection's rate depends on how its buffers happened to grow.
fn stream(address: SocketAddr, count: usize) -> Result<Sample> {
    let block = vec![1; BLOCK];
    let connection = |_| -> Result<f64> {
        let mut stream = TcpStream::connect(address)?;
        // Setting up has rows of its own, and ends only when the sink has accepted.
        stream.read_exact(&mut [0])?;
        let began = Instant::now();
        (0..count).try_for_each(|_| stream.write_all(&block))?;
        // The sink closes when it has read everything.
        stream.shutdown(Shutdown::Write)?;
        stream.read_to_end(&mut Vec::new())?;
        Ok((count * BLOCK) as f64 * 8e-9 / began.elapsed().as_secs_f64())
    };
    let rates = (0..STREAMS).map(connection).collect::<Result<Vec<_>>>()?;
    Ok(Sample { rate: quantile(&rates, 0.5), p99: None })
}

fn sink(address: SocketAddr) -> Result<()> {
    let mut block = vec![0; BLOCK];
    for stream in TcpListener::bind(address)?.incoming() {
        let mut stream = stream?;
        stream.write_all(&[0])?;
        while stream.read(&mut block)? > 0 {}
    }
    Ok(())
}

fn exchange_datagrams(address: SocketAddr, count: usize, kind: Datagrams) -> Result<Sample> {
    let open = || -> Result<_> {
        let socket = UdpSocket::bind(if address.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
        socket.set_read_timeout(Some(Duration::from_secs(5)))?;
        socket.connect(address)?;
        Ok(socket)
    };
    let (mut socket, mut reply) = (open()?, [0; 512]);
    let began = Instant::now();
    let times = timed(count, || {
        match kind {
            Datagrams::Echo => socket.send(&[LAST; MESSAGE])?,
            Datagrams::Stream => {
                (1..WINDOW).try_for_each(|_| socket.send(&[0; DATAGRAM]).map(drop))?;
                socket.send(&[LAST; DATAGRAM])?
            }
            Datagrams::Query => {
                socket = open()?;
                socket.send(QUERY)?
            }
        };
        socket.recv(&mut reply)?;
        ensure!(kind != Datagrams::Query || reply[7] == 1, "the reply holds no address");
        Ok(())
    })?;
    let sample = summarise(&times, began.elapsed());
    let stream = Sample { rate: sample.rate * (WINDOW * DATAGRAM) as f64 * 8e-9, p99: None };
    Ok(if kind == Datagrams::Stream { stream } else { sample })
}

fn serve_datagrams(socket: &UdpSocket) -> Result<()> {
    let mut datagram = [0; DATAGRAM];
    loop {
        let (_, sender) = socket.recv_from(&mut datagram)?;
        if datagram[0] == LAST {
            socket.send_to(&datagram[..MESSAGE], sender)?;
        }
    }
}

/// Returns whether the connection stays open.
fn answer(mut stream: &TcpStream) -> bool {
    let mut message = [0; MESSAGE];
    stream.read_exact(&mut message).and_then(|()| stream.write_all(&message)).is_ok() && message[0] != LAST
}

fn serve_blocking(address: SocketAddr) -> Result<()> {
    for stream in TcpListener::bind(address)?.incoming() {
        let stream = stream?;
        while answer(&stream) {}
    }
    Ok(())
}

fn serve_by_epoll(address: SocketAddr, ports: u16) -> Result<()> {
    let epoll = Epoll::new(EpollCreateFlags::empty())?;
    let (mut listeners, mut streams) = (HashMap::new(), HashMap::new());
    for port in (address.port()..).take(ports.into()) {
        let listener = TcpListener::bind((address.ip(), port))?;
        listener.set_nonblocking(true)?;
        let key = listener.as_raw_fd() as u64;
        epoll.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, key))?;
        listeners.insert(key, listener);
    }
    let mut events = [EpollEvent::empty(); 64];
    loop {
        let ready = epoll.wait(&mut events, PollTimeout::NONE)?;
        for key in events[..ready].iter().map(EpollEvent::data) {
            match listeners.get(&key).map(TcpListener::accept) {
                Some(Ok((stream, _))) => {
                    let key = stream.as_raw_fd() as u64;
                    epoll.add(&stream, EpollEvent::new(EpollFlags::EPOLLIN, key))?;
                    streams.insert(key, stream);
                }
                Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
                Some(Err(error)) => return Err(error.into()),
                None if streams.get(&key).is_some_and(answer) => {}
                None => drop(streams.remove(&key)),
            }
        }
    }
}
