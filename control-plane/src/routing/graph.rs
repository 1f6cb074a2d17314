//! The links that can carry flows, and cheapest paths over them.
//!
//! An agent with one such link carries nothing for others, so searches skip it and only add its link at the end.

use std::collections::HashSet;

use overlay_proto::Scope;

use crate::{intent::Intent, limits};

/// An agent's place among the sorted names.
pub type Id = usize;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Edge {
    pub other: Id,
    pub cost: u64,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Node {
    /// Whether it has several links.
    pub transit: bool,
    /// The links out to transit agents.
    pub onward: Vec<Edge>,
    /// The link in, for an agent that is not transit.
    pub entry: Option<Edge>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Graph {
    pub names: Vec<Scope>,
    pub nodes: Vec<Node>,
}

/// The links that are reported down, each in both directions.
pub type Down = HashSet<(Id, Id)>;

/// The paths that may differ between two graphs.
#[derive(Default)]
pub struct Moved {
    /// Something changed among the transit agents, so any path may have.
    pub core: bool,
    /// Otherwise, only paths that start or end at one of these.
    pub ends: HashSet<Scope>,
}

impl Graph {
    pub fn of(intent: &Intent) -> Self {
        let enrolled = intent.agents.iter().filter(|(_, agent)| agent.enrolment.is_some());
        let mut graph = Self { names: enrolled.map(|(name, _)| name.clone()).collect(), nodes: Vec::new() };
        let links = intent.links.iter().filter_map(|((from, to), link)| Some((graph.id(from)?, graph.id(to)?, link)));
        let links: Vec<_> = links.collect();
        let mut degrees = vec![0; graph.names.len()];
        for (from, to, _) in &links {
            degrees[*from] += 1;
            degrees[*to] += 1;
        }
        graph.nodes = degrees.iter().map(|degree| Node { transit: *degree > 1, ..Node::default() }).collect();
        for (from, to, link) in links {
            graph.connect(from, to, link.weight(true));
            if !link.one_way {
                graph.connect(to, from, link.weight(false));
            }
        }
        graph
    }

    fn connect(&mut self, from: Id, to: Id, cost: u32) {
        if self.nodes[to].transit {
            self.nodes[from].onward.push(Edge { other: to, cost: cost.into() });
        } else {
            self.nodes[to].entry = Some(Edge { other: from, cost: cost.into() });
        }
    }

    pub fn id(&self, name: &Scope) -> Option<Id> {
        self.names.binary_search(name).ok()
    }

    pub fn moved_since(&self, down: &Down, old: &Graph, old_down: &Down) -> Moved {
        let mut moved = Moved::default();
        if (self, down) == (old, old_down) {
            return moved;
        }
        for name in self.names.iter().chain(old.names.iter().filter(|name| self.id(name).is_none())) {
            let (now, before) = (self.id(name), old.id(name));
            let transit = [now.map(|id| self.nodes[id].transit), before.map(|id| old.nodes[id].transit)];
            let same_links = |(now, before)| self.links(now, down).eq(old.links(before, old_down));
            if transit[0] != transit[1] || !now.zip(before).is_some_and(same_links) {
                if transit.contains(&Some(true)) {
                    return Moved { core: true, ends: HashSet::new() };
                }
                moved.ends.insert(name.clone());
            }
        }
        moved
    }

    /// A node's edges by name, since ids shift as agents come and go.
    fn links(&self, id: Id, down: &Down) -> impl Iterator<Item = (bool, &Scope, u64, bool)> {
        let Node { onward, entry, .. } = &self.nodes[id];
        let edges = onward.iter().map(|edge| (true, edge)).chain(entry.iter().map(|edge| (false, edge)));
        edges.map(move |(out, edge)| (out, &self.names[edge.other], edge.cost, down.contains(&(id, edge.other))))
    }
}

/// A path from a tree's root.
#[derive(Debug, Clone, Copy)]
pub struct Branch {
    pub end: Id,
    pub cost: u64,
    pub links: usize,
    /// The same path without its last link.
    stem: Option<usize>,
    /// The last path found to the same agent before this one, which costs more and has no more links.
    dearer: Option<usize>,
}

impl Branch {
    pub fn root(end: Id) -> Self {
        Self { end, cost: 0, links: 0, stem: None, dearer: None }
    }
}

/// The cheapest paths from one agent to the transit agents, for each bound on their length.
pub struct Tree {
    branches: Vec<Branch>,
    cheapest: Vec<Option<usize>>,
}

impl Tree {
    /// Bellman-Ford, a link at a time: Dijkstra's search would miss a dearer path that fits the hop limit.
    pub fn grow(graph: &Graph, root: Id, avoid: Id, down: &Down) -> Self {
        let mut tree = Self { branches: vec![Branch::root(root)], cheapest: vec![None; graph.nodes.len()] };
        tree.cheapest[root] = Some(0);
        let mut stem = 0;
        // The link to the root counts towards the limit too.
        while let Some(from) = tree.branches.get(stem).copied().filter(|from| from.links + 1 < limits::PATH_LINKS) {
            for edge in &graph.nodes[from.end].onward {
                let (end, cost) = (edge.other, from.cost + edge.cost);
                let known = tree.cheapest[end];
                if end == avoid
                    || known.is_some_and(|k| tree.branches[k].cost <= cost)
                    || down.contains(&(from.end, end))
                {
                    continue;
                }
                let branch = Branch { end, cost, links: from.links + 1, stem: Some(stem), dearer: known };
                match known.filter(|known| tree.branches[*known].links == branch.links) {
                    // It is still waiting to be extended, so nothing refers to it.
                    Some(rival) => tree.branches[rival] = Branch { dearer: tree.branches[rival].dearer, ..branch },
                    None => {
                        tree.cheapest[end] = Some(tree.branches.len());
                        tree.branches.push(branch);
                    }
                }
            }
            stem += 1;
        }
        tree
    }

    pub fn reach(&self, end: Id, most_links: usize) -> Option<Branch> {
        let found = std::iter::successors(self.cheapest[end], |branch| self.branches[*branch].dearer);
        found.map(|branch| self.branches[branch]).find(|branch| branch.links <= most_links)
    }

    /// The agents on a branch, from its end back to the root.
    pub fn back_from(&self, branch: Branch) -> impl Iterator<Item = Id> {
        std::iter::successors(Some(branch), |branch| Some(self.branches[branch.stem?])).map(|branch| branch.end)
    }
}
