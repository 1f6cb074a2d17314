//! Making one change to the network, and telling the operator which agents have it.

use anyhow::ensure;
use clap::Args;
use overlay_proto::wire::{ChangeReply, change_request::Change};
use serde_json::json;

use crate::{Global, admin::Admin, output};

/// Keeps a message about a thousand agents readable. `--json` has them all.
const MAX_NAMES: usize = 20;

#[derive(Args)]
pub struct Force {
    /// Go ahead even if an agent loses its last way to a controller
    #[arg(long)]
    pub force: bool,
}

/// A change that the controller has stored.
pub struct Made(pub ChangeReply);

pub async fn make(global: &Global, change: Change, force: bool) -> anyhow::Result<Made> {
    Admin::connect(global).await?.change(change, force).await.map(Made)
}

impl Made {
    /// Prints the secret, or else the ids. It fails after that if agents are late, since a secret is shown only once.
    pub fn report(&self, global: &Global) -> anyhow::Result<()> {
        let ChangeReply { late, offline, ids, secret, .. } = &self.0;
        if global.json {
            output::json(&json!({"ids": ids, "secret": output::present(secret), "late": late, "offline": offline}))?;
        } else if secret.is_empty() {
            ids.iter().try_for_each(|id| output::print(output::printable(id)))?;
        } else {
            output::print(output::printable(secret))?;
        }
        if !offline.is_empty() {
            output::note(format_args!("note: offline agents get the change when they return: {}", names(offline)));
        }
        self.ensure_applied()
    }

    pub fn ensure_applied(&self) -> anyhow::Result<()> {
        let late = &self.0.late;
        ensure!(late.is_empty(), "the change is stored, but these agents have not applied it yet: {}", names(late));
        Ok(())
    }
}

fn names(agents: &[String]) -> String {
    match agents.split_at_checked(MAX_NAMES) {
        Some((named, rest)) if !rest.is_empty() => format!("{} and {} more", named.join(", "), rest.len()),
        _ => agents.join(", "),
    }
}

/// An optional argument, as messages carry it.
pub fn text_or_empty(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub fn texts(values: &[impl ToString]) -> Vec<String> {
    values.iter().map(ToString::to_string).collect()
}
