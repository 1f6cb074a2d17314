//! The DNS answers that links keep for their `srv:` endpoints, so that a restart or a new leader loses none.

use std::sync::Arc;

use overlay_proto::{Endpoint, Scope, wire::SrvTarget};
use overlay_transport::srv::Target;

use super::{Intent, Link};

impl Link {
    /// What it has for those of `endpoints` that are `srv:`.
    pub fn srv_targets(&self, endpoints: &[Endpoint]) -> Vec<SrvTarget> {
        let current = self.resolved.iter().filter(|(scope, _)| endpoints.contains(&Endpoint::of_srv(scope)));
        current.flat_map(|(scope, targets)| targets.iter().flat_map(|target| target.to_wire(scope))).collect()
    }

    pub fn has_answer(&self, scope: &Scope, targets: &[Target]) -> bool {
        self.resolved.get(scope).map_or(&[][..], |stored| stored) == targets
    }
}

impl Intent {
    /// Each `srv:` endpoint's scope, with a link that dials it and that link's ends.
    pub fn srv_links(&self) -> impl Iterator<Item = (Scope, &(Scope, Scope), &Link)> {
        self.links.iter().flat_map(|(ends, link)| {
            let scopes = link.endpoints(&self.agents[&ends.1]).iter().filter_map(Endpoint::srv);
            scopes.map(move |scope| (scope, ends, link))
        })
    }

    pub(super) fn resolve(&mut self, scope: &Scope, targets: &Arc<[Target]>) {
        let behind = self.srv_links().filter(|(name, _, link)| name == scope && !link.has_answer(scope, targets));
        for ends in behind.map(|(_, ends, _)| ends.clone()).collect::<Vec<_>>() {
            let link = &mut self.links[&ends];
            let endpoints = link.endpoints(&self.agents[&ends.1]).to_vec();
            link.resolved.retain(|scope, _| endpoints.contains(&Endpoint::of_srv(scope)));
            link.resolved.insert(scope.clone(), targets.clone());
        }
    }
}
