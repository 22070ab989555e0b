//! Flows of every kind that carry a marker, and a capture of the link between the nodes.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::thread;

use hostlane_e2e::*;
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SocketType, sockopt};

static MARKED: Module = Module { name: "marked", source: include_str!("marked.py"), imports: &[&ECHO] };
/// A letter follows, which tells the flow.
const MARKER: &str = "only the pods may read this: ";

/// Sees every frame on the lab's bridge, in whose network the tests run.
pub struct Capture(Arc<Mutex<BTreeSet<char>>>);

impl Capture {
    pub fn start() -> Self {
        let all = Protocol::from_raw(u32::from(3u16.to_be()).try_into().unwrap());
        let socket = net::socket(AddressFamily::PACKET, SocketType::RAW, Some(all)).unwrap();
        sockopt::set_socket_recv_buffer_size_force(&socket, 256 << 20).unwrap();
        let seen = Arc::<Mutex<BTreeSet<char>>>::default();
        let (shared, mut frame) = (Arc::downgrade(&seen), [0; 2048]);
        thread::spawn(move || {
            while let (Ok((length, _)), Some(seen)) =
                (net::recv(&socket, &mut frame, RecvFlags::empty()), shared.upgrade())
            {
                let marked =
                    frame[..length].windows(MARKER.len() + 1).find(|it| it.starts_with(MARKER.as_bytes()));
                seen.lock().unwrap().extend(marked.map(|it| char::from(it[MARKER.len()])));
            }
        });
        Self(seen)
    }

    /// The letters of the flows that it has seen in clear.
    pub fn seen(&self) -> String {
        self.0.lock().unwrap().iter().collect()
    }
}

/// They last as long as their pods.
pub struct Flows<'a>(Vec<(&'a Pod, String, Path)>);

impl<'a> Flows<'a> {
    /// The first of the `clients` takes the lane, and the other does not.
    pub fn start(test: &Test, clients: [&'a Pod; 2], server: &Pod, far_node: Option<SocketAddr>) -> Self {
        let ports = ["TCP", "UDP"].map(|it| json!({"name": it.to_lowercase(), "port": 80, "protocol": it}));
        let service = test.service("server", json!({"selector": {"pod": server.name}, "ports": ports}));
        let mut flows = Self(Vec::new());
        for address in [server.at(80), (service[0], 80).into()] {
            clients[0].await_path(address, Path::Lane);
            flows.add(clients[0], address.into(), Path::Lane);
            [false, true]
                .into_iter()
                .for_each(|udp| flows.add(clients[1], Target { udp, ..address.into() }, Path::Overlay));
        }
        far_node.into_iter().for_each(|address| flows.add(clients[0], address.into(), Path::Overlay));
        flows.await_answers();
        flows
    }

    fn add(&mut self, client: &'a Pod, target: Target, path: Path) {
        let marker = format!("{MARKER}{}", char::from(b'a' + self.0.len() as u8));
        client.call::<()>(&MARKED, "start", json!({"target": target.to_json(), "marker": marker}));
        self.0.push((client, marker, path));
    }

    /// Waits until each has had a new answer, on its path.
    #[track_caller]
    pub fn await_answers(&self) {
        for (client, marker, path) in &self.0 {
            let take =
                || client.call::<Option<Connection>>(&MARKED, "take_answer", json!({"marker": marker}));
            take();
            eventually(&format!("an answer to {marker:?} on the {path:?}"), || {
                let answered = take();
                check(answered.as_ref().is_some_and(|it| it.path() == *path), answered)
            });
        }
    }
}
