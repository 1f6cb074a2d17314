//! The running network as every service sees it: the one way to read intent, and the one way to change it.

use std::{collections::HashMap, time::Duration};

use overlay_proto::{
    Endpoint, RELEASE, Scope, Timestamp,
    wire::{AgentState, LinkState, NetworkStatus},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tonic::Status;

use crate::{
    authority::Authority,
    distribution::{Laggards, Mark, Reflector},
    intent::{Change, Command, Hex, Intent, Outcome, Rejection},
    metrics::Metrics,
    raft::{Replica, Unavailable},
};

/// Timers don't follow the wall clock, so a step of it goes unnoticed for at most this long.
const CLOCK_CHECK: Duration = Duration::from_secs(10);
/// How long a new leader expects agents that it has not seen yet: past the longest pause between their attempts.
const RECONNECTION: Duration = Duration::from_secs(3);
/// Between looks at whether they have come.
const ARRIVAL_CHECK: Duration = Duration::from_millis(50);

pub struct Network {
    pub replica: Replica,
    pub authority: Authority,
    pub reflector: Reflector,
    pub metrics: Metrics,
    pub srv: crate::srv::Answers,
    /// From before any view was made.
    outset: Mark,
    /// When each agent last enrolled or connected here.
    arrivals: Mutex<HashMap<String, Instant>>,
}

impl Network {
    pub fn new(replica: Replica, authority: Authority, metrics: Metrics) -> Self {
        let reflector = Reflector::default();
        Self {
            outset: reflector.mark(),
            replica,
            authority,
            reflector,
            metrics,
            srv: Default::default(),
            arrivals: Mutex::default(),
        }
    }

    /// The endpoints of every member.
    pub fn controllers(&self) -> Vec<String> {
        self.replica.roster().borrow().endpoints().iter().map(Endpoint::to_string).collect()
    }

    /// Intent with every acknowledged write, and nothing that has expired.
    pub async fn read(&self) -> Result<Intent, Unavailable> {
        let intent = self.replica.read().await?;
        if !intent.next_expiry().is_some_and(|at| Timestamp::now().is_past(at)) {
            return Ok(intent);
        }
        self.commit(Command { now: Timestamp::now().0, change: Change::Expire }).await.map(drop)?;
        Ok(self.replica.applied())
    }

    /// Tries the change on a copy, so that a caller who is refused costs no write.
    pub async fn rehearse(&self, change: Change) -> Result<Result<Command, Rejection>, Unavailable> {
        let command = Command { now: Timestamp::now().0, change };
        let tried = self.read().await?.apply(command.clone()).map(|_| command);
        Ok(tried.inspect_err(|_| self.metrics.writes.with_label_values(&["rejected"]).inc()))
    }

    pub async fn write(&self, change: Change) -> Result<Result<Outcome, Rejection>, Unavailable> {
        match self.rehearse(change).await? {
            Ok(command) => self.commit(command).await,
            Err(rejection) => Ok(Err(rejection)),
        }
    }

    /// Makes an operator's change unless it was made before. The views that it affects change after the mark.
    pub async fn write_once(&self, request: Hex, change: Change) -> Result<(Outcome, Mark), Status> {
        let mark = self.reflector.mark();
        // Nothing tells whom a change affected when it was first made, so a repeat waits for every agent.
        let since = if self.read().await?.cluster.has_receipt(&request) { self.outset } else { mark };
        Ok((self.write(Change::Once { request, change: Box::new(change) }).await??, since))
    }

    /// Waits for the agents whose views changed, and briefly for those of them that have yet to find this leader.
    pub async fn await_agents(&self, since: Mark, deadline: Instant) -> Laggards {
        loop {
            let looked = Instant::now();
            let laggards = self.reflector.settle(since, deadline).await;
            if looked >= deadline || !laggards.offline.iter().any(|name| self.is_expected(name, looked)) {
                return laggards;
            }
            sleep(ARRIVAL_CHECK).await;
        }
    }

    pub fn note_arrival(&self, name: &Scope) {
        self.arrivals.lock().insert(name.to_string(), Instant::now());
    }

    /// Whether an agent that was offline at `looked` may only have been on its way from the last leader.
    fn is_expected(&self, name: &str, looked: Instant) -> bool {
        let arrival = self.arrivals.lock().get(name).copied();
        self.replica.lead().is_ok_and(|since| {
            looked < since + RECONNECTION && arrival.is_none_or(|arrival| arrival < since || arrival >= looked)
        })
    }

    async fn commit(&self, command: Command) -> Result<Result<Outcome, Rejection>, Unavailable> {
        let change = command.to_string();
        let timer = self.metrics.write_time.start_timer();
        let result = self.replica.write(command).await;
        timer.observe_duration();
        let outcome = match &result {
            Ok(Ok(Outcome { ids, .. })) => {
                tracing::info!(change, ids = (!ids.is_empty()).then(|| ids.join(" ")), "changed the network");
                "applied"
            }
            Ok(Err(_)) => "rejected",
            Err(error) => {
                tracing::warn!(change, %error, "cannot commit a change");
                "failed"
            }
        };
        self.metrics.writes.with_label_values(&[outcome]).inc();
        result
    }

    /// Purges each thing as it expires. It never returns.
    pub async fn purge_on_time(&self) -> anyhow::Error {
        let mut intents = self.replica.subscribe();
        loop {
            let next = intents.borrow_and_update().next_expiry().unwrap_or(u64::MAX);
            let due = Timestamp::now().until(next);
            if due.is_zero() && self.read().await.is_ok() {
                continue;
            }
            let pause = if due.is_zero() { CLOCK_CHECK } else { due.min(CLOCK_CHECK) };
            tokio::select! {
                () = tokio::time::sleep(pause) => {}
                Ok(()) = intents.changed() => {}
            }
        }
    }

    pub fn census(&self, intent: &Intent) -> NetworkStatus {
        let mut status = NetworkStatus {
            network: self.authority.network().to_string(),
            release: RELEASE.into(),
            controllers: self.controllers(),
            patterns: self.reflector.latest().owners.count() as u64,
            static_routes: intent.routes.len() as u64,
            grants: intent.grants.len() as u64,
            tokens: intent.tokens.len() as u64,
            ..NetworkStatus::default()
        };
        for (name, agent) in &intent.agents {
            *match self.reflector.sessions.agent_state(name, agent) {
                AgentState::Invited => &mut status.agents_invited,
                AgentState::Online => &mut status.agents_online,
                AgentState::Offline => &mut status.agents_offline,
                AgentState::Revoked => &mut status.agents_revoked,
            } += 1;
        }
        for (from, to) in intent.links.keys() {
            *match self.reflector.sessions.link_state(from, to, intent).state() {
                LinkState::Idle => &mut status.links_idle,
                LinkState::Up => &mut status.links_up,
                LinkState::Suspect => &mut status.links_suspect,
                LinkState::Down => &mut status.links_down,
            } += 1;
        }
        status
    }
}

impl From<Unavailable> for Status {
    fn from(error: Unavailable) -> Self {
        Self::unavailable(error.to_string())
    }
}

impl From<Rejection> for Status {
    fn from(rejection: Rejection) -> Self {
        match rejection {
            Rejection::Invalid(why) => Self::invalid_argument(why),
            Rejection::NotFound(why) => Self::not_found(why),
            Rejection::Exists(why) => Self::already_exists(why),
            Rejection::Precondition(why) => Self::failed_precondition(why),
            Rejection::Denied(why) | Rejection::Invitation(_, why) => Self::permission_denied(why),
        }
    }
}
