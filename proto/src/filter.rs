//! Sets of addresses: a scope pattern, and a path with `+` for one segment and `#` for any number.

use std::{fmt, str::FromStr};

use crate::{AddressError, Pattern, Reach, address};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Filter {
    pub scope: Pattern,
    /// `None` is `+`.
    segments: Vec<Option<String>>,
    /// Whether the path ends in `#`.
    open: bool,
}

impl Filter {
    /// Whether the path matches everything that `reach` may be.
    pub(crate) fn includes(&self, reach: &Reach) -> bool {
        let known = reach.known();
        let long_enough = if self.open {
            known.len() >= self.segments.len()
        } else {
            known.len() == self.segments.len() && reach.is_exact()
        };
        long_enough && self.agrees(known, |a, b| a == b)
    }

    /// Whether the path matches anything that `reach` may be, at a backend that ignores letter case too.
    pub(crate) fn touches(&self, reach: &Reach) -> bool {
        let known = reach.known();
        let can_grow = self.open || known.len() <= self.segments.len();
        let can_shrink = !reach.is_exact() || known.len() >= self.segments.len();
        let fold = |text: &str| text.to_uppercase().to_lowercase();
        let alike =
            |a: &str, b: &str| a.eq_ignore_ascii_case(b) || !(a.is_ascii() && b.is_ascii()) && fold(a) == fold(b);
        can_grow && can_shrink && self.agrees(known, alike)
    }

    fn agrees(&self, path: &[String], same: impl Fn(&str, &str) -> bool) -> bool {
        self.segments.iter().zip(path).all(|(ours, theirs)| ours.as_ref().is_none_or(|ours| same(ours, theirs)))
    }
}

impl FromStr for Filter {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let (scope, path) = address::split_scope(address::strip_onramp(text)?)?;
        let scope = address::parse_scope(scope)?.ok_or(AddressError::NoScope)?;
        let mut raw: Vec<_> = address::raw_segments(path).collect();
        let open = raw.pop_if(|last| *last == "#").is_some();
        let segments = raw.into_iter().map(|raw| match raw {
            "+" => Ok(None),
            _ if raw.contains(['+', '#']) => Err(AddressError::Wildcard),
            _ => address::decode_segment(raw).map(Some),
        });
        Ok(Self { scope, segments: segments.collect::<Result<_, _>>()?, open })
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({})", self.scope)?;
        for segment in &self.segments {
            match segment {
                Some(segment) => address::write_segment(f, segment)?,
                None => f.write_str("/+")?,
            }
        }
        f.write_str(if self.open { "/#" } else { "" })
    }
}

crate::serde_as_text!(Filter);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Address;

    fn includes(filter: &str, path: &str) -> bool {
        filter.parse::<Filter>().unwrap().includes(&path.parse::<Address>().unwrap().path.into())
    }

    #[test]
    fn wildcards_match_as_in_mqtt() {
        assert!(includes("(a)/api/#", "/api") && includes("(a)/api/#", "/api/x/y") && includes("(a)/#", "/"));
        assert!(includes("(a)/+/x", "/api/x") && !includes("(a)/+/x", "/api/y/x") && !includes("(a)/api/+", "/api"));
        assert!(!includes("(a)/api", "/api/x") && !includes("(a)/api/#", "/apix") && !includes("(a)/api", "/API"));
    }

    #[test]
    fn a_filter_needs_a_scope_and_whole_wildcards() {
        assert_eq!("/api/#".parse::<Filter>(), Err(AddressError::NoScope));
        for typed in ["(a)/#/x", "(a)/api#", "(a)/x+"] {
            assert_eq!(typed.parse::<Filter>(), Err(AddressError::Wildcard));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_parses_prints_the_same_again(text in r"\((\*|\*\.a|a)\)(/([+#a ]|%2[3Bf])?){0,4}") {
            if let Ok(filter) = text.parse::<Filter>() {
                prop_assert_eq!(filter.to_string().parse(), Ok(filter));
            }
        }

        #[test]
        fn on_a_plain_path_a_deny_matches_what_an_allow_does(filter in r"\(a\)(/[+ab]){0,3}(/#)?", path in "(/[ab]){0,4}") {
            let (filter, reach) = (filter.parse::<Filter>()?, path.parse::<Address>()?.path.into());
            prop_assert_eq!(filter.includes(&reach), filter.touches(&reach));
        }
    }
}
