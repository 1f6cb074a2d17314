//! The HTTP onramp's flows, kept briefly so that the next request of the same caller to the same scope can use one.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use overlay_proto::Scope;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep};

use crate::{
    access::{Access, Caller},
    flow::Monitor,
    http::Upstream,
};

/// Short, since a flow keeps every link on its path awake.
const KEEP: Duration = Duration::from_secs(2);
/// A new flow costs more over a long path, so one is kept for this many round trips more.
const KEEP_ROUND_TRIPS: u32 = 20;
const SWEEP: Duration = Duration::from_millis(250);
/// Lanes whose responses are still streaming are passed over, up to this many.
const SEARCH: usize = 64;

pub struct Lane {
    pub upstream: Upstream,
    pub access: Arc<Access>,
    pub flow: Monitor,
    pub rtt: Duration,
}

type Idle = Vec<(Box<Lane>, Instant)>;

#[derive(Default)]
pub struct Lanes {
    idle: Mutex<HashMap<(Caller, Scope), Idle>>,
    occupied: Notify,
}

impl Lanes {
    pub fn take(&self, key: &(Caller, Scope)) -> Option<Box<Lane>> {
        let (mut idle, now) = (self.idle.lock(), Instant::now());
        let lanes = idle.get_mut(key)?;
        loop {
            let back = lanes.iter().rev().take(SEARCH).position(|(lane, _)| lane.upstream.is_ready())?;
            let (lane, _) = lanes.remove(lanes.len() - 1 - back);
            if lane.flow.reuse(now) {
                return Some(lane);
            }
        }
    }

    /// A lane comes back with its response's head. Dropping it later doesn't cut the body.
    pub fn put(&self, key: (Caller, Scope), lane: Box<Lane>) {
        let until = Instant::now() + KEEP + lane.rtt * KEEP_ROUND_TRIPS;
        let mut idle = self.idle.lock();
        if idle.is_empty() {
            self.occupied.notify_one();
        }
        idle.entry(key).or_default().push((lane, until));
    }

    pub async fn sweep(&self) {
        loop {
            if self.idle.lock().is_empty() {
                self.occupied.notified().await;
            }
            sleep(SWEEP).await;
            let now = Instant::now();
            self.idle.lock().retain(|_, lanes| {
                lanes.retain(|(lane, until)| *until > now && !lane.upstream.is_closed());
                !lanes.is_empty()
            });
        }
    }
}
