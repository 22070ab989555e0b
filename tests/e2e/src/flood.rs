//! Bulk traffic, for measuring limits.

use std::collections::HashMap;
use std::net::SocketAddr;

use serde_json::json;

use crate::{Connection, ECHO, Module, Path, Pod, Target};

static FLOOD: Module = Module { name: "flood", source: include_str!("agent/flood.py"), imports: &[&ECHO] };

/// Connections to the echo server that send as fast as they can, until stopped or their pod goes.
pub struct Flood<'a> {
    client: &'a Pod,
    server: &'a Pod,
    name: String,
    /// The size of a full frame over that of its payload. A pod's limit counts headers too.
    pub framing: f64,
}

/// What had arrived by some moment on the server's clock.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub seconds: f64,
    bytes: u64,
}

impl<'a> Flood<'a> {
    #[track_caller]
    pub fn start(client: &'a Pod, server: &'a Pod, port: u16, path: Path, connections: usize) -> Self {
        let (address, name): (SocketAddr, _) =
            (server.at(port), format!("{}-{}:{port}", client.name, server.name));
        client.await_path(address, path);
        // Loads the module at the server.
        server.call::<(f64, HashMap<String, u64>)>(&FLOOD, "read", json!({}));
        let arguments =
            json!({"name": name, "target": Target::from(address).to_json(), "count": connections});
        let opened: Vec<Connection> = client.call(&FLOOD, "start", arguments);
        assert!(opened.iter().all(|connection| connection.path() == path), "{opened:?}");
        // Ethernet, IP, and TCP with timestamps.
        let headers = 14.0 + if address.is_ipv4() { 20.0 } else { 40.0 } + 32.0;
        let segment: f64 = client.call(&FLOOD, "segment_size", json!({"name": name}));
        Self { client, server, name, framing: 1.0 + headers / segment }
    }

    #[track_caller]
    pub fn read(&self) -> Reading {
        let (seconds, floods): (f64, HashMap<String, u64>) = self.server.call(&FLOOD, "read", json!({}));
        Reading { seconds, bytes: floods[&self.name] }
    }

    /// Tries to send faster, by `SO_MAX_PACING_RATE`.
    #[track_caller]
    pub fn lift_pacing(&self) {
        self.client.call(&FLOOD, "lift_pacing", json!({"name": self.name}))
    }

    #[track_caller]
    pub fn stop(self) {
        self.client.call(&FLOOD, "stop", json!({"name": self.name}))
    }
}

impl Reading {
    /// In bits of payload per second.
    pub fn rate_since(self, earlier: Self) -> f64 {
        (self.bytes - earlier.bytes) as f64 * 8.0 / (self.seconds - earlier.seconds)
    }
}
