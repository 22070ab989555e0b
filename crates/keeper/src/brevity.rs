//! Notices a listener whose connections are all over before they have earned back their doorbells.

use std::time::{Duration, Instant};

use hostlane_kernel::guard::records::Arrivals;

/// The verdict rests on this many doorbells, and only if they came within `WINDOW`. At a lower rate
/// their cost is too small to matter.
const SAMPLE: u64 = 1000;
const WINDOW: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Brevity {
    began: Option<(Instant, Arrivals)>,
    doorbells: u64,
}

impl Brevity {
    /// Notes a doorbell, and says whether the overlay would serve this listener better.
    pub fn rang(&mut self, now: Instant, arrivals: impl Fn() -> Arrivals) -> bool {
        let (began, before) = *self.began.get_or_insert_with(|| (now, arrivals()));
        self.doorbells += 1;
        if self.doorbells < SAMPLE && now - began < WINDOW {
            return false;
        }
        let (doorbells, after) = (std::mem::take(self).doorbells, arrivals());
        let [arrived, closed, brief] = [
            after.arrived.wrapping_sub(before.arrived),
            after.closed.wrapping_sub(before.closed),
            after.brief.wrapping_sub(before.brief),
        ];
        // The counters are read while connections close, and some connections are still under way.
        doorbells == SAMPLE && arrived < 2 * SAMPLE && closed >= SAMPLE * 8 / 10 && brief + 2 >= closed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Rings a sample of doorbells `pause` apart. `counters` takes the number so far.
    fn verdict(pause: Duration, counters: fn(u64) -> [u64; 3]) -> bool {
        let (mut brevity, start) = (Brevity::default(), Instant::now());
        (0..SAMPLE).any(|count| {
            let [arrived, closed, brief] = counters(count);
            brevity.rang(start + pause * count as u32, || Arrivals { arrived, closed, brief })
        })
    }

    #[test]
    fn only_a_fast_stream_of_brief_connections_with_doorbells_counts() {
        let fast = Duration::from_millis(1);
        assert!(verdict(fast, |count| [count, count, count]));
        assert!(!verdict(3 * fast, |count| [count, count, count]), "slow");
        assert!(!verdict(fast, |count| [count, count, count * 99 / 100]), "some are long");
        assert!(!verdict(fast, |count| [count, count / 2, count / 2]), "many stay open");
        assert!(!verdict(fast, |count| [5 * count; 3]), "most are accepted directly");
    }
}
