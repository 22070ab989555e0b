//! Limits on rate and on room, for whatever a pod or a peer could otherwise cause without limit.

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

/// Room that many share. Half is reserved for the owners in equal shares, and half goes to whoever asks.
#[derive(Clone, Copy, Debug)]
pub struct Pool {
    pub capacity: usize,
    pub owners: usize,
}

impl Pool {
    /// For the pods of one node, of which a podCIDR of the usual size has no more than this.
    pub const fn of_pods(capacity: usize) -> Self {
        Self { capacity, owners: 256 }
    }

    /// Whether an owner may come to hold `own`, which makes `total` in all.
    pub fn allows(self, own: usize, total: usize) -> bool {
        own <= self.capacity / 2 / self.owners.max(1) || total <= self.capacity / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_owner_gets_its_share_of_a_pool_however_greedy_the_others_were() {
        let (pool, mut total) = (Pool { capacity: 1000, owners: 10 }, 0);
        for _ in 0..pool.owners {
            let taken = (1..).take_while(|own| pool.allows(*own, total + own)).count();
            total += taken;
            assert!(taken >= 50 && total <= pool.capacity, "{taken} of {total}");
        }
    }

    #[test]
    fn a_burst_is_allowed_and_then_one_per_interval() {
        let second = Duration::from_secs(1);
        let (mut budget, start) = (Budget::new(3, second), Instant::now());
        let mut spent = |now| (0..10).filter(|_| budget.spend(now)).count();
        assert_eq!([spent(start), spent(start + second), spent(start + 60 * second)], [3, 1, 3]);
    }
}
