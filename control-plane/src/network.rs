//! The running network as every service sees it: the one way to read intent, and the one way to change it.

use std::time::Duration;

use overlay_proto::{
    RELEASE, Timestamp,
    wire::{AgentState, LinkState, NetworkStatus},
};
use tonic::Status;

use crate::{
    authority::Authority,
    distribution::Reflector,
    intent::{Change, Command, Intent, Outcome, Rejection},
    metrics::Metrics,
    raft::{Replica, Unavailable},
};

/// Timers don't follow the wall clock, so a step of it goes unnoticed for at most this long.
const CLOCK_CHECK: Duration = Duration::from_secs(10);

pub struct Network {
    pub replica: Replica,
    pub authority: Authority,
    pub reflector: Reflector,
    pub metrics: Metrics,
    pub srv: crate::srv::Answers,
}

impl Network {
    /// Intent with every acknowledged write, and nothing that has expired.
    pub async fn read(&self) -> Result<Intent, Unavailable> {
        let intent = self.replica.read().await?;
        if !intent.next_expiry().is_some_and(|at| Timestamp::now().is_past(at)) {
            return Ok(intent);
        }
        self.commit(Command { now: Timestamp::now().0, change: Change::Expire }).await.map(drop)?;
        Ok(self.replica.applied())
    }

    /// Tries the change on a copy first, so that a caller who is refused costs no write.
    pub async fn write(&self, change: Change) -> Result<Result<Outcome, Rejection>, Unavailable> {
        let command = Command { now: Timestamp::now().0, change };
        if let Err(rejection) = self.read().await?.apply(command.clone()) {
            self.metrics.writes.with_label_values(&["rejected"]).inc();
            return Ok(Err(rejection));
        }
        self.commit(command).await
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
            controllers: self.reflector.controllers().to_vec(),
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
