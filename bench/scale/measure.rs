//! One run: builds the network, and takes each figure.

use std::{path::Path, time::Duration};

use anyhow::{Context, ensure};
use overlay_proto::{
    Action, Scope,
    wire::{AddGrant, LinkSettings, SetAgent, change_request::Change},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::{
    net::TcpListener,
    time::{Instant, sleep, timeout},
};

use crate::{
    controller::{Controller, POLL},
    fleet::{Fleet, Running},
    plan::Plan,
};

/// A stage that takes longer is stuck.
const STAGE: Duration = Duration::from_secs(120);
/// Changes of a cost between two hubs.
const COST_CHANGES: u32 = 5;

pub struct Figure {
    pub name: &'static str,
    pub target: &'static str,
    pub value: String,
}

#[derive(Default)]
pub struct Figures(pub Vec<Figure>);

impl Figures {
    fn note(&mut self, name: &'static str, target: &'static str, value: String) {
        eprintln!("  {name}: {value}");
        self.0.push(Figure { name, target, value });
    }
}

pub async fn run(plan: &Plan, program: &Path, folder: &Path, routes: usize) -> anyhow::Result<Figures> {
    let mut figures = Figures::default();
    // Every service's backend. It only holds the port: probes stop at the agent.
    let backend = TcpListener::bind("127.0.0.1:0").await?;
    let backend = backend.local_addr()?.to_string();
    let (controller, _) = stage("the start", Controller::start(program, folder, "127.0.0.1:0")).await?;

    let (fleet, took) = stage("enrolment", async {
        let fleet = Fleet::enrol(plan, &controller, folder, &backend).await?;
        roll_call(plan, &controller, "enrolled").await?;
        Ok(fleet)
    })
    .await?;
    figures.note("Everyone enrolled", "", seconds(took));
    // Each agent also claims its name and what is below it.
    let (patterns, expected) = (controller.status().await?.patterns, plan.scope_count() + 2 * plan.members.len());
    ensure!(patterns == expected as u64, "the controller has {patterns} patterns, not {expected}");
    let largest = |agents: &[Running]| agents.iter().map(|agent| agent.view.borrow().routes.len()).max().unwrap_or(0);
    figures.note("Routes in the largest leaf's table", "flat", largest(&fleet.0[plan.hubs..]).to_string());
    figures.note("Routes in the largest hub's table", "", largest(&fleet.0[..plan.hubs]).to_string());

    let ((usable, stored), _) = stage("new routes", new_routes(&controller, &fleet, routes)).await?;
    figures.note("New route usable everywhere, p50", "", percentile(&usable, 50));
    figures.note("New route usable everywhere, p99", "250 ms", percentile(&usable, 99));
    figures.note("New route on every disk, p99", "", percentile(&stored, 99));
    let (costs, _) = stage("new costs", new_costs(plan, &controller)).await?;
    figures.note("New cost between hubs on every disk, p50", "", percentile(&costs, 50));

    let peak = controller.peak_mib()?;
    let (controller, took) = stage("the restart", async {
        let controller = controller.crash().await?;
        roll_call(plan, &controller, "restarted").await?;
        Ok(controller)
    })
    .await?;
    figures.note("Everyone back after `kill -9`", "10 s", seconds(took));
    let samples = plan.members.iter().zip(&fleet.0).step_by(plan.hubs + 1);
    for (scope, owner) in samples.filter_map(|(member, agent)| Some((member.scopes.last()?, &agent.name))) {
        stage("the old routes", fleet.learn(&scope.parse()?, owner)).await?;
    }
    figures.note("Controller's peak resident memory", "500 MiB", format!("{} MiB", peak.max(controller.peak_mib()?)));
    Ok(figures)
}

async fn stage<T>(name: &str, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<(T, Duration)> {
    let began = Instant::now();
    let result = timeout(STAGE, work).await.with_context(|| format!("{name} took over {STAGE:?}"))?;
    Ok((result.with_context(|| format!("{name} failed"))?, began.elapsed()))
}

/// Returns once every agent is online, and has confirmed that a new grant is on its disk.
async fn roll_call(plan: &Plan, controller: &Controller, label: &str) -> anyhow::Result<()> {
    for attempt in 0.. {
        while controller.status().await?.agents_online < plan.members.len() as u64 {
            sleep(POLL).await;
        }
        let (address, actions) = (format!("(*)/{label}/{attempt}"), vec![Action::Connect.into()]);
        let grant = AddGrant { from: "*".into(), address, actions, ..AddGrant::default() };
        if controller.change(Change::AddGrant(grant)).await?.offline.is_empty() {
            break;
        }
    }
    Ok(())
}

/// Gives random agents patterns that nothing covers, one at a time. For each, the time until every table in force
/// has a way there, and until the controller says that it is on disk.
async fn new_routes(
    controller: &Controller,
    fleet: &Fleet,
    count: usize,
) -> anyhow::Result<(Vec<Duration>, Vec<Duration>)> {
    let (mut usable, mut stored, mut random) = (Vec::new(), Vec::new(), StdRng::seed_from_u64(1));
    for number in 0..count {
        let [owner, client] = [(); 2].map(|()| &fleet.0[random.random_range(0..fleet.0.len())].name);
        let scope: Scope = format!("new{number}.customer.test").parse()?;
        let own = SetAgent { name: owner.to_string(), own: vec![scope.to_string()], ..SetAgent::default() };
        let began = Instant::now();
        let learn = async {
            fleet.learn(&scope, owner).await?;
            usable.push(began.elapsed());
            Ok(())
        };
        let store = async {
            let offline = controller.change(Change::SetAgent(own)).await?.offline;
            stored.push(began.elapsed());
            ensure!(offline.is_empty(), "{} agents went offline", offline.len());
            Ok(())
        };
        tokio::try_join!(learn, store)?;
        let answer = controller.trace(client.as_str(), format!("({scope})/enrolled/0")).await?;
        let reached = answer.trail.last().is_some_and(|hop| hop.agent == owner.as_str());
        ensure!(reached, "a probe from {client} did not reach {owner}: {answer:?}");
    }
    Ok((usable, stored))
}

/// Each changes paths all over the network.
async fn new_costs(plan: &Plan, controller: &Controller) -> anyhow::Result<Vec<Duration>> {
    let mut times = Vec::new();
    for cost in (2..).take(COST_CHANGES as usize) {
        let (from, to) = (plan.members[1].name.clone(), plan.members[0].name.clone());
        let began = Instant::now();
        controller.change(Change::SetLink(LinkSettings { from, to, cost: Some(cost), ..Default::default() })).await?;
        times.push(began.elapsed());
    }
    Ok(times)
}

/// By nearest rank.
fn percentile(times: &[Duration], percent: usize) -> String {
    let mut times = times.to_vec();
    times.sort();
    format!("{:.0} ms", times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e3)
}

fn seconds(time: Duration) -> String {
    format!("{:.1} s", time.as_secs_f64())
}
