//! One agent's links, routes and policy. The controller computes it and sends differences; the agent applies them.

use std::hash::Hash;

use imbl::HashMap;

use crate::{
    AddressError, Grant, Pattern, Policy, Scope, ScopeError, Timestamp,
    wire::{self, Changes},
};

/// Cheap to clone: copies share what they have in common.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct View {
    pub neighbours: HashMap<Scope, wire::Neighbour>,
    pub routes: HashMap<Pattern, wire::Route>,
    pub paths: HashMap<Scope, wire::Paths>,
    pub grants: HashMap<String, Grant>,
    /// By digest.
    pub tokens: HashMap<Vec<u8>, wire::TokenRecord>,
}

#[derive(Debug, thiserror::Error)]
pub enum ViewError {
    #[error("a link or route has a bad name: {0}")]
    Name(#[from] ScopeError),
    #[error("a grant is malformed: {0}")]
    Grant(#[from] AddressError),
}

impl View {
    /// On an error the view is partly changed, so apply to a clone.
    pub fn apply(&mut self, changes: Changes) -> Result<(), ViewError> {
        for name in changes.withdrawn_neighbours {
            self.neighbours.remove(name.as_str());
        }
        for pattern in changes.withdrawn_routes {
            self.routes.remove(&pattern.parse()?);
        }
        for owner in changes.withdrawn_paths {
            self.paths.remove(owner.as_str());
        }
        for id in changes.withdrawn_grants {
            self.grants.remove(&id);
        }
        for digest in changes.withdrawn_tokens {
            self.tokens.remove(&digest);
        }
        for neighbour in changes.neighbours {
            self.neighbours.insert(neighbour.name.parse()?, neighbour);
        }
        for route in changes.routes {
            self.routes.insert(route.pattern.parse()?, route);
        }
        for paths in changes.paths {
            self.paths.insert(paths.owner.parse()?, paths);
        }
        for grant in changes.grants {
            self.grants.insert(grant.id.clone(), grant.try_into()?);
        }
        self.tokens.extend(changes.tokens.into_iter().map(|token| (token.digest.clone(), token)));
        Ok(())
    }

    /// What turns `old` into this view.
    pub fn changes_since(&self, old: &View) -> Changes {
        let (neighbours, withdrawn_neighbours) =
            diff(&old.neighbours, &self.neighbours, Clone::clone, Scope::to_string);
        let (routes, withdrawn_routes) = diff(&old.routes, &self.routes, Clone::clone, Pattern::to_string);
        let (paths, withdrawn_paths) = diff(&old.paths, &self.paths, Clone::clone, Scope::to_string);
        let (grants, withdrawn_grants) = diff(&old.grants, &self.grants, |grant| grant.into(), Clone::clone);
        let (tokens, withdrawn_tokens) = diff(&old.tokens, &self.tokens, Clone::clone, Clone::clone);
        Changes {
            neighbours,
            routes,
            paths,
            grants,
            tokens,
            withdrawn_neighbours,
            withdrawn_routes,
            withdrawn_paths,
            withdrawn_grants,
            withdrawn_tokens,
        }
    }

    pub fn policy(&self, source: &Scope, target: &Scope, now: Timestamp) -> Policy {
        Policy::new(self.grants.values(), source, target, now)
    }

    /// When the next grant, token or static route ends.
    pub fn next_expiry(&self, now: Timestamp) -> Option<u64> {
        let grants = self.grants.values().map(|grant| grant.expires_at);
        let tokens = self.tokens.values().map(|token| token.expires_at);
        let routes = self.routes.values().flat_map(|route| &route.statics).map(|hop| hop.expires_at);
        grants.chain(tokens).chain(routes).filter(|expires_at| *expires_at > now.0).min()
    }
}

fn diff<K: Hash + Eq + Clone, V: PartialEq + Clone, Entry, Key>(
    old: &HashMap<K, V>,
    new: &HashMap<K, V>,
    entry: impl Fn(&V) -> Entry,
    key: impl Fn(&K) -> Key,
) -> (Vec<Entry>, Vec<Key>) {
    if old.ptr_eq(new) {
        return (Vec::new(), Vec::new());
    }
    let changed = new.iter().filter(|(k, v)| old.get(*k) != Some(*v)).map(|(_, v)| entry(v));
    (changed.collect(), old.keys().filter(|k| !new.contains_key(*k)).map(key).collect())
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    fn any_view() -> impl Strategy<Value = View> {
        vec(("[a-d]", 0..3u32), 0..5).prop_map(|entries| {
            let mut changes = Changes::default();
            for (name, number) in entries {
                let expires_at = number.into();
                changes.neighbours.push(wire::Neighbour { name: name.clone(), cost: number, ..Default::default() });
                changes.routes.push(wire::Route { pattern: name.clone(), summary: number == 0, ..Default::default() });
                changes.paths.push(wire::Paths { owner: name.clone(), candidates: Vec::new() });
                changes.tokens.push(wire::TokenRecord { digest: name.clone().into(), name: name.clone(), expires_at });
                let (from, address) = ("*".into(), "(a)/#".into());
                changes.grants.push(wire::Grant { id: name, from, address, expires_at, ..Default::default() });
            }
            let mut view = View::default();
            view.apply(changes).unwrap();
            view
        })
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn applying_the_changes_gives_the_new_view(mut old in any_view(), new in any_view()) {
            old.apply(new.changes_since(&old))?;
            prop_assert_eq!(new.changes_since(&old), Changes::default());
            prop_assert_eq!(old, new);
        }
    }
}
