//! Wall-clock time as messages carry it.

use std::time::{Duration, SystemTime};

/// Milliseconds since 1970. As an expiry, 0 means never.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(pub u64);

impl Timestamp {
    pub fn now() -> Self {
        Self(SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64))
    }

    /// Whether something that expires at `expires_at` has done so by this time.
    pub fn is_past(self, expires_at: u64) -> bool {
        expires_at != 0 && expires_at <= self.0
    }

    /// When something made at this time expires. A lifetime of 0 never ends.
    pub fn expiry(self, lifetime_ms: u64) -> u64 {
        if lifetime_ms == 0 { 0 } else { self.0.saturating_add(lifetime_ms) }
    }

    pub fn until(self, later: u64) -> Duration {
        Duration::from_millis(later.saturating_sub(self.0))
    }
}
