//! Notices a listener whose connections are all over before they have earned back their doorbells.

use hostlane_ebpf::guard::records::{AcceptCounts, CloseCounts};

const SAMPLE: u64 = CloseCounts::SAMPLE;

#[derive(Default)]
pub struct ShortConnections {
    before: Option<AcceptCounts>,
    doorbells: u64,
}

impl ShortConnections {
    /// Notes a doorbell, and says whether the overlay would serve this listener better.
    pub fn rang(&mut self, accept_counts: impl Fn() -> AcceptCounts) -> bool {
        let before = *self.before.get_or_insert_with(&accept_counts);
        self.doorbells += 1;
        if self.doorbells < SAMPLE {
            return false;
        }
        *self = Self::default();
        let after = accept_counts();
        let (arrived, ended) =
            (after.arrived.wrapping_sub(before.arrived), after.close_counts.since(before.close_counts));
        // Some connections are still under way.
        arrived < 2 * SAMPLE && ended.closed >= SAMPLE * 8 / 10 && ended.were_all_short_lived()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Rings a sample of doorbells. `counters` takes the number so far.
    fn verdict(counters: fn(u64) -> [u64; 3]) -> bool {
        let mut short_connections = ShortConnections::default();
        (0..SAMPLE).any(|count| {
            let [arrived, closed, short_lived] = counters(count);
            short_connections
                .rang(|| AcceptCounts { arrived, close_counts: CloseCounts { closed, short_lived } })
        })
    }

    #[test]
    fn only_short_lived_connections_with_doorbells_count() {
        assert!(verdict(|count| [count, count, count]));
        assert!(!verdict(|count| [count, count, count * 99 / 100]), "some are long");
        assert!(!verdict(|count| [count, count / 2, count / 2]), "many stay open");
        assert!(!verdict(|count| [5 * count; 3]), "most are accepted directly");
    }
}
