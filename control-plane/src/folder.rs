//! The data folder: putting a store in it, and the files that operators take from it.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use overlay_daemon::DataDir;
use overlay_proto::{Endpoint, Key, Timestamp};
use overlay_transport::{Peer, Profile, Role, pem};

use crate::{
    authority::Authority,
    intent::Intent,
    raft::{Member, Seat},
};

const STORE: &str = "raft";
/// A store that is being made. Once it is whole it takes the place of any other, also after a crash.
const NEW_STORE: &str = "raft.new";
const PROFILE: &str = "admin.toml";
const CA: &str = "ca.pem";
/// The key of a controller that is joining, so that a lost reply burns no invitation.
const JOINING: &str = "joining";

pub struct Folder(DataDir);

impl Folder {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let folder = Self(DataDir::open(path)?);
        folder.finish_install()?;
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn store(&self) -> PathBuf {
        self.path().join(STORE)
    }

    pub fn has_store(&self) -> anyhow::Result<bool> {
        let has = |name| self.path().join(name).try_exists();
        ensure!(
            has(STORE)? || !(has(CA)? || has(PROFILE)?),
            "{} has a network's files but no {STORE}/: restore it, or use an empty folder",
            self.path().display()
        );
        Ok(has(STORE)?)
    }

    pub fn joining_key(&self) -> anyhow::Result<Key> {
        if let Some(kept) = self.0.read(JOINING)? {
            return Key::from_pkcs8(&kept).with_context(|| format!("cannot use {}/{JOINING}", self.path().display()));
        }
        let key = Key::generate();
        self.0.write(JOINING, key.pkcs8())?;
        Ok(key)
    }

    pub fn install(&self, seat: &Seat, founding: Option<(Intent, Member)>) -> anyhow::Result<()> {
        seat.create(&self.path().join(NEW_STORE), founding)?;
        self.finish_install()
    }

    fn finish_install(&self) -> anyhow::Result<()> {
        let (new, folder) = (self.path().join(NEW_STORE), fs::File::open(self.path())?);
        let finish = || {
            if !Seat::exists(&new)? {
                return unless_absent(fs::remove_dir_all(&new));
            }
            folder.sync_all()?;
            unless_absent(fs::remove_file(self.path().join(JOINING)))?;
            unless_absent(fs::remove_dir_all(self.store()))?;
            fs::rename(&new, self.store())?;
            folder.sync_all()
        };
        finish().with_context(|| format!("cannot make the store in {}", self.store().display()))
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

fn unless_absent(removed: io::Result<()>) -> io::Result<()> {
    removed.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
