//! Who the members are and who leads, as this member sees it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::anyhow;
use openraft::{Instant as _, async_runtime::WatchReceiver};
use overlay_proto::{
    Endpoint, RELEASE,
    wire::{MemberInfo, MemberRole},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::{Member, Replica, Unavailable, peers::Pong};

/// With no word from a quorum, or from the leader, for this long, another member may be elected.
const SILENCE: Duration = Duration::from_millis(super::ELECTION_MS.start + super::ELECTION_MS.end);
/// Silence is no event, so the roster is also refreshed this often.
const TICK: Duration = Duration::from_millis(200);
/// How long an operator waits to hear that a member is unreachable.
pub(super) const ROLL_CALL: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Roster {
    pub members: BTreeMap<u64, Member>,
    pub voters: BTreeSet<u64>,
    /// One that was heard lately.
    pub leader: Option<u64>,
    /// Since when this member leads a quorum.
    pub leading: Option<Instant>,
}

impl Roster {
    pub fn endpoints(&self) -> Vec<Endpoint> {
        self.members.values().flat_map(|member| member.endpoints.clone()).collect()
    }

    pub fn leader_endpoints(&self) -> &[Endpoint] {
        self.leader.and_then(|id| self.members.get(&id)).map_or(&[], |member| &member.endpoints)
    }

    /// Why this member cannot read or write.
    pub fn refusal(&self) -> Unavailable {
        Unavailable(match self.leader_endpoints().first() {
            Some(leader) => format!("this controller is not the leader: {leader} is"),
            None if self.voters.is_empty() => "this controller has joined, but the leader has not reached it".into(),
            None => {
                let voters = self.voters.len();
                format!("the cluster has no leader: a quorum is {} of its {voters} members", voters / 2 + 1)
            }
        })
    }
}

impl Replica {
    pub fn id(&self) -> u64 {
        self.peers.id
    }

    pub fn roster(&self) -> watch::Receiver<Roster> {
        self.roster.subscribe()
    }

    pub async fn until(&self, holds: impl FnMut(&Roster) -> bool) -> Roster {
        self.roster().wait_for(holds).await.expect("this holds the sender").clone()
    }

    /// Since when this member leads.
    pub fn lead(&self) -> Result<Instant, Unavailable> {
        let roster = self.roster.borrow();
        roster.leading.ok_or_else(|| roster.refusal())
    }

    /// Resolves once this member does not lead.
    pub async fn deposed(&self) -> Unavailable {
        self.until(|roster| roster.leading.is_none()).await.refusal()
    }

    pub fn advertise(&self, me: Member) {
        self.peers.hear(self.id(), me);
        self.refresh();
    }

    /// Keeps the roster up to date, until Raft fails.
    pub(super) async fn observe(&self) -> anyhow::Error {
        let mut metrics = self.raft.metrics();
        loop {
            if let Err(fatal) = &metrics.borrow_watched().running_state {
                return anyhow!("the store failed: {fatal}");
            }
            self.refresh();
            tokio::select! {
                changed = metrics.changed() => if changed.is_err() { return anyhow!("the store stopped") },
                () = sleep(TICK) => {}
            }
        }
    }

    pub(super) fn refresh(&self) {
        self.roster.send_if_modified(|roster| {
            let metrics = self.raft.metrics();
            let metrics = metrics.borrow_watched();
            let voters: BTreeSet<_> = metrics.membership_config.voter_ids().collect();
            if !voters.is_empty() {
                self.peers.record(metrics.membership_config.nodes().map(|(id, at)| (*id, at.clone())).collect());
            }
            let is_leader = metrics.state.is_leader();
            let heard = if is_leader { metrics.last_quorum_acked } else { metrics.last_leader_contact };
            let alone = voters.iter().eq([&self.id()]);
            let in_touch = alone || heard.is_some_and(|heard| heard.elapsed() < SILENCE);
            let leader = metrics.current_leader.filter(|id| in_touch && is_leader == (*id == self.id()));
            let leading = (leader == Some(self.id())).then(|| roster.leading.unwrap_or_else(Instant::now));
            let now = Roster { members: self.peers.members(), voters, leader, leading };
            if now.leader != roster.leader {
                match now.leader_endpoints().first() {
                    Some(leader) => tracing::info!(%leader, term = metrics.current_term, "the cluster has a leader"),
                    None => tracing::warn!("the cluster has no leader"),
                }
            }
            std::mem::replace(roster, now) != *roster
        });
    }

    pub(super) fn pong(&self) -> Pong {
        let last_log = self.raft.data_metrics().borrow_watched().last_log;
        Pong { leads: self.lead().is_ok(), applied: self.standing().applied, last_log, release: RELEASE.into() }
    }

    /// Asks every member how it stands, which needs no quorum.
    pub async fn roll_call(&self) -> Vec<MemberInfo> {
        let mut answers = self.peers.ping(ROLL_CALL).await;
        answers.insert(self.id(), self.pong());
        self.refresh();
        let Roster { members, voters, .. } = self.roster.borrow().clone();
        let describe = |(id, member): (u64, Member)| {
            let (answer, voter) = (answers.remove(&id), voters.contains(&id));
            let role = match &answer {
                None => MemberRole::Unreachable,
                Some(answer) if answer.leads => MemberRole::Leader,
                Some(_) if voter => MemberRole::Follower,
                Some(_) => MemberRole::Learner,
            };
            let (applied, release) = answer.map(|answer| (answer.applied, answer.release)).unzip();
            let endpoints = member.endpoints.iter().map(Endpoint::to_string).collect();
            MemberInfo { id, endpoints, role: role.into(), voter, applied, release: release.unwrap_or_default() }
        };
        members.into_iter().map(describe).collect()
    }
}
