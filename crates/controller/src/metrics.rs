//! The controller's metrics, read from the hub at each scrape.

use std::fmt;

use hostlane_api::metrics::Scrape;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::registry::Registry;

use crate::hub::SharedHub;

pub fn registry(hub: SharedHub) -> Registry {
    let mut registry = Registry::with_prefix("hostlane_controller");
    registry.register_collector(Box::new(HubMetrics(hub)));
    registry
}

#[derive(Debug)]
struct HubMetrics(SharedHub);

impl Collector for HubMetrics {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let (mut scrape, hub) = (Scrape(encoder), self.0.lock());
        let census = hub.cluster().census().map(|(kind, count)| ([("kind", kind)], count as u64));
        scrape.gauges("objects", "What this replica tracks", census)?;
        scrape.gauge(
            "synced",
            "Whether every kind of object has been listed",
            hub.readiness().is_ok().into(),
        )?;
        scrape.gauge("routers", "Routers that follow this replica", hub.subscribers() as u64)?;
        scrape.counter("overruns", "Routers that were resynchronised for falling behind", hub.overruns())
    }
}
