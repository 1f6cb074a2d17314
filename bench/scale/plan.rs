//! The network to build: who links to whom, and who announces what.

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Topology {
    /// Hubs in a tree, of which only the root reaches the controller
    Tree,
    /// Hubs that all reach the controller, with a link between every two
    Mesh,
    /// The mesh, with every leaf linked to two hubs
    Dual,
}

/// The hubs below each hub of the tree.
const FAN_OUT: usize = 4;
/// One scope in this many is a pattern of its own, which no broader route covers.
const UNRELATED: usize = 10;

pub struct Member {
    pub name: String,
    /// The place of the agent that it enrols through.
    pub parent: Option<usize>,
    /// The places of the other agents that it dials.
    pub links: Vec<usize>,
    pub owns: Vec<String>,
    /// What it announces, which includes what it owns.
    pub scopes: Vec<String>,
}

pub struct Plan {
    /// The first so many members are hubs.
    pub hubs: usize,
    pub members: Vec<Member>,
}

impl Plan {
    pub fn new(topology: Topology, agents: usize, scopes: usize) -> Self {
        let hubs = agents.isqrt();
        let member = |place: usize| {
            // No name is below another, so no agent's route is hidden by its hub's.
            let name = if place < hubs { format!("hub{place}.example") } else { format!("plant{place}.example") };
            let (parent, links) = match topology {
                Topology::Dual if place >= hubs => {
                    (Some(place % hubs), vec![(place + 1 + place / hubs % (hubs - 1)) % hubs])
                }
                _ if place >= hubs => (Some(place % hubs), Vec::new()),
                Topology::Tree => (place.checked_sub(1).map(|place| place / FAN_OUT), Vec::new()),
                Topology::Mesh | Topology::Dual => (None, (0..place).collect()),
            };
            let owns: Vec<_> = (0..scopes / UNRELATED).map(|n| format!("serial{place}-{n}.vendor{n}.test")).collect();
            let below = (owns.len()..scopes).map(|n| format!("device{n}.line{}.{name}", n % 7));
            Member { scopes: below.chain(owns.iter().cloned()).collect(), name, parent, links, owns }
        };
        Self { hubs, members: (0..agents).map(member).collect() }
    }

    pub fn link_count(&self) -> usize {
        self.members.iter().map(|member| member.parent.iter().len() + member.links.len()).sum()
    }

    pub fn scope_count(&self) -> usize {
        self.members.iter().map(|member| member.scopes.len()).sum()
    }
}
