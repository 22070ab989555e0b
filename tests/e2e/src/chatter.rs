//! A steady flow on the overlay, and the kernel's evidence that it takes the shortcut.

use std::net::SocketAddr;

use serde_json::json;

use crate::cluster::is_all_emulated;
use crate::{Connection, ECHO, Module, Pod, Target, Undo, check, eventually};

static CHATTER: Module =
    Module { name: "chatter", source: include_str!("agent/chatter.py"), imports: &[&ECHO] };

/// Enough to tell the shortcut from the slow path, which sees two packets for each.
const ANSWERS: u64 = 40;
const QUIET_SECONDS: f64 = 0.5;

/// A small message every few milliseconds, until it is dropped.
pub struct Chatter<'a> {
    pub connection: Connection,
    client: &'a Pod,
    index: usize,
}

impl<'a> Chatter<'a> {
    #[track_caller]
    pub fn udp(client: &'a Pod, address: SocketAddr) -> Self {
        let target = Target { udp: true, ..Target::hasty(address) };
        eventually("a datagram to be answered", || client.try_connect(target));
        Self::start(client, Target { udp: true, ..address.into() })
    }

    #[track_caller]
    pub fn start(client: &'a Pod, target: impl Into<Target>) -> Self {
        let pause = if is_all_emulated() { 0.02 } else { 0.004 };
        let (index, connection) =
            client.call(&CHATTER, "start", json!({"target": target.into().to_json(), "pause": pause}));
        Self { connection, client, index }
    }

    /// Waits until the firewall of the node that `shell` is on sees few of the flow's packets.
    #[track_caller]
    pub fn await_shortcut(&self, shell: &Pod) {
        let client = self.connection.client.local;
        let (ip, port, family) = (client.ip(), client.port(), if client.is_ipv4() { "ip" } else { "ip6" });
        let table = format!("table inet e2e-{}-{port}", self.client.name);
        let rule = format!(
            "ct original {family} saddr {ip} meta l4proto {{ tcp, udp }} ct original proto-src {port} counter"
        );
        shell.sh(&format!(
            "nft '{table} {{ chain seen {{ type filter hook forward priority 10; {rule}; }}; }}'"
        ));
        let _table = Undo::by(|| drop(shell.sh(&format!("nft delete {table}"))));
        let count = || -> u64 {
            let counter = shell.sh(&format!("nft list {table} | grep -o 'packets [0-9]*' | cut -c 9-"));
            counter.trim().parse().expect("a count")
        };
        eventually(&format!("{client} to take the shortcut"), || {
            let (before, goal) = (count(), self.read().0 + ANSWERS);
            eventually("answers", || check(self.read().0 >= goal, "too few"));
            let slow = count() - before;
            check(slow < ANSWERS / 2, format_args!("{slow} packets took the slow path"))
        });
        // Each entry of the cache is renewed by the slow path, which shows that the rule is the right one.
        eventually("the rule to count a packet", || check(count() > 0, "none"));
    }

    /// Returns the time of the last answer, in seconds since 1970.
    #[track_caller]
    pub fn await_silence(&self) -> f64 {
        eventually(&format!("the answers to {} to stop", self.client.name), || {
            let (_, last, now) = self.read();
            check(now - last > QUIET_SECONDS, "they go on").map(|()| last)
        })
    }

    fn read(&self) -> (u64, f64, f64) {
        self.client.call(&CHATTER, "read", json!({"index": self.index}))
    }
}

impl Drop for Chatter<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.client.call(&CHATTER, "stop", json!({"index": self.index}))
        }
    }
}
