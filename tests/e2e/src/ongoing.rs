//! Connections that stay open while a test changes the world around them.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering};

use serde::Deserialize;
use serde_json::json;

use crate::agent::{ECHO, Module};
use crate::connection::{Connection, Path, Target};
use crate::pod::Pod;
use crate::wait::TIMEOUT;

static HELD: Module = Module { name: "held", source: include_str!("agent/held.py"), imports: &[&ECHO] };
static TRAFFIC: Module =
    Module { name: "traffic", source: include_str!("agent/traffic.py"), imports: &[&ECHO] };

impl Pod {
    /// A listener leaves the lane after its first relay, so there is none to spare for a trial.
    #[track_caller]
    fn await_unless_relayed(&self, address: SocketAddr, path: Path) {
        if path != Path::Relay {
            self.await_path(address, path);
        }
    }
}

/// An idle connection. At each end a thread and a forked process are blocked in read.
pub struct Held<'a> {
    pub connection: Connection,
    ends: [&'a Pod; 2],
    name: String,
}

impl<'a> Held<'a> {
    /// Waits for `path` to be open, then connects to the echo server in `server`, which `address` leads to.
    #[track_caller]
    pub fn open(client: &'a Pod, server: &'a Pod, address: SocketAddr, path: Path) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = COUNT.fetch_add(1, Ordering::Relaxed).to_string();
        client.await_unless_relayed(address, path);
        server.call::<()>(&HELD, "prepare", json!({}));
        let connection: Connection =
            client.call(&HELD, "hold", json!({"target": Target::from(address).to_json(), "name": name}));
        assert_eq!(connection.path(), path, "{connection:?}");
        Self { connection, ends: [client, server], name }
    }

    #[track_caller]
    fn events(&self, end: &Pod, count: usize) -> Vec<String> {
        end.call(
            &HELD,
            "events",
            json!({"name": self.name, "count": count, "seconds": TIMEOUT.as_secs() / 3}),
        )
    }

    /// No reader has been disturbed, and a byte still passes each way.
    #[track_caller]
    pub fn assert_alive(&self) {
        let [client, server] = self.ends;
        for (from, to) in [(client, server), (server, client)] {
            from.call::<()>(&HELD, "nudge", json!({"name": self.name}));
            assert_eq!(self.events(to, 1), ["data"], "in {}, of {:?}", to.name, self.connection);
        }
    }

    /// All four readers wake, and each end sees an error. The kernel reports one only once per socket.
    #[track_caller]
    pub fn assert_cut(&self) {
        for end in self.ends {
            let endings = self.await_end(end);
            assert!(endings.iter().any(|ending| ending != "EOF"), "{} saw no error: {endings:?}", end.name);
        }
    }

    /// Waits until both readers at one end have woken, and returns the errno or `EOF` that each saw.
    #[track_caller]
    pub fn await_end(&self, end: &Pod) -> Vec<String> {
        let endings = self.events(end, 2);
        assert!(
            endings.len() == 2,
            "a reader in {} is still blocked: {endings:?}, {:?}",
            end.name,
            self.connection
        );
        endings
    }
}

/// Steady traffic to the echo server: long connections that chat, and fifty short ones a second.
pub struct Traffic<'a> {
    client: &'a Pod,
    index: usize,
}

#[derive(Debug, Deserialize)]
pub struct TrafficReport {
    /// Short connections that succeeded, by path.
    pub lane: u64,
    pub overlay: u64,
    /// The time and errno of each short connection that failed.
    pub failed: Vec<String>,
    /// The errno of each long connection that broke.
    pub broken: Vec<String>,
    /// The most seconds between the first and last starts in a run of failures.
    pub outage: f64,
}

impl<'a> Traffic<'a> {
    /// Waits for `path` to be open, and makes sure that the long connections take it.
    #[track_caller]
    pub fn start(client: &'a Pod, address: SocketAddr, path: Path) -> Self {
        client.await_unless_relayed(address, path);
        let count = if path == Path::Relay { 1 } else { 2 };
        let (index, long): (usize, Vec<Connection>) = client.call(
            &TRAFFIC,
            "start",
            json!({"target": Target::from(address).to_json(), "long": count, "pause": Self::pause()}),
        );
        assert!(long.iter().all(|connection| connection.path() == path), "not on the {path:?}: {long:?}");
        Self { client, index }
    }

    /// In seconds.
    fn pause() -> f64 {
        if crate::cluster::is_all_emulated() { 0.5 } else { 0.02 }
    }

    /// Short connections only, on whichever path.
    #[track_caller]
    pub fn short(client: &'a Pod, target: impl Into<Target>) -> Self {
        let (index, _): (usize, Vec<Connection>) = client.call(
            &TRAFFIC,
            "start",
            json!({"target": target.into().to_json(), "long": 0, "pause": Self::pause()}),
        );
        Self { client, index }
    }

    #[track_caller]
    pub fn stop(self) -> TrafficReport {
        self.client.call(&TRAFFIC, "stop", json!({"index": self.index}))
    }

    /// Stops, and checks that nothing broke and nothing failed.
    #[track_caller]
    pub fn assert_undisturbed(self) -> TrafficReport {
        let report = self.stop();
        let succeeded = report.lane + report.overlay;
        assert!(report.broken.is_empty() && report.failed.is_empty() && succeeded > 0, "{report:?}");
        report
    }
}

static CROWD: Module = Module { name: "crowd", source: include_str!("agent/crowd.py"), imports: &[&ECHO] };

/// Any number of idle connections between two pods.
pub struct Crowd<'a> {
    ends: [&'a Pod; 2],
}

impl<'a> Crowd<'a> {
    const PORT: u16 = 7000;

    pub fn between(client: &'a Pod, server: &'a Pod) -> Self {
        server.call::<()>(&CROWD, "serve", json!({"host": server.address(), "port": Self::PORT}));
        Self { ends: [client, server] }
    }

    /// Closes the earlier connections and opens `count`. Returns how many of them are on the lane.
    #[track_caller]
    pub fn gather(&self, count: usize) -> usize {
        let [client, server] = self.ends;
        [server, client].iter().for_each(|end| end.call(&CROWD, "disperse", json!({})));
        client.call::<()>(
            &CROWD,
            "gather",
            json!({"host": server.address(), "port": Self::PORT, "count": count}),
        );
        let [near, far] = self.ends.map(|end| end.call::<usize>(&CROWD, "count_host_sockets", json!({})));
        near.min(far)
    }

    /// Returns as soon as both ends of every connection are dead.
    #[track_caller]
    pub fn await_cut(&self) {
        let alive = crate::in_parallel(self.ends, |end| {
            end.call::<usize>(&CROWD, "await_deaths", json!({"seconds": 30}))
        });
        assert_eq!(alive, [0, 0], "sockets are still alive in the client and the server");
    }
}
