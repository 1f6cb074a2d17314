//! The grant that decides a flow, and how the others miss it. `Policy` makes every judgement.

use overlay_proto::{
    Action, Grant, Pattern, Policy, Reach, Verdict,
    wire::{Explanation, NearMiss, Reason},
};

use super::{Case, reason};

/// More would bury the one that was meant to apply.
const NEAR_MISSES: usize = 20;

impl Case<'_> {
    /// Fills in what concerns grants, and says why if they refuse the flow.
    pub(super) fn judge(&self, explanation: &mut Explanation) -> Option<String> {
        let grants: Vec<_> = self.intent.grants.iter().map(|(number, grant)| grant.numbered(*number)).collect();
        let (from, action, address) = (&self.question.from, self.action(), &explanation.address);
        let to = if self.question.action == Action::Receive { "from" } else { "to" };
        let policy = Policy::new(&grants, from, self.scope, self.now);
        let (verdict, decider, denial) = match policy.decide(self.question.action, &self.reach()) {
            Verdict::Allowed(grant) => ("allowed", Some(grant), None),
            Verdict::OwnScope => ("own_scope", None, None),
            Verdict::Denied(grant) => {
                ("denied", Some(grant), Some(format!("grant {} forbids {from} to {action} {to} {address}", grant.id)))
            }
            Verdict::NoGrant => ("no_grant", None, Some(format!("no grant lets {from} {action} {to} {address}"))),
        };
        let mut near = Vec::new();
        for grant in grants.iter().filter(|grant| Some(*grant) != decider) {
            let mut reasons = self.misses(grant);
            let distance = (reasons.len(), self.strangeness(grant));
            match (reasons.len(), decider) {
                (0, Some(deny)) if deny.deny && !grant.deny => {
                    reasons.push(reason("overridden", format!("it matches, but the deny {} wins", deny.id)));
                }
                (0, Some(first)) => reasons.push(reason("redundant", format!("it matches too, as {} does", first.id))),
                (1, _) => {}
                (2, _) if distance.1 == 0 => {}
                _ => continue,
            }
            near.push((distance, grant, reasons));
        }
        near.sort_by_key(|(distance, ..)| *distance);
        explanation.more_near_misses = near.len().saturating_sub(NEAR_MISSES) as u64;
        let near = near.into_iter().take(NEAR_MISSES);
        explanation.near_misses =
            near.map(|(_, grant, reasons)| NearMiss { grant: Some(grant.into()), reasons }).collect();
        (explanation.verdict, explanation.grant) = (verdict.into(), decider.map(Into::into));
        denial
    }

    fn action(&self) -> String {
        self.question.action.as_str_name().trim_start_matches("ACTION_").to_ascii_lowercase()
    }

    fn reach(&self) -> Reach {
        self.question.address.path.clone().into()
    }

    fn misses(&self, grant: &Grant) -> Vec<Reason> {
        let mut reasons = Vec::new();
        for (code, pattern, name) in
            [("from", &grant.from, &self.question.from), ("scope", &grant.address.scope, self.scope)]
        {
            let hint = match pattern {
                _ if pattern.matches(name) => continue,
                Pattern::Exact(parent) if name.is_below(parent) => format!(": the names below it are *.{parent}"),
                Pattern::Below(suffix) if suffix == name => ": it covers only the names below".into(),
                _ => String::new(),
            };
            reasons.push(reason(code, format!("{pattern} does not match {name}{hint}")));
        }
        if !self.path_matches(grant) {
            reasons.push(reason("path", format!("it does not cover ({}){}", self.scope, self.question.address.path)));
        }
        if !grant.actions.contains(&self.question.action) {
            reasons.push(reason("action", format!("it is not about {}", self.action())));
        }
        reasons
    }

    /// Whether the grant would apply if only its path counted.
    fn path_matches(&self, grant: &Grant) -> bool {
        let mut loose =
            Grant { from: Pattern::Any, actions: vec![self.question.action], expires_at: 0, ..grant.clone() };
        loose.address.scope = Pattern::Any;
        let policy = Policy::new([&loose], &self.question.from, self.scope, self.now);
        matches!(policy.decide(self.question.action, &self.reach()), Verdict::Allowed(_) | Verdict::Denied(_))
    }

    /// How many of the grant's two names are neither the flow's, nor above or below them.
    fn strangeness(&self, grant: &Grant) -> usize {
        let pairs = [(&grant.from, &self.question.from), (&grant.address.scope, self.scope)];
        let strange = pairs.into_iter().filter(|(pattern, name)| match pattern {
            Pattern::Any => false,
            Pattern::Exact(base) | Pattern::Below(base) => {
                base != *name && !base.is_below(name) && !name.is_below(base)
            }
        });
        strange.count()
    }
}
