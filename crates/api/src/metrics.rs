//! Metrics whose values are read when Prometheus asks, from wherever the truth is kept.

use std::fmt;

use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

/// Label names and values, and the number that goes with them.
pub type Sample<'a, const LABELS: usize> = ([(&'static str, &'a str); LABELS], u64);

pub struct Scrape<'a>(pub DescriptorEncoder<'a>);

impl Scrape<'_> {
    pub fn gauge(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        self.gauges(name, help, [([], value)])
    }

    pub fn counter(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        self.counters(name, help, [([], value)])
    }

    pub fn gauges<'a, const LABELS: usize>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = Sample<'a, LABELS>>,
    ) -> fmt::Result {
        self.family(name, help, samples, ConstGauge::new)
    }

    pub fn counters<'a, const LABELS: usize>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = Sample<'a, LABELS>>,
    ) -> fmt::Result {
        self.family(name, help, samples, ConstCounter::new)
    }

    fn family<'a, const LABELS: usize, M: EncodeMetric>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = Sample<'a, LABELS>>,
        metric: fn(u64) -> M,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, metric(0).metric_type())?;
        let mut samples = samples.into_iter();
        if LABELS == 0 {
            return samples.next().map_or(Ok(()), |(_, value)| metric(value).encode(family));
        }
        samples.try_for_each(|(labels, value)| metric(value).encode(family.encode_family(&labels)?))
    }
}
