//! One agent's routes: which patterns it needs, and which it can leave to a cover.

use std::collections::{BTreeMap, HashSet};

use overlay_proto::{
    Pattern, Scope, View,
    wire::{Route, StaticHop},
};

use super::{
    nesting::PatternSet,
    ownership::{Index, Owners},
    put,
    ways::Ways,
};

/// What an agent's own declarations contribute to its table. When this changes, every route is decided again.
#[derive(Debug, Default, PartialEq)]
pub struct Basis {
    pub claims: PatternSet,
    pub statics: BTreeMap<Pattern, Vec<StaticHop>>,
    /// With one link or none.
    pub leaf: bool,
    /// The neighbour that a leaf leaves everything else to.
    pub summary: Option<Scope>,
}

pub struct Table<'a> {
    pub me: &'a Scope,
    pub basis: &'a Basis,
    pub owners: &'a Owners,
    pub ways: Ways<'a>,
}

impl Table<'_> {
    /// The patterns of `index` that may need a route here, apart from the agent's own.
    pub fn concerns(&self, index: &Index) -> Vec<Pattern> {
        let Basis { claims, statics, leaf, .. } = self.basis;
        let mut patterns: Vec<_> = statics.keys().flat_map(|outer| index.all.within(outer)).cloned().collect();
        if *leaf {
            patterns.extend(claims.iter().flat_map(|outer| index.notable.within(outer)).cloned());
        } else {
            patterns.extend(index.notable.iter().cloned());
        }
        patterns
    }

    /// Says whether any route changed.
    pub fn decide(&self, patterns: Vec<Pattern>, view: &mut View) -> bool {
        let mut changed = false;
        for pattern in patterns {
            changed |= put(&mut view.routes, &pattern, self.route(&pattern));
        }
        changed
    }

    /// Gives the view paths to just the owners that its routes lead to. With `stale`, those it has are found again.
    pub fn find_paths(&self, view: &mut View, stale: bool) -> bool {
        let onward = view.routes.values().filter(|route| !route.owners.iter().any(|owner| owner == self.me.as_str()));
        let wanted: HashSet<&str> = onward.flat_map(|route| &route.owners).map(String::as_str).collect();
        let unwanted: Vec<_> = view.paths.keys().filter(|owner| !wanted.contains(owner.as_str())).cloned().collect();
        let mut changed = !unwanted.is_empty();
        for owner in unwanted {
            view.paths.remove(&owner);
        }
        for owner in wanted {
            if (stale || !view.paths.contains_key(owner))
                && let Ok(owner) = owner.parse()
            {
                changed |= put(&mut view.paths, &owner, self.ways.paths(&owner));
            }
        }
        changed
    }

    fn route(&self, pattern: &Pattern) -> Option<Route> {
        let statics = self.basis.statics.get(pattern);
        let summary = self.basis.summary.as_ref().filter(|_| *pattern == Pattern::Any);
        let owners: &[Scope] = match summary {
            Some(neighbour) => std::slice::from_ref(neighbour),
            None => self.owners.get(pattern).map_or(&[], |owners| owners),
        };
        let needed = summary.is_some()
            || statics.is_some()
            || owners.contains(self.me)
            || !owners.is_empty() && !self.is_implied(pattern, owners);
        needed.then(|| Route {
            pattern: pattern.to_string(),
            owners: owners.iter().map(Scope::to_string).collect(),
            statics: statics.cloned().unwrap_or_default(),
            summary: summary.is_some(),
        })
    }

    /// Whether traffic for another agent's pattern goes the same way without a route of its own.
    fn is_implied(&self, pattern: &Pattern, owners: &[Scope]) -> bool {
        let Basis { claims, statics, leaf, .. } = self.basis;
        let covers = || pattern.clone().widening().skip(1);
        if *leaf && !claims.covers(pattern) && !covers().any(|cover| statics.contains_key(&cover)) {
            return true;
        }
        let cover = covers().find(|cover| statics.contains_key(cover) || self.owners.get(cover).is_some());
        let learned = cover.filter(|cover| !statics.contains_key(cover)).and_then(|cover| self.owners.get(&cover));
        match (owners, learned.map(|owners| &**owners)) {
            ([owner], Some([outer])) => outer != self.me && (owner == outer || self.ways.are_alike(owner, outer)),
            _ => false,
        }
    }
}
