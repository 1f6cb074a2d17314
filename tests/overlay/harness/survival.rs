//! A transfer that has to outlast a disturbance.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
};

use super::{Port, eventually};

/// Echoes noise through a port from before `disturb` until well after it, and asserts that all of it comes back.
pub fn assert_survives(port: &Port, disturb: impl FnOnce()) {
    /// More than the buffers on the way hold, so that progress means that the path works.
    const STRETCH: usize = 24 << 20;
    let (stream, sent, done) = (port.connect(), AtomicUsize::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        let receiver = scope.spawn(|| stream.drain());
        let sender = scope.spawn(|| {
            stream.pour(1, |so_far| {
                sent.store(so_far, Relaxed);
                !done.load(Relaxed)
            })
        });
        let finish = OnDrop(|| done.store(true, Relaxed));
        let advance = |length| {
            let goal = sent.load(Relaxed) + length;
            eventually("the transfer goes on", || sent.load(Relaxed) >= goal || sender.is_finished());
        };
        advance(STRETCH);
        disturb();
        advance(STRETCH);
        drop(finish);
        assert_eq!(sender.join().unwrap(), receiver.join().unwrap());
    });
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}
