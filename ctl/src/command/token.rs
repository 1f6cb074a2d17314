//! `overlayctl token`.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use overlay_proto::{
    Pattern, Scope,
    wire::{ChangeReply, CreateToken, RevokeToken, TokenInfo, change_request::Change},
};
use overlay_transport::Profile;
use serde_json::{Value, json};

use crate::{
    Global,
    admin::Admin,
    change::{self, text_or_empty},
    duration::Lifetime,
    output::{self, Listed, present, time},
};

/// Create, list and revoke clients' credentials
#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  overlayctl token create desk.vendor.example
  overlayctl token list")]
pub enum Command {
    /// Print a new token. It is shown only this once
    #[command(after_help = "Examples:
  overlayctl token create desk.vendor.example > desk.token
  overlayctl token create laptop.vendor.example --expires 8h --at '*.vendor.example' --profile-out laptop.toml

A token says who a client is. Grants say what that name may reach.")]
    Create {
        /// The name that the client acts in
        name: Scope,
        /// How long the token lasts, or `never`
        #[arg(long, value_name = "DURATION", default_value = "30d")]
        expires: Lifetime,
        /// The agents where it works [default: the owner of NAME]
        #[arg(long, value_name = "PATTERN")]
        at: Option<Pattern>,
        /// Also write a profile with the token and its onramps, for `overlayctl connect`
        #[arg(long, value_name = "FILE")]
        profile_out: Option<PathBuf>,
    },
    /// List tokens, without their secrets
    #[command(after_help = "Examples:
  overlayctl token list
  overlayctl token list --json")]
    List,
    /// Revoke a token, or all of a name's tokens, and close their flows
    #[command(after_help = "Examples:
  overlayctl token revoke t7
  overlayctl token revoke desk.vendor.example")]
    Revoke {
        /// An id from `token list`, or a name
        #[arg(value_name = "ID|NAME")]
        id_or_name: String,
    },
}

impl Command {
    pub async fn run(self, global: &Global) -> anyhow::Result<()> {
        match self {
            Self::Create { name, expires, at, profile_out } => {
                let create = CreateToken { name: name.to_string(), lifetime_ms: expires.millis, at: text_or_empty(at) };
                profile_out.as_deref().map(check_destination).transpose()?;
                let made = change::make(global, Change::CreateToken(create), false).await?;
                let written = profile_out.map_or(Ok(()), |path| write_profile(&path, &made.0));
                written.and(made.report(global))
            }
            Self::List => output::list(&Admin::connect(global).await?.tokens().await?, global.json),
            Self::Revoke { id_or_name } => {
                // The parser's own message would quote a secret that is given by mistake.
                ensure!(!id_or_name.trim().starts_with("ovt_"), "give the token's id or name, not the token itself");
                let id_or_name = id_or_name.parse::<Scope>().context("not a token's id or name")?.to_string();
                change::make(global, Change::RevokeToken(RevokeToken { id_or_name }), false).await?.report(global)
            }
        }
    }
}

/// Catches the usual slips before a token exists.
fn check_destination(path: &Path) -> anyhow::Result<()> {
    let folder = std::path::absolute(path)?.parent().is_some_and(Path::is_dir);
    ensure!(folder && !path.is_dir(), "cannot write {}: it must be a file in a folder that exists", path.display());
    let operators = path.is_file() && Profile::load(path).is_ok_and(|profile| profile.identity().is_ok());
    ensure!(!operators, "{} is an operator's profile, and would be lost: choose another file", path.display());
    Ok(())
}

fn write_profile(path: &Path, reply: &ChangeReply) -> anyhow::Result<()> {
    let onramps = reply.onramps.iter().map(|onramp| onramp.parse()).collect::<Result<Vec<_>, _>>()?;
    if onramps.is_empty() {
        output::note("note: no agent where this token works has --listen, so `connect` will need --onramp");
    }
    overlay_daemon::write_private(path, Profile::client(onramps, reply.secret.clone()).to_toml().as_bytes())
}

impl Listed for TokenInfo {
    const PLURAL: &str = "tokens";
    const COLUMNS: &[&str] = &["ID", "NAME", "AT", "CREATED", "EXPIRES"];

    fn cells(&self) -> Vec<String> {
        let created = time(self.created_at).unwrap_or_default();
        vec![self.id.clone(), self.name.clone(), self.at.clone(), created, output::expiry(self.expires_at)]
    }

    fn json(&self) -> Value {
        json!({
            "id": self.id,
            "name": self.name,
            "at": present(&self.at),
            "created_at": time(self.created_at),
            "expires_at": time(self.expires_at),
        })
    }
}
