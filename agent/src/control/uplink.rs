//! Finds a way to a controller: directly or through the parent if that works, and else through any neighbour.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use backon::Retryable;
use overlay_proto::{
    Endpoint,
    wire::{FlowKind, LocateReply},
};
use overlay_transport::{
    grpc,
    leader::{Found, Search},
};
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::Channel;

use super::{Control, RETRY, endpoints};
use crate::{context::Uplink, link::Link};

/// For a connection and its TLS, over a slow path.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// The usual way's head start, so that a hiccup wakes no other link. After it, the agent counts as having no controller.
const HEAD_START: Duration = Duration::from_secs(2);
/// Between attempts through other neighbours.
const DETOUR_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Way {
    pub channel: Channel,
    pub uplink: Uplink,
    /// Whether it is the way that the agent enrolled by.
    pub preferred: bool,
    pub rtt: Duration,
    /// The leader's id and endpoint, if the agent dialled it.
    pub leader: Option<(u64, Endpoint)>,
    /// The controllers' endpoints that stay on the list, whatever the controller says.
    pub proven: Vec<String>,
}

impl From<Found<LocateReply>> for Way {
    fn from(Found { answer, channel, endpoint, address, rtt }: Found<LocateReply>) -> Self {
        let (uplink, proven) = (Uplink::Direct(address.into()), vec![endpoint.to_string()]);
        Self { channel, uplink, preferred: true, rtt, leader: Some((answer.id, endpoint)), proven }
    }
}

/// The controllers to try from now on: those that work from this host, and then the members. Empty means unchanged.
pub(super) fn merge(proven: &[String], mut members: Vec<String>) -> Vec<String> {
    if !members.is_empty() {
        members.retain(|member| !proven.contains(member));
        members.splice(..0, proven.iter().cloned());
    }
    members
}

impl Control {
    pub(super) async fn find_way(&self) -> Way {
        let usual = || async { self.usual_way().await.inspect_err(|error| self.failed_early(error)) };
        tokio::select! {
            Ok(way) = usual.retry(RETRY) => way,
            way = self.detour() => way,
        }
    }

    /// Resolves when the agent should leave the way that it has.
    pub(super) async fn find_better_way(&self, preferred: bool, leader: Option<(u64, Endpoint)>) -> Way {
        match leader {
            Some((id, at)) => self.follow_lead(id, &at).await,
            None if preferred => std::future::pending().await,
            None => self.find_preferred_way().await,
        }
    }

    /// Waits at the other members for one to take over, which is known long before a silent leader is missed.
    async fn follow_lead(&self, leader: u64, at: &Endpoint) -> Way {
        let mut applied = self.publisher.applied.subscribe();
        loop {
            let known = applied.borrow().1.clone();
            let members = endpoints(&known).unwrap_or_default();
            tokio::select! {
                found = self.search().successor(&members, leader, at) => return found.into(),
                true = async { applied.wait_for(|(_, now)| *now != known).await.is_ok() } => {}
            }
        }
    }

    fn search(&self) -> Search<'_> {
        Search::new(self.identity.network(), Some(&self.identity))
    }

    /// A nested agent, which starts with none, never dials one.
    fn known_controllers(&self) -> Vec<String> {
        let learned = self.publisher.applied.borrow().1.clone();
        if learned.is_empty() || self.controllers.is_empty() { self.controllers.clone() } else { learned }
    }

    /// A detour keeps a lazy link awake, so the agent goes back when it can.
    async fn find_preferred_way(&self) -> Way {
        loop {
            sleep(HEAD_START).await;
            if let Ok(way) = self.usual_way().await {
                return way;
            }
        }
    }

    fn failed_early(&self, error: &anyhow::Error) {
        if *self.uplink.borrow() == Uplink::Starting || self.context.view().routes.is_empty() {
            self.lost(error);
        }
    }

    async fn usual_way(&self) -> anyhow::Result<Way> {
        if self.controllers.is_empty() {
            let view = self.context.view();
            let parent = view.neighbours.values().find(|neighbour| neighbour.parent);
            let link =
                parent.and_then(|parent| self.links.get(&parent.name)).context("there is no link to a parent")?;
            return self.through(&link, true).await;
        }
        Ok(self.search().leader(&endpoints(&self.known_controllers())?).await?.into())
    }

    async fn detour(&self) -> Way {
        sleep(HEAD_START).await;
        self.failed_early(&anyhow!("none has answered"));
        loop {
            let view = self.context.view();
            let mut others: Vec<_> = view.neighbours.values().filter(|neighbour| !neighbour.parent).collect();
            // Links point toward the core, so a neighbour that this agent dials is the likelier to have a controller.
            others.sort_by_key(|neighbour| (!neighbour.dial, !neighbour.online));
            for link in others.iter().filter_map(|neighbour| self.links.get(&neighbour.name)).collect::<Vec<_>>() {
                if let Ok(way) = self.through(&link, false).await {
                    return way;
                }
                sleep(DETOUR_PAUSE).await;
            }
            sleep(DETOUR_PAUSE).await;
        }
    }

    async fn through(&self, link: &Arc<Link>, preferred: bool) -> anyhow::Result<Way> {
        let stream = self.switch.open_control(link, FlowKind::Control, &[]).await?;
        let began = Instant::now();
        let channel = timeout(CONNECT_TIMEOUT, grpc::channel(stream, self.identity.network(), Some(&self.identity)));
        let channel = channel.await.context("no controller answers")??;
        // A TLS 1.3 handshake is one round trip.
        let (uplink, rtt) = (Uplink::Through(link.name.clone()), began.elapsed());
        // The first is the one that worked last.
        let proven = self.known_controllers().into_iter().take(1).collect();
        Ok(Way { channel, uplink, preferred, rtt, leader: None, proven })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_list_is_the_endpoint_that_works_and_then_the_members() {
        let list = |text: &str| text.split_whitespace().map(String::from).collect::<Vec<_>>();
        assert_eq!(merge(&list("b:1"), list("a:1 b:1")), list("b:1 a:1"));
        assert_eq!(merge(&list("nat:1"), list("a:1")), list("nat:1 a:1"));
        assert_eq!(merge(&list("b:1"), list("")), list(""));
    }
}
