//! `overlayctl cluster`.

use std::path::PathBuf;

use anyhow::{bail, ensure};
use overlay_control_plane::Passphrase;
use overlay_proto::{
    Endpoint,
    wire::{InviteController, MemberInfo, MemberRole, change_request::Change},
};
use serde_json::{Value, json};

use crate::{
    Global,
    admin::Admin,
    change::{self, Made},
    duration::Lifetime,
    output::{self, Listed},
};

/// Add, list and remove controllers, and back up the network
#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  overlayctl cluster invite
  overlayctl cluster status")]
pub enum Command {
    /// Print a one-use invitation for a new controller
    #[command(after_help = "Examples:
  overlayctl cluster invite --expires 10m > second.invitation

Give it to overlay-controller as --join or --join-file. Whoever uses it gets the CA's key.")]
    Invite {
        /// How long the invitation can be used
        #[arg(long, value_name = "DURATION", default_value = "1h")]
        expires: Lifetime,
    },
    /// List the members and their roles. Any member answers, also with no quorum
    #[command(after_help = "Examples:
  overlayctl cluster status --json")]
    Status,
    /// Take a controller out of the cluster for good
    #[command(after_help = "Examples:
  overlayctl cluster remove ctl3.example:7400")]
    Remove {
        /// Its address or id, as `cluster status` shows them
        member: String,
    },
    /// Write the whole network, with its CA's key, to an encrypted file
    #[command(after_help = "Examples:
  overlayctl cluster backup overlay.backup --passphrase-file passphrase.txt

Give the file to overlay-controller as --restore.")]
    Backup {
        /// The file to write or replace
        file: PathBuf,
        #[command(flatten)]
        passphrase: Passphrase,
    },
}

impl Command {
    pub async fn execute(self, global: &Global) -> anyhow::Result<Option<Made>> {
        match self {
            Self::Invite { expires } => {
                let invite = Change::InviteController(InviteController { lifetime_ms: expires.millis });
                return change::make(global, invite, false).await.map(Some);
            }
            Self::Status => status(&Admin::any_members(global).await?, global.json)?,
            Self::Remove { member } => {
                let mut admin = Admin::connect(global).await?;
                let id = find(&admin.members().await?, member.trim())?;
                admin.remove_member(id).await?;
                return Ok(Some(Made(overlay_proto::wire::ChangeReply { ids: vec![text(id)], ..Default::default() })));
            }
            Self::Backup { file, passphrase } => {
                ensure!(file.as_os_str() != "-", "a backup goes to a file: give its name");
                let cipher = passphrase.read()?;
                let backup = cipher.encrypt(&Admin::connect(global).await?.backup().await?)?;
                overlay_daemon::write_private(&file, &backup)?;
                if global.json {
                    output::json(&json!({"file": file.to_string_lossy(), "bytes": backup.len()}))?;
                }
            }
        }
        Ok(None)
    }
}

fn text(id: u64) -> String {
    format!("{id:016x}")
}

fn find(members: &[MemberInfo], wanted: &str) -> anyhow::Result<u64> {
    let address = wanted.parse::<Endpoint>().map(|address| address.to_string()).unwrap_or_default();
    let is_wanted =
        |member: &&MemberInfo| text(member.id).eq_ignore_ascii_case(wanted) || member.endpoints.contains(&address);
    match members.iter().filter(is_wanted).collect::<Vec<_>>()[..] {
        [member] => Ok(member.id),
        [] => bail!("no member has the address or id {wanted}: see `overlayctl cluster status`"),
        _ => bail!("several members have the address {wanted}: give the id from `overlayctl cluster status`"),
    }
}

fn status(members: &[MemberInfo], as_json: bool) -> anyhow::Result<()> {
    let leader = members.iter().find(|member| member.role() == MemberRole::Leader);
    if as_json {
        let members: Vec<_> = members.iter().map(Listed::json).collect();
        return output::json(
            &json!({"leader": leader.and_then(|leader| leader.endpoints.first()), "members": members}),
        );
    }
    output::list(members, false)?;
    if leader.is_none() {
        output::note("note: there is no leader, so nothing can be changed until a majority of the members is back");
    }
    Ok(())
}

impl Listed for MemberInfo {
    const PLURAL: &str = "members";
    const COLUMNS: &[&str] = &["ID", "ADDRESS", "ROLE", "APPLIED", "RELEASE"];

    fn cells(&self) -> Vec<String> {
        let (role, applied) = (output::label(self.role().as_str_name()), change::text_or_empty(self.applied));
        vec![text(self.id), self.endpoints.join(", "), role, applied, self.release.clone()]
    }

    fn json(&self) -> Value {
        json!({
            "id": text(self.id),
            "address": self.endpoints.first(),
            "endpoints": self.endpoints,
            "role": output::label(self.role().as_str_name()),
            "voter": self.voter,
            "applied": self.applied,
            "release": output::present(&self.release),
        })
    }
}
