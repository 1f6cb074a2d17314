//! The task behind each end of a flow. It sleeps through ordinary traffic, and sees to the rest: finding a new path,
//! cutting the flow when policy changes, and finishing it after its user has gone.

use std::{
    future::{pending, poll_fn},
    sync::Arc,
    time::{Duration, Instant},
};

use backon::{BackoffBuilder, ExponentialBuilder};
use bytes::Buf;
use futures_util::future::BoxFuture;
use overlay_proto::{Cause, Refusal, wire::Resume};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};

use super::{
    Check, Flows,
    end::{End, Party, State},
    path_rtt,
};
use crate::switch::{Arrival, Header, Leg};

/// A flow that loses its path this soon after it was reused, with nothing heard, may never have had one.
const JUST_REUSED: Duration = Duration::from_secs(1);
/// "No route" while routes change is over within this. After it, the target is gone.
const NO_ROUTE_GRACE: Duration = Duration::from_secs(2);
/// For the path to take a flow's last records.
const LAST_WORDS: Duration = Duration::from_secs(5);
const RETRY: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(20))
    .with_max_delay(Duration::from_millis(250))
    .with_jitter()
    .without_max_times();

pub(super) enum Role {
    /// Looks for each new path. Its header names the agent that accepted the flow.
    Origin(Box<Header>),
    /// Waits for each, and knows the epoch of the last.
    Destination(mpsc::Receiver<Arrival>, u64),
}

pub(super) struct Keeper {
    pub flows: Arc<Flows>,
    pub end: Arc<End>,
    pub role: Role,
}

enum Event {
    Over,
    PathLost,
    Offered(Box<Arrival>),
}

impl Keeper {
    pub async fn run(mut self, outdated: BoxFuture<'static, ()>, check: Check) {
        let (end, context) = (self.end.clone(), self.flows.context.clone());
        let forbidden = async {
            let mut views = context.view.clone();
            loop {
                views.mark_unchanged();
                if let Err(refusal) = check() {
                    return refusal;
                }
                if views.changed().await.is_err() {
                    return Cause::Reset.at(&context.name, "the agent is stopping");
                }
            }
        };
        tokio::select! {
            biased;
            refusal = crate::switch::rarely(forbidden) => end.lock().cut(refusal),
            () = self.keep(outdated) => {}
        }
        let sent = |state: &mut State| state.window.outgoing().is_none().then(|| state.finish());
        if timeout(LAST_WORDS, poll_fn(|cx| end.poll(cx, Party::Keeper, sent))).await.is_err() {
            end.lock().detach();
        }
    }

    async fn keep(&mut self, mut outdated: BoxFuture<'static, ()>) {
        loop {
            let offered = match self.watch(outdated).await {
                Event::Over => return,
                Event::PathLost => None,
                Event::Offered(arrival) => Some(*arrival),
            };
            let (end, flows) = (self.end.clone(), self.flows.clone());
            let received = end.lock().detach();
            let patience = flows.resume_timeout();
            let found = tokio::select! {
                found = timeout(patience, self.find_path(received, offered)) => found,
                () = poll_fn(|cx| end.poll(cx, Party::Keeper, |state| is_over(&flows, state).then_some(()))) => return,
            };
            let gave_up = |_| {
                let why = format_args!("the flow had no path for {}", humantime::format_duration(patience));
                Err(flows.context.refuse(Cause::Reset, why))
            };
            match found.unwrap_or_else(gave_up) {
                Ok(next) => outdated = next,
                Err(refusal) => return end.lock().fail(refusal),
            }
        }
    }

    async fn watch(&mut self, outdated: BoxFuture<'static, ()>) -> Event {
        let event = |state: &mut State| match is_over(&self.flows, state) {
            true => Some(Event::Over),
            false => (!state.has_path()).then_some(Event::PathLost),
        };
        tokio::select! {
            biased;
            event = poll_fn(|cx| self.end.poll(cx, Party::Keeper, event)) => event,
            arrival = next_offer(&mut self.role) => Event::Offered(Box::new(arrival)),
            () = crate::switch::rarely(outdated) => Event::PathLost,
        }
    }

    async fn find_path(
        &mut self,
        received: u64,
        mut offered: Option<Arrival>,
    ) -> Result<BoxFuture<'static, ()>, Refusal> {
        let (Leg { wire, outdated }, far_received, rtt) = match &mut self.role {
            Role::Origin(header) => reopen(&self.flows, &self.end, header, received).await?,
            role => loop {
                let arrival = match offered.take() {
                    Some(arrival) => arrival,
                    None => next_offer(role).await,
                };
                let far_received = arrival.header.resume.as_ref().map_or(0, |resume| resume.received);
                let rtt = path_rtt(&arrival.header.trail);
                if let Some(leg) = arrival.accept(received).await {
                    break (leg, far_received, rtt);
                }
            },
        };
        self.end.lock().attach(wire, far_received, rtt);
        Ok(outdated)
    }
}

/// Also acts for a user that has gone, as TCP does after `close`.
fn is_over(flows: &Flows, state: &mut State) -> bool {
    if state.abandoned && state.failure.is_none() {
        if state.window.has_ended() && !state.window.inbound().has_remaining() {
            state.window.consume_end();
        } else {
            state.fail(Cause::Reset.at(&flows.context.name, "the connection was cut"));
        }
    }
    state.failure.is_some() || state.window.is_complete()
}

/// The next path that is newer than the last. Dropping an older one resets it.
async fn next_offer(role: &mut Role) -> Arrival {
    if let Role::Destination(offers, epoch) = role {
        while let Some(arrival) = offers.recv().await {
            if let Some(resume) = arrival.header.resume.as_ref().filter(|resume| resume.epoch > *epoch) {
                *epoch = resume.epoch;
                return arrival;
            }
        }
    }
    pending().await
}

async fn reopen(flows: &Flows, end: &End, header: &mut Header, received: u64) -> Result<(Leg, u64, Duration), Refusal> {
    let lost_at = Instant::now();
    let hasty = end.lock().reused.is_some_and(|(at, had)| had == received && lost_at < at + JUST_REUSED);
    let mut pauses = RETRY.build();
    loop {
        header.resume = header.resume.take().map(|last| Resume { epoch: last.epoch + 1, received, ..last });
        let (answer, leg) = flows.switch.open(header).await;
        if let Some(leg) = leg {
            flows.context.metrics.resumptions.inc();
            return Ok((leg, answer.received, path_rtt(&answer.trail)));
        }
        let refusal = answer.refusal.unwrap_or_default();
        match refusal.cause() {
            Cause::Unreachable | Cause::Overloaded | Cause::HopLimit if !hasty => {}
            Cause::NoRoute if !hasty && lost_at.elapsed() < NO_ROUTE_GRACE => {}
            _ => return Err(refusal),
        }
        sleep(pauses.next().unwrap_or_default()).await;
    }
}
