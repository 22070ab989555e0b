//! The node's recent records. When there are too many, the pods with the most lose their oldest.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use hostlane_model::flow::{Event, Page, Party, Record};
use hostlane_model::sandbox::SandboxId;

use super::record;

const CAPACITY: usize = 8192;
const LIFETIME_MICROS: u64 = 3600 * 1_000_000;

#[derive(Default)]
pub struct History {
    pods: HashMap<SandboxId, Own>,
    /// Never below the time, so that a cursor from the previous router is before all of this one's records.
    cursor: u64,
}

#[derive(Default)]
struct Own {
    /// Each with its cursor.
    records: VecDeque<(u64, Record)>,
    /// The cursor and time of the newest that had to make room.
    evicted: Option<(u64, u64)>,
}

impl History {
    pub fn push(&mut self, pod: SandboxId, record: Record, now_micros: u64) {
        self.cursor = now_micros.max(self.cursor + 1);
        self.pods.entry(pod).or_default().records.push_back((self.cursor, record));
    }

    pub fn trim(&mut self, now_micros: u64) {
        let mut lengths = Vec::from_iter(self.pods.values().map(|own| own.records.len()));
        lengths.sort_unstable();
        let (mut room, mut longest) = (CAPACITY, CAPACITY);
        for (index, length) in lengths.iter().enumerate() {
            longest = room / (lengths.len() - index);
            if *length > longest {
                break;
            }
            room -= length;
        }
        // With more pods than records, the pods that have been quiet for longest go.
        let mut newest = Vec::from_iter(self.pods.values().filter_map(|own| Some(own.records.back()?.0)));
        newest.sort_unstable();
        let oldest_kept = newest.len().checked_sub(CAPACITY / 2).map_or(0, |surplus| newest[surplus]);
        self.pods.retain(|_, Own { records, evicted }| {
            let surplus = records.len().saturating_sub(longest.max(1));
            *evicted = records.drain(..surplus).next_back().map(|(at, it)| (at, it.time_micros)).or(*evicted);
            records.drain(..records.partition_point(|(at, _)| at + LIFETIME_MICROS < now_micros));
            records.shrink_to(2 * records.len());
            records.back().is_some_and(|(at, _)| *at >= oldest_kept)
        });
    }

    /// Those after the cursor, of the pods that are `wanted`. Where some have gone, one of its own says so.
    pub fn after(&self, cursor: u64, wanted: impl Fn(&Party) -> bool) -> Page {
        let mut page = Page { records: Vec::new(), cursor: self.cursor.max(cursor) };
        for Own { records, evicted } in self.pods.values() {
            let Some((_, Record { node, pod, .. })) = records.front().filter(|(_, it)| wanted(&it.pod))
            else {
                continue;
            };
            let missed = evicted.filter(|(at, _)| *at > cursor);
            page.records.extend(missed.map(|(_, time)| record(time, Event::Dropped, node, Arc::clone(pod))));
            let newer = records.range(records.partition_point(|(at, _)| *at <= cursor)..);
            page.records.extend(newer.map(|(_, record)| record.clone()));
        }
        page
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(history: &mut History, pod: u64, count: usize) {
        let party = Arc::new(Party { name: pod.to_string(), ..Party::default() });
        (0..count).for_each(|_| {
            history.push(SandboxId(pod), record(1, Event::Denied, &"n".into(), party.clone()), 1)
        });
    }

    #[test]
    fn a_noisy_pod_loses_its_own_records_and_a_reader_is_told() {
        let mut history = History::default();
        add(&mut history, 1, 100);
        add(&mut history, 2, 3 * CAPACITY);
        history.trim(1);
        let [quiet, noisy] = ["1", "2"].map(|name| history.after(0, |pod| pod.name == name));
        assert!(quiet.records.len() == 100 && quiet.records.iter().all(|it| it.event == Event::Denied));
        assert_eq!((noisy.records[0].event, noisy.records.len()), (Event::Dropped, 1 + CAPACITY - 100));

        add(&mut history, 2, 5);
        history.trim(1);
        assert_eq!(history.after(noisy.cursor, |_| true).records.len(), 5);
        history.trim(2 * LIFETIME_MICROS);
        assert!(history.pods.is_empty());
    }

    #[test]
    fn pods_that_come_and_go_take_no_more_room() {
        let mut history = History::default();
        (0..3 * CAPACITY as u64).for_each(|pod| add(&mut history, pod, 2));
        history.trim(1);
        assert!(history.pods.values().map(|own| own.records.len()).sum::<usize>() <= CAPACITY);
        assert!(history.pods.contains_key(&SandboxId(3 * CAPACITY as u64 - 1)));
    }
}
