//! Clusters of controllers: growing and shrinking, and what happens when members fail.

mod faults;
mod growth;
pub mod members;

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use crate::harness::*;

/// Leaves the processor to the daemons.
const TRAFFIC_PAUSE: Duration = Duration::from_millis(20);

/// Runs `work` while each of `others` runs again and again on a thread of its own.
pub fn beside<T>(others: &[&(dyn Fn() + Sync)], work: impl FnOnce() -> T) -> T {
    struct Done<'a>(&'a AtomicBool);
    impl Drop for Done<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let done = &AtomicBool::new(false);
    thread::scope(|scope| {
        for other in others {
            scope.spawn(move || {
                while !done.load(Ordering::Relaxed) {
                    other();
                    thread::sleep(TRAFFIC_PAUSE);
                }
            });
        }
        let _done = Done(done);
        work()
    })
}

/// Asserts that an old connection and new ones all work throughout `work`.
pub fn under_traffic<T>(site: &Chain, work: impl FnOnce() -> T) -> T {
    let (old, port) = (site.robot.to_echo.connect(), &site.robot.to_echo);
    let traffic = || {
        old.ping();
        port.connect().ping();
    };
    let result = beside(&[&traffic], work);
    traffic();
    result
}
