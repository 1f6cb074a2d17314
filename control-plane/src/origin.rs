//! The ways that a store comes to be: founding a network, joining a cluster, restoring a backup, and recovering.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, anyhow, bail, ensure};
use overlay_proto::{
    Endpoint, Invitation, Key, Timestamp, WIRE_VERSION,
    wire::{Application, EnrolRequest, JoinRequest, joining_client::JoiningClient},
};
use overlay_transport::leader;

use crate::{
    authority::Authority,
    backup::Passphrase,
    folder::Folder,
    intent::{Change, Command, Hex, Intent, Root},
    raft::{Member, Peers, Remains, Seat, Store, envelope},
};

/// Read only when no flag says what to do, since a shell may hold it for an agent.
const JOIN_VARIABLE: &str = "OVERLAY_JOIN";
/// Between attempts to join a cluster that has no leader, or cannot be reached.
const JOIN_PAUSE: Duration = Duration::from_millis(500);
/// How long the other members get to show that the quorum is not lost.
const LAST_CALL: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, clap::Args)]
pub struct Origin {
    /// Found a network if the folder has none, and write DIR/admin.toml
    #[arg(long, group = "origin")]
    init: bool,
    /// Join a cluster if the folder is empty, with an invitation from `overlayctl cluster invite` [env: OVERLAY_JOIN]
    #[arg(long, value_name = "INVITATION", group = "origin")]
    join: Option<String>,
    /// Read the invitation from a file
    #[arg(long, value_name = "FILE", group = "origin")]
    join_file: Option<PathBuf>,
    /// Start an empty folder from a file that `overlayctl cluster backup` wrote
    #[arg(long, value_name = "FILE", group = "origin")]
    restore: Option<PathBuf>,
    #[command(flatten)]
    passphrase: Passphrase,
    /// After a lost quorum, make this member the only one. It acts once, until a start without it
    #[arg(long)]
    recover: bool,
}

impl Origin {
    /// Opens the folder's store, which it makes or replaces first if the flags say so.
    pub(crate) async fn open(&self, folder: &Folder, me: &Member) -> anyhow::Result<(Store, Seat)> {
        let is_new = !folder.has_store()?;
        if is_new {
            let (seat, intent) = self.begin(folder, me).await?;
            folder.install(&Seat { recover_given: self.recover, ..seat }, intent.map(|intent| (intent, me.clone())))?;
        }
        let path = folder.store();
        let context = || format!("cannot use the store in {}", path.display());
        let (mut seat, mut store) = (Seat::load(&path)?, Store::open(&path).await.with_context(context)?);
        ensure!(
            self.restore.is_none() || seat.restored,
            "{} holds a network already: --restore needs an empty folder",
            folder.path().display()
        );
        if self.restore.is_some() && !is_new {
            tracing::warn!("--restore is ignored, since the folder holds a network already");
        }
        let given_before = std::mem::replace(&mut seat.recover_given, self.recover);
        if self.recover && given_before {
            tracing::warn!("--recover is ignored, since the last start had it too: to recover, start once without it");
        } else if self.recover
            && let Some(intent) = salvage(&seat, me, store.remains().await.with_context(context)?).await?
        {
            drop(store);
            // A new key is a new id, so nothing that an old member sends can be taken for this cluster's.
            seat.key = Hex(Key::generate().pkcs8().to_vec());
            folder.install(&seat, Some((intent, me.clone())))?;
            tracing::warn!("recovered: this controller is now its cluster's only member");
            return Ok((Store::open(&path).await.with_context(context)?, seat));
        }
        if given_before != self.recover {
            seat.save(&path)?;
        }
        Ok((store, seat))
    }

    async fn begin(&self, folder: &Folder, me: &Member) -> anyhow::Result<(Seat, Option<Intent>)> {
        let (mut intent, mut old_members) = (Intent::default(), BTreeMap::new());
        if self.init {
            intent.apply(Command { now: Timestamp::now().0, change: Change::Found(Authority::generate()?) })?;
            tracing::info!(data = %folder.path().display(), "founding a network");
        } else if let Some(file) = &self.restore {
            (intent, old_members) =
                self.read_backup(file).with_context(|| format!("cannot restore {}", file.display()))?;
            tracing::info!(file = %file.display(), "restoring a network");
        } else {
            let text = self.join.clone().or_else(|| std::env::var(JOIN_VARIABLE).ok());
            let Some(invitation) = overlay_daemon::secret(text.as_deref(), self.join_file.as_deref())? else {
                bail!(
                    "{} holds no network: add --init to found one there, --join or --restore",
                    folder.path().display()
                )
            };
            return Ok((join(invitation, &folder.joining_key()?, me).await?, None));
        }
        let root = Root::clone(intent.root.as_ref().context("the backup holds no network")?);
        let seat = Seat { restored: self.restore.is_some(), ..Seat::new(&Key::generate(), root) };
        ensure_replaceable(&seat, me, old_members).await?;
        Ok((seat, Some(intent)))
    }

    fn read_backup(&self, file: &Path) -> anyhow::Result<(Intent, BTreeMap<u64, Member>)> {
        Ok(envelope::open("the backup", &self.passphrase.read()?.decrypt(&fs::read(file)?)?)?)
    }
}

/// An old member that reaches a restored controller exits, so one that still runs would be rolled back.
async fn ensure_replaceable(seat: &Seat, me: &Member, old: BTreeMap<u64, Member>) -> anyhow::Result<()> {
    if old.values().flat_map(|member| &member.endpoints).any(|endpoint| me.endpoints.contains(endpoint)) {
        let answers = Peers::new(seat.identity()?, me.clone(), old.clone()).ping(LAST_CALL).await;
        if let Some(running) = first_endpoint(&old, |id| answers.contains_key(id)) {
            bail!("cannot restore: the old member at {running} is running. Use --join or --recover, or stop it first");
        }
    }
    Ok(())
}

fn first_endpoint(members: &BTreeMap<u64, Member>, which: impl Fn(&u64) -> bool) -> Option<&Endpoint> {
    members.iter().filter(|(id, _)| which(id)).find_map(|(_, member)| member.endpoints.first())
}

/// The intent to start again from, unless the cluster still has its quorum.
async fn salvage(seat: &Seat, me: &Member, mut remains: Remains) -> anyhow::Result<Option<Intent>> {
    remains.intent.cluster.removed.extend(remains.members.keys().copied());
    let (peers, voters) = (Peers::new(seat.identity()?, me.clone(), remains.members.clone()), &remains.voters);
    let answers = peers.ping(LAST_CALL).await;
    ensure!(!peers.removed.is_cancelled(), "cannot recover: the cluster has gone on without this controller");
    if voters.iter().filter(|id| **id == peers.id || answers.contains_key(id)).count() > voters.len() / 2 {
        tracing::warn!("--recover is ignored, since a quorum of the members is running");
        return Ok(None);
    }
    if let Some(ahead) =
        first_endpoint(&remains.members, |id| answers.get(id).is_some_and(|pong| remains.is_behind(pong)))
    {
        bail!("cannot recover here: the member at {ahead} has later changes. Use --recover there");
    }
    Ok(Some(remains.intent))
}

async fn join(invitation: Invitation, key: &Key, me: &Member) -> anyhow::Result<Seat> {
    ensure!(invitation.controller, "this invitation is an agent's: use one from `overlayctl cluster invite`");
    let (network, members) = (invitation.network_id()?, Member::parse(&invitation.endpoints)?.endpoints);
    let application = Some(key.sign(&Application { name: invitation.name, secret: invitation.secret }));
    let request = JoinRequest {
        applicant: Some(EnrolRequest { version: WIRE_VERSION, public_key: key.public().to_vec(), application }),
        endpoints: me.endpoints.iter().map(Endpoint::to_string).collect(),
    };
    let apply = |channel| {
        let request = request.clone();
        async move { leader::verdict(JoiningClient::new(channel).join(request).await) }
    };
    let mut last = String::new();
    let reply = loop {
        match leader::Search::new(network, None).run(&members, apply).await {
            Ok(found) => break found.answer.map_err(|why| anyhow!("cannot join: {why}"))?,
            Err(missed) if missed.to_string() == last => {}
            Err(missed) => {
                last = missed.to_string();
                tracing::warn!("cannot join yet: {last}");
            }
        }
        tokio::time::sleep(JOIN_PAUSE).await;
    };
    let mut seat = Seat::new(key, Root { key: Hex(reply.authority_key), certificate: Hex(reply.authority) });
    for member in reply.members {
        seat.first_members.insert(member.id, Member::parse(&member.endpoints)?);
    }
    tracing::info!(members = seat.first_members.len(), "joined the cluster");
    Ok(seat)
}
