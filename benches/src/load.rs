//! A small server and client, for what the stock tools cannot time: they run inside the pods.

use std::collections::HashMap;
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Subcommand, ValueEnum};
use hostlane_e2e::in_parallel;
use nix::poll::PollTimeout;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use crate::measure::{Sample, quantile};

const MESSAGE: usize = 32;
/// A message that starts so asks the server to close, which spares the client's ports TIME_WAIT.
const LAST: u8 = b'.';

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
    },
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

impl Load {
    pub fn run(self) -> Result<()> {
        let sample = match self {
            Self::Serve { address, blocking: true, .. } => return serve_blocking(address),
            Self::Serve { address, ports, .. } => return serve_by_epoll(address, ports),
            Self::Exchange { address, count, clients, protocol, reconnect } => {
                if protocol == Protocol::Memcached {
                    let set = format!("set key 0 0 {MESSAGE}\r\n{}\r\n", "v".repeat(MESSAGE));
                    ask(&mut TcpStream::connect(address)?, set.as_bytes(), b"STORED\r\n")?;
                }
                let began = Instant::now();
                let each =
                    in_parallel(0..clients, |_| exchange(address, count / clients, protocol, reconnect));
                summarise(&each.into_iter().collect::<Result<Vec<_>>>()?.concat(), began.elapsed())
            }
            Self::Sweep { address, count } => {
                let first =
                    |n| exchange(SocketAddr::new(address.ip(), address.port() + n), 1, Protocol::Echo, true);
                let times = (0..count).map(first).collect::<Result<Vec<_>>>()?.concat();
                summarise(&times, Duration::from_secs_f64(quantile(&times, 0.5) * f64::from(count)))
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
    let operations = seconds.len() as f64;
    Sample { operations, rate: operations / elapsed.as_secs_f64(), p99: Some(quantile(seconds, 0.99)) }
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
