//! Purges what has expired.

use std::sync::Arc;

use overlay_proto::{Scope, Timestamp};

use super::{Closed, Ending, Hex, Intent, remove_where};

/// How long a closed invitation is told from an unknown one: past any shipping delay of the host that holds it.
pub(super) const REMEMBER_MS: u64 = 90 * 24 * 3600 * 1000;

impl Intent {
    /// Nothing expires before this.
    pub fn next_expiry(&self) -> Option<u64> {
        self.next_expiry
    }

    pub(super) fn note_expiry(&mut self, expires_at: u64) {
        self.next_expiry = self.next_expiry.into_iter().chain([expires_at]).filter(|at| *at != 0).min();
    }

    pub(super) fn close(&mut self, digest: Hex, ending: Ending, now: u64) {
        let forget_at = Timestamp(now).expiry(REMEMBER_MS);
        self.note_expiry(forget_at);
        self.closed.insert(digest, Closed { ending, forget_at });
    }

    pub(super) fn expire(&mut self, now: u64) {
        let past = |expires_at| Timestamp(now).is_past(expires_at);
        if !self.next_expiry.is_some_and(past) {
            return;
        }
        remove_where(&mut self.grants, |_, grant| past(grant.expires_at));
        remove_where(&mut self.tokens, |_, token| past(token.expires_at));
        remove_where(&mut self.routes, |_, route| past(route.expires_at));
        remove_where(&mut self.closed, |_, closed| past(closed.forget_at));
        for (name, agent) in &self.agents.clone() {
            if let Some(invited) = agent.invited.as_ref().filter(|invited| past(invited.expires_at)) {
                self.close(invited.digest.clone(), Ending::Expired, now);
                if agent.enrolment.is_some() || agent.revoked {
                    Arc::make_mut(&mut self.agents[name]).invited = None;
                } else {
                    self.forget(name);
                }
            }
        }
        self.next_expiry = (self.grants.values().map(|grant| grant.expires_at))
            .chain(self.tokens.values().map(|token| token.expires_at))
            .chain(self.routes.values().map(|route| route.expires_at))
            .chain(self.closed.values().map(|closed| closed.forget_at))
            .chain(self.agents.values().filter_map(|agent| Some(agent.invited.as_ref()?.expires_at)))
            .filter(|at| *at != 0)
            .min();
    }

    fn forget(&mut self, name: &Scope) {
        self.agents.remove(name);
        remove_where(&mut self.links, |(from, to), _| from == name || to == name);
        remove_where(&mut self.routes, |(on, _, via), _| on == name || via == name);
    }
}
