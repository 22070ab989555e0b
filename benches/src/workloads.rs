//! The workloads. A turn takes a second at most, so that the networks take many turns.

use std::net::SocketAddr;

use hostlane_e2e::{LAUNCHER, Pod, TOOLBOX, Value};

use crate::measure::{Placement, Sample};
use crate::stage::{GO_LOAD, LOAD, Network};

pub const APPS: &str = "hostlane.test/apps:dev";

pub struct Workload {
    pub name: &'static str,
    pub title: &'static str,
    pub unit: &'static str,
    pub image: &'static str,
    pub placements: &'static [Placement],
    pub server: Server,
    pub route: Route,
    /// Takes the client, the address to dial and the number of the round.
    pub turn: fn(&Pod, SocketAddr, u16) -> Sample,
    /// The least that the lane's rate should be, as a multiple of another network's.
    pub targets: &'static [(Network, f64)],
}

/// A port, and the script that serves on it.
pub type Server = (u16, fn(SocketAddr) -> String);

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Direct,
    /// Directly, to ports that no earlier round has dialled.
    Fresh,
    Service,
    /// The lane's client and the overlay's both dial the overlay's server.
    OptedOut,
}

const PERSISTENT: &[(Network, f64)] = &[(Network::Host, 0.97), (Network::Routed, 1.0)];
const SETUP: &[(Network, f64)] = &[(Network::Overlay, 1.3), (Network::Host, 0.8)];
const NO_WORSE: &[(Network, f64)] = &[(Network::Overlay, 0.95)];
const ACROSS: &[Placement] = &[Placement::Across];

const SWEEP: u16 = 4;
/// A pod has 32 lane ports, and each round of `connect-first` needs fresh ones.
pub const FRESH_ROUNDS: u16 = 5;
const EPOLL: Server = (15000, |address| format!("exec {LOAD} load serve {address}"));
const BLOCKING: Server = (15001, |address| format!("exec {LOAD} load serve {address} --blocking"));
const MANY_PORTS: Server =
    (16000, |address| format!("exec {LOAD} load serve {address} --ports {}", (FRESH_ROUNDS + 1) * SWEEP));
const GO: Server = (15002, |address| format!("exec $(ls {LAUNCHER} 2>/dev/null) {GO_LOAD} serve {address}"));
const IPERF3: Server = (15201, |address| format!("exec iperf3 --server --port {}", address.port()));
const REDIS: Server =
    (15379, |address| format!("exec redis-server --protected-mode no --save '' --port {}", address.port()));
const MEMCACHED: Server = (15211, |address| format!("exec memcached -u root -t 1 -p {}", address.port()));
const NGINX: Server = (15080, |address| {
    format!(
        "head -c 1024 /dev/urandom >/tmp/1k; head -c 1048576 /dev/urandom >/tmp/1m; {}",
        nginx(&format!("listen {address}; root /tmp; sendfile on;"))
    )
});
const POSTGRESQL: Server = (15432, |address| {
    format!(
        "export PATH=$(echo /usr/lib/postgresql/*/bin):$PATH PGDATA=/tmp/data
         as='setpriv --reuid 65534 --regid 65534 --clear-groups'
         $as initdb --no-sync --username bench --auth trust
         echo 'host all all all trust' >>$PGDATA/pg_hba.conf
         $as pg_ctl start --options \"-h '' -k /tmp\"
         pgbench --initialize --host /tmp --username bench postgres
         $as pg_ctl stop
         exec $as postgres -k /tmp -h {} -p {}",
        address.ip(),
        address.port()
    )
});

fn nginx(server: &str) -> String {
    let http = format!("access_log off; keepalive_requests 1000000; server {{ {server} }}");
    format!(
        "echo 'daemon off; user root; pid /tmp/pid; events {{}} http {{ {http} }}' >/tmp/conf; exec nginx -c /tmp/conf"
    )
}

pub const PING_PONG: Workload = Workload {
    name: "ping-pong",
    title: "32-byte ping-pong",
    unit: "round trips/s",
    image: TOOLBOX,
    placements: &[Placement::Across, Placement::Local],
    server: EPOLL,
    route: Route::Direct,
    turn: |client, address, _| load(client, &format!("exchange {address} 2000")),
    targets: PERSISTENT,
};

pub const CONNECT: Workload = Workload {
    name: "connect-serial",
    title: "connect, one at a time",
    unit: "connections/s",
    turn: |client, address, _| load(client, &format!("exchange {address} 500 --reconnect")),
    targets: SETUP,
    ..PING_PONG
};

const REQUESTS: Workload = Workload { unit: "requests/s", placements: ACROSS, ..PING_PONG };

pub const ALL: &[Workload] = &[
    Workload {
        name: "iperf3",
        title: "iperf3, one stream",
        unit: "Gbit/s",
        server: IPERF3,
        turn: iperf3,
        ..PING_PONG
    },
    PING_PONG,
    Workload {
        name: "redis",
        title: "redis-benchmark GET",
        unit: "requests/s",
        server: REDIS,
        turn: |client, address, _| redis(client, address, 8000, true),
        ..PING_PONG
    },
    Workload {
        name: "memcached",
        title: "memcached get",
        server: MEMCACHED,
        turn: |client, address, _| {
            load(client, &format!("exchange {address} 6400 --clients 8 --protocol memcached"))
        },
        ..REQUESTS
    },
    Workload {
        name: "nginx-1k",
        title: "nginx, 1 KB",
        server: NGINX,
        turn: |client, address, _| ab(client, 2500, &format!("http://{address}/1k")),
        ..REQUESTS
    },
    Workload {
        name: "nginx-1m",
        title: "nginx, 1 MB",
        server: NGINX,
        turn: |client, address, _| ab(client, 150, &format!("http://{address}/1m")),
        ..REQUESTS
    },
    Workload {
        name: "pgbench",
        title: "pgbench, select only",
        image: APPS,
        server: POSTGRESQL,
        turn: pgbench,
        ..REQUESTS
    },
    CONNECT,
    Workload {
        name: "connect-64",
        title: "connect, 64 at once",
        placements: ACROSS,
        turn: |client, address, _| load(client, &format!("exchange {address} 1280 --reconnect --clients 64")),
        ..CONNECT
    },
    Workload {
        name: "connect-service",
        title: "connect to a Service",
        placements: ACROSS,
        route: Route::Service,
        // On EPOLL's port, it would collide with what the direct connections left in TIME_WAIT.
        server: (15003, EPOLL.1),
        ..CONNECT
    },
    Workload {
        name: "redis-reconnect",
        title: "redis, a connection per GET",
        server: REDIS,
        turn: |client, address, _| redis(client, address, 600, false),
        targets: SETUP,
        ..REQUESTS
    },
    Workload {
        name: "memcached-reconnect",
        title: "memcached, a connection per get",
        server: MEMCACHED,
        turn: |client, address, _| {
            load(client, &format!("exchange {address} 640 --clients 8 --protocol memcached --reconnect"))
        },
        targets: SETUP,
        ..REQUESTS
    },
    Workload {
        name: "nginx-proxy",
        title: "nginx proxy, no keep-alive",
        server: NGINX,
        turn: proxy,
        targets: SETUP,
        ..REQUESTS
    },
    Workload {
        name: "connect-blocking",
        title: "connect to a blocking server",
        placements: ACROSS,
        server: BLOCKING,
        turn: |client, address, round| {
            // The first turn is long enough for hostlane to learn that these connections are short.
            load(client, &format!("exchange {address} {} --reconnect", if round == 0 { 3000 } else { 500 }))
        },
        targets: NO_WORSE,
        ..CONNECT
    },
    Workload {
        name: "connect-process",
        title: "a process per connection",
        placements: ACROSS,
        turn: |client, address, _| load(client, &format!("spawn 50 {LOAD} load sweep {address} 1")),
        targets: NO_WORSE,
        ..CONNECT
    },
    Workload {
        name: "connect-first",
        title: "first connection to a destination",
        placements: ACROSS,
        server: MANY_PORTS,
        route: Route::Fresh,
        turn: |client, address, round| {
            load(
                client,
                &format!("sweep {} {SWEEP}", SocketAddr::new(address.ip(), address.port() + round * SWEEP)),
            )
        },
        targets: &[(Network::Overlay, 1.0 / 3.0)],
        ..CONNECT
    },
    Workload {
        name: "shim-connect",
        title: "connect that stays on the overlay",
        placements: ACROSS,
        route: Route::OptedOut,
        targets: NO_WORSE,
        ..CONNECT
    },
    Workload {
        name: "shim-start",
        title: "start /bin/true",
        unit: "processes/s",
        placements: ACROSS,
        route: Route::OptedOut,
        turn: |client, _, _| load(client, "spawn 150 /bin/true"),
        targets: NO_WORSE,
        ..CONNECT
    },
    Workload {
        name: "go-stream",
        title: "Go, one stream",
        unit: "Gbit/s",
        server: GO,
        turn: |client, address, _| go(client, &format!("stream {address} 1500")),
        ..REQUESTS
    },
    Workload {
        name: "go-ping-pong",
        title: "Go, 32-byte ping-pong",
        placements: ACROSS,
        server: GO,
        turn: |client, address, _| go(client, &format!("exchange {address} 2000")),
        ..PING_PONG
    },
    Workload {
        name: "go-connect",
        title: "Go, connect one at a time",
        placements: ACROSS,
        server: GO,
        turn: |client, address, _| go(client, &format!("reconnect {address} 400")),
        targets: &[(Network::Overlay, 1.0)],
        ..CONNECT
    },
];

/// Only the lane's pods have the launcher.
fn go(client: &Pod, arguments: &str) -> Sample {
    let output = client.sh(&format!("exec $(ls {LAUNCHER} 2>/dev/null) {GO_LOAD} {arguments}"));
    serde_json::from_str(&output).expect("a sample")
}

fn load(client: &Pod, arguments: &str) -> Sample {
    serde_json::from_str(&client.sh(&format!("exec {LOAD} load {arguments}"))).expect("a sample")
}

/// The number that follows `label` in a program's output.
fn number_after(output: &str, label: &str) -> f64 {
    let rest = output.split_once(label).map(|(_, rest)| rest.trim_start());
    let number =
        rest.and_then(|rest| rest.split(|c: char| c != '.' && !c.is_ascii_digit()).next()?.parse().ok());
    number.unwrap_or_else(|| panic!("no number follows '{label}' in: {output}"))
}

fn iperf3(client: &Pod, address: SocketAddr, _: u16) -> Sample {
    let output = client.sh(&format!(
        "exec iperf3 --json --time 1 --client {} --port {}",
        address.ip(),
        address.port()
    ));
    let report: Value = serde_json::from_str(&output).expect("iperf3 speaks JSON");
    let field =
        |name: &str| report["end"]["sum_received"][name].as_f64().unwrap_or_else(|| panic!("{report}"));
    Sample { operations: field("bytes") * 8e-9, rate: field("bits_per_second") * 1e-9, p99: None }
}

fn redis(client: &Pod, address: SocketAddr, count: u32, keep_alive: bool) -> Sample {
    let (host, port, keep_alive) = (address.ip(), address.port(), u8::from(keep_alive));
    let output = client.sh(&format!(
        "exec redis-benchmark --csv -t get -c 16 -h {host} -p {port} -n {count} -k {keep_alive}"
    ));
    Sample { operations: count.into(), rate: number_after(&output, r#""GET",""#), p99: None }
}

fn ab(client: &Pod, count: u32, url: &str) -> Sample {
    let output = client.sh(&format!("exec ab -q -k -c 8 -n {count} {url}"));
    assert!(number_after(&output, "Failed requests:") == 0.0 && !output.contains("Non-2xx"), "{output}");
    Sample { operations: count.into(), rate: number_after(&output, "Requests per second:"), p99: None }
}

/// The proxy runs in the client's pod, and opens a connection to the server for each request.
fn proxy(client: &Pod, address: SocketAddr, round: u16) -> Sample {
    if round == 0 {
        client.start(&[
            "sh",
            "-ec",
            &nginx(&format!("listen 127.0.0.1:15081; location / {{ proxy_pass http://{address}; }}")),
        ]);
        client.await_listener(15081);
    }
    ab(client, 500, "http://127.0.0.1:15081/1k")
}

fn pgbench(client: &Pod, address: SocketAddr, _: u16) -> Sample {
    let output = client.sh(&format!(
        "exec /usr/lib/postgresql/*/bin/pgbench -S -n -M prepared -c 4 -t 400 -U bench -h {} -p {} postgres",
        address.ip(),
        address.port()
    ));
    Sample { operations: 1600.0, rate: number_after(&output, "tps ="), p99: None }
}
