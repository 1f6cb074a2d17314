//! `overlayctl status`.

use serde_json::{Value, json};

use crate::{Global, admin::Admin, output};

/// Sum up the network: its controllers, agents, links and policy
#[derive(clap::Args)]
#[command(after_help = "Examples:
  overlayctl status
  overlayctl status --json --timeout 30s")]
pub struct Status;

impl Status {
    pub async fn run(self, global: &Global) -> anyhow::Result<()> {
        let status = Admin::connect(global).await?.status().await?;
        let agents = [
            ("online", status.agents_online),
            ("offline", status.agents_offline),
            ("invited", status.agents_invited),
            ("revoked", status.agents_revoked),
        ];
        let links = [
            ("up", status.links_up),
            ("idle", status.links_idle),
            ("suspect", status.links_suspect),
            ("down", status.links_down),
        ];
        if global.json {
            return output::json(&json!({
                "network": status.network,
                "release": status.release,
                "controllers": status.controllers,
                "agents": Value::from_iter(agents),
                "links": Value::from_iter(links),
                "patterns": status.patterns,
                "static_routes": status.static_routes,
                "grants": status.grants,
                "tokens": status.tokens,
            }));
        }
        let counts = |states: [(&str, u64); 4]| states.map(|(state, count)| format!("{count} {state}")).join(", ");
        output::fields([
            ("Network", status.network),
            ("Release", status.release),
            ("Controllers", status.controllers.join(", ")),
            ("Agents", counts(agents)),
            ("Links", counts(links)),
            ("Patterns", status.patterns.to_string()),
            ("Static routes", status.static_routes.to_string()),
            ("Grants", status.grants.to_string()),
            ("Tokens", status.tokens.to_string()),
        ])
    }
}
