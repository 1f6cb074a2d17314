//! Finds the controller that leads, among members of which some follow, some are down and some hang.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt, io,
    net::SocketAddr,
    time::Duration,
};

use anyhow::{Context, anyhow};
use futures_util::{StreamExt, stream::FuturesUnordered};
use overlay_proto::{
    Endpoint, NetworkId,
    wire::{LocateReply, LocateRequest, leadership_client::LeadershipClient},
};
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Response, Status, transport::Channel};

use crate::{Identity, grpc, tcp};

/// The metadata in which a member that does not lead names the leader's endpoints, and every member's.
pub const LEADER: &str = "overlay-leader";
pub const MEMBERS: &str = "overlay-members";

/// The head start of each member over the next.
const STAGGER: Duration = Duration::from_millis(100);
/// While one member hangs, the others are asked again: at first often enough to see an election end, then less.
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(5)];
/// For TCP, so that a wrong or blocked endpoint is named soon.
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
/// For TLS over a slow path, with a controller that every agent is calling at once.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);
/// Before a watch for the next leader starts again, when no other member could be reached.
const WATCH_PAUSE: Duration = Duration::from_secs(1);

pub struct Found<T> {
    pub answer: T,
    pub channel: Channel,
    pub endpoint: Endpoint,
    pub address: SocketAddr,
    pub rtt: Duration,
}

/// Why each member that was tried did not do.
#[derive(Debug, Default)]
pub struct Missed(BTreeMap<Endpoint, anyhow::Error>);

impl Missed {
    /// Whether every one had a wrong certificate or protocol, which TLS reports as invalid data. No wait cures that.
    pub fn is_hopeless(&self) -> bool {
        let kind = |error: &anyhow::Error| error.downcast_ref().map(io::Error::kind);
        self.0.values().all(|error| kind(error) == Some(io::ErrorKind::InvalidData))
    }
}

impl fmt::Display for Missed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each: Vec<_> = self.0.values().map(|error| format!("{error:#}")).collect();
        f.write_str(&if each.is_empty() { "no controller is known".into() } else { each.join("; ") })
    }
}

impl std::error::Error for Missed {}

#[derive(Clone, Copy)]
pub struct Search<'a> {
    network: NetworkId,
    identity: Option<&'a Identity>,
    on_miss: &'a (dyn Fn(&Missed) + Sync),
}

impl<'a> Search<'a> {
    pub fn new(network: NetworkId, identity: Option<&'a Identity>) -> Self {
        Self { network, identity, on_miss: &|_| {} }
    }

    /// Reports each miss, since a search with a member that hangs may be given up before it ends.
    pub fn telling(self, on_miss: &'a (dyn Fn(&Missed) + Sync)) -> Self {
        Self { on_miss, ..self }
    }

    pub async fn leader(self, members: &[Endpoint]) -> Result<Found<LocateReply>, Missed> {
        self.run(members, |channel| locate(channel, None)).await
    }

    /// Resolves when another member takes over. A leader that is cut off cannot say so, but its successor can.
    pub async fn successor(self, members: &[Endpoint], leader: u64, at: &Endpoint) -> Found<LocateReply> {
        let others: Vec<_> = members.iter().filter(|member| *member != at).cloned().collect();
        while !others.is_empty() {
            if let Ok(found) = self.run(&others, |channel| locate(channel, Some(leader))).await {
                return found;
            }
            sleep(WATCH_PAUSE).await;
        }
        std::future::pending().await
    }

    /// Makes `call` at each member in turn, and first at a leader that one of them names, until it succeeds or has
    /// failed at all of them. It may be under way at several at once.
    pub async fn run<T, F: Future<Output = Result<T, Status>>>(
        self,
        members: &[Endpoint],
        call: impl Fn(Channel) -> F,
    ) -> Result<Found<T>, Missed> {
        let attempt = |endpoint: Endpoint, pause: Option<Duration>| {
            let call = &call;
            async move {
                if let Some(pause) = pause {
                    sleep(pause).await;
                }
                (self.ask(&endpoint, call).await, endpoint)
            }
        };
        let (began, mut waiting) = (Instant::now(), VecDeque::from(members.to_vec()));
        let (mut running, mut started, mut missed) = (FuturesUnordered::new(), Vec::new(), Missed::default());
        loop {
            waiting.retain(|endpoint| !started.contains(endpoint));
            if let Some(endpoint) = waiting.pop_front() {
                started.push(endpoint.clone());
                running.push(attempt(endpoint, None));
            } else if missed.0.len() == started.len() {
                return Err(missed);
            }
            tokio::select! {
                Some((result, endpoint)) = running.next() => {
                    let (error, status) = match result {
                        Ok(Ok(found)) => return Ok(found),
                        Ok(Err(status)) => (anyhow!("{endpoint}: {}", status.message()), Some(status)),
                        Err(error) => (error, None),
                    };
                    if let Some(status) = status {
                        named(&status, LEADER).for_each(|leader| waiting.push_front(leader));
                        waiting.extend(named(&status, MEMBERS));
                    }
                    missed.0.insert(endpoint.clone(), error);
                    (self.on_miss)(&missed);
                    running.push(attempt(endpoint, Some((began.elapsed() / 10).clamp(PAUSES[0], PAUSES[1]))));
                }
                () = sleep(STAGGER), if !waiting.is_empty() => {}
            }
        }
    }

    async fn ask<T, F: Future<Output = Result<T, Status>>>(
        self,
        endpoint: &Endpoint,
        call: &impl Fn(Channel) -> F,
    ) -> anyhow::Result<Result<Found<T>, Status>> {
        let silent = |_| anyhow!("no answer from {endpoint}");
        let stream = timeout(DIAL_TIMEOUT, tcp::connect(std::slice::from_ref(endpoint))).await.map_err(silent)??;
        let (address, began) = (stream.peer_addr()?, Instant::now());
        let channel = timeout(HANDSHAKE_TIMEOUT, grpc::channel(stream, self.network, self.identity)).await;
        let channel = channel.map_err(silent)?.with_context(|| endpoint.to_string())?;
        // A TLS 1.3 handshake is one round trip.
        let rtt = began.elapsed();
        let answer = call(channel.clone()).await;
        Ok(answer.map(|answer| Found { answer, channel, endpoint: endpoint.clone(), address, rtt }))
    }
}

pub async fn locate(channel: Channel, succeeding: Option<u64>) -> Result<LocateReply, Status> {
    Ok(LeadershipClient::new(channel).locate(LocateRequest { succeeding }).await?.into_inner())
}

fn named<'a>(status: &'a Status, key: &'static str) -> impl Iterator<Item = Endpoint> + 'a {
    let text = status.metadata().get(key).and_then(|value| value.to_str().ok()).unwrap_or_default();
    text.split(',').filter_map(|endpoint| endpoint.parse().ok())
}

/// Sorts the reply to an invitation. The inner error is the controller's final word, and the outer is worth another try.
pub fn verdict<T>(reply: Result<Response<T>, Status>) -> Result<Result<T, String>, Status> {
    match reply {
        Ok(reply) => Ok(Ok(reply.into_inner())),
        Err(status) => match status.code() {
            Code::PermissionDenied | Code::InvalidArgument | Code::FailedPrecondition => {
                Ok(Err(status.message().into()))
            }
            _ => Err(status),
        },
    }
}
