//! What the kernel has sent and dropped under each bandwidth limit.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use rtnetlink::packet_route::tc::TcStats;

use super::Class;
use crate::netlink::tc::Tc;

type Reading = fn(&TcStats) -> u64;

const METRICS: [(&str, &str, Reading); 2] = [
    ("pod_limited_bytes", "Bytes that passed a pod's bandwidth limit, on both paths", |it| it.bytes),
    ("pod_limit_drops", "Packets dropped at a pod's bandwidth limit", |it| it.drops.into()),
];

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
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (device, classes) = self.0.lock().clone();
        let counted = Tc::open().and_then(|tc| tc.classes(device)).unwrap_or_default();
        for (name, help, reading) in METRICS {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            for class in &classes {
                let (Some(pod), Some(counters)) = (&class.sandbox.pod, counted.get(&class.id)) else {
                    continue;
                };
                let labels = [
                    ("namespace", &*pod.namespace),
                    ("pod", &*pod.name),
                    ("direction", class.direction.label()),
                ];
                ConstCounter::new(reading(counters)).encode(family.encode_family(&labels)?)?;
            }
        }
        Ok(())
    }
}
