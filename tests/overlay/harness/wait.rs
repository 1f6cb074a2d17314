//! Deadlines, polling, and the runtime behind the blocking calls that tests make.

use std::{
    sync::LazyLock,
    thread,
    time::{Duration, Instant},
};

use tokio::runtime::{Builder, Runtime};

/// How long any one wait may take. Only a failing test waits this long, even on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(45);

/// The promise is one second. This leaves room for a loaded machine, and still rules out sitting through a timeout.
const PROMPT: Duration = Duration::from_secs(3);

/// The pause between polls grows to this, since a poll may start a process.
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

pub(super) static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap());

/// Polls until `check` holds.
#[track_caller]
pub fn eventually(what: &str, check: impl FnMut() -> bool) {
    within(PATIENCE, what, check);
}

#[track_caller]
pub(super) fn within(limit: Duration, what: &str, mut check: impl FnMut() -> bool) {
    let start = Instant::now();
    while !check() {
        assert!(start.elapsed() < limit, "waited {limit:?} in vain until {what}");
        thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(2), LONGEST_PAUSE));
    }
}

/// Asserts that `work` doesn't wait for a timeout. `--nocapture` shows how long it took.
#[track_caller]
pub fn promptly<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    let took = start.elapsed();
    println!("{what} took {took:.1?}");
    assert!(took < PROMPT, "{what} took {took:?}");
    result
}

#[track_caller]
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    RUNTIME.block_on(async { tokio::time::timeout(PATIENCE, future).await }).expect("the wait ends in time")
}
