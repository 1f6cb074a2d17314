//! Links and static routes, and the rule that no change strands an agent by accident.

use std::collections::{BTreeSet, HashMap};

use overlay_proto::{Pattern, Scope};

use super::{Intent, Link, LinkSettings, Rejection, StaticRoute, remove_where};
use crate::limits;

/// Long enough to span the pauses in a conversation, short enough that an unused link soon falls silent.
const DEFAULT_IDLE_MS: u64 = 60_000;
/// No link that works is slower.
const MAX_LATENCY_MS: u32 = 60_000;
/// An error travels in a header, which clients bound.
const NAMED_STRANDED: usize = 20;

impl Link {
    pub(super) fn standard() -> Self {
        Self {
            cost: 1,
            reverse_cost: None,
            idle_ms: DEFAULT_IDLE_MS,
            one_way: false,
            endpoint: None,
            latency_ms: None,
            resolved: Default::default(),
        }
    }
}

impl Intent {
    /// The link between two agents, and whether `a` is the end that dials.
    pub fn link_between(&self, a: &Scope, b: &Scope) -> Option<(&Link, bool)> {
        let forward = self.links.get(&(a.clone(), b.clone())).map(|link| (link, true));
        forward.or_else(|| self.links.get(&(b.clone(), a.clone())).map(|link| (link, false)))
    }

    pub(super) fn add_link(&mut self, settings: LinkSettings) -> Result<(), Rejection> {
        let LinkSettings { from, to, .. } = &settings;
        if from == to {
            return Err(Rejection::Invalid(format!("{from} cannot have a link to itself")));
        }
        self.unbarred(from)?;
        self.unbarred(to)?;
        if let Some((_, forward)) = self.link_between(from, to) {
            let (from, to) = if forward { (from, to) } else { (to, from) };
            return Err(Rejection::Exists(format!("there is already a link from {from} to {to}: use `link set`")));
        }
        self.configure(Link::standard(), settings, true)
    }

    pub(super) fn set_link(&mut self, settings: LinkSettings) -> Result<(), Rejection> {
        let LinkSettings { from, to, .. } = &settings;
        let (link, forward) = self.existing_link(from, to)?;
        if !forward {
            return Err(Rejection::NotFound(format!(
                "the link goes the other way, from {to} to {from}: name its ends in that order, \
                 and use --reverse-cost for the cost from {from}"
            )));
        }
        let check_dial = settings.clear_endpoint;
        self.configure(link.clone(), settings, check_dial)
    }

    fn configure(&mut self, old: Link, settings: LinkSettings, check_dial: bool) -> Result<(), Rejection> {
        let LinkSettings { from, to, .. } = settings;
        let link = Link {
            cost: settings.cost.unwrap_or(old.cost),
            reverse_cost: settings.reverse_cost.or(old.reverse_cost),
            idle_ms: settings.idle_ms.unwrap_or(old.idle_ms),
            one_way: settings.one_way.unwrap_or(old.one_way),
            endpoint: settings.endpoint.or(old.endpoint.filter(|_| !settings.clear_endpoint)),
            latency_ms: settings.follow_latency.map_or(old.latency_ms, |on| on.then(|| old.latency_ms.unwrap_or(0))),
            resolved: old.resolved,
        };
        check_cost(link.cost)?;
        check_cost(link.cost_back())?;
        let far_end = self.agent(&to)?;
        if check_dial && far_end.announcement.is_some() && link.endpoints(far_end).is_empty() {
            return Err(Rejection::Precondition(format!(
                "{to} has no endpoint for {from} to dial: start it with --listen, give --endpoint, or swap the ends"
            )));
        }
        self.links.insert((from, to), link);
        Ok(())
    }

    pub(super) fn measure_link(&mut self, from: Scope, to: Scope, latency_ms: u32) -> Result<(), Rejection> {
        let new = latency_ms.min(MAX_LATENCY_MS);
        let latency = self.links.get_mut(&(from, to)).and_then(|link| link.latency_ms.as_mut());
        let stale = || Rejection::Precondition("the link does not follow its latency, or has that one already".into());
        *latency.filter(|old| **old != new).ok_or_else(stale)? = new;
        Ok(())
    }

    /// Removes a route that its agent finds unused, unless it has been added again since.
    pub(super) fn lapse_route(&mut self, key: (Scope, Pattern, Scope), added_at: u64) -> Result<(), Rejection> {
        let lapsed = self.routes.get(&key).is_some_and(|route| route.idle_ms != 0 && route.added_at == added_at);
        lapsed.then(|| _ = self.routes.remove(&key)).ok_or_else(|| Rejection::NotFound("that route is gone".into()))
    }

    pub(super) fn remove_link(&mut self, a: &Scope, b: &Scope) -> Result<(), Rejection> {
        self.existing_link(a, b)?;
        self.unlink(a, b);
        Ok(())
    }

    /// The static routes over the link go with it.
    pub(super) fn unlink(&mut self, a: &Scope, b: &Scope) {
        self.links.remove(&(a.clone(), b.clone()));
        self.links.remove(&(b.clone(), a.clone()));
        remove_where(&mut self.routes, |(on, _, via), _| (on, via) == (a, b) || (on, via) == (b, a));
    }

    fn existing_link(&self, a: &Scope, b: &Scope) -> Result<(&Link, bool), Rejection> {
        self.agent(a)?;
        self.agent(b)?;
        self.link_between(a, b).ok_or_else(|| Rejection::NotFound(format!("there is no link between {a} and {b}")))
    }

    pub(super) fn add_route(
        &mut self,
        on: Scope,
        pattern: Pattern,
        via: Scope,
        route: StaticRoute,
    ) -> Result<(), Rejection> {
        check_cost(route.cost)?;
        self.unbarred(&via)?;
        if self.unbarred(&on)?.claims(&on).any(|claim| claim == pattern) {
            return Err(Rejection::Precondition(format!("{on} owns {pattern}, so it would never use this route")));
        }
        let (link, forward) = self.existing_link(&on, &via)?;
        if link.one_way && !forward {
            return Err(Rejection::Precondition(format!("the link from {via} to {on} is one-way")));
        }
        self.note_expiry(route.expires_at);
        self.routes.insert((on, pattern, via), route);
        Ok(())
    }

    pub(super) fn remove_route(&mut self, on: &Scope, pattern: &Pattern, via: Option<&Scope>) -> Result<(), Rejection> {
        self.agent(on)?;
        let named = |key: &(Scope, Pattern, Scope), _: &StaticRoute| {
            (&key.0, &key.1) == (on, pattern) && via.is_none_or(|via| *via == key.2)
        };
        if remove_where(&mut self.routes, named).is_empty() {
            let via = via.map(|via| format!(" via {via}")).unwrap_or_default();
            return Err(Rejection::NotFound(format!("{on} has no static route to {pattern}{via}")));
        }
        Ok(())
    }

    pub(super) fn unless_stranding(
        &mut self,
        force: bool,
        change: impl FnOnce(&mut Self) -> Result<(), Rejection>,
    ) -> Result<(), Rejection> {
        let before = self.within_reach();
        change(self)?;
        let after = self.within_reach();
        let stranded: Vec<_> = before.difference(&after).filter(|a| self.is_enrolled(a)).map(Scope::as_str).collect();
        if force || stranded.is_empty() {
            return Ok(());
        }
        let (named, others) = stranded.split_at(stranded.len().min(NAMED_STRANDED));
        let others = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
        Err(Rejection::Precondition(format!(
            "this would strand {}{others}, with no way to a controller: add another link first, or use --force",
            named.join(", ")
        )))
    }

    /// The enrolled agents with a chain of links to one that enrolled directly.
    fn within_reach(&self) -> BTreeSet<Scope> {
        let mut adjacent: HashMap<&Scope, Vec<&Scope>> = HashMap::new();
        for (from, to) in self.links.keys() {
            adjacent.entry(from).or_default().push(to);
            adjacent.entry(to).or_default().push(from);
        }
        let mut waiting: Vec<_> = self.agents.iter().filter(|(_, a)| a.via.is_none()).map(|(name, _)| name).collect();
        let mut reached = BTreeSet::new();
        while let Some(name) = waiting.pop() {
            if self.is_enrolled(name) && reached.insert(name.clone()) {
                waiting.extend(adjacent.get(name).into_iter().flatten());
            }
        }
        reached
    }
}

fn check_cost(cost: u32) -> Result<(), Rejection> {
    let (least, most) = limits::COSTS.into_inner();
    let out_of_range = || Rejection::Invalid(format!("a cost is from {least} to {most}, not {cost}"));
    limits::COSTS.contains(&cost).then_some(()).ok_or_else(out_of_range)
}
