//! Grants, and the one evaluator of them.

use crate::{Action, AddressError, Filter, Pattern, Reach, Scope, Timestamp, wire};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Grant {
    pub id: String,
    pub from: Pattern,
    pub address: Filter,
    pub actions: Vec<Action>,
    pub deny: bool,
    pub expires_at: u64,
}

impl TryFrom<wire::Grant> for Grant {
    type Error = AddressError;

    fn try_from(grant: wire::Grant) -> Result<Self, AddressError> {
        let (from, address, actions) = (grant.from.parse()?, grant.address.parse()?, grant.actions().collect());
        Ok(Self { id: grant.id, from, address, actions, deny: grant.deny, expires_at: grant.expires_at })
    }
}

impl From<&Grant> for wire::Grant {
    fn from(grant: &Grant) -> Self {
        Self {
            id: grant.id.clone(),
            from: grant.from.to_string(),
            address: grant.address.to_string(),
            actions: grant.actions.iter().map(|action| *action as i32).collect(),
            deny: grant.deny,
            expires_at: grant.expires_at,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict<'a> {
    Allowed(&'a Grant),
    Denied(&'a Grant),
    /// A name may send and receive in the scope of that very name, with no grant.
    OwnScope,
    NoGrant,
}

/// The grants in force from one name to one scope.
#[derive(Debug, Clone, Default)]
pub struct Policy {
    grants: Vec<Grant>,
    own_scope: bool,
}

impl Policy {
    pub fn new<'a>(
        grants: impl IntoIterator<Item = &'a Grant>,
        source: &Scope,
        target: &Scope,
        now: Timestamp,
    ) -> Self {
        let applies =
            |g: &&Grant| g.from.matches(source) && g.address.scope.matches(target) && !now.is_past(g.expires_at);
        Self { grants: grants.into_iter().filter(applies).cloned().collect(), own_scope: source == target }
    }

    /// A deny wins. An allow must hold for all of `reach`, and a deny need only touch it.
    pub fn decide(&self, action: Action, reach: &Reach) -> Verdict<'_> {
        if let Some(deny) = self.on(action).find(|grant| grant.deny && grant.address.touches(reach)) {
            return Verdict::Denied(deny);
        }
        let allow = self.on(action).find(|grant| !grant.deny && grant.address.includes(reach));
        let own = self.own_scope && matches!(action, Action::Send | Action::Receive);
        allow.map_or(if own { Verdict::OwnScope } else { Verdict::NoGrant }, Verdict::Allowed)
    }

    /// Whether some grant allows `action` on some path.
    pub fn allows_any(&self, action: Action) -> bool {
        self.on(action).any(|grant| !grant.deny)
    }

    fn on(&self, action: Action) -> impl Iterator<Item = &Grant> {
        self.grants.iter().filter(move |grant| grant.actions.contains(&action))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RequestPath;

    fn grant(from: &str, address: &str, deny: bool) -> Grant {
        let (from, address) = (from.parse().unwrap(), address.parse().unwrap());
        Grant { id: String::new(), from, address, actions: vec![Action::Connect], deny, expires_at: 100 }
    }

    fn allowed(grants: &[Grant], source: &str, path: &str, now: u64) -> bool {
        let policy = Policy::new(grants, &source.parse().unwrap(), &"robot.plant".parse().unwrap(), Timestamp(now));
        matches!(policy.decide(Action::Connect, &RequestPath::new(path).unwrap().reach), Verdict::Allowed(_))
    }

    #[test]
    fn only_a_live_grant_for_that_name_and_scope_allows() {
        let grants = [grant("vendor", "(*.plant)/api/#", false), grant("desk.vendor", "(other.plant)/#", false)];
        assert!(allowed(&grants, "vendor", "/api/x", 99));
        assert!(!allowed(&grants, "vendor", "/api/x", 100));
        assert!(!allowed(&grants, "desk.vendor", "/api/x", 0));
        assert!(!allowed(&[], "vendor", "/api/x", 0));
    }

    #[test]
    fn a_deny_wins_however_the_path_is_spelled() {
        let grants = [grant("*", "(robot.plant)/api/#", false), grant("*", "(*)/api/admin/#", true)];
        for path in ["/api/admin", "/api/ADMIN/x", "/api//admin", "/api/%61dmin", "/api/admin;x", "/api/admin%2Fx"] {
            assert!(!allowed(&grants, "vendor", path, 0), "{path}");
        }
        assert!(allowed(&grants, "vendor", "/api/files/a%2Fb", 0));
    }

    #[test]
    fn an_encoded_slash_does_not_pass_for_one_segment() {
        let grants = [grant("*", "(robot.plant)/api/+/status", false)];
        assert!(allowed(&grants, "vendor", "/api/arm/status", 0));
        assert!(!allowed(&grants, "vendor", "/api/arm%2Fstop/status", 0));
    }
}
