//! Turns an invitation into an identity, once.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use backon::Retryable;
use overlay_daemon::{DataDir, Status};
use overlay_proto::{
    Invitation, Key, WIRE_VERSION, sha256,
    wire::{Application, EnrolReply, EnrolRequest, FlowKind, Open, enrolment_client::EnrolmentClient},
};
use overlay_transport::{Expect, grpc, leader};
use tokio::time::timeout;

use super::{
    RETRY, endpoints,
    store::{self, Credentials, Enrolled, Pending},
};
use crate::{
    link::{Dialler, Stream},
    switch::ask,
};

/// For one attempt, through parents and over a slow link.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(20);
/// For the first hop of it, so that a wrong or blocked endpoint is named soon.
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);

/// The stored identity, unless there is an invitation that hasn't been used here.
pub(super) async fn identity(
    data: &Arc<DataDir>,
    invitation: Option<Invitation>,
    dialler: &Dialler,
    status: &Status,
) -> anyhow::Result<Enrolled> {
    let mut credentials: Credentials = store::load(data)?.unwrap_or_default();
    let Some(invitation) = invitation.filter(|new| !credentials.used.iter().any(|used| *used == sha256(&new.secret)))
    else {
        let folder = data.path().display();
        return credentials.enrolled.with_context(|| {
            format!("{folder} holds no identity: pass --join with an invitation from `overlayctl invite`")
        });
    };
    ensure!(!invitation.controller, "this invitation is a controller's: use one from `overlayctl invite`");
    let id = sha256(&invitation.secret).to_vec();
    let pending = credentials.pending.take().filter(|pending| pending.invitation == id);
    let key = pending.map_or_else(|| Key::generate().pkcs8().to_vec(), |pending| pending.key);
    let saved =
        Credentials { pending: Some(Pending { invitation: id.clone(), key: key.clone() }), ..credentials.clone() };
    store::save(data, move || saved).await?;

    let (pair, mut last) = (Key::from_pkcs8(&key)?, String::new());
    let attempt = || async { timeout(ATTEMPT_TIMEOUT, apply(&invitation, &pair, dialler)).await.context("no answer")? };
    let report = |error: &anyhow::Error, _| {
        let why = format!("cannot enrol yet: {error:#}");
        if why != last {
            tracing::warn!("{why}");
            status.set_readiness(Err(why.clone()));
            last = why;
        }
    };
    let reply =
        attempt.retry(RETRY).notify(report).await?.map_err(|why| anyhow!("the invitation was refused: {why}"))?;
    tracing::info!(name = invitation.name, "enrolled");
    let controllers = if invitation.via.is_empty() { invitation.endpoints } else { Vec::new() };
    let enrolled = Enrolled { key, reply, controllers };
    credentials.enrolled = Some(enrolled.clone());
    credentials.used.push(id);
    store::save(data, move || credentials).await?;
    Ok(enrolled)
}

/// The inner error is the controller's final word. The outer one is worth another attempt.
async fn apply(invitation: &Invitation, key: &Key, dialler: &Dialler) -> anyhow::Result<Result<EnrolReply, String>> {
    let network = invitation.network_id()?;
    let application = key.sign(&Application { name: invitation.name.clone(), secret: invitation.secret.clone() });
    let request =
        EnrolRequest { version: WIRE_VERSION, public_key: key.public().to_vec(), application: Some(application) };
    let enrol = |channel| {
        let request = request.clone();
        async move { leader::verdict(EnrolmentClient::new(channel).enrol(request).await) }
    };
    if invitation.via.is_empty() {
        return Ok(leader::Search::new(network, None).run(&endpoints(&invitation.endpoints)?, enrol).await?.answer);
    }
    let silent = || format!("no answer from {}", invitation.endpoints.join(" or "));
    let expect = Expect::Agent(network, invitation.via.parse()?);
    let parent = dialler.dial(&invitation.endpoints, &invitation.resolved, expect, None);
    let (send, recv) = timeout(DIAL_TIMEOUT, parent).await.ok().with_context(silent)??.open_bi().await?;
    let mut stream = Stream::new(send, recv, None);
    let open = Open { version: WIRE_VERSION, kind: FlowKind::Enrolment as i32, ..Open::default() };
    if let Some(refusal) = ask(&mut stream, &open).await?.refusal {
        bail!(refusal);
    }
    enrol(grpc::channel(stream, network, None).await?).await.map_err(|status| anyhow!("{}", status.message()))
}
