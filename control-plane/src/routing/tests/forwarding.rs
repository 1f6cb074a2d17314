//! Carries a flow over the computed views as agents do: each tries its choices in turn, skips those on the trail, and
//! hands the flow back when none is left.

use std::collections::HashMap;

use overlay_proto::{Scope, Selection, Timestamp, View};

use super::{model::Model, named};

struct Flow<'a> {
    views: &'a HashMap<Scope, View>,
    scope: &'a Scope,
    down: &'a [(Scope, Scope)],
}

impl Flow<'_> {
    /// The trail to each agent that would take the flow, in the order that crankback finds them.
    fn endings(&self, trail: Vec<Scope>) -> Vec<Vec<Scope>> {
        let me = trail.last().unwrap();
        let view = &self.views[me];
        let Some(route) = view.route_to(self.scope, Timestamp(0)) else { return Vec::new() };
        let Selection::Onward(choices) = view.select(me, route, Timestamp(0)) else { return vec![trail] };
        let mut endings = Vec::new();
        for choice in choices {
            let next: Scope = named(choice.neighbour);
            assert!(view.neighbours[&next].outbound && self.views[&next].neighbours[me].inbound, "{me} to {next}");
            let mut visited = vec![me.as_str()];
            for agent in choice.path {
                assert!(!visited.contains(&agent.as_str()), "{me} has a path with a loop: {:?}", choice.path);
                visited.push(agent);
            }
            let is_down = self.down.iter().any(|(a, b)| (a, b) == (me, &next) || (b, a) == (me, &next));
            if !is_down && !trail.contains(&next) {
                endings.extend(self.endings([&trail[..], &[next]].concat()));
            }
        }
        endings
    }

    /// Follows best choices with no trail to stop a loop, and gives the agent where they end.
    fn unguarded(&self, from: &Scope) -> Scope {
        let mut trail = vec![from.clone()];
        loop {
            let me = trail.last().unwrap();
            let view = &self.views[me];
            let route = view.route_to(self.scope, Timestamp(0)).unwrap();
            let Selection::Onward(choices) = view.select(me, route, Timestamp(0)) else { return me.clone() };
            let next = named(choices[0].neighbour);
            assert!(!trail.contains(&next), "best choices for {} loop: {trail:?} and {next}", self.scope);
            trail.push(next);
        }
    }
}

pub fn check(model: &Model, views: &HashMap<Scope, View>, scope: &Scope) {
    let (me, servers) = (model.me, model.servers(scope));
    let flow = Flow { views, scope, down: &model.liveness.down };
    // Links may fail before a controller hears of it, or come back, so the views also meet a network that is all up.
    let endings = [flow.down, &[]].map(|down| Flow { down, ..flow }.endings(vec![me.clone()]));
    for trail in endings.iter().flatten() {
        assert!(servers.contains(trail.last().unwrap()), "{scope} drains along {trail:?}, not to {servers:?}");
    }
    // An operator's static route may lead anywhere, even in a circle, and only the trail stops that.
    if model.intent.routes.keys().any(|(_, pattern, _)| pattern.matches(scope)) {
        return;
    }
    let reaches = |server: &Scope| server == me || model.ways(server, true).values().any(|(down, ..)| !down);
    let reachable = servers.iter().any(reaches);
    assert_eq!(!endings[0].is_empty(), reachable, "from {me} to {scope}, which {servers:?} serve");
    if reachable && flow.down.is_empty() {
        assert!(servers.contains(&flow.unguarded(me)));
    }
}
