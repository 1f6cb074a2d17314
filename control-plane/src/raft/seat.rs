//! Who this member is, and making a store: for a new cluster of one, or for a member that joins.

use std::{collections::BTreeMap, fs, io, os::unix::fs::DirBuilderExt, path::Path};

use anyhow::Context;
use openraft::{RaftLogReader, type_config::alias::LogIdOf};
use overlay_proto::{Endpoint, Key, sha256};
use overlay_transport::{Identity, Role};
use serde::{Deserialize, Serialize};

use super::{
    SNAPSHOT, Types, envelope,
    log::Log,
    machine::{Machine, State},
    peers::Pong,
};
use crate::{
    authority::Authority,
    intent::{Hex, Intent, Root},
};

const FILE: &str = "member";

/// A member as the log records it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub endpoints: Vec<Endpoint>,
}

/// An id follows from the key, so a certificate proves it, and an emptied folder can never vote under its old one.
pub fn member_id(public_key: &[u8]) -> u64 {
    u64::from_be_bytes(*sha256(public_key).first_chunk().expect("8 of 32 bytes"))
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Seat {
    pub key: Hex,
    /// Here as well as in intent, since TLS must work before anything is replicated.
    pub root: Root,
    /// The members when this one joined, for use until the log names them.
    pub first_members: BTreeMap<u64, Member>,
    /// Whether the last start had `--recover`, which acts only when it is newly given.
    pub recover_given: bool,
    /// Whether `--restore` made the folder.
    pub restored: bool,
}

impl Seat {
    pub fn new(key: &Key, root: Root) -> Self {
        let key = Hex(key.pkcs8().to_vec());
        Self { key, root, first_members: BTreeMap::new(), recover_given: false, restored: false }
    }

    /// The seat is written last, so a store that has one is whole.
    pub fn exists(store: &Path) -> io::Result<bool> {
        store.join(FILE).try_exists()
    }

    pub fn load(store: &Path) -> anyhow::Result<Self> {
        let path = store.join(FILE);
        let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(envelope::open(&path.display().to_string(), &bytes)?)
    }

    pub fn save(&self, store: &Path) -> anyhow::Result<()> {
        overlay_daemon::write_private(&store.join(FILE), &envelope::seal(self)?)
    }

    pub fn identity(&self) -> anyhow::Result<Identity> {
        Authority::load(&self.root)?.certify(Key::from_pkcs8(&self.key.0)?, Role::Controller, "controller")
    }

    /// With intent, the store is that of a cluster's only member. Without, it waits for a leader's snapshot.
    pub fn create(&self, store: &Path, founding: Option<(Intent, Member)>) -> anyhow::Result<()> {
        fs::DirBuilder::new().mode(0o700).create(store)?;
        if let Some((intent, member)) = founding {
            let state = State::founding(member_id(Key::from_pkcs8(&self.key.0)?.public()), member, intent);
            overlay_daemon::write_private(&store.join(SNAPSHOT), &envelope::seal(&state)?)?;
        }
        self.save(store)
    }
}

/// All that a stopped member's store holds.
pub struct Remains {
    pub intent: Intent,
    pub members: BTreeMap<u64, Member>,
    pub voters: Vec<u64>,
    last_log: Option<LogIdOf<Types>>,
}

impl Remains {
    /// Whether the member that answered has a later log, and so may hold changes that this one lacks.
    pub fn is_behind(&self, other: &Pong) -> bool {
        other.last_log > self.last_log
    }
}

/// A store that is open, but not running.
pub struct Store {
    pub(super) log: Log,
    pub(super) machine: Machine,
}

impl Store {
    pub async fn open(folder: &Path) -> io::Result<Self> {
        Ok(Self { log: Log::open(folder).await?, machine: Machine::open(&folder.join(SNAPSHOT)).await? })
    }

    /// Takes in the whole log, since a write may have been acknowledged without this member hearing of it.
    pub async fn remains(&mut self) -> anyhow::Result<Remains> {
        let mut state = self.machine.state().clone();
        let first = state.meta.last_log_id.context("this member has never received the network")?.index + 1;
        for (next, entry) in (first..).zip(self.log.try_get_log_entries(first..).await?) {
            anyhow::ensure!(entry.log_id.index == next, "the log has lost entry {next}");
            // A rejected change stays rejected.
            let _ = state.apply(entry);
        }
        let membership = &state.meta.last_membership;
        let members = membership.nodes().map(|(id, member)| (*id, member.clone())).collect();
        Ok(Remains {
            members,
            voters: membership.voter_ids().collect(),
            intent: state.intent,
            last_log: state.meta.last_log_id,
        })
    }
}
