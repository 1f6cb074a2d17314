//! The demo's controller and agents: the real daemons, inside this process.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, anyhow};
use clap::Parser;
use futures_util::{
    FutureExt,
    future::{join_all, select_all},
};
use overlay_agent::Agent;
use overlay_control_plane::Controller;
use overlay_daemon::{Daemon, Status};
use overlay_proto::wire::{ChangeReply, Invite, change_request::Change};

use crate::{Global, admin::Admin, change};

/// Any free port on loopback.
pub const LOOPBACK: &str = "127.0.0.1:0";
const PROFILE: &str = "controller/admin.toml";

pub struct Network {
    folder: PathBuf,
    /// The flags that the demo's own commands run with.
    pub global: Global,
    controller: Option<Controller>,
    agents: Vec<Agent>,
}

impl Network {
    pub fn new(folder: &Path, timeout: Duration) -> Self {
        let global = Global { profile: Some(folder.join(PROFILE)), json: false, timeout, dns: None };
        Self { folder: folder.into(), global, controller: None, agents: Vec::new() }
    }

    pub fn profile(&self) -> PathBuf {
        self.folder.join(PROFILE)
    }

    pub async fn found(&mut self) -> anyhow::Result<&Controller> {
        let (controller, status) = self.start("controller", &["--listen", LOOPBACK, "--init"]).await?;
        let controller = self.controller.insert(controller);
        ready("the controller", &status, self.global.timeout).await?;
        Ok(controller)
    }

    /// Invites an agent, and starts it with a `--listen` port and these further flags.
    pub async fn enrol(&mut self, invite: Invite, flags: &[&str]) -> anyhow::Result<&Agent> {
        let name = invite.name.clone();
        let invitation = self.change(Change::Invite(invite)).await?.secret;
        let (agent, status) =
            self.start(&name, &[&["--join", &invitation, "--listen", LOOPBACK], flags].concat()).await?;
        let agent = self.agents.push_mut(agent);
        ready(&name, &status, self.global.timeout).await?;
        Ok(agent)
    }

    async fn start<D: Daemon>(&self, name: &str, flags: &[&str]) -> anyhow::Result<(D, Status)> {
        let data = [OsString::from(name), "--data".into(), self.folder.join(name).into()];
        let options = D::Options::try_parse_from(data.into_iter().chain(flags.iter().map(Into::into)))?;
        let status = Status::default();
        let started = tokio::time::timeout(self.global.timeout, D::start(options, status.clone())).await;
        let daemon = started.unwrap_or_else(|_| Err(anyhow!("it took too long")));
        Ok((daemon.with_context(|| format!("cannot start {name}"))?, status))
    }

    pub async fn admin(&self) -> anyhow::Result<Admin> {
        Admin::connect(&self.global).await
    }

    pub async fn change(&self, change: Change) -> anyhow::Result<ChangeReply> {
        let made = change::make(&self.global, change, false).await?;
        made.ensure_applied()?;
        Ok(made.0)
    }

    /// Resolves if the controller can't go on, or if an agent can't.
    pub async fn failed(&mut self) -> anyhow::Error {
        let controller = self.controller.iter_mut().map(|controller| controller.failed().boxed_local());
        select_all(controller.chain(self.agents.iter_mut().map(|agent| agent.failed().boxed_local()))).await.0
    }

    pub async fn stop(self) {
        join_all(self.agents.into_iter().map(Agent::stop)).await;
        if let Some(controller) = self.controller {
            controller.stop().await;
        }
    }
}

async fn ready(name: &str, status: &Status, timeout: Duration) -> anyhow::Result<()> {
    tokio::time::timeout(timeout, status.ready()).await.map_err(|_| anyhow!("{name} did not become ready"))
}
