//! Durations as people type them, such as `90s`, `1h`, `30d` and `never`.

use std::{str::FromStr, time::Duration};

use anyhow::{anyhow, ensure};

/// Messages count milliseconds, and take 0 for never.
const SHORTEST: Duration = Duration::from_millis(1);
/// Anything over a century is a slip of the finger.
const LONGEST: Duration = Duration::from_secs(100 * 366 * 24 * 3600);

pub fn parse(text: &str) -> anyhow::Result<Duration> {
    let duration = humantime::parse_duration(text.trim());
    let duration = duration.map_err(|error| anyhow!("{error}: a duration looks like 90s, 15m, 1h or 30d"))?;
    ensure!(duration >= SHORTEST, "a duration must be at least 1ms");
    ensure!(duration <= LONGEST, "a duration must be at most 100 years");
    Ok(duration)
}

pub fn millis(duration: Duration) -> u64 {
    duration.as_millis() as u64
}

/// How long something lasts, as messages carry it.
#[derive(Debug, Clone, Copy)]
pub struct Lifetime {
    pub millis: u64,
}

impl FromStr for Lifetime {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        if text.trim().eq_ignore_ascii_case("never") {
            return Ok(Self { millis: 0 });
        }
        let duration = parse(text).map_err(|error| anyhow!("{error} (for no limit, write `never`)"))?;
        Ok(Self { millis: millis(duration) })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn lifetimes_read_as_typed() {
        for (text, millis) in [("1h", 3_600_000), ("30d", 2_592_000_000), ("1m 30s", 90_000), ("Never\n", 0)] {
            assert_eq!(text.parse::<Lifetime>().unwrap().millis, millis);
        }
        for text in ["", "0", "0s", "999us", "60", "-1h", "101y", "99999999999999999999d", "forever"] {
            assert!(text.parse::<Lifetime>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_number_means_never(text in "(0|[0-9]{1,21})(\\.[0-9]{1,4})?(ns|us|ms|s|m|h|d|y)") {
            if let Ok(lifetime) = text.parse::<Lifetime>() {
                prop_assert!((1..=millis(LONGEST)).contains(&lifetime.millis));
            }
        }
    }
}
