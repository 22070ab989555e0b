//! Pods with an RDMA device, and the programs of rdma-core and perftest.

use serde_json::json;

use crate::command::Output;
use crate::pod::{Pod, PodSpec, Process, pod};
use crate::wait::{TIMEOUT, check, eventually};

pub const RDMA: &str = "hostlane.io/rdma";
pub const RDMA_IMAGE: &str = "hostlane.test/rdma:dev";
/// The one that the lab's release lists.
pub const RDMA_NAMESPACE: &str = "rdma";

/// Without any privilege.
pub fn rdma_pod(name: &str) -> PodSpec {
    pod(name).annotate(RDMA, "true").restricted().container(json!({"image": RDMA_IMAGE}))
}

/// Two ends of a program that takes the server's address last.
pub struct Exchange<'a> {
    pub client: Process<'a>,
    pub server: Process<'a>,
}

impl<'a> Exchange<'a> {
    #[track_caller]
    pub fn start(client: &'a Pod, server: &'a Pod, port: u16, command: &str) -> Self {
        let process = server.start(&["sh", "-c", &format!("exec {command}")]);
        await_listener(server, port);
        Self {
            client: client.start(&["sh", "-c", &format!("exec {command} {}", server.address())]),
            server: process,
        }
    }

    /// Both must succeed. Returns what the client printed.
    #[track_caller]
    pub fn finish(self) -> String {
        let printed = self.client.finish(2 * TIMEOUT).success();
        self.server.finish(TIMEOUT).success();
        printed
    }

    /// For a client that is to end by itself. The server is killed.
    #[track_caller]
    pub fn outcome(self) -> Output {
        let output = self.client.finish(2 * TIMEOUT);
        self.server.finish(Default::default());
        output
    }
}

/// Over TCP or over `rdma_cm`.
#[track_caller]
pub fn await_listener(pod: &Pod, port: u16) {
    eventually(&format!("a listener at port {port}"), || {
        let listeners = pod.sh("ss -Hltn; rdma resource show cm_id state LISTEN");
        check(listeners.contains(&format!(":{port} ")), listeners)
    });
}

/// A column of the row of results that perftest prints.
#[track_caller]
pub fn perftest_column(printed: &str, column: usize) -> f64 {
    let mut rows = printed.lines().skip_while(|line| !line.contains("#bytes")).skip(1);
    let cell = rows.next().and_then(|row| row.split_whitespace().nth(column)?.parse().ok());
    cell.unwrap_or_else(|| panic!("no result in {printed}"))
}
