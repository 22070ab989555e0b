//! A copy of one pod's lane segments, for as long as it is kept. `bpf/capture.bpf.c` explains each record.

use std::sync::mpsc;

use hostlane_kernel::host::GuardPaths;
use libbpf_rs::{Link, RingBuffer, RingBufferBuilder};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::guard::load::{attach_all, beside_guard};
use crate::guard::map::{Map, handle_in, opener_of};
use crate::guard::records::{Address, records};

pub const OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/capture.bpf.o"));

records! {
    pub struct Captured {
        pub time: u64,
        pub local: Address,
        pub peer: Address,
        pub local_port: u16,
        pub peer_port: u16,
        pub length: u32,
        pub is_sent: u64,
    }

    pub struct Capture {
        pub sandbox: u64,
        pub dropped: u64,
    }
}

pub struct LaneTap {
    ring: RingBuffer<'static>,
    consumed: mpsc::Receiver<(Captured, Vec<u8>)>,
    capture: Map<u32, Capture>,
    _links: Vec<Link>,
}

impl LaneTap {
    /// The guard must be loaded.
    pub fn open(paths: &GuardPaths, sandbox: u64) -> libbpf_rs::Result<Self> {
        let object =
            beside_guard(OBJECT, &paths.pins, &["tags", "handshakes"], &["capture", "segments"])?.load()?;
        let (capture, segments) =
            (Map::open(&opener_of(&object), "capture")?, handle_in(&object, "segments")?);
        capture.insert(&0, &Capture { sandbox, dropped: 0 })?;
        let ((consume, consumed), mut ring) = (mpsc::channel(), RingBufferBuilder::new());
        ring.add(&segments, move |record| {
            if let Ok((header, room)) = Captured::read_from_prefix(record) {
                let _ = consume.send((header, room[..room.len().min(header.length as usize)].to_vec()));
            }
            // Stops after each record, or a busy pod could keep the reader for ever.
            -1
        })?;
        Ok(Self { ring: ring.build()?, consumed, capture, _links: attach_all(&object, &paths.cgroup)? })
    }

    /// The oldest TCP segment that waits.
    pub fn next(&self) -> Option<(Captured, Vec<u8>)> {
        self.ring.consume_raw();
        self.consumed.try_recv().ok()
    }

    /// How many have found the buffer full.
    pub fn dropped(&self) -> u64 {
        self.capture.get(&0).map_or(0, |it| it.dropped)
    }
}
