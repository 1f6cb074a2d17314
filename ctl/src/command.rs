//! The operator's commands, each of which calls a controller.

mod agent;
mod grant;
mod invite;
mod link;
mod route;
mod status;
mod token;
mod trace;

use crate::Global;

#[derive(clap::Subcommand)]
pub enum Command {
    Invite(invite::Invite),
    #[command(subcommand)]
    Agent(agent::Command),
    #[command(subcommand)]
    Link(link::Command),
    #[command(subcommand)]
    Route(route::Command),
    #[command(subcommand)]
    Grant(grant::Command),
    #[command(subcommand)]
    Token(token::Command),
    Trace(trace::Trace),
    Status(status::Status),
}

impl Command {
    pub async fn run(self, global: &Global) -> anyhow::Result<()> {
        match self {
            Self::Invite(command) => command.run(global).await,
            Self::Agent(command) => command.run(global).await,
            Self::Link(command) => command.run(global).await,
            Self::Route(command) => command.run(global).await,
            Self::Grant(command) => command.run(global).await,
            Self::Token(command) => command.run(global).await,
            Self::Trace(command) => command.run(global).await,
            Self::Status(command) => command.run(global).await,
        }
    }
}
