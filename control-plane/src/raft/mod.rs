//! Replicates intent. openraft's types stay inside this module.

mod disk;
pub mod envelope;
mod log;
mod machine;
mod membership;
mod network;
mod peers;
mod roster;
mod seat;
mod service;
#[cfg(test)]
mod tests;

use std::{io, ops::Range, sync::Arc, time::Duration};

use anyhow::Context;
use openraft::{Config, Raft, ReadPolicy, SnapshotPolicy, async_runtime::WatchReceiver};
use overlay_transport::Identity;
use tokio::sync::{Mutex, watch};

use self::machine::Machine;
pub use self::{
    peers::Peers,
    roster::Roster,
    seat::{Member, Remains, Seat, Store, member_id},
};
use crate::intent::{Command, Intent, Outcome, Rejection};

openraft::declare_raft_types!(Types: D = Command, R = Result<Outcome, Rejection>, Node = Member);

const SNAPSHOT: &str = "snapshot";
/// Of a snapshot or backup on its way: far below gRPC's limit on a message.
pub const PIECE_BYTES: usize = 256 << 10;
/// Bounds the log on disk, and its replay at start.
const SNAPSHOT_EVERY: u64 = 1_000;
/// What stays of the log behind a snapshot, so that a member that lags a little needs none.
const KEPT_ENTRIES: u64 = 100;
/// A snapshot goes on for as long as its receiver answers heartbeats, within this.
const SNAPSHOT_TRANSFER_MS: u64 = 3_600_000;
/// Several fit in the shortest election timeout.
const HEARTBEAT_MS: u64 = 100;
/// A follower waits out the leader's lease, which is the longest of these, and then one drawn from them: 1.4 to 1.8 s
/// in all. The shortest is also how long a vote may take, which allows for a round trip between continents.
const ELECTION_MS: Range<u64> = 500..900;
/// A read or write that takes longer has no working disk.
const PATIENCE: Duration = Duration::from_secs(10);

/// A failure that a later attempt, or another member, may not meet.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unavailable(String);

pub struct Standing {
    pub is_leader: bool,
    pub term: u64,
    pub applied: u64,
}

#[derive(Clone)]
pub struct Replica {
    raft: Raft<Types, Machine>,
    intent: watch::Receiver<Intent>,
    peers: Arc<Peers>,
    roster: watch::Sender<Roster>,
    /// Held during a change of the members.
    changing: Arc<Mutex<()>>,
}

impl Replica {
    /// A cluster's only voter returns once it leads and its log is applied. Any other needs `run` to get there.
    pub async fn start(Store { log, machine }: Store, seat: &Seat, me: Member) -> anyhow::Result<Self> {
        let intent = machine.subscribe();
        let config = Config {
            heartbeat_interval: HEARTBEAT_MS,
            election_timeout_min: ELECTION_MS.start,
            election_timeout_max: ELECTION_MS.end,
            enable_pre_vote: Some(true),
            // A leader that reaches only a minority falls silent, so that those members may vote for another.
            quorum_loss_probe_interval: Some(2 * ELECTION_MS.end),
            install_snapshot_timeout: SNAPSHOT_TRANSFER_MS,
            snapshot_policy: SnapshotPolicy::LogsSinceLast(SNAPSHOT_EVERY),
            max_in_snapshot_log_to_keep: KEPT_ENTRIES,
            ..Config::default()
        };
        let peers = Arc::new(Peers::new(seat.identity()?, me, seat.first_members.clone()));
        let raft = Raft::new(peers.id, Arc::new(config.validate()?), network::Callers(peers.clone()), log, machine);
        let raft = raft.await?;
        let voters = |state: &openraft::RaftState<Types>| state.membership_state.effective().voter_ids().collect();
        if raft.with_raft_state::<_, Vec<u64>>(voters).await? == [peers.id] {
            let leads = |now: &openraft::RaftMetrics<Types>| {
                now.state.is_leader() && now.last_applied.is_some_and(|last| last.leader_id.term == now.current_term)
            };
            raft.wait(None).metrics(leads, "the lead").await.context("cannot replay the log")?;
        }
        let replica = Self { raft, intent, peers, roster: watch::Sender::default(), changing: Arc::default() };
        replica.refresh();
        Ok(replica)
    }

    pub fn identity(&self) -> &Identity {
        &self.peers.identity
    }

    pub async fn write(&self, command: Command) -> Result<Result<Outcome, Rejection>, Unavailable> {
        Ok(self.patiently(self.raft.client_write(command)).await?.data)
    }

    /// Intent with every write that was acknowledged before this call.
    pub async fn read(&self) -> Result<Intent, Unavailable> {
        self.patiently(self.raft.ensure_linearizable(ReadPolicy::ReadIndex)).await?;
        Ok(self.applied())
    }

    /// Intent as far as this member has applied it.
    pub fn applied(&self) -> Intent {
        self.intent.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Intent> {
        self.intent.clone()
    }

    pub fn standing(&self) -> Standing {
        let is_leader = self.lead().is_ok();
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow_watched();
        Standing { is_leader, term: metrics.current_term, applied: metrics.last_applied.map_or(0, |last| last.index) }
    }

    pub async fn stop(&self) {
        if let Err(error) = self.raft.shutdown().await {
            tracing::warn!(%error, "the store did not stop cleanly");
        }
    }

    /// Raft keeps a write waiting for as long as there is no quorum, and this does not.
    async fn patiently<T, E: std::fmt::Display>(
        &self,
        call: impl Future<Output = Result<T, E>>,
    ) -> Result<T, Unavailable> {
        self.lead()?;
        tokio::select! {
            biased;
            result = call => result.map_err(|error| {
                tracing::debug!(%error, "Raft refused a call");
                Unavailable("the leader cannot confirm that it has a quorum".into())
            }),
            why = self.deposed() => Err(why),
            () = tokio::time::sleep(PATIENCE) => Err(Unavailable(format!("the store gave no answer in {PATIENCE:?}"))),
        }
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
