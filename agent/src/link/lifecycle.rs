//! When a link dials, when it counts as down, and when it closes for being idle. No I/O and no clock.

use std::time::{Duration, Instant};

use overlay_proto::wire::LinkState;

/// The pause after the first attempt. It doubles up to `MAX_BACKOFF`, and earlier attempts go on meanwhile.
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(4);
/// The least pause between attempts, however many flows wait.
const URGED_BACKOFF: Duration = Duration::from_millis(200);
/// A link that has been wanted this long, beyond a few round trips, is down.
const DOWN_AFTER: Duration = Duration::from_millis(700);
/// A connection that has been suspect this long gets a rival: the neighbour may have moved or restarted.
const REDIAL_AFTER: Duration = Duration::from_millis(500);
/// A connection that lasted this long clears the back-off. A refused one is closed sooner.
const SETTLED: Duration = Duration::from_secs(2);

/// What the link's task knows at one moment.
#[derive(Debug, Clone, Copy, Default)]
pub struct Facts {
    /// This end dials, and so also closes.
    pub dials: bool,
    /// A stream is open or waiting, or the far side has no other way to wake the link.
    pub wanted: bool,
    /// A stream has opened or closed since the last step.
    pub used: bool,
    pub urged: bool,
    pub suspect: bool,
    pub idle: Duration,
    pub rtt: Duration,
    /// Random, from 0 to 1, to spread out the agents that lost the same hub.
    pub jitter: f32,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// Dial, or ask the far side to.
    Connect,
    Close,
    Wait(Option<Instant>),
}

#[derive(Debug)]
enum Phase {
    Idle,
    Waking { since: Instant },
    Down,
    Connected { since: Instant, last_used: Instant, suspect_since: Option<Instant> },
}

#[derive(Debug)]
pub struct Lifecycle {
    phase: Phase,
    attempts: u32,
    /// The earliest time for the next attempt: when urged, and otherwise.
    retry: Option<(Instant, Instant)>,
}

impl Lifecycle {
    pub fn new() -> Self {
        Self { phase: Phase::Idle, attempts: 0, retry: None }
    }

    pub fn state(&self) -> LinkState {
        match self.phase {
            Phase::Idle | Phase::Waking { .. } => LinkState::Idle,
            Phase::Down => LinkState::Down,
            Phase::Connected { suspect_since: None, .. } => LinkState::Up,
            Phase::Connected { .. } => LinkState::Suspect,
        }
    }

    pub fn connected(&mut self, now: Instant) {
        self.phase = Phase::Connected { since: now, last_used: now, suspect_since: None };
    }

    pub fn went_idle(&mut self) {
        *self = Self::new();
    }

    /// A link that is down keeps trying even with no flow for it, or routes would avoid it for ever.
    pub fn lost(&mut self) {
        self.phase = Phase::Down;
    }

    pub fn step(&mut self, now: Instant, facts: Facts) -> Step {
        if let (Some((soonest, at)), true) = (&mut self.retry, facts.urged) {
            *at = *soonest;
        }
        match &mut self.phase {
            Phase::Idle if !facts.wanted && !facts.urged => Step::Wait(None),
            Phase::Idle => {
                self.phase = Phase::Waking { since: now };
                self.attempt(now, facts, None)
            }
            Phase::Waking { since } => {
                let down_at = Some(*since + DOWN_AFTER + facts.rtt * 4).filter(|at| *at > now);
                if down_at.is_none() {
                    self.phase = Phase::Down;
                }
                self.attempt(now, facts, down_at)
            }
            Phase::Down => self.attempt(now, facts, None),
            Phase::Connected { suspect_since, .. } if facts.suspect => {
                match *suspect_since.get_or_insert(now) + REDIAL_AFTER + facts.rtt * 4 {
                    at if at > now => Step::Wait(Some(at)),
                    _ => self.attempt(now, facts, None),
                }
            }
            Phase::Connected { since, last_used, suspect_since } => {
                *suspect_since = None;
                if now >= *since + SETTLED {
                    (self.attempts, self.retry) = (0, None);
                }
                if facts.wanted || facts.used || facts.urged {
                    *last_used = now;
                }
                match last_used.checked_add(facts.idle).filter(|_| facts.dials && !facts.wanted) {
                    Some(at) if at <= now => Step::Close,
                    at => Step::Wait(at),
                }
            }
        }
    }

    fn attempt(&mut self, now: Instant, facts: Facts, deadline: Option<Instant>) -> Step {
        if let Some((_, at)) = self.retry.filter(|(_, at)| *at > now) {
            return Step::Wait(Some(deadline.map_or(at, |deadline| deadline.min(at))));
        }
        let backoff = (FIRST_BACKOFF * (1 << self.attempts.min(8))).min(MAX_BACKOFF).mul_f32(0.5 + facts.jitter / 2.0);
        self.retry = Some((now + URGED_BACKOFF + facts.rtt * 2, now + backoff + facts.rtt * 2));
        self.attempts += 1;
        Step::Connect
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    const IDLE: Duration = Duration::from_secs(60);

    fn facts(wanted: bool) -> Facts {
        Facts { dials: true, wanted, idle: IDLE, ..Facts::default() }
    }

    #[test]
    fn a_link_dials_for_its_first_flow_and_closes_after_its_last() {
        let (start, mut link) = (Instant::now(), Lifecycle::new());
        assert_eq!(link.step(start, facts(false)), Step::Wait(None));
        assert_eq!(link.step(start, facts(true)), Step::Connect);
        link.connected(start);
        let last = start + IDLE * 2;
        assert_eq!(link.step(last, facts(true)), Step::Wait(None));
        assert_eq!(link.step(last, facts(false)), Step::Wait(Some(last + IDLE)));
        assert_eq!(link.step(last + IDLE, Facts { dials: false, ..facts(false) }), Step::Wait(None));
        assert_eq!(link.step(last + IDLE, facts(false)), Step::Close);
    }

    #[test]
    fn a_link_that_does_not_answer_goes_down_and_keeps_trying() {
        let (start, mut link) = (Instant::now(), Lifecycle::new());
        link.step(start, facts(true));
        assert_eq!(link.state(), LinkState::Idle);
        link.step(start + DOWN_AFTER, facts(false));
        assert_eq!(link.state(), LinkState::Down);
        assert_eq!(link.step(start + IDLE, facts(false)), Step::Connect);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_never_spins_floods_or_closes_under_a_flow(history in vec((0..3000u64, any::<[bool; 3]>(), 0..6u8), 0..60)) {
            let (mut now, mut link, mut last_attempt) = (Instant::now(), Lifecycle::new(), None);
            for (pause, [wanted, urged, suspect], event) in history {
                now += Duration::from_millis(pause);
                match event {
                    0 => link.connected(now),
                    1 => link.lost(),
                    _ => {}
                }
                match link.step(now, Facts { urged, suspect, idle: Duration::from_secs(1), ..facts(wanted) }) {
                    Step::Connect => prop_assert!(last_attempt.replace(now).is_none_or(|last| now >= last + URGED_BACKOFF)),
                    Step::Close => prop_assert!(!wanted),
                    Step::Wait(Some(at)) => prop_assert!(at > now),
                    Step::Wait(None) => prop_assert!(link.state() == LinkState::Up || link.state() == LinkState::Idle && !wanted),
                }
            }
        }
    }
}
