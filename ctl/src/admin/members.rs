//! The controllers that a profile leads to: those that it names, and those learned since.
//!
//! What is learned goes in a file beside the profile. It belongs to that profile alone, so a copy of the network that
//! was restored for a drill is never confused with the real one.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use backon::{ConstantBuilder, Retryable};
use overlay_proto::{Endpoint, sha256};
use overlay_transport::{
    Identity, Profile,
    leader::{Found, Missed, Search},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout_at};
use tonic::{Status, transport::Channel};

use super::{Deadline, RETRY_PAUSE};
use crate::output;

const FORMAT: u32 = 1;
/// After this long, the user wonders what is happening.
const PATIENCE: Duration = Duration::from_secs(1);

/// Marks a failure that waiting may cure.
#[derive(Debug, thiserror::Error)]
enum NotYet {
    #[error("there is no profile yet")]
    Profile,
    #[error("cannot reach a controller that leads")]
    Controller,
}

pub struct Members {
    pub profile: PathBuf,
    /// Those that were learned come first.
    pub endpoints: Vec<Endpoint>,
    identity: Identity,
    /// Of the profile, so that a new one under the same name starts afresh.
    fingerprint: Value,
    /// The members as far as the profile or the file beside it knows them.
    recorded: Vec<Endpoint>,
}

impl Members {
    fn load(path: &Path) -> anyhow::Result<Self> {
        let profile = Profile::load(path).map_err(|error| match error.downcast_ref().map(io::Error::kind) {
            Some(io::ErrorKind::NotFound) => error.context(NotYet::Profile),
            _ => error,
        })?;
        let identity = profile.identity().with_context(|| format!("cannot use {}", path.display()))?;
        ensure!(!profile.controllers.is_empty(), "the profile {} names no controllers", path.display());
        let fingerprint = json!(sha256(profile.to_toml().as_bytes())[..8]);
        let learned = || {
            let mut kept: Value = serde_json::from_slice(&fs::read(beside(path)).ok()?).ok()?;
            (kept["version"] == FORMAT && kept["profile"] == fingerprint).then_some(())?;
            serde_json::from_value(kept["controllers"].take()).ok()
        };
        let recorded: Vec<Endpoint> = learned().unwrap_or_else(|| profile.controllers.clone());
        let endpoints = [recorded.clone(), profile.controllers].concat();
        Ok(Self { profile: path.into(), endpoints, identity, fingerprint, recorded })
    }

    pub fn search(&self) -> Search<'_> {
        Search::new(self.identity.network(), Some(&self.identity))
    }

    pub fn learn(&mut self, members: &[String], reached: &Endpoint) {
        let mut members: Vec<Endpoint> = members.iter().filter_map(|member| member.parse().ok()).collect();
        if !members.contains(reached) {
            members.insert(0, reached.clone());
        }
        if members.iter().any(|member| !self.recorded.contains(member)) || members.len() < self.recorded.len() {
            let kept = json!({"version": FORMAT, "profile": self.fingerprint, "controllers": members});
            if let Err(error) = overlay_daemon::write_private(&beside(&self.profile), format!("{kept}\n").as_bytes()) {
                output::note(format_args!("note: the profile's list of controllers is out of date: {error:#}"));
            }
        }
        self.endpoints = members;
    }

    /// Tries until some member answers `call`, and reads the profile again each time.
    pub async fn reach<T, F: Future<Output = Result<T, Status>>>(
        profile: PathBuf,
        deadline: Deadline,
        call: impl Fn(Channel) -> F,
    ) -> anyhow::Result<(Self, Found<T>)> {
        let waiting_for = Mutex::new(None);
        let on_miss = |missed: &Missed| *waiting_for.lock() = Some(format!("{}: {missed}", NotYet::Controller));
        let attempt = || async {
            let members = Self::load(&profile)?;
            match members.search().telling(&on_miss).run(&members.endpoints, &call).await {
                Ok(found) => Ok((members, found)),
                Err(missed) if missed.is_hopeless() => Err(anyhow::Error::new(missed)),
                Err(missed) => Err(anyhow::Error::new(missed).context(NotYet::Controller)),
            }
        };
        let last = Mutex::new(None);
        let attempts = attempt
            .retry(ConstantBuilder::new().with_delay(RETRY_PAUSE).without_max_times())
            .when(|error| error.is::<NotYet>())
            .notify(|error, _| *last.lock() = Some(format!("{error:#}")));
        let why = || last.lock().clone().or_else(|| waiting_for.lock().clone());
        let explain = async {
            sleep(PATIENCE).await;
            let why = why().unwrap_or_else(|| format!("no answer yet through {}", profile.display()));
            output::note(format_args!("waiting up to {}: {why}", deadline.timeout));
            std::future::pending().await
        };
        let outcome = tokio::select! {
            outcome = timeout_at(deadline.at, attempts) => outcome,
            never = explain => never,
        };
        outcome.map_err(|_| {
            let why = why().unwrap_or_else(|| format!("the controller in {} is silent", profile.display()));
            anyhow!("gave up after {}: {why}", deadline.timeout)
        })?
    }
}

fn beside(profile: &Path) -> PathBuf {
    profile.with_added_extension("members")
}
