//! The agents, each with its own folder, keys and sockets, and what their tables say.

use std::{collections::HashMap, ffi::OsString, path::Path, sync::Arc};

use anyhow::{Context, ensure};
use clap::Parser;
use futures_util::future::try_join_all;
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

    /// Waits until every agent's table in force has a way for `scope`.
    pub async fn learn(&self, scope: &Scope) -> anyhow::Result<()> {
        for Running { name, view, .. } in &self.0 {
            view.clone().wait_for(|view| next_hop(view, name, scope).is_some()).await?;
        }
        Ok(())
    }

    /// Follows the tables hop by hop from every agent.
    pub fn check(&self, scope: &Scope, owner: &Scope) -> anyhow::Result<()> {
        let hop = |Running { name, view, .. }: &Running| next_hop(&view.borrow(), name, scope);
        let hops: HashMap<_, _> = self.0.iter().map(|agent| (agent.name.as_str(), hop(agent))).collect();
        for start in hops.keys() {
            let path = std::iter::successors(Some(*start), |at| hops[at].as_deref().filter(|next| next != at));
            let end = path.take(hops.len()).last().and_then(|end| hops[end].as_deref().filter(|next| *next == end));
            ensure!(end == Some(owner.as_str()), "from {start}, the tables lead {scope} to {end:?} and not to {owner}");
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
