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
        let refused = hub.cluster().refused() as u64;
        scrape.gauge("refused_objects", "Objects that cannot be read, or are past a limit", refused)?;
        scrape.gauge(
            "synced",
            "Whether this replica is current, and serves",
            hub.readiness().is_ok().into(),
        )?;
        if let Ok(as_of) = hub.freshness().as_of() {
            let help = "Every change older than this is known to this replica";
            scrape.gauge("view_age_seconds", help, as_of.elapsed().as_secs())?;
        }
        let unavailable = hub.cluster().nodes().filter(|(_, node)| node.is_unavailable == Some(true));
        let unavailable = unavailable.map(|(name, _)| ([("node", &**name)], 1));
        scrape.gauges("node_without_router", "Each node whose router has gone", unavailable)?;
        scrape.gauge("routers", "Routers that follow this replica", hub.subscribers() as u64)?;
        scrape.counter("overruns", "Routers that were resynchronised for falling behind", hub.overruns())
    }
}
