//! A budget for each caller, kept only while it is being spent.

use std::collections::HashMap;
use std::hash::Hash;
use std::time::Instant;

use hostlane_model::budget::Budget;
use parking_lot::Mutex;

#[derive(Default)]
pub struct Budgets<K>(Mutex<HashMap<K, Budget>>);

impl<K: Hash + Eq> Budgets<K> {
    /// A caller that is not known starts with `budget`.
    pub fn spend(&self, caller: K, budget: Budget) -> bool {
        let (mut budgets, now) = (self.0.lock(), Instant::now());
        if budgets.len() == budgets.capacity() {
            budgets.retain(|_, budget| !budget.is_full(now));
        }
        budgets.entry(caller).or_insert(budget).spend(now)
    }
}
