//! What the kernel has sent and dropped under each bandwidth limit.

use std::fmt;
use std::sync::Arc;

use hostlane_api::metrics::Scrape;
use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use rtnetlink::packet_route::tc::TcStats;

use super::Class;
use crate::netlink::tc::Tc;

/// Holds the shaping device's index, and its classes.
#[derive(Clone, Debug, Default)]
pub struct Meter(Arc<Mutex<(u32, Vec<Class>)>>);

impl Meter {
    pub(super) fn classes(&self) -> Vec<Class> {
        self.0.lock().1.clone()
    }

    pub(super) fn follow(&self, device: u32, classes: Vec<Class>) {
        *self.0.lock() = (device, classes);
    }
}

impl Collector for Meter {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let (device, classes) = self.0.lock().clone();
        // The kernel lists the queues of every link.
        let counted = (!classes.is_empty()).then(|| Tc::open()?.counts(device));
        let counted = counted.and_then(Result::ok).unwrap_or_default();
        let read = |reading: fn(&TcStats) -> u64| {
            let samples = classes.iter().filter_map(|class| {
                let (pod, direction) = (class.sandbox.pod.as_ref()?, class.direction.label());
                let labels = [("namespace", &*pod.namespace), ("pod", &*pod.name), ("direction", direction)];
                Some((labels, reading(counted.get(&class.id)?)))
            });
            samples.collect::<Vec<_>>()
        };
        let (mut scrape, passed) =
            (Scrape(encoder), "Bytes that passed a pod's bandwidth limit, on both paths");
        scrape.counters("pod_limited_bytes", passed, read(|it| it.bytes))?;
        scrape.counters(
            "pod_limit_drops",
            "Packets dropped at a pod's bandwidth limit",
            read(|it| it.drops.into()),
        )
    }
}
