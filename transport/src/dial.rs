//! Which addresses to try for some endpoints, and when, over any protocol.

use std::{fmt::Display, net::SocketAddr, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use overlay_proto::{Endpoint, Scope, wire::SrvTarget};

use crate::srv::{self, Resolver, Service, Target};

/// The head start of each address over the next, as in RFC 8305.
const STAGGER: Duration = Duration::from_millis(100);
/// A dead UDP port gives no error, so an SRV priority counts as failed after this much silence. It is short enough
/// that the flow which woke the link still gets through on the next priority.
const PRIORITY_PATIENCE: Duration = Duration::from_millis(500);

/// Where a daemon may be found.
pub struct Whereabouts<'a> {
    /// What an `srv:` endpoint is looked up as.
    pub service: Service,
    pub endpoints: &'a [Endpoint],
    /// A controller's answers. DNS is asked only if they fail.
    pub resolved: &'a [SrvTarget],
    pub resolver: &'a Resolver,
}

impl<'a> Whereabouts<'a> {
    pub fn new(service: Service, endpoints: &'a [Endpoint]) -> Self {
        Self { service, endpoints, resolved: &[], resolver: Resolver::shared() }
    }

    /// Tries every address of every endpoint, each a little after the last, and gives the first that works.
    pub async fn dial<T, E: Display, F: Future<Output = Result<T, E>>>(
        self,
        attempt: impl Fn(SocketAddr) -> F,
    ) -> anyhow::Result<T> {
        race(self.endpoints.iter().map(|endpoint| (self.dial_one(endpoint, &attempt), STAGGER)).collect()).await
    }

    async fn dial_one<T, E: Display, F: Future<Output = Result<T, E>>>(
        &self,
        endpoint: &Endpoint,
        attempt: &impl Fn(SocketAddr) -> F,
    ) -> anyhow::Result<T> {
        let dialled = match endpoint.srv() {
            // Boxed, so that the many plain dials don't carry its size.
            Some(scope) => Box::pin(self.dial_srv(&scope, attempt)).await,
            None => {
                let addresses = tokio::net::lookup_host((endpoint.host(), endpoint.port())).await;
                let addresses = addresses.with_context(|| endpoint.to_string())?;
                race(addresses.map(|address| (attempt(address), STAGGER)).collect()).await
            }
        };
        dialled.with_context(|| endpoint.to_string())
    }

    async fn dial_srv<T, E: Display, F: Future<Output = Result<T, E>>>(
        &self,
        scope: &Scope,
        attempt: &impl Fn(SocketAddr) -> F,
    ) -> anyhow::Result<T> {
        let given = priorities(&Target::from_wire(self.resolved, scope));
        let tried = given.concat();
        let own = async {
            let answer = self.resolver.resolve(self.service, scope).await;
            if let Some(fault) = answer.fault.as_ref().filter(|_| answer.targets.is_empty()) {
                bail!("{} {fault}", self.service.name(scope));
            }
            let mut found = priorities(&answer.targets);
            found.iter_mut().for_each(|addresses| addresses.retain(|address| !tried.contains(address)));
            found.retain(|addresses| !addresses.is_empty());
            ensure!(!found.is_empty(), "DNS has no other target");
            in_turn(found, attempt).await
        };
        if given.is_empty() {
            return own.await;
        }
        let head_start = given.iter().map(|addresses| patience(addresses)).sum();
        race(vec![(in_turn(given, attempt).left_future(), head_start), (own.right_future(), Duration::ZERO)]).await
    }
}

/// The addresses of each priority, in the order of a new draw.
fn priorities(targets: &[Target]) -> Vec<Vec<SocketAddr>> {
    let order = srv::draw(targets, &mut rand::rng());
    let peers = order.chunk_by(|a, b| a.priority == b.priority);
    peers.map(|peers| peers.iter().flat_map(|target| target.sockets()).collect()).collect()
}

/// Gives even the last of a priority's addresses its full time.
fn patience(addresses: &[SocketAddr]) -> Duration {
    PRIORITY_PATIENCE + STAGGER * addresses.len().saturating_sub(1) as u32
}

async fn in_turn<T, E: Display, F: Future<Output = Result<T, E>>>(
    priorities: Vec<Vec<SocketAddr>>,
    attempt: &impl Fn(SocketAddr) -> F,
) -> anyhow::Result<T> {
    let named = |address| async move { attempt(address).await.map_err(|error| format!("{address}: {error:#}")) };
    let mut turns = Vec::new();
    for addresses in priorities {
        turns.push((race(addresses.iter().map(|address| (named(*address), STAGGER)).collect()), patience(&addresses)));
    }
    race(turns).await
}

/// Each attempt comes with its head start over the next, which ends early if an attempt fails.
async fn race<T, E: Display>(attempts: Vec<(impl Future<Output = Result<T, E>>, Duration)>) -> anyhow::Result<T> {
    let (mut waiting, mut running, mut errors) = (attempts.into_iter(), FuturesUnordered::new(), Vec::new());
    loop {
        let (next, head_start) = waiting.next().unzip();
        running.extend(next);
        tokio::select! {
            biased;
            outcome = running.next() => match outcome {
                Some(Ok(connected)) => return Ok(connected),
                Some(Err(error)) => errors.push(format!("{error:#}")),
                None if errors.is_empty() => return Err(anyhow!("there is no endpoint to dial")),
                None => return Err(anyhow!(errors.join("; "))),
            },
            () = tokio::time::sleep(head_start.unwrap_or_default()), if waiting.len() > 0 => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;
    use tokio::time::{Instant, sleep};

    use super::*;

    /// Ports 1 and 2 have the better priority, and port 3 the worse. Gives the winner, and when each port was tried.
    async fn dial(outcome: impl Fn(u16) -> (u64, bool)) -> (u16, Vec<(u16, Duration)>) {
        let (began, tried) = (Instant::now(), Mutex::new(Vec::new()));
        let attempt = |address: SocketAddr| {
            let (port, (millis, works)) = (address.port(), outcome(address.port()));
            tried.lock().push((port, began.elapsed()));
            sleep(Duration::from_millis(millis)).map(move |()| if works { Ok(port) } else { Err("refused") })
        };
        let at = |port| SocketAddr::from(([127, 0, 0, 1], port));
        (in_turn(vec![vec![at(1), at(2)], vec![at(3)]], &attempt).await.unwrap(), tried.into_inner())
    }

    #[tokio::test]
    async fn a_worse_srv_priority_waits_until_all_of_the_better_have_failed() {
        let (winner, tried) = dial(|port| if port == 2 { (60_000, true) } else { (0, port == 3) }).await;
        assert_eq!((winner, tried.iter().map(|(port, _)| *port).collect()), (3, vec![1, 2, 3]));
        assert!(tried[2].1 >= PRIORITY_PATIENCE, "{tried:?}");
        assert_eq!(dial(|port| (0, port != 1)).await.0, 2);
    }
}
