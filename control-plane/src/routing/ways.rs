//! One agent's ways to each owner: the best path through each of its neighbours.

use std::cell::OnceCell;

use overlay_proto::{Scope, wire};

use super::graph::{Branch, Down, Edge, Graph, Id, Tree};
use crate::limits;

/// Searches only when asked, so an agent that needs no more than its neighbour costs none.
pub struct Ways<'a> {
    graph: &'a Graph,
    down: &'a Down,
    me: Id,
    /// For each link onward: over all links, and over those that are not down.
    trees: Vec<[OnceCell<Tree>; 2]>,
}

struct Way<'a> {
    neighbour: Id,
    down: bool,
    cost: u64,
    links: usize,
    /// From the neighbour to the last transit agent, or to the owner if it is the neighbour.
    branch: Branch,
    tree: Option<&'a Tree>,
}

impl Way<'_> {
    fn rank(&self) -> (bool, u64, usize) {
        (self.down, self.cost, self.links)
    }
}

/// Each neighbour, after its place in the order. Those that tie share a place.
fn hops(ways: &[Way]) -> impl Iterator<Item = (usize, Id)> {
    let places = ways.chunk_by(|a, b| a.rank() == b.rank()).enumerate();
    places.flat_map(|(place, tied)| tied.iter().map(move |way| (place, way.neighbour)))
}

impl<'a> Ways<'a> {
    pub fn new(graph: &'a Graph, down: &'a Down, me: Id) -> Self {
        Self { graph, down, me, trees: graph.nodes[me].onward.iter().map(|_| Default::default()).collect() }
    }

    pub fn paths(&self, owner: &Scope) -> Option<wire::Paths> {
        let id = self.graph.id(owner)?;
        let candidate = |way: Way| {
            let mut path: Vec<Id> = way.tree.map_or(vec![way.neighbour], |tree| tree.back_from(way.branch).collect());
            path.reverse();
            path.extend((way.branch.end != id).then_some(id));
            let path = path.into_iter().map(|id| self.graph.names[id].as_str().to_owned()).collect();
            wire::Candidate { path, cost: way.cost, down: way.down }
        };
        let mut candidates: Vec<_> = self.ranked(id, !self.down.is_empty()).into_iter().map(candidate).collect();
        candidates.shrink_to_fit();
        (!candidates.is_empty()).then(|| wire::Paths { owner: owner.to_string(), candidates })
    }

    /// Whether, with every link up, both owners can be reached, by the same neighbours in the same order and ties.
    pub fn are_alike(&self, a: &Scope, b: &Scope) -> bool {
        let [a, b] = [a, b].map(|owner| self.declared(owner));
        !a.is_empty() && hops(&a).eq(hops(&b))
    }

    /// Those of `owners` that can be reached, but not by the same next hops as a route to all of `uplinks`.
    pub fn unlike(&self, uplinks: &[Scope], owners: impl Iterator<Item = Id>) -> impl Iterator<Item = Id> {
        // As an agent selects among several owners.
        let mut default: Vec<_> = uplinks.iter().flat_map(|uplink| self.declared(uplink)).collect();
        default.sort_by_key(|way| (way.neighbour, way.rank()));
        default.dedup_by_key(|way| way.neighbour);
        default.sort_by_key(Way::rank);
        owners.filter(move |owner| {
            let ways = self.ranked(*owner, false);
            !ways.is_empty() && hops(&ways).ne(hops(&default))
        })
    }

    fn declared(&self, owner: &Scope) -> Vec<Way<'_>> {
        self.graph.id(owner).map(|owner| self.ranked(owner, false)).unwrap_or_default()
    }

    fn ranked(&self, owner: Id, live: bool) -> Vec<Way<'_>> {
        let is_down = |from, to| live && self.down.contains(&(from, to));
        let node = &self.graph.nodes[owner];
        let (last_transit, tail) = match node.entry {
            _ if owner == self.me => return Vec::new(),
            None if node.transit => (owner, None),
            None => return Vec::new(),
            Some(Edge { other, cost }) if other == self.me => {
                let (down, branch) = (is_down(other, owner), Branch::root(owner));
                return vec![Way { neighbour: owner, down, cost, links: 1, branch, tree: None }];
            }
            Some(Edge { other, cost }) => (other, Some(cost)),
        };
        let end_links = 1 + usize::from(tail.is_some());
        let tail_is_down = tail.is_some() && is_down(last_transit, owner);
        let mut ways = Vec::new();
        for (first, [declared, working]) in self.graph.nodes[self.me].onward.iter().zip(&self.trees) {
            let neighbour = first.other;
            let ends_are_down = tail_is_down || is_down(self.me, neighbour);
            let way = |branch: Branch, tree, down| {
                let (cost, links) = (first.cost + branch.cost + tail.unwrap_or(0), branch.links + end_links);
                Way { neighbour, down, cost, links, branch, tree }
            };
            if neighbour == last_transit {
                ways.push(way(Branch::root(neighbour), None, ends_are_down));
                continue;
            }
            let over = |tree: &Tree| tree.reach(last_transit, limits::PATH_LINKS - end_links);
            let working = (live && !ends_are_down)
                .then(|| working.get_or_init(|| Tree::grow(self.graph, neighbour, self.me, self.down)));
            ways.extend(working.and_then(|tree| Some(way(over(tree)?, Some(tree), false))).or_else(|| {
                let tree = declared.get_or_init(|| Tree::grow(self.graph, neighbour, self.me, &Down::new()));
                Some(way(over(tree)?, Some(tree), live))
            }));
        }
        ways.sort_by_key(|way| (way.rank(), way.neighbour));
        if let Some(last) = ways.get(limits::PATHS - 1).map(Way::rank) {
            ways.retain(|way| way.rank() <= last);
            ways.truncate(limits::PATHS_WITH_TIES);
        }
        ways
    }
}
