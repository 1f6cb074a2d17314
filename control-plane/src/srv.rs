//! The leader follows the SRV records of links' endpoints, and writes each new answer to intent, which takes it to
//! the agents that dial.
//!
//! One task for each name asks DNS. `follow_srv` owns those tasks, and does all the writing.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use overlay_proto::{Endpoint, Scope, wire::SrvTarget};
use overlay_transport::srv::{Answer, Resolver, Service};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    intent::{Change, Intent, LinkSettings, Outcome},
    network::Network,
};

/// Between passes over the links, so that a burst of writes costs few of them.
const PASS_PAUSE: Duration = Duration::from_millis(100);
/// How soon a member notices that it leads, or tries a failed read or write again.
const RECHECK: Duration = Duration::from_secs(1);
/// The pause after failures doubles up to this, since a name that only an island knows fails for ever.
const LONGEST_RETRY: Duration = Duration::from_secs(15);
/// How long a change to a link waits for its first answer. Without one, the agent asks its own DNS.
const FIRST_ANSWER: Duration = Duration::from_secs(2);

/// The latest answer for each name that this member follows.
#[derive(Default)]
pub struct Answers(watch::Sender<HashMap<Scope, Answer>>);

impl Answers {
    /// What is wrong with the latest lookups of these endpoints.
    pub fn faults(&self, endpoints: &[Endpoint]) -> String {
        let answers = self.0.borrow();
        let fault = |scope| Some(format!("{} {}", Service::Link.name(&scope), answers.get(&scope)?.fault.as_ref()?));
        endpoints.iter().filter_map(Endpoint::srv).filter_map(fault).collect::<Vec<_>>().join("; ")
    }
}

impl Network {
    /// It never returns.
    pub async fn follow_srv(self: Arc<Self>) -> anyhow::Error {
        let (mut intents, mut answers) = (self.replica.subscribe(), self.srv.0.subscribe());
        let mut followers = HashMap::new();
        loop {
            let intent = intents.borrow_and_update().clone();
            let leads = self.replica.standing().is_leader;
            let wanted: BTreeSet<_> = intent.srv_links().take_while(|_| leads).map(|(scope, ..)| scope).collect();
            followers.retain(|scope, _| wanted.contains(scope));
            self.srv.0.send_if_modified(|all| all.extract_if(|scope, _| !wanted.contains(scope)).count() > 0);
            for scope in wanted {
                let follow = |scope: &Scope| AbortOnDropHandle::new(tokio::spawn(self.clone().follow(scope.clone())));
                followers.entry(scope).or_insert_with_key(follow);
            }
            let latest = answers.borrow_and_update().clone();
            self.store_answers(&intent, latest).await;
            sleep(PASS_PAUSE).await;
            tokio::select! {
                Ok(()) = intents.changed() => {}
                Ok(()) = answers.changed() => {}
                () = sleep(RECHECK) => {}
            }
        }
    }

    async fn store_answers(&self, intent: &Intent, mut latest: HashMap<Scope, Answer>) {
        let mut changes = Vec::new();
        for (scope, _, link) in intent.srv_links() {
            if latest.get(&scope).is_some_and(|answer| !link.has_answer(&scope, &answer.targets)) {
                changes.extend(latest.remove(&scope).map(|Answer { targets, .. }| Change::Resolve { scope, targets }));
            }
        }
        for change in changes {
            // The next pass finds what is still to be written.
            if self.write(change).await.is_err() {
                break;
            }
        }
    }

    async fn follow(self: Arc<Self>, scope: Scope) {
        // Only a full read is sure to have the answer that the last leader stored.
        let mut last = loop {
            let Ok(intent) = self.read().await else {
                sleep(RECHECK).await;
                continue;
            };
            let mut links = intent.srv_links().filter(|(name, ..)| *name == scope);
            break links.find_map(|(.., link)| link.resolved.get(&scope).cloned()).unwrap_or_default();
        };
        let (mut fault, mut retry) = (None, Duration::ZERO);
        loop {
            let answer = Resolver::shared().ask(Service::Link, &scope, &last).await;
            let name = Service::Link.name(&scope);
            match &answer.fault {
                same if *same == fault => {}
                Some(fault) => tracing::warn!(targets = answer.targets.len(), "{name} {fault}"),
                None => tracing::info!("{name} resolves again"),
            }
            retry = if answer.fault.is_some() { (retry * 2).clamp(RECHECK, LONGEST_RETRY) } else { Duration::ZERO };
            let pause = answer.ttl.max(retry);
            (last, fault) = (answer.targets.clone(), answer.fault.clone());
            self.srv.0.send_modify(|all| _ = all.insert(scope.clone(), answer));
            sleep(pause).await;
        }
    }

    /// Waits a little for the answers of the link that `change` declared, and gives them.
    pub async fn await_srv(&self, change: &Change, outcome: &Outcome, deadline: Instant) -> Vec<SrvTarget> {
        let ends = match (change, &outcome.via) {
            (Change::AddLink(LinkSettings { from, to, .. }) | Change::SetLink(LinkSettings { from, to, .. }), _)
            | (Change::Invite { name: from, .. }, Some(to)) => (from.clone(), to.clone()),
            _ => return Vec::new(),
        };
        let dialled = |intent: &Intent| {
            let link = intent.links.get(&ends)?;
            Some((link.clone(), link.endpoints(&intent.agents[&ends.1]).to_vec()))
        };
        let settled = async {
            let (mut intents, mut answers) = (self.replica.subscribe(), self.srv.0.subscribe());
            let (_, endpoints) = dialled(&self.replica.applied())?;
            for scope in endpoints.iter().filter_map(Endpoint::srv) {
                let targets = answers.wait_for(|all| all.contains_key(&scope)).await.ok()?[&scope].targets.clone();
                let stored = |intent: &Intent| intent.links.get(&ends).is_none_or(|l| l.has_answer(&scope, &targets));
                intents.wait_for(stored).await.ok()?;
            }
            Some(())
        };
        _ = timeout_at(deadline.min(Instant::now() + FIRST_ANSWER), settled).await;
        dialled(&self.replica.applied()).map(|(link, endpoints)| link.srv_targets(&endpoints)).unwrap_or_default()
    }
}
