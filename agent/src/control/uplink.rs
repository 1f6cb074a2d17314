//! Finds a way to a controller: directly or through the parent if that works, and else through any neighbour.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use backon::Retryable;
use overlay_proto::wire::FlowKind;
use overlay_transport::{grpc, tcp};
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
}

/// The controllers to try. A nested agent, which starts with none, never dials one.
pub(super) fn merge(mut known: Vec<String>, learned: Vec<String>) -> Vec<String> {
    let fresh: Vec<_> = learned.into_iter().filter(|new| !known.is_empty() && !known.contains(new)).collect();
    known.extend(fresh);
    known
}

impl Control {
    pub(super) async fn find_way(&self) -> Way {
        let usual = || async { self.usual_way().await.inspect_err(|error| self.failed_early(error)) };
        tokio::select! {
            Ok(way) = usual.retry(RETRY) => way,
            way = self.detour() => way,
        }
    }

    /// A detour keeps a lazy link awake, so the agent goes back when it can.
    pub(super) async fn find_preferred_way(&self) -> Way {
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
        let controllers = endpoints(&merge(self.controllers.clone(), self.publisher.applied.borrow().1.clone()))?;
        let direct = async {
            let stream = tcp::connect(&controllers).await?;
            self.secure(Uplink::Direct(stream.peer_addr()?.into()), stream, true).await
        };
        timeout(CONNECT_TIMEOUT, direct).await.context("no controller answers")?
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
        let secured = self.secure(Uplink::Through(link.name.clone()), stream, preferred);
        timeout(CONNECT_TIMEOUT, secured).await.context("no controller answers")?
    }

    async fn secure<S>(&self, uplink: Uplink, stream: S, preferred: bool) -> anyhow::Result<Way>
    where
        S: tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin + Send + 'static,
    {
        let began = Instant::now();
        let channel = grpc::channel(stream, self.identity.network(), Some(&self.identity)).await?;
        // A TLS 1.3 handshake is one round trip.
        Ok(Way { channel, uplink, preferred, rtt: began.elapsed() })
    }
}
