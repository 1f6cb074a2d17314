//! The agents, each with its own folder, keys and sockets, and what their tables say.

use std::{collections::HashMap, ffi::OsString, path::Path, sync::Arc};

use anyhow::Context;
use clap::Parser;
use futures_util::future::{select_all, try_join_all};
use overlay_agent::{Agent, Options};
use overlay_daemon::{Daemon, Status};
use overlay_proto::{
    Scope, Selection, Timestamp, View,
    wire::{Invite, LinkSettings, change_request::Change},
};
use tokio::sync::watch;

use crate::{
    controller::Controller,
    plan::{Member, Plan},
};

const INVITATION_MS: u64 = 3_600_000;

pub struct Running {
    pub name: Scope,
    pub view: watch::Receiver<Arc<View>>,
    _agent: Agent,
}

/// In the order of the plan.
pub struct Fleet(pub Vec<Running>);

impl Fleet {
    /// Enrols the hubs, each once its parent is ready, and then every leaf at the same moment.
    pub async fn enrol(plan: &Plan, controller: &Controller, folder: &Path, backend: &str) -> anyhow::Result<Self> {
        let mut fleet = Vec::new();
        while fleet.len() < plan.members.len() {
            let done = fleet.len();
            let rest = &plan.members[done..if done < plan.hubs { plan.hubs } else { plan.members.len() }];
            let wave = &rest[..rest.iter().take_while(|member| member.parent.is_none_or(|at| at < done)).count()];
            let invitations = try_join_all(wave.iter().map(|member| invite(plan, controller, member))).await?;
            try_join_all(wave.iter().flat_map(|member| links(plan, member)).map(|link| controller.change(link)))
                .await?;
            let started = wave.iter().zip(invitations).map(async |(member, invitation)| {
                let options = options(member, folder, &invitation, done < plan.hubs, backend)?;
                let agent = tokio::spawn(start(options)).await?.with_context(|| member.name.clone())?;
                anyhow::Ok(Running { name: member.name.parse()?, view: agent.view(), _agent: agent })
            });
            fleet.extend(try_join_all(started).await?);
        }
        Ok(Self(fleet))
    }

    /// Waits until the tables in force lead `scope` to `owner`, hop by hop from every agent.
    pub async fn learn(&self, scope: &Scope, owner: &Scope) -> anyhow::Result<()> {
        let mut views: HashMap<_, _> = self.0.iter().map(|agent| (agent.name.as_str(), agent.view.clone())).collect();
        for start in &self.0 {
            loop {
                let (mut path, mut arrived) = (vec![start.name.clone()], false);
                while let Some(at) = path.last().filter(|_| !arrived) {
                    let view = views.get_mut(at.as_str()).context("a table leads to an unknown agent")?;
                    match next_hop(&view.borrow_and_update(), at, scope).map(|next| next.parse()).transpose()? {
                        Some(next) if next == *at && next == *owner => arrived = true,
                        Some(next) if !path.contains(&next) => path.push(next),
                        _ => break,
                    }
                }
                if arrived {
                    break;
                }
                // Each copy remembers which view the walk saw.
                let changes = path.iter().map(|name| views[name.as_str()].clone());
                select_all(changes.map(|mut view| Box::pin(async move { view.changed().await }))).await.0?;
            }
        }
        Ok(())
    }
}

/// The agent's own name if the scope is local.
fn next_hop(view: &View, me: &Scope, scope: &Scope) -> Option<String> {
    let now = Timestamp::now();
    match view.select(me, view.route_to(scope, now)?, now) {
        Selection::Local => Some(me.to_string()),
        Selection::Onward(choices) => choices.first().map(|choice| choice.neighbour.to_owned()),
    }
}

async fn invite(plan: &Plan, controller: &Controller, member: &Member) -> anyhow::Result<String> {
    let invite = Invite {
        name: member.name.clone(),
        via: member.parent.map(|parent| plan.members[parent].name.clone()).unwrap_or_default(),
        owns: member.owns.clone(),
        lifetime_ms: INVITATION_MS,
        ..Invite::default()
    };
    Ok(controller.change(Change::Invite(invite)).await?.secret)
}

fn links(plan: &Plan, member: &Member) -> impl Iterator<Item = Change> {
    member.links.iter().map(|to| {
        let (from, to) = (member.name.clone(), plan.members[*to].name.clone());
        Change::AddLink(LinkSettings { from, to, ..LinkSettings::default() })
    })
}

fn options(member: &Member, folder: &Path, invitation: &str, listens: bool, backend: &str) -> anyhow::Result<Options> {
    let mut flags: Vec<OsString> = vec!["agent".into(), "--data".into(), folder.join(&member.name).into()];
    flags.push(format!("--join={invitation}").into());
    flags.extend(listens.then(|| "--listen=127.0.0.1:0".into()));
    flags.extend(member.scopes.iter().map(|scope| format!("--expose=({scope})/api=tcp://{backend}").into()));
    Ok(Options::try_parse_from(flags)?)
}

async fn start(options: Options) -> anyhow::Result<Agent> {
    let status = Status::default();
    let agent = Agent::start(options, status.clone()).await?;
    status.ready().await;
    Ok(agent)
}
