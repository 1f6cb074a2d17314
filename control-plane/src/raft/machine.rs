//! Raft's state machine: intent in memory, rebuilt at start from the last snapshot and the log.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use futures_util::{Stream, TryStreamExt};
use openraft::{
    EntryPayload, LogId, OptionalSend, RaftSnapshotBuilder, Snapshot, SnapshotMeta, StoredMembership,
    impls::leader_id_adv::LeaderId,
    storage::{EntryResponder, RaftStateMachine},
    type_config::alias::{EntryOf, LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf},
    vote::RaftLeaderId,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{Member, Types, blocking, envelope};
use crate::intent::{Intent, Outcome, Rejection};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct State {
    pub meta: SnapshotMetaOf<Types>,
    pub intent: Intent,
}

impl State {
    /// As if a log with one member had led to `intent`.
    pub fn founding(id: u64, member: Member, intent: Intent) -> Self {
        let last_log_id = Some(LogId::new(LeaderId::new(0, id), 1));
        let last_membership = StoredMembership::new(last_log_id, BTreeMap::from([(id, member)]).into());
        Self { meta: SnapshotMeta { last_log_id, last_membership }, intent }
    }

    pub fn apply(&mut self, entry: EntryOf<Types>) -> Result<Outcome, Rejection> {
        self.meta.last_log_id = Some(entry.log_id);
        match entry.payload {
            EntryPayload::Blank => {}
            EntryPayload::Membership(members) => {
                let before = self.meta.last_membership.nodes().map(|(id, _)| *id);
                self.intent.cluster.removed.extend(before.filter(|id| members.get_node(id).is_none()));
                self.meta.last_membership = StoredMembership::new(Some(entry.log_id), members);
            }
            EntryPayload::Normal(command) => return self.intent.apply(command),
        }
        Ok(Outcome::default())
    }
}

struct SnapshotFile {
    path: PathBuf,
    /// What the file covers. A snapshot that took long to build must not replace a later one.
    covers: Mutex<Option<LogIdOf<Types>>>,
}

impl SnapshotFile {
    fn read(&self) -> io::Result<Option<(State, Vec<u8>)>> {
        match fs::read(&self.path) {
            Ok(bytes) => Ok(Some((envelope::open(&format!("the snapshot {}", self.path.display()), &bytes)?, bytes))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn write(&self, state: &State, bytes: &[u8]) -> io::Result<()> {
        let mut covers = self.covers.lock();
        if *covers <= state.meta.last_log_id {
            overlay_daemon::write_private(&self.path, bytes).map_err(|error| io::Error::other(format!("{error:#}")))?;
            *covers = state.meta.last_log_id;
        }
        Ok(())
    }
}

pub struct Machine {
    state: State,
    file: Arc<SnapshotFile>,
    published: watch::Sender<Intent>,
}

impl Machine {
    pub async fn open(path: &Path) -> io::Result<Self> {
        let file = Arc::new(SnapshotFile { path: path.to_owned(), covers: Mutex::default() });
        blocking(move || {
            let state = file.read()?.map(|(state, _)| state).unwrap_or_default();
            *file.covers.lock() = state.meta.last_log_id;
            Ok(Self { published: watch::Sender::new(state.intent.clone()), state, file })
        })
        .await
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn subscribe(&self) -> watch::Receiver<Intent> {
        self.published.subscribe()
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Vec<u8>;
    type SnapshotBuilder = Builder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        Ok((self.state.meta.last_log_id, self.state.meta.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + OptionalSend,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let result = self.state.apply(entry);
            self.published.send_replace(self.state.intent.clone());
            if let Some(responder) = responder {
                responder.send(result);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Builder {
        Builder { state: self.state.clone(), file: self.file.clone() }
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMetaOf<Types>, bytes: Vec<u8>) -> io::Result<()> {
        let (meta, file) = (meta.clone(), self.file.clone());
        self.state = blocking(move || {
            let state: State = envelope::open("the leader's snapshot", &bytes)?;
            if state.meta != meta {
                return Err(io::Error::other("the leader's snapshot is not the one that it described"));
            }
            file.write(&state, &bytes)?;
            Ok(state)
        })
        .await?;
        self.published.send_replace(self.state.intent.clone());
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, Vec<u8>>>> {
        let file = self.file.clone();
        blocking(move || Ok(file.read()?.map(|(state, snapshot)| Snapshot { meta: state.meta, snapshot }))).await
    }
}

#[derive(Clone)]
pub struct Builder {
    state: State,
    file: Arc<SnapshotFile>,
}

impl RaftSnapshotBuilder<Types> for Builder {
    type SnapshotData = Vec<u8>;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Vec<u8>>> {
        let Self { state, file } = self.clone();
        blocking(move || {
            let snapshot = envelope::seal(&state)?;
            file.write(&state, &snapshot)?;
            Ok(Snapshot { meta: state.meta, snapshot })
        })
        .await
    }
}
