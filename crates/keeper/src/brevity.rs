//! Notices a listener whose connections are all over before they have earned back their doorbells.

use hostlane_ebpf::guard::records::{Arrivals, Endings};

const SAMPLE: u64 = Endings::SAMPLE;

#[derive(Default)]
pub struct Brevity {
    before: Option<Arrivals>,
    doorbells: u64,
}

impl Brevity {
    /// Notes a doorbell, and says whether the overlay would serve this listener better.
    pub fn rang(&mut self, arrivals: impl Fn() -> Arrivals) -> bool {
        let before = *self.before.get_or_insert_with(&arrivals);
        self.doorbells += 1;
        if self.doorbells < SAMPLE {
            return false;
        }
        *self = Self::default();
        let after = arrivals();
        let (arrived, ended) =
            (after.arrived.wrapping_sub(before.arrived), after.endings.since(before.endings));
        // Some connections are still under way.
        arrived < 2 * SAMPLE && ended.closed >= SAMPLE * 8 / 10 && ended.were_all_brief()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Rings a sample of doorbells. `counters` takes the number so far.
    fn verdict(counters: fn(u64) -> [u64; 3]) -> bool {
        let mut brevity = Brevity::default();
        (0..SAMPLE).any(|count| {
            let [arrived, closed, brief] = counters(count);
            brevity.rang(|| Arrivals { arrived, endings: Endings { closed, brief } })
        })
    }

    #[test]
    fn only_brief_connections_with_doorbells_count() {
        assert!(verdict(|count| [count, count, count]));
        assert!(!verdict(|count| [count, count, count * 99 / 100]), "some are long");
        assert!(!verdict(|count| [count, count / 2, count / 2]), "many stay open");
        assert!(!verdict(|count| [5 * count; 3]), "most are accepted directly");
    }
}
