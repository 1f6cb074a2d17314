//! Decides from a connection's counters when to probe it, and when its silence is suspect. No I/O and no clock.

use std::time::{Duration, Instant};

/// How often the counters are read while the link has flows or a probe is out.
const TICK: Duration = Duration::from_millis(50);
/// For this long after data has moved, one silent tick is enough for a probe.
const BUSY: Duration = Duration::from_secs(1);
/// Otherwise the dialling side probes this often. That keeps its NAT mapping, and finds a restarted neighbour.
const QUIET: Duration = Duration::from_secs(1);
/// An answer may take this long, beyond a few round trips: a delayed acknowledgement, and a busy host.
const ANSWER_SLACK: Duration = Duration::from_millis(200);
/// Also this many probes must go unanswered, so that a pause of this process isn't blamed on the link.
const PROBES: u32 = 4;

#[derive(Debug, Clone, Copy, Default)]
pub struct Counters {
    pub datagrams_received: u64,
    /// Stream frames, sent and received.
    pub frames: u64,
    pub rtt: Duration,
}

#[derive(Debug)]
pub struct Silence {
    quiet: Duration,
    seen: Counters,
    heard_at: Instant,
    busy_until: Instant,
    /// When the first unanswered probe went, and how many have.
    probing: Option<(Instant, u32)>,
    next_probe: Instant,
    suspect: bool,
}

impl Silence {
    pub fn new(now: Instant, dialled: bool) -> Self {
        let quiet = if dialled { QUIET } else { QUIET * 2 };
        Self {
            quiet,
            seen: Counters::default(),
            heard_at: now,
            busy_until: now,
            probing: None,
            next_probe: now,
            suspect: false,
        }
    }

    pub fn is_suspect(&self) -> bool {
        self.suspect
    }

    /// Returns whether to send a probe now.
    pub fn observe(&mut self, now: Instant, counters: Counters, has_flows: bool, urged: bool) -> bool {
        let seen = std::mem::replace(&mut self.seen, counters);
        if counters.datagrams_received != seen.datagrams_received {
            (self.heard_at, self.probing, self.suspect) = (now, None, false);
        }
        if has_flows && counters.frames != seen.frames {
            self.busy_until = now + BUSY;
        }
        let patience = if now < self.busy_until { TICK } else { self.quiet };
        if self.probing.is_none() && (urged || now >= self.heard_at + patience) {
            (self.probing, self.next_probe) = (Some((now, 0)), now);
        }
        let Some((since, probes)) = &mut self.probing else { return false };
        self.suspect |= *probes >= PROBES && now >= *since + ANSWER_SLACK + counters.rtt * 3;
        if now < self.next_probe {
            return false;
        }
        *probes += 1;
        self.next_probe = now + if self.suspect { TICK * 5 } else { TICK }.max(counters.rtt / 2);
        true
    }

    /// When to observe again.
    pub fn deadline(&self, now: Instant, has_flows: bool) -> Instant {
        if has_flows || self.probing.is_some() { now + TICK } else { self.heard_at + self.quiet }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a link whose peer answers each probe a round trip later, until `cut`. Gives when it turned suspect, and
    /// the probes sent until then.
    fn run(rtt_ms: u64, busy: bool, cut: Duration) -> (Option<Duration>, usize) {
        let (start, rtt) = (Instant::now(), Duration::from_millis(rtt_ms));
        let (mut now, mut silence, mut answers) = (start, Silence::new(start, true), Vec::new());
        let mut counters = Counters { rtt, ..Counters::default() };
        while now < start + Duration::from_secs(60) {
            counters.frames += u64::from(busy && now < start + cut);
            counters.datagrams_received = answers.iter().filter(|at| **at <= now.min(start + cut)).count() as u64;
            if silence.observe(now, counters, busy, false) {
                answers.push(now + rtt);
            }
            if silence.is_suspect() {
                return (Some(now - start), answers.len());
            }
            now = silence.deadline(now, busy);
        }
        (None, answers.len())
    }

    #[test]
    fn a_busy_link_is_suspect_soon_after_a_cut() {
        let (suspect, _) = run(1, true, Duration::from_secs(5));
        assert!((5000..=5350).contains(&suspect.unwrap().as_millis()), "{suspect:?}");
    }

    #[test]
    fn a_slow_link_that_answers_is_never_suspect() {
        for rtt_ms in [1, 300, 2000] {
            assert_eq!(run(rtt_ms, true, Duration::from_secs(99)).0, None);
        }
    }

    #[test]
    fn a_quiet_link_is_probed_about_once_a_second() {
        let (suspect, probes) = run(1, false, Duration::from_secs(99));
        assert!(suspect.is_none() && (50..=60).contains(&probes), "{probes}");
    }
}
