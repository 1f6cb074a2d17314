//! The scale benchmark: many real agents in this process, against a real controller process. See `docs/scale.md`.

mod controller;
mod fleet;
mod measure;
mod plan;

use std::path::PathBuf;

use clap::Parser;
use overlay_daemon::Signals;

use self::{
    measure::Figures,
    plan::{Plan, Topology},
};

/// Measures enrolment, new routes, a controller's restart, its memory and the agents' tables
#[derive(Parser)]
#[command(name = "cargo bench --bench scale --")]
struct Options {
    /// The sizes of network to run
    #[arg(long, value_delimiter = ',', default_value = "100,1000", value_parser = clap::value_parser!(u16).range(9..=4000))]
    agents: Vec<u16>,
    /// The shapes of network to run
    #[arg(long, value_delimiter = ',', default_value = "tree,mesh")]
    topology: Vec<Topology>,
    /// The scopes that each agent announces. A tenth of them are unrelated to its name
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(..=5000))]
    scopes: u16,
    /// The new routes to time
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u16).range(1..=900))]
    routes: u16,
    /// The controller to run
    #[arg(long, value_name = "FILE", default_value = env!("CARGO_BIN_EXE_overlay-controller"))]
    controller: PathBuf,
    /// Cargo passes this to every benchmark.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    rlimit::increase_nofile_limit(u64::MAX)?;
    let mut columns = Vec::new();
    for topology in &options.topology {
        for agents in &options.agents {
            let plan = Plan::new(*topology, (*agents).into(), options.scopes.into());
            let title = format!("{topology:?}, {agents}");
            eprintln!("{title}: {} hubs, {} links, {} scopes", plan.hubs, plan.link_count(), plan.scope_count());
            // Not the system's temporary folder, which may be in memory, where a sync costs nothing.
            let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
            // Dropping the runtime ends every agent, before the folder goes.
            let figures = tokio::runtime::Runtime::new()?.block_on(async {
                let mut signals = Signals::listen()?;
                tokio::select! {
                    figures = measure::run(&plan, &options.controller, folder.path(), options.routes.into()) => figures,
                    () = signals.stop_requested() => anyhow::bail!("interrupted"),
                }
            })?;
            columns.push((title, figures));
        }
    }
    print(&columns);
    Ok(())
}

/// As a Markdown table.
fn print(columns: &[(String, Figures)]) {
    let row = |cells: Vec<&str>| println!("| {} |", cells.join(" | "));
    row(["Shape, agents", "Target"].into_iter().chain(columns.iter().map(|(title, _)| title.as_str())).collect());
    println!("|---|---|{}", "--:|".repeat(columns.len()));
    for (place, figure) in columns.iter().take(1).flat_map(|(_, figures)| figures.0.iter().enumerate()) {
        let values = columns.iter().map(|(_, figures)| figures.0[place].value.as_str());
        row([figure.name, figure.target].into_iter().chain(values).collect());
    }
}
