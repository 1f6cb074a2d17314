//! The data folder: founding a network in it, and the files that operators take from it.

use std::{fs, io, path::Path};

use anyhow::{Context, bail};
use overlay_daemon::DataDir;
use overlay_proto::{Endpoint, Timestamp};
use overlay_transport::{Peer, Profile, Role, pem};

use crate::{
    authority::Authority,
    intent::{Change, Command},
    raft::Replica,
};

const STORE: &str = "raft";
const PROFILE: &str = "admin.toml";
const CA: &str = "ca.pem";
/// Exists from before the store is made until the network is in it. Nothing is served meanwhile, so a store
/// beside this file is safe to throw away.
const FOUNDING: &str = "founding";

pub struct Folder(DataDir);

impl Folder {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        DataDir::open(path).map(Self)
    }

    pub async fn replica(&self, init: bool) -> anyhow::Result<Replica> {
        let (path, store) = (self.0.path(), self.0.path().join(STORE));
        let has = |name| path.join(name).try_exists();
        let context = || format!("cannot use the store in {}", store.display());
        if !has(FOUNDING)? {
            if has(STORE)? {
                return Replica::open(&store, false).await.with_context(context);
            }
            if has(CA)? || has(PROFILE)? {
                bail!("{} has a network's files but no {STORE}/: restore it, or use an empty folder", path.display());
            }
            if !init {
                bail!("{} holds no network: add --init to found one there", path.display());
            }
            self.0.write(FOUNDING, b"")?;
        }
        match fs::remove_dir_all(&store) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            removed => removed.with_context(context)?,
        }
        let replica = Replica::open(&store, true).await.with_context(context)?;
        replica.write(Command { now: Timestamp::now().0, change: Change::Found(Authority::generate()?) }).await??;
        fs::remove_file(path.join(FOUNDING))?;
        fs::File::open(path)?.sync_all()?;
        tracing::info!(data = %path.display(), "founded a network");
        Ok(replica)
    }

    /// Writes `ca.pem` and `admin.toml` unless they are right. A usable operator's key stays.
    pub fn publish(&self, authority: &Authority, controllers: &[Endpoint]) -> anyhow::Result<()> {
        self.refresh(CA, &pem("CERTIFICATE", &authority.certificate))?;
        let kept = Profile::load(&self.0.path().join(PROFILE)).and_then(|profile| profile.identity()).ok();
        let kept = kept.filter(|identity| {
            identity.network() == authority.network()
                && Peer::of(&identity.certificate).is_ok_and(|peer| !Timestamp::now().is_past(peer.expires_at))
        });
        let identity = kept.map_or_else(|| authority.identity(Role::Operator, "admin"), Ok)?;
        self.refresh(PROFILE, &Profile::operator(controllers.to_vec(), &identity).to_toml())
    }

    fn refresh(&self, name: &str, text: &str) -> anyhow::Result<()> {
        if self.0.read(name)?.as_deref() == Some(text.as_bytes()) {
            Ok(())
        } else {
            self.0.write(name, text.as_bytes())
        }
    }
}
