//! Replicates intent. openraft's types stay inside this module.

mod disk;
mod envelope;
mod log;
mod machine;
mod network;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, io, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, ensure};
use openraft::{BasicNode, Config, Raft, ReadPolicy, SnapshotPolicy, async_runtime::WatchReceiver};
use tokio::sync::watch;

use self::{log::Log, machine::Machine};
use crate::intent::{Command, Intent, Outcome, Rejection};

openraft::declare_raft_types!(Types: D = Command, R = Result<Outcome, Rejection>);

const FOUNDER: u64 = 1;
/// Bounds the log on disk, and its replay at start.
const SNAPSHOT_EVERY: u64 = 1_000;
/// What stays of the log behind a snapshot, so that a member that lags a little needs none.
const KEPT_ENTRIES: u64 = 100;
/// A read or write that takes longer has no quorum, or no working disk.
const PATIENCE: Duration = Duration::from_secs(10);

/// A failure that a later attempt may not meet.
#[derive(Debug, thiserror::Error)]
#[error("the controller cannot use its store: {0}")]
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
}

impl Replica {
    /// Returns once there is a leader and the log is applied. With `found`, it starts a cluster in an empty folder.
    pub async fn open(folder: &Path, found: bool) -> anyhow::Result<Self> {
        let log = Log::open(folder).await?;
        let machine = Machine::open(&folder.join("snapshot")).await?;
        let intent = machine.subscribe();
        let config = Config {
            snapshot_policy: SnapshotPolicy::LogsSinceLast(SNAPSHOT_EVERY),
            max_in_snapshot_log_to_keep: KEPT_ENTRIES,
            ..Config::default()
        };
        let raft = Raft::new(FOUNDER, Arc::new(config.validate()?), network::Alone, log, machine).await?;
        if found {
            raft.initialize(BTreeMap::from([(FOUNDER, BasicNode::default())])).await?;
        }
        ensure!(raft.is_initialized().await?, "it is empty");
        raft.wait_for_recovery(None).await.context("cannot replay the log")?;
        Ok(Self { raft, intent })
    }

    pub async fn write(&self, command: Command) -> Result<Result<Outcome, Rejection>, Unavailable> {
        Ok(patiently(self.raft.client_write(command)).await?.data)
    }

    /// Intent with every write that was acknowledged before this call.
    pub async fn read(&self) -> Result<Intent, Unavailable> {
        patiently(self.raft.ensure_linearizable(ReadPolicy::ReadIndex)).await?;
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
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow_watched();
        let applied = metrics.last_applied.map_or(0, |last| last.index);
        Standing { is_leader: metrics.state.is_leader(), term: metrics.current_term, applied }
    }

    /// Reports whether there is a leader, again at each change, until Raft fails.
    pub async fn monitor(&self, has_leader: impl Fn(bool)) -> anyhow::Error {
        let mut metrics = self.raft.metrics();
        loop {
            {
                let metrics = metrics.borrow_watched();
                if let Err(fatal) = &metrics.running_state {
                    return anyhow!("the store failed: {fatal}");
                }
                has_leader(metrics.current_leader.is_some());
            }
            if metrics.changed().await.is_err() {
                return anyhow!("the store stopped");
            }
        }
    }

    pub async fn stop(&self) {
        if let Err(error) = self.raft.shutdown().await {
            tracing::warn!(%error, "the store did not stop cleanly");
        }
    }
}

async fn patiently<T, E: ToString>(call: impl Future<Output = Result<T, E>>) -> Result<T, Unavailable> {
    let late = |_| Unavailable(format!("no answer in {PATIENCE:?}; a change may still take effect"));
    tokio::time::timeout(PATIENCE, call).await.map_err(late)?.map_err(|error| Unavailable(error.to_string()))
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
