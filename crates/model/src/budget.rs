//! A token bucket, for whatever a pod or a peer could otherwise cause without limit.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    burst: u32,
    interval: Duration,
    /// When everything spent so far will have been earned back.
    repaid_at: Option<Instant>,
}

impl Budget {
    /// Allows `burst` at once, and one more per `interval`.
    pub const fn new(burst: u32, interval: Duration) -> Self {
        Self { burst, interval, repaid_at: None }
    }

    pub fn spend(&mut self, now: Instant) -> bool {
        let repaid_at = self.repaid_at.map_or(now, |at| at.max(now)) + self.interval;
        let affordable = repaid_at <= now + self.interval * self.burst;
        if affordable {
            self.repaid_at = Some(repaid_at);
        }
        affordable
    }

    /// Whether this budget is as good as a new one.
    pub fn is_full(&self, now: Instant) -> bool {
        self.repaid_at.is_none_or(|at| at <= now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_allowed_and_then_one_per_interval() {
        let second = Duration::from_secs(1);
        let (mut budget, start) = (Budget::new(3, second), Instant::now());
        let mut spent = |now| (0..10).filter(|_| budget.spend(now)).count();
        assert_eq!([spent(start), spent(start + second), spent(start + 60 * second)], [3, 1, 3]);
    }
}
