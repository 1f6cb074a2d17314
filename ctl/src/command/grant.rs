//! `overlayctl grant`.

use anyhow::{Context, ensure};
use clap::{Args, ValueEnum};
use overlay_proto::{
    Filter, Pattern,
    wire::{self, AddGrant, Grant, RemoveGrant, change_request::Change},
};
use serde_json::{Value, json};

use crate::{
    Global,
    admin::Admin,
    change::{self, Made},
    duration::Lifetime,
    output::{self, Listed, label},
};

/// Say who may reach what. Anything else is denied
#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  overlayctl grant add desk.vendor.example '(robot.plant.example)/api/#' --allow connect
  overlayctl grant list")]
pub enum Command {
    /// Allow actions on addresses, and print the grant's id
    #[command(after_help = "Examples:
  overlayctl grant add desk.vendor.example '(robot.plant.example)/api/#' --allow connect
  overlayctl grant add '*.vendor.example' '(*.plant.example)/ssh' --allow connect --expires 4h

A forwarded port acts in its agent's name, and a client in its token's.")]
    Add {
        #[command(flatten)]
        terms: Terms,
        /// What they may do
        #[arg(long, value_name = "ACTIONS", required = true, value_delimiter = ',', ignore_case = true)]
        allow: Vec<Action>,
    },
    /// Forbid actions on addresses, whatever else allows them, and print the grant's id
    #[command(after_help = "Examples:
  overlayctl grant deny '*.vendor.example' '(robot.plant.example)/api/admin/#'
  overlayctl grant deny '*' '(plant.example)/setpoints/#' --actions send --expires 1d")]
    Deny {
        #[command(flatten)]
        terms: Terms,
        /// What they may not do
        #[arg(long, visible_alias = "allow", value_delimiter = ',', ignore_case = true)]
        #[arg(default_value = "connect,send,receive")]
        actions: Vec<Action>,
    },
    /// Remove one grant by its id, or every allow and deny with this FROM and ADDRESS
    #[command(after_help = "Examples:
  overlayctl grant remove g7
  overlayctl grant remove desk.vendor.example '(robot.plant.example)/api/#'")]
    Remove {
        /// A grant's id, or the FROM of the grants to remove
        #[arg(value_name = "ID|FROM")]
        id_or_from: String,
        /// The ADDRESS of the grants to remove
        address: Option<Filter>,
    },
    /// List grants
    #[command(after_help = "Examples:
  overlayctl grant list
  overlayctl grant list --json")]
    List,
}

#[derive(Args)]
pub struct Terms {
    /// Who: a name, '*.suffix' or '*'. A name does not cover those below it
    from: Pattern,
    /// Where: '(pattern)/path', with + for one segment and # for any number
    address: Filter,
    /// How long the grant lasts
    #[arg(long, value_name = "DURATION", default_value = "never")]
    expires: Lifetime,
}

#[derive(Clone, Copy, ValueEnum)]
#[repr(i32)]
pub enum Action {
    Connect = wire::Action::Connect as i32,
    Send = wire::Action::Send as i32,
    Receive = wire::Action::Receive as i32,
}

impl Terms {
    fn grant(self, actions: &[Action], deny: bool) -> Change {
        Change::AddGrant(AddGrant {
            from: self.from.to_string(),
            address: self.address.to_string(),
            actions: actions.iter().map(|action| *action as i32).collect(),
            deny,
            lifetime_ms: self.expires.millis,
        })
    }
}

impl Command {
    pub async fn execute(self, global: &Global) -> anyhow::Result<Option<Made>> {
        let change = match self {
            Self::Add { terms, allow } => terms.grant(&allow, false),
            Self::Deny { terms, actions } => terms.grant(&actions, true),
            Self::Remove { id_or_from, address } => Change::RemoveGrant(removal(id_or_from.trim(), address)?),
            Self::List => {
                return output::list(&Admin::connect(global).await?.grants().await?, global.json).map(|()| None);
            }
        };
        change::make(global, change, false).await.map(Some)
    }
}

fn removal(id_or_from: &str, address: Option<Filter>) -> anyhow::Result<RemoveGrant> {
    let Some(address) = address else {
        let is_id = !id_or_from.is_empty() && !id_or_from.contains(['.', '*', '(']);
        ensure!(is_id, "{id_or_from:?} is not a grant's id: give an id from `grant list`, or both FROM and ADDRESS");
        return Ok(RemoveGrant { id: id_or_from.to_ascii_lowercase(), ..Default::default() });
    };
    let from: Pattern = id_or_from.parse().context("bad FROM")?;
    Ok(RemoveGrant { id: String::new(), from: from.to_string(), address: address.to_string() })
}

fn actions(grant: &Grant) -> Vec<String> {
    grant.actions().map(|action| label(action.as_str_name())).collect()
}

impl Listed for Grant {
    const PLURAL: &str = "grants";
    const COLUMNS: &[&str] = &["ID", "FROM", "ADDRESS", "EFFECT", "ACTIONS", "EXPIRES"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.id.clone(),
            self.from.clone(),
            self.address.clone(),
            if self.deny { "deny" } else { "allow" }.into(),
            actions(self).join(","),
            output::expiry(self.expires_at),
        ]
    }

    fn json(&self) -> Value {
        json!({
            "id": self.id,
            "from": self.from,
            "address": self.address,
            "actions": actions(self),
            "deny": self.deny,
            "expires_at": output::time(self.expires_at),
        })
    }
}
