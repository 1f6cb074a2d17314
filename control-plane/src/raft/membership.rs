//! Changes who the members are: one change at a time, and only at the leader.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::anyhow;
use openraft::{ChangeMembers, Instant as _, async_runtime::WatchReceiver};
use tokio::time::{sleep, timeout};

use super::{Member, Replica, Unavailable, roster::ROLL_CALL};
use crate::intent::Rejection;

/// Five, with room to replace two by adding first.
const MEMBERS: usize = 7;
/// A learner this few entries behind has caught up, even while writes go on.
const CAUGHT_UP: u64 = 16;
/// A learner votes only if it answered this lately, since the next write may need it.
const LATELY: Duration = Duration::from_secs(1);
/// How soon the leader promotes a learner, or records a move.
const UPKEEP: Duration = Duration::from_millis(100);
/// Pings keep connections ready for an election, spread a new address, and find out about a removal.
const PING_EVERY: Duration = Duration::from_secs(1);
/// A hand-over takes three round trips. If it takes longer, an election follows anyway.
const HAND_OVER: Duration = Duration::from_secs(1);

type Edit = ChangeMembers<u64, Member>;
type Verdict = Result<Result<(), Rejection>, Unavailable>;

impl Replica {
    /// Returns only on a fault, or when this member is removed.
    pub async fn run(&self) -> anyhow::Error {
        tokio::select! {
            fault = self.observe() => fault,
            fault = self.keep_up() => fault,
            fault = self.keep_in_touch() => fault,
            () = self.peers.removed.cancelled() => {
                anyhow!(
                    "this controller was removed from its cluster, or replaced by one that was recovered or restored. \
                     If it was replaced, keep its folder, which may hold later changes. To join again, use an empty \
                     folder and --join"
                )
            }
        }
    }

    async fn keep_in_touch(&self) -> anyhow::Error {
        loop {
            tokio::join!(self.peers.ping(Duration::MAX), sleep(PING_EVERY));
        }
    }

    async fn keep_up(&self) -> anyhow::Error {
        loop {
            self.until(|roster| roster.leading.is_some()).await;
            let turn = self.changing.lock().await;
            if let Some(edit) = self.due()
                && let Err(error) = self.edit(edit).await
            {
                tracing::warn!(%error, "cannot change the members yet");
            }
            drop(turn);
            sleep(UPKEEP).await;
        }
    }

    fn due(&self) -> Option<Edit> {
        let (metrics, now) = (self.raft.metrics(), self.peers.members());
        let metrics = metrics.borrow_watched();
        let membership = metrics.membership_config.membership();
        // Nothing can change until this leader's first entry, and the last change, are committed.
        if metrics.last_applied?.leader_id.term != metrics.current_term
            || metrics.last_applied < *metrics.membership_config.log_id()
        {
            return None;
        }
        if membership.get_joint_config().len() > 1 {
            // A change that was cut short between its two steps.
            return Some(Edit::AddVoterIds(BTreeSet::new()));
        }
        let moved = now.into_iter().filter(|(id, member)| membership.get_node(id).is_some_and(|old| old != member));
        let moved: BTreeMap<_, _> = moved.collect();
        if !moved.is_empty() {
            return Some(Edit::SetNodes(moved));
        }
        let caught_up = |id: &u64| {
            let matched = (*metrics.replication.as_ref()?.get(id)?)?.index;
            let heard = (*metrics.heartbeat.as_ref()?.get(id)?)?;
            Some(matched + CAUGHT_UP >= metrics.last_log_index? && heard.elapsed() < LATELY)
        };
        membership.non_write_voter_ids().find(|id| caught_up(id) == Some(true)).map(|id| Edit::AddVoterIds([id].into()))
    }

    async fn edit(&self, edit: Edit) -> Result<(), Unavailable> {
        self.patiently(self.raft.change_membership(edit, false)).await?;
        self.refresh();
        let roster = self.roster.borrow();
        tracing::info!(members = roster.members.len(), voters = roster.voters.len(), "changed the cluster");
        Ok(())
    }

    /// Adds a learner, if there is room for it and `claim` then succeeds.
    pub async fn add(&self, id: u64, member: Member, claim: impl Future<Output = Verdict>) -> Verdict {
        let _turn = self.changing.lock().await;
        let was_removed = self.read().await?.cluster.removed.contains(&id);
        let mut others = self.peers.members();
        let is_member = others.remove(&id).is_some();
        let obstacle = if was_removed {
            "this controller was removed from the cluster: empty its folder, and use a new invitation".into()
        } else if let Some(address) = member.endpoints.first().filter(|_| others.values().any(|old| *old == member)) {
            format!("another member is at {address}: if this replaces it, run `overlayctl cluster remove {address}`")
        } else if others.len() >= MEMBERS {
            format!("a cluster has at most {MEMBERS} members: remove one first")
        } else {
            let verdict = claim.await?;
            if verdict.is_ok() && !is_member {
                self.edit(Edit::AddNodes([(id, member)].into())).await?;
            }
            return Ok(verdict);
        };
        Ok(Err(Rejection::Precondition(obstacle)))
    }

    pub async fn remove(&self, id: u64) -> Verdict {
        let _turn = self.changing.lock().await;
        if self.read().await?.cluster.removed.contains(&id) {
            return Ok(Ok(()));
        }
        let mut roster = self.roster.borrow().clone();
        if !roster.members.contains_key(&id) {
            return Ok(Err(Rejection::NotFound(format!("there is no member {id:016x}"))));
        }
        if !roster.voters.remove(&id) {
            return self.edit(Edit::RemoveNodes([id].into())).await.map(Ok);
        }
        let answers = self.peers.ping(ROLL_CALL).await;
        let alive = roster.voters.iter().filter(|voter| **voter == self.id() || answers.contains_key(voter)).count();
        if alive <= roster.voters.len() / 2 {
            return Ok(Err(Rejection::Precondition(match roster.voters.len() {
                0 => "the cluster's only voting member cannot be removed".into(),
                left => {
                    format!("that leaves no quorum, with {alive} of {left} answering: remove the unreachable first")
                }
            })));
        }
        if id == self.id() {
            self.hand_over().await;
            return Err(Unavailable("the leader is handing over, so that it can be removed".into()));
        }
        self.edit(Edit::RemoveVoters([id].into())).await.map(Ok)
    }

    /// Passes the lead to the voter that is furthest along, which spares the wait for an election.
    pub async fn hand_over(&self) {
        let heir = || {
            let metrics = self.raft.metrics();
            let metrics = metrics.borrow_watched();
            let (matched, heard) = (metrics.replication.as_ref()?, metrics.heartbeat.as_ref()?);
            let others = metrics.membership_config.voter_ids().filter(|id| *id != self.id());
            others.max_by_key(|id| (matched.get(id).copied(), heard.get(id).copied()))
        };
        if let Some(heir) = heir().filter(|_| self.lead().is_ok())
            && self.raft.trigger().transfer_leader(heir).await.is_ok()
        {
            let _ = timeout(HAND_OVER, self.until(|roster| roster.leader.is_some_and(|id| id != self.id()))).await;
        }
    }
}
