//! Waiting on conditions.

use std::time::{Duration, Instant};

/// Generous, because it is only ever spent by a test that fails.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Retries until `attempt` succeeds. Its last error says what was seen instead.
#[track_caller]
pub fn eventually<T>(what: &str, attempt: impl FnMut() -> Result<T, String>) -> T {
    within(TIMEOUT, what, attempt)
}

#[track_caller]
pub fn within<T>(timeout: Duration, what: &str, mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let began = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(seen) if began.elapsed() > timeout => panic!("waited {timeout:?} for {what}: {seen}"),
            Err(_) => {
                let pause = began.elapsed() / 8;
                std::thread::sleep(pause.clamp(Duration::from_millis(10), Duration::from_secs(1)));
            }
        }
    }
}

/// The usual last line of an attempt.
pub fn check(holds: bool, seen: impl std::fmt::Debug) -> Result<(), String> {
    if holds { Ok(()) } else { Err(format!("{seen:?}")) }
}

/// Runs `work` on every item at once, and returns the results in order.
pub fn in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        let results = threads.into_iter().map(|thread| thread.join());
        results.map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    })
}
