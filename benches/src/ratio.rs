//! The ratio of two rates that were measured in turns, and how far it can be trusted.

use serde::{Deserialize, Serialize};

/// The share of the rounds that is set aside at each end: those in which something else had the core.
const TRIMMED: f64 = 0.2;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ratio {
    pub value: f64,
    /// Half the 95% confidence interval, as a share of the value.
    pub margin: f64,
}

impl Ratio {
    /// The trimmed mean of each round's ratio, in which a machine that slows for a while cancels out. The
    /// interval is Tukey and McLaughlin's.
    pub fn of(rates: &[f64], baseline: &[f64]) -> Self {
        let mut logs: Vec<_> = rates.iter().zip(baseline).map(|(rate, base)| (rate / base).ln()).collect();
        logs.sort_by(f64::total_cmp);
        let cut = (logs.len() as f64 * TRIMMED) as usize;
        let kept = &logs[cut..logs.len() - cut];
        let winsorized: Vec<_> = logs.iter().map(|log| log.clamp(kept[0], kept[kept.len() - 1])).collect();
        let centre = mean(&winsorized);
        let squares: f64 = winsorized.iter().map(|log| (log - centre).powi(2)).sum();
        let count = kept.len() as f64;
        // Student's t, to within 1% from ten degrees of freedom on.
        let t = 1.96 + 2.5 / (count - 1.0);
        Self { value: mean(kept).exp(), margin: (t * (squares / count / (count - 1.0)).sqrt()).exp_m1() }
    }
}

impl std::fmt::Display for Ratio {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{:.2} ±{:.2}", self.value, self.value * self.margin)
    }
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// By nearest rank.
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_holds_the_true_ratio_19_times_in_20_despite_drift_and_stalls() {
        let mut random = fastrand::Rng::with_seed(1);
        let holds = |_: &i32| {
            let mut turn = |rate: f64, round: i32| {
                let stall = if random.u8(..10) == 0 { 0.3 } else { 1.0 };
                rate * stall * (1.0 + f64::from(round) / 50.0) * (0.95 + random.f64() / 10.0)
            };
            let (rates, baseline): (Vec<_>, Vec<_>) =
                (0..60).map(|round| (turn(80.0, round), turn(100.0, round))).unzip();
            let ratio = Ratio::of(&rates, &baseline);
            (ratio.value / 0.8 - 1.0).abs() <= ratio.margin
        };
        let held = (0..1000).filter(holds).count();
        assert!((925..=975).contains(&held), "{held} of 1000");
    }
}
