//! One agent's routes: which patterns it needs, and which it can leave to a cover.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use overlay_proto::{
    Edits, Pattern, Scope, View,
    wire::{Route, StaticHop},
};

use super::{
    graph::Moved,
    nesting::PatternSet,
    ownership::{self, Index, Ownership},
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
    /// The neighbours that its default leads to: a leaf's only one, or another agent's uplinks.
    pub summary: Vec<Scope>,
}

impl Basis {
    /// Whether it has a default though it has several links, and so needs routes to the owners that lie elsewhere.
    pub fn has_exceptions(&self) -> bool {
        !self.leaf && !self.summary.is_empty()
    }
}

/// The owners that a table's routes lead to, and how many routes lead to each.
pub type Wanted = HashMap<Scope, usize>;

pub struct Table<'a> {
    pub me: &'a Scope,
    pub basis: &'a Basis,
    pub ownership: &'a Ownership,
    pub ways: Ways<'a>,
    /// The owners that the default does not stand in for.
    pub exceptions: &'a HashSet<Scope>,
}

impl Table<'_> {
    /// The patterns of `index` that may need a route here, apart from the agent's own.
    pub fn concerns(&self, index: &Index) -> Vec<Pattern> {
        let Basis { claims, statics, leaf, .. } = self.basis;
        let mut patterns: Vec<_> = statics.keys().flat_map(|outer| index.all.within(outer)).cloned().collect();
        if *leaf {
            patterns.extend(claims.iter().flat_map(|outer| index.notable.within(outer)).cloned());
        } else if self.basis.has_exceptions() {
            let loose = index.loose.iter().filter(|(owner, _)| self.exceptions.contains(*owner) || *owner == self.me);
            patterns.extend(loose.flat_map(|(_, patterns)| patterns).chain(index.tangled.iter()).cloned());
        } else {
            patterns.extend(index.notable.iter().cloned());
        }
        patterns
    }

    /// Decides each pattern's route, and gives the view paths to just the owners that its routes lead to.
    pub fn decide(&self, patterns: Vec<Pattern>, stale: &Moved, view: &mut View, wanted: &mut Wanted) -> Edits {
        let (mut edits, mut owners) = (Edits::default(), Vec::new());
        for pattern in patterns {
            let (old, new) = (view.routes.get(&pattern).cloned(), self.route(&pattern));
            if !put(&mut view.routes, &pattern, new.clone()) {
                continue;
            }
            edits.routes.push(pattern);
            for (route, step) in [(new, 1), (old, -1)] {
                for owner in route.iter().flat_map(|route| self.leads_to(route)) {
                    let count = wanted.entry(owner.clone()).or_default();
                    let before = std::mem::replace(count, count.saturating_add_signed(step));
                    owners.extend((before == 0 || *count == 0).then_some(owner));
                }
            }
        }
        if stale.core || stale.ends.contains(self.me) {
            owners.extend(wanted.keys().cloned());
        } else if wanted.len() < stale.ends.len() {
            owners.extend(wanted.keys().filter(|owner| stale.ends.contains(*owner)).cloned());
        } else {
            owners.extend(stale.ends.iter().filter(|owner| wanted.contains_key(*owner)).cloned());
        }
        owners.sort_unstable();
        owners.dedup();
        for owner in owners {
            let paths = if wanted[&owner] > 0 { self.ways.paths(&owner) } else { wanted.remove(&owner).and(None) };
            edits.paths.extend(put(&mut view.paths, &owner, paths).then_some(owner));
        }
        edits
    }

    fn leads_to(&self, route: &Route) -> impl Iterator<Item = Scope> {
        let local = route.owners.iter().any(|owner| owner == self.me.as_str());
        route.owners.iter().filter(move |_| !local).filter_map(|owner| owner.parse().ok())
    }

    fn route(&self, pattern: &Pattern) -> Option<Arc<Route>> {
        let statics = self.basis.statics.get(pattern);
        let summary = Some(&self.basis.summary).filter(|summary| *pattern == Pattern::Any && !summary.is_empty());
        let owners: &[Scope] = match summary {
            Some(neighbours) => neighbours,
            None => self.ownership.owners.get(pattern).map_or(&[], |owners| owners),
        };
        let needed = summary.is_some()
            || statics.is_some()
            || owners.contains(self.me)
            || !owners.is_empty() && !self.is_implied(pattern, owners);
        needed.then(|| match self.ownership.routes.get(pattern) {
            Some(shared) if statics.is_none() && summary.is_none() => shared.clone(),
            _ => Arc::new(Route {
                statics: statics.cloned().unwrap_or_default(),
                summary: summary.is_some(),
                ..ownership::route(pattern, owners)
            }),
        })
    }

    /// Whether traffic for another agent's pattern goes the same way without a route of its own.
    fn is_implied(&self, pattern: &Pattern, owners: &[Scope]) -> bool {
        let Basis { claims, statics, leaf, .. } = self.basis;
        if self.ownership.owners.repeats_its_claim(pattern) {
            return true;
        }
        let covers = || pattern.clone().widening().skip(1);
        if *leaf && !claims.covers(pattern) && !covers().any(|cover| statics.contains_key(&cover)) {
            return true;
        }
        let cover = covers().find(|cover| statics.contains_key(cover) || self.ownership.owners.get(cover).is_some());
        if let (None, [owner], true) = (&cover, owners, self.basis.has_exceptions()) {
            return !self.exceptions.contains(owner);
        }
        let learned =
            cover.filter(|cover| !statics.contains_key(cover)).and_then(|cover| self.ownership.owners.get(&cover));
        match (owners, learned.map(|owners| &**owners)) {
            ([owner], Some([outer])) => outer != self.me && (owner == outer || self.ways.are_alike(owner, outer)),
            _ => false,
        }
    }
}
