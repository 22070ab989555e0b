//! The workloads. A turn takes some tens of milliseconds, so that the networks meet the same machine.

use std::net::SocketAddr;
use std::time::Duration;

use hostlane_e2e::{LAUNCHER, Pod, TOOLBOX, compile_c};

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
    pub turn: fn(&Turn) -> Sample,
    /// The least that the lane's rate should be, as a multiple of another network's.
    pub targets: &'static [(Network, f64)],
}

pub struct Turn<'a> {
    pub client: &'a Pod,
    pub server: &'a Pod,
    pub address: SocketAddr,
    pub round: u16,
}

/// A port, and the script that serves on it.
pub type Server = (u16, fn(SocketAddr) -> String);

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Direct,
    /// Over links that cannot segment a tunnel's packets. It changes the nodes, so only the lab has it.
    WithoutOffload,
    Service,
    /// The lane's client and the overlay's both dial the overlay's server.
    OptedOut,
}

const PERSISTENT: &[(Network, f64)] = &[(Network::Host, 0.97), (Network::Routed, 1.0)];
const ROUND_TRIPS: &[(Network, f64)] = &[(Network::Host, 1.0), (Network::Routed, 1.0)];
const BULK: &[(Network, f64)] = &[(Network::Host, 0.98), (Network::Routed, 1.0)];
const SHORTCUT: &[(Network, f64)] = &[(Network::Host, 0.95), (Network::Routed, 1.0)];
const SETUP: &[(Network, f64)] = &[(Network::Overlay, 1.3), (Network::Host, 0.9)];
const NO_WORSE: &[(Network, f64)] = &[(Network::Overlay, 0.95)];
const ACROSS: &[Placement] = &[Placement::Across];

const EPOLL: Server = (15000, |address| format!("exec {LOAD} load serve {address}"));
const UDP: Server = (15004, |address| format!("exec {LOAD} load serve {address} --udp"));
const BLOCKING: Server = (15001, |address| format!("exec {LOAD} load serve {address} --blocking"));
const GO: Server = (15002, |address| format!("exec {} echo {address}", launched_go()));
const PLAIN_GO: Server = (15008, |address| format!("exec {GO_LOAD} echo {address}"));
const DNS: Server = (53, |address| {
    let options = "--no-daemon --no-resolv --no-hosts --bind-interfaces --address /bench.test/192.0.2.1";
    format!("exec dnsmasq {options} --listen-address {} --port {}", address.ip(), address.port())
});
const SINK: Server = (15201, |address| format!("exec {LOAD} load sink {address}"));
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
    turn: |turn| turn.load("exchange", "1000"),
    targets: ROUND_TRIPS,
};

pub const CONNECT: Workload = Workload {
    name: "connect-serial",
    title: "connect, one at a time",
    unit: "connections/s",
    turn: |turn| turn.load("exchange", "150 --reconnect"),
    targets: SETUP,
    ..PING_PONG
};

const REQUESTS: Workload =
    Workload { unit: "requests/s", placements: ACROSS, targets: PERSISTENT, ..PING_PONG };

const STREAM: Workload = Workload {
    name: "tcp-stream",
    title: "TCP stream",
    unit: "Gbit/s",
    server: SINK,
    turn: |turn| turn.load("stream", "64"),
    targets: BULK,
    ..PING_PONG
};

const UDP_PING_PONG: Workload = Workload {
    name: "udp-ping-pong",
    title: "UDP, 32-byte ping-pong",
    server: UDP,
    turn: |turn| turn.load("udp", "1000 echo"),
    targets: SHORTCUT,
    ..PING_PONG
};

const GO_PING_PONG: Workload = Workload {
    name: "go-plain-ping-pong",
    title: "Go, ping-pong",
    placements: ACROSS,
    server: PLAIN_GO,
    turn: |turn| turn.go(GO_LOAD, "exchange", 600),
    ..UDP_PING_PONG
};

const GO_UDP: Workload = Workload {
    name: "go-plain-udp",
    title: "Go, UDP ping-pong",
    turn: |turn| turn.go(GO_LOAD, "datagram", 600),
    ..GO_PING_PONG
};

const GO_STREAM: Workload = Workload {
    name: "go-plain-stream",
    title: "Go, one stream",
    unit: "Gbit/s",
    turn: |turn| turn.go(GO_LOAD, "stream", 300),
    ..GO_PING_PONG
};

const fn by_service(name: &'static str, title: &'static str, direct: Workload) -> Workload {
    Workload { name, title, placements: ACROSS, route: Route::Service, targets: SHORTCUT, ..direct }
}

pub const ALL: &[Workload] = &[
    STREAM,
    Workload {
        name: "tcp-stream-no-offload",
        title: "TCP stream, no tunnel offload",
        placements: ACROSS,
        route: Route::WithoutOffload,
        ..STREAM
    },
    PING_PONG,
    Workload {
        name: "redis",
        title: "redis-benchmark GET",
        unit: "requests/s",
        server: REDIS,
        turn: |turn| redis(turn, 2500, true),
        ..PING_PONG
    },
    Workload {
        name: "memcached",
        title: "memcached get",
        server: MEMCACHED,
        turn: |turn| turn.load("exchange", "1200 --clients 8 --protocol memcached"),
        ..REQUESTS
    },
    Workload {
        name: "nginx-1k",
        title: "nginx, 1 KB",
        server: NGINX,
        turn: |turn| ab(turn.client, 500, &format!("http://{}/1k", turn.address)),
        targets: BULK,
        ..REQUESTS
    },
    Workload {
        name: "nginx-1m",
        title: "nginx, 1 MB",
        server: NGINX,
        turn: |turn| ab(turn.client, 40, &format!("http://{}/1m", turn.address)),
        targets: BULK,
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
    UDP_PING_PONG,
    Workload {
        name: "udp-stream",
        title: "UDP, 1,200-byte datagrams",
        unit: "Gbit/s",
        server: UDP,
        turn: |turn| turn.load("udp", "60 stream"),
        ..REQUESTS
    },
    Workload {
        name: "dns",
        title: "DNS, a socket per query",
        unit: "queries/s",
        image: APPS,
        server: DNS,
        turn: |turn| turn.load("udp", "300 query"),
        ..REQUESTS
    },
    // The shortcut knows DNS by its port.
    Workload {
        name: "dns-other-port",
        title: "DNS on another port than 53",
        unit: "queries/s",
        image: APPS,
        server: (15053, DNS.1),
        turn: |turn| turn.load("udp", "300 query"),
        ..REQUESTS
    },
    GO_PING_PONG,
    GO_UDP,
    GO_STREAM,
    by_service("service-ping-pong", "Service, ping-pong", PING_PONG),
    by_service("service-udp", "Service, UDP ping-pong", UDP_PING_PONG),
    by_service("service-stream", "Service, one stream", STREAM),
    by_service("go-plain-service-ping-pong", "Go to a Service, ping-pong", GO_PING_PONG),
    by_service("go-plain-service-udp", "Go to a Service, UDP ping-pong", GO_UDP),
    by_service("go-plain-service-stream", "Go to a Service, one stream", GO_STREAM),
    Workload {
        name: "go-http",
        title: "Go HTTP",
        server: (15005, |address| format!("exec {GO_LOAD} http {address}")),
        turn: |turn| turn.go(GO_LOAD, "get", 300),
        ..REQUESTS
    },
    Workload {
        name: "go-grpc",
        title: "Go gRPC",
        server: (15006, |address| format!("exec {GO_LOAD} grpc {address}")),
        turn: |turn| turn.go(GO_LOAD, "call", 200),
        ..REQUESTS
    },
    CONNECT,
    Workload {
        name: "connect-64",
        title: "connect, 64 at once",
        placements: ACROSS,
        turn: |turn| turn.load("exchange", "320 --reconnect --clients 64"),
        ..CONNECT
    },
    Workload {
        name: "connect-service",
        title: "connect to a Service",
        placements: ACROSS,
        route: Route::Service,
        // On EPOLL's port, it would collide with what the direct connections left in TIME_WAIT.
        server: (15003, EPOLL.1),
        // kube-proxy gives a host's connections random ports, and the few that meet one in TIME_WAIT stall.
        turn: |turn| turn.load("exchange", "150 --reconnect --median"),
        ..CONNECT
    },
    Workload {
        name: "redis-reconnect",
        title: "redis, a connection per GET",
        server: REDIS,
        turn: |turn| redis(turn, 300, false),
        targets: SETUP,
        ..REQUESTS
    },
    Workload {
        name: "memcached-reconnect",
        title: "memcached, a connection per get",
        server: MEMCACHED,
        turn: |turn| turn.load("exchange", "160 --clients 8 --protocol memcached --reconnect"),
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
        // The first turn is long enough for hostlane to learn that these connections are short.
        turn: |turn| {
            turn.load("exchange", if turn.round == 0 { "3000 --reconnect" } else { "150 --reconnect" })
        },
        targets: NO_WORSE,
        ..CONNECT
    },
    Workload {
        name: "connect-process",
        title: "a process per connection",
        placements: ACROSS,
        turn: |turn| load(turn.client, &format!("spawn 15 {LOAD} load sweep {} 1", turn.address)),
        targets: NO_WORSE,
        ..CONNECT
    },
    Workload {
        name: "connect-first",
        title: "first connection to a destination",
        placements: ACROSS,
        turn: first_connections,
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
        title: "start /bin/true, against an empty preload",
        unit: "processes/s",
        placements: ACROSS,
        route: Route::OptedOut,
        turn: start_processes,
        targets: &[(Network::Overlay, 0.97)],
        ..CONNECT
    },
    Workload {
        name: "go-stream",
        title: "Go with seccomp, one stream",
        unit: "Gbit/s",
        server: GO,
        turn: |turn| turn.go(&launched_go(), "stream", 300),
        ..REQUESTS
    },
    Workload {
        name: "go-ping-pong",
        title: "Go with seccomp, ping-pong",
        placements: ACROSS,
        server: GO,
        turn: |turn| turn.go(&launched_go(), "exchange", 600),
        ..PING_PONG
    },
    Workload {
        name: "go-connect",
        title: "Go with seccomp, connect",
        placements: ACROSS,
        server: GO,
        turn: |turn| turn.go(&launched_go(), "reconnect", 80),
        targets: &[(Network::Overlay, 1.0)],
        ..CONNECT
    },
];

impl Turn<'_> {
    fn load(&self, verb: &str, arguments: &str) -> Sample {
        load(self.client, &format!("{verb} {} {arguments}", self.address))
    }

    fn go(&self, program: &str, verb: &str, count: u32) -> Sample {
        let output = self.client.sh(&format!("exec {program} {verb} {} {count}", self.address));
        serde_json::from_str(&output).expect("a sample")
    }
}

/// Only the lane's pods have the launcher.
fn launched_go() -> String {
    format!("$(ls {LAUNCHER} 2>/dev/null) {GO_LOAD}")
}

pub fn load(client: &Pod, arguments: &str) -> Sample {
    serde_json::from_str(&client.sh(&format!("exec {LOAD} load {arguments}"))).expect("a sample")
}

/// Where there is no shim, a library with nothing in it is preloaded.
fn start_processes(&Turn { client, round, .. }: &Turn) -> Sample {
    const EMPTY: &str = "/tmp/empty.so";
    if round == 0 {
        client.write(EMPTY, compile_c("cc", "-shared -nostdlib -xc", &["/dev/null"]));
    }
    let output = client.sh(&format!(
        "LD_PRELOAD=$(printenv LD_PRELOAD || echo {EMPTY}) exec {LOAD} load spawn 30 /bin/true"
    ));
    serde_json::from_str(&output).expect("a sample")
}

/// Each round has a server of its own, on ports that nobody has dialled.
fn first_connections(turn: &Turn) -> Sample {
    const PORTS: u16 = 12;
    let first = SocketAddr::new(turn.address.ip(), turn.address.port() + 1000 + turn.round % 300 * PORTS);
    let server =
        turn.server.start(&[LOAD, "load", "serve", &first.to_string(), "--ports", &PORTS.to_string()]);
    turn.server.await_listener(first.port() + PORTS - 1);
    // Nothing in the pod shows when its last listener has been given a lane port. All wait alike.
    std::thread::sleep(Duration::from_millis(50));
    let sample = load(turn.client, &format!("sweep {first} {PORTS}"));
    server.finish(Duration::ZERO);
    sample
}

/// The number that follows `label` in a program's output.
fn number_after(output: &str, label: &str) -> f64 {
    let rest = output.split_once(label).map(|(_, rest)| rest.trim_start());
    let number =
        rest.and_then(|rest| rest.split(|c: char| c != '.' && !c.is_ascii_digit()).next()?.parse().ok());
    number.unwrap_or_else(|| panic!("no number follows '{label}' in: {output}"))
}

fn redis(&Turn { client, address, .. }: &Turn, count: u32, keep_alive: bool) -> Sample {
    let (host, port, keep_alive) = (address.ip(), address.port(), u8::from(keep_alive));
    let output = client.sh(&format!(
        "exec redis-benchmark --csv -t get -c 16 -h {host} -p {port} -n {count} -k {keep_alive}"
    ));
    Sample { rate: number_after(&output, r#""GET",""#), p99: None }
}

fn ab(client: &Pod, count: u32, url: &str) -> Sample {
    let output = client.sh(&format!("exec ab -q -k -c 8 -n {count} {url}"));
    assert!(number_after(&output, "Failed requests:") == 0.0 && !output.contains("Non-2xx"), "{output}");
    Sample { rate: number_after(&output, "Requests per second:"), p99: None }
}

/// The proxy runs in the client's pod, and opens a connection to the server for each request.
fn proxy(&Turn { client, address, round, .. }: &Turn) -> Sample {
    let port = address.port() + 1;
    if round == 0 {
        let server = format!("listen 127.0.0.1:{port}; location / {{ proxy_pass http://{address}; }}");
        client.start(&["sh", "-ec", &nginx(&server)]);
        client.await_listener(port);
    }
    ab(client, 120, &format!("http://127.0.0.1:{port}/1k"))
}

fn pgbench(&Turn { client, address, .. }: &Turn) -> Sample {
    let (host, port) = (address.ip(), address.port());
    let output = client
        .sh(&format!("exec pgbench -S -n -M prepared -c 2 -t 250 -U bench -h {host} -p {port} postgres"));
    Sample { rate: number_after(&output, "tps ="), p99: None }
}
