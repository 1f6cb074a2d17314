//! `overlayctl link`.

use std::time::Duration;

use clap::Args;
use overlay_proto::{
    Endpoint, EndpointError, Scope,
    wire::{LinkEnds, LinkInfo, LinkSettings, change_request::Change},
};
use serde_json::{Value, json};

use crate::{
    Global,
    admin::Admin,
    change::{self, Force, Made},
    duration,
    output::{self, Listed, label, present},
};

/// Declare which agents are neighbours, and at what cost
#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  overlayctl link add plant.example backup.example --cost 10
  overlayctl link list")]
pub enum Command {
    /// Declare a link. It connects on its first flow, and closes when idle
    #[command(after_help = "Examples:
  overlayctl link add plant.example backup.example --cost 10 --idle 5m
  overlayctl link add plant.example cloud.example --endpoint srv:cloud.example
  overlayctl link add ship.example cloud.example --one-way --endpoint gateway.example:7401")]
    Add {
        #[command(flatten)]
        ends: Ends,
        #[command(flatten)]
        settings: Settings,
    },
    /// Change a link. What you leave out stays as it is
    #[command(mut_group("Settings", |group| group.required(true)), after_help = "Examples:
  overlayctl link set plant.example cloud.example --cost 20
  overlayctl link set ship.example cloud.example --one-way=false --endpoint ''")]
    Set {
        #[command(flatten)]
        ends: Ends,
        #[command(flatten)]
        settings: Settings,
        #[command(flatten)]
        force: Force,
    },
    /// Remove a link
    #[command(after_help = "Examples:
  overlayctl link remove plant.example backup.example")]
    Remove {
        #[command(flatten)]
        ends: Ends,
        #[command(flatten)]
        force: Force,
    },
    /// List links, with their state: idle, up, suspect or down
    #[command(after_help = "Examples:
  overlayctl link list
  overlayctl link list --on plant.example --json")]
    List {
        /// Only this agent's links
        #[arg(long, value_name = "AGENT")]
        on: Option<Scope>,
    },
}

#[derive(Args)]
pub struct Ends {
    /// The agent that dials
    from: Scope,
    /// The agent that is dialled
    to: Scope,
}

#[derive(Args)]
pub struct Settings {
    /// The cost from FROM to TO [new link: 1]
    #[arg(long, value_name = "N")]
    cost: Option<u32>,
    /// The cost from TO to FROM [until set: the same as --cost]
    #[arg(long, value_name = "N")]
    reverse_cost: Option<u32>,
    /// Close the connection after this long with no flows [new link: 60s]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    idle: Option<Duration>,
    /// Let flows open only from FROM
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    one_way: Option<bool>,
    /// Add the measured round trip, in milliseconds, to both costs. The link then stays connected
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    follow_latency: Option<bool>,
    /// Where FROM dials TO, or '' for where TO advertises [new link: '']
    #[arg(long, value_name = "HOST:PORT|srv:SCOPE", value_parser = endpoint_or_empty)]
    endpoint: Option<String>,
}

fn endpoint_or_empty(text: &str) -> Result<String, EndpointError> {
    if text.is_empty() { Ok(String::new()) } else { Ok(text.parse::<Endpoint>()?.to_string()) }
}

impl Settings {
    fn between(self, ends: Ends) -> LinkSettings {
        LinkSettings {
            from: ends.from.to_string(),
            to: ends.to.to_string(),
            cost: self.cost,
            reverse_cost: self.reverse_cost,
            idle_ms: self.idle.map(duration::millis),
            one_way: self.one_way,
            follow_latency: self.follow_latency,
            endpoint: self.endpoint,
        }
    }
}

impl Command {
    pub async fn execute(self, global: &Global) -> anyhow::Result<Option<Made>> {
        let (change, force) = match self {
            Self::Add { ends, settings } => (Change::AddLink(settings.between(ends)), false),
            Self::Set { ends, settings, force } => (Change::SetLink(settings.between(ends)), force.force),
            Self::Remove { ends: Ends { from, to }, force } => {
                (Change::RemoveLink(LinkEnds { from: from.to_string(), to: to.to_string() }), force.force)
            }
            Self::List { on } => {
                return output::list(&Admin::connect(global).await?.links(on.as_ref()).await?, global.json)
                    .map(|()| None);
            }
        };
        change::make(global, change, force).await.map(Some)
    }
}

impl Listed for LinkInfo {
    const PLURAL: &str = "links";
    const COLUMNS: &[&str] = &["FROM", "TO", "COST", "REVERSE", "STATE", "RTT", "IDLE", "ENDPOINT", "DETAIL"];

    fn cells(&self) -> Vec<String> {
        let cost = |cost: u32| self.latency_ms.map_or(cost.to_string(), |latency| format!("{cost}+{latency}"));
        let resolved: Vec<_> = self.resolved.iter().map(|target| target.endpoint.as_str()).collect();
        let resolved = if resolved.is_empty() { String::new() } else { format!(" ({})", resolved.join(", ")) };
        let dns_error = present(&self.dns_error).map(|why| format!("at the controller, {why}"));
        let details: Vec<_> = present(&self.detail).into_iter().chain(dns_error.as_deref()).collect();
        vec![
            self.from.clone(),
            self.to.clone(),
            cost(self.cost),
            if self.one_way { "one-way".into() } else { cost(self.reverse_cost) },
            label(self.state().as_str_name()),
            if self.rtt_us == 0 { String::new() } else { output::rtt(self.rtt_us.into()) },
            humantime::format_duration(Duration::from_millis(self.idle_ms)).to_string(),
            self.endpoints.join(", ") + &resolved,
            details.join("; "),
        ]
    }

    fn json(&self) -> Value {
        json!({
            "from": self.from,
            "to": self.to,
            "cost": self.cost,
            "reverse_cost": self.reverse_cost,
            "state": label(self.state().as_str_name()),
            "idle_ms": self.idle_ms,
            "one_way": self.one_way,
            "latency_cost": self.latency_ms,
            "endpoints": self.endpoints,
            "resolved": self.resolved.iter().map(|target| &*target.endpoint).collect::<Value>(),
            "dns_error": present(&self.dns_error),
            "rtt_ms": (self.rtt_us != 0).then(|| output::rtt_ms(self.rtt_us.into())),
            "detail": present(&self.detail),
        })
    }
}
