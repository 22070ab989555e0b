//! Connections to the echo server, and the kernel's evidence of the path that they took.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::agent::ECHO;
use crate::cluster::any_address;
use crate::pod::Pod;
use crate::wait::{check, eventually};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Lane,
    Overlay,
    /// Only one end holds a host socket.
    Relay,
}

/// How a server waits for connections.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Accept {
    Epoll,
    Poll,
    Select,
    Blocking,
}

/// One end's view of a connection.
#[derive(Clone, Debug, Deserialize)]
pub struct End {
    pub pod: String,
    /// Whether the socket's `SO_NETNS_COOKIE` differs from the pod's.
    pub host_socket: bool,
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Connection {
    pub client: End,
    pub server: End,
}

impl Connection {
    pub fn path(&self) -> Path {
        match (self.client.host_socket, self.server.host_socket) {
            (true, true) => Path::Lane,
            (false, false) => Path::Overlay,
            _ => Path::Relay,
        }
    }
}

/// A connection that was made and closed again, or the name of an errno.
pub type Outcome = Result<Connection, String>;

/// What to dial, and how. A plain `SocketAddr` stands for a patient, non-blocking TCP connect.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub address: SocketAddr,
    pub timeout: Duration,
    pub udp: bool,
    pub blocking: bool,
}

impl From<SocketAddr> for Target {
    fn from(address: SocketAddr) -> Self {
        Self { address, timeout: Duration::from_secs(10), udp: false, blocking: false }
    }
}

impl Target {
    /// For a connection that may well be dropped.
    pub fn hasty(address: SocketAddr) -> Self {
        Self { timeout: Duration::from_millis(500), ..address.into() }
    }

    /// The arguments of `echo.dial`.
    pub fn to_json(self) -> Value {
        let (host, port, seconds) = (self.address.ip(), self.address.port(), self.timeout.as_secs_f64());
        json!({"host": host, "port": port, "seconds": seconds, "udp": self.udp, "blocking": self.blocking})
    }
}

/// What the kernel has counted in a pod's own network namespace, which the lane does not touch.
#[derive(Clone, Copy, Debug)]
pub struct Counters {
    /// Through eth0, both ways.
    pub bytes: u64,
    /// TCP connections begun or accepted.
    pub connections: u64,
}

impl Pod {
    /// Starts the echo server on a port, for TCP and UDP.
    #[track_caller]
    pub fn serve(&self, port: u16) {
        self.serve_by(port, Accept::Epoll);
    }

    #[track_caller]
    pub fn serve_by(&self, port: u16, accept: Accept) {
        self.call(&ECHO, "serve", json!({"host": any_address(), "port": port, "accept": accept}))
    }

    /// Starts an echo server that listened with the shim and then lost it, so the keeper must relay the
    /// first connections on the lane. It runs for as long as the returned agent does.
    #[track_caller]
    pub fn serve_without_shim(&self, port: u16) -> Self {
        let listen = "import os, socket, sys; host = sys.argv[1]; del os.environ['LD_PRELOAD']
listener = socket.create_server((host, int(sys.argv[2])), family=socket.AF_INET6 if ':' in host else socket.AF_INET)
os.dup2(listener.fileno(), 100); os.execvp(sys.argv[3], sys.argv[3:])";
        let server =
            self.under(&["python3", "-S", "-c", listen, &self.address().to_string(), &port.to_string()]);
        server.call::<()>(&ECHO, "serve_inherited", json!({"descriptor": 100}));
        server
    }

    #[track_caller]
    pub fn stop_serving(&self, port: u16) {
        self.call(&ECHO, "stop", json!({"port": port}))
    }

    #[track_caller]
    pub fn try_connect(&self, target: impl Into<Target>) -> Outcome {
        self.call(&ECHO, "attempt", target.into().to_json())
    }

    #[track_caller]
    pub fn connect(&self, target: impl Into<Target>) -> Connection {
        self.connect_many(target, 1).remove(0)
    }

    /// Connects `count` times in a row. Every one must succeed.
    #[track_caller]
    pub fn connect_many(&self, target: impl Into<Target>, count: usize) -> Vec<Connection> {
        let target = target.into();
        let outcomes: Vec<Outcome> =
            self.call(&ECHO, "repeat", json!({"target": target.to_json(), "count": count}));
        let tried = outcomes.len();
        match outcomes.into_iter().collect() {
            Ok(connections) => connections,
            Err(error) => panic!("connection {tried} from {} to {}: {error}", self.name, target.address),
        }
    }

    /// Tries all targets at once.
    #[track_caller]
    pub fn probe(&self, targets: impl IntoIterator<Item = Target>) -> Vec<Outcome> {
        let targets: Vec<_> = targets.into_iter().map(Target::to_json).collect();
        self.call(&ECHO, "probe", json!({"targets": targets}))
    }

    /// Waits until a new connection succeeds on `path`.
    #[track_caller]
    pub fn await_path(&self, address: SocketAddr, path: Path) -> Connection {
        eventually(&format!("{} to reach {address} on the {path:?}", self.name), || {
            let connection = self.try_connect(Target::hasty(address))?;
            check(connection.path() == path, &connection).map(|()| connection)
        })
    }

    /// Waits until three new connections in a row fail with the errno of that name. One could be merely slow.
    #[track_caller]
    pub fn await_failure(&self, address: SocketAddr, errno: &str) {
        eventually(&format!("{} to get {errno} from {address}", self.name), || {
            let mut outcomes = (0..3).map(|_| self.try_connect(Target::hasty(address)));
            outcomes.try_for_each(|it| check(it.as_ref().is_err_and(|error| is_error(error, errno)), it))
        });
    }

    /// Has 4 MiB of random bytes echoed intact, and proves by sockets and counters that they took `path`.
    #[track_caller]
    pub fn assert_transfer(&self, address: SocketAddr, path: Path) -> Connection {
        const SIZE: u64 = 4 << 20;
        let arguments = json!({"target": Target::from(address).to_json(), "size": SIZE});
        let connection: Connection =
            assert_carried(&[self], path, SIZE, || self.call(&ECHO, "transfer", arguments));
        assert_eq!(connection.path(), path, "{connection:?}");
        connection
    }

    #[track_caller]
    pub fn counters(&self) -> Counters {
        let row = |file: &str, name: &str| -> Vec<u64> {
            let table = self.read(file);
            let row = table.lines().rev().find_map(|line| line.trim_start().strip_prefix(name));
            row.expect("the kernel lists it")
                .split_whitespace()
                .map(|cell| cell.parse().unwrap_or(0))
                .collect()
        };
        let (link, tcp) = (row("/proc/net/dev", "eth0:"), row("/proc/net/snmp", "Tcp:"));
        Counters { bytes: link[0] + link[8], connections: tcp[4] + tcp[5] }
    }
}

pub fn over_kube_router() -> bool {
    std::env::var("LAB_CNI").is_ok_and(|base| base == "kube-router")
}

/// Tests expect a denied connection to time out, but kube-router rejects it.
pub fn is_error(error: &str, errno: &str) -> bool {
    error == errno || over_kube_router() && (error, errno) == ("ECONNREFUSED", "ETIMEDOUT")
}

/// Runs `work`, which moves at least `bytes`. On the overlay they must all cross each pod's interface,
/// and on the lane next to none may.
#[track_caller]
pub fn assert_carried<T>(pods: &[&Pod], path: Path, bytes: u64, work: impl FnOnce() -> T) -> T {
    let before: Vec<_> = pods.iter().map(|pod| pod.counters().bytes).collect();
    let result = work();
    for (pod, before) in pods.iter().zip(before) {
        let crossed = pod.counters().bytes - before;
        let fits = if path == Path::Overlay { crossed >= bytes } else { crossed < bytes / 100 };
        assert!(fits, "of {bytes} bytes on the {path:?}, {crossed} crossed the interface of {}", pod.name);
    }
    result
}
