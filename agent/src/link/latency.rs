//! Decides when a link's round trip has changed for long enough to change its cost. No I/O and no clock.

use std::time::{Duration, Instant};

/// How long a change must last. Each one that counts doubles this for the next, so a restless link soon goes quiet.
const FIRST_HOLD: Duration = Duration::from_secs(3);
const MAX_HOLD: Duration = Duration::from_secs(300);
/// A link that has been steady for this many holds is trusted as before.
const FORGIVEN_AFTER: u32 = 32;
/// A smaller change is noise, as is one of under a quarter.
const LEAST_CHANGE_MS: u32 = 2;

#[derive(Debug, Default)]
pub struct Damper {
    /// Since when the round trip has been away on one side, and the nearest that it has come.
    away: Option<(Instant, u32)>,
    /// When a change last counted, and the hold for the next.
    last: Option<(Instant, Duration)>,
}

impl Damper {
    /// Gives the value that should replace `in_force`, if it is time.
    pub fn observe(&mut self, now: Instant, in_force: u32, rtt_ms: u32) -> Option<u32> {
        if rtt_ms.abs_diff(in_force) <= LEAST_CHANGE_MS.max(in_force / 4) {
            self.away = None;
            return None;
        }
        let same_side = self.away.filter(|(_, nearest)| (*nearest > in_force) == (rtt_ms > in_force));
        let (since, nearest) = same_side.unwrap_or((now, rtt_ms));
        // The least of a rise, so that a queue behind a burst of traffic doesn't count.
        let nearest = if rtt_ms > in_force { nearest.min(rtt_ms) } else { rtt_ms };
        self.away = Some((since, nearest));
        let hold = self.last.filter(|(at, hold)| now < *at + *hold * FORGIVEN_AFTER).map_or(FIRST_HOLD, |last| last.1);
        (now >= since + hold).then(|| {
            (self.away, self.last) = (None, Some((now, (hold * 2).min(MAX_HOLD))));
            nearest
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The values that come into force in an hour of one sample a second, starting from 20 ms.
    fn changes(rtt_ms: impl Fn(u64) -> u32) -> Vec<u32> {
        let (start, mut damper, mut values) = (Instant::now(), Damper::default(), vec![20]);
        for second in 0..3600 {
            values.extend(damper.observe(
                start + Duration::from_secs(second),
                values[values.len() - 1],
                rtt_ms(second),
            ));
        }
        values.split_off(1)
    }

    #[test]
    fn a_lasting_change_counts_once() {
        assert_eq!(changes(|second| if (100..2000).contains(&second) { 80 } else { 20 }), [80, 20]);
    }

    #[test]
    fn jitter_and_spikes_change_nothing() {
        assert_eq!(changes(|second| if second % 10 < 2 { 500 } else { 16 + second as u32 % 9 }), [0u32; 0]);
    }

    #[test]
    fn a_link_that_swings_every_ten_seconds_rarely_changes_its_cost() {
        let count = changes(|second| if second / 10 % 2 == 0 { 20 } else { 80 }).len();
        assert!((1..360 / 8).contains(&count), "{count}");
    }
}
