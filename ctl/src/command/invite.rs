//! `overlayctl invite`.

use std::net::IpAddr;

use overlay_proto::{
    Endpoint, Pattern, Scope, ScopeError,
    wire::{self, change_request::Change},
};

use crate::{
    Global,
    change::{self, Force, Made, text_or_empty, texts},
    duration::Lifetime,
};

/// Print a one-use invitation for a new agent
#[derive(clap::Args)]
#[command(after_help = "Examples:
  overlayctl invite cloud.example
  overlayctl invite plant.example --via cloud.example --owns '*.robots.example' > plant.invitation
  overlayctl invite plant.example --via cloud.example --replace

Give the invitation to overlay-agent as --join or --join-file.")]
pub struct Invite {
    /// The agent's name. It owns that scope and all below it
    name: Scope,
    /// Enrol through this agent's --listen port, and declare the link to it at cost 1
    #[arg(long, value_name = "AGENT")]
    via: Option<Scope>,
    /// Where the new agent reaches the --via agent, if not where that one advertises
    #[arg(long, value_name = "HOST:PORT|srv:SCOPE", requires = "via")]
    endpoint: Option<Endpoint>,
    /// Another pattern for the agent to own (repeatable)
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    owns: Vec<Pattern>,
    /// Another host name or IP address for the certificate of its TLS onramps (repeatable)
    #[arg(long, value_name = "HOST", value_delimiter = ',', value_parser = host)]
    tls_name: Vec<String>,
    /// How long the invitation can be used
    #[arg(long, value_name = "DURATION", default_value = "1h")]
    expires: Lifetime,
    /// Take the name from the agent that has it now
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    force: Force,
}

fn host(text: &str) -> Result<String, ScopeError> {
    match text.parse::<IpAddr>() {
        Ok(address) => Ok(address.to_string()),
        Err(_) => Ok(text.parse::<Pattern>()?.to_string()),
    }
}

impl Invite {
    pub async fn execute(self, global: &Global) -> anyhow::Result<Option<Made>> {
        let invite = wire::Invite {
            name: self.name.to_string(),
            via: text_or_empty(self.via),
            owns: texts(&self.owns),
            lifetime_ms: self.expires.millis,
            replace: self.replace,
            tls_names: self.tls_name,
            endpoint: text_or_empty(self.endpoint),
        };
        change::make(global, Change::Invite(invite), self.force.force).await.map(Some)
    }
}
